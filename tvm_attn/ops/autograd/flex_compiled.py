"""What `torch.compile` records of flex attention. Importing this imports Dynamo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops.autograd import block_lists, cache, common, flex
from tvm_attn.ops.autograd.common import Results
from tvm_attn.ops.autograd.mod_graphs import R, Recorded, with_mods
from tvm_attn.ops.mask_layout import MaskLayout, layout_of
from tvm_attn.ops.options import Options
from tvm_attn.tracing.trace import ModFunction


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    score_mod: ModFunction | None,
    block_mask: Any,
    partition_size: int,
    eagerly: Callable[[], Results],
) -> Results:
    common.refuse_forward_mode()
    mask = MaskLayout((), (), [], False) if block_mask is None else layout_of(block_mask)
    mask_mod = None if block_mask is None else block_mask.mask_mod
    of_mask = list(mask.lists), list(mask.shape), list(mask.block_size), mask.is_sorted_here
    settings = common.number("scale", options.scale), options.layout, partition_size
    score = q.new_zeros((1, 1, 1, 1), dtype=common.real_of(q.dtype))
    return with_mods(
        score_mod, mask_mod, score, lambda mods: _flex(q, k, v, mods, of_mask, settings), eagerly
    )


def list_blocks(
    mask_mod: ModFunction,
    settings: block_lists.Settings,
    eagerly: Callable[[], list[Tensor]],
) -> list[Tensor]:
    shape, block_size, separates_full, device = settings
    plain = list(shape), list(block_size), separates_full, device
    score = torch.zeros((1, 1, 1, 1), dtype=torch.float32, device=device)
    return with_mods(None, mask_mod, score, lambda mods: _lists(mods, plain), eagerly)


def on_cache(name: str, given: cache.Given, eagerly: Callable[[], R]) -> R:
    """Records a call that has mods, of the function on a cache that has this name."""
    score_mod, mask_mod = given.pop("score_mod"), given.pop("mask_mod")
    k_cache = common.as_tensor("k_cache", given["k_cache"])
    score = k_cache.new_zeros((1, 1, 1, 1), dtype=common.real_of(k_cache.dtype))
    return with_mods(score_mod, mask_mod, score, lambda mods: _on_cache(name, given, mods), eagerly)


@torch.compiler.allow_in_graph
def _on_cache(name: str, given: cache.Given, mods: list[Recorded]) -> Any:
    return cache.OPERATORS[name].record(given, *_packed(mods))


@torch.compiler.allow_in_graph
def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mods: list[Recorded],
    mask: tuple[object, ...],
    settings: tuple[object, ...],
) -> Results:
    tables, text = _packed(mods)
    results: Results = flex.flex(q, k, v, tables, *mask, text, *settings)
    return results


@torch.compiler.allow_in_graph
def _lists(mods: list[Recorded], settings: tuple[object, ...]) -> list[Tensor]:
    tables, text = _packed(mods)
    lists: list[Tensor] = block_lists.recorded([x.detach() for x in tables], text, *settings)
    return lists


def _packed(mods: list[Recorded]) -> tuple[list[Tensor], str]:
    """While Dynamo records, the stand-ins tell it whether the results need a gradient."""
    tables, text = flex.packed(x for x in mods if not isinstance(x, Tensor))
    return tables + [x for x in mods if isinstance(x, Tensor)], text
