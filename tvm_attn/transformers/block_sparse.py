"""`block_indices`, by which MiniMax-M3 chooses the blocks of keys that each query sees.

Under any name but `eager` and `sdpa`, its layers pass these indices in place of a mask, and keep
the padding to themselves. A hook on each such layer passes that on as one more keyword.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tvm_attn.transformers.lazy_mask import MaskContents
from tvm_attn.transformers.visibility import Visibility

# The layer's own mask: the number of real tokens before each slot of the cache, and in all of it.
# A static cache puts one negative number in front for each slot that is not filled yet.
COUNTS = "tvm_attn_token_counts"


def watch(layer: nn.Module) -> None:
    """Makes a layer that chooses blocks pass its padding on. Any other layer is left alone."""
    if _block_size(layer) is not None and _pass_counts not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_pass_counts, with_kwargs=True)


def mask(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    given: Tensor | None,
    block_indices: Tensor,
    options: dict[str, Any],
) -> MaskContents:
    """The real keys up to each query's own, in its blocks. The indices are `[B,groups,L,n]`."""
    block_size, counts = _block_size(layer), options.get(COUNTS)
    if block_size is None or counts is None or given is not None:
        raise ValueError(
            f"block_indices: got them from {type(layer).__name__}, expected them only from a "
            "MiniMax-M3 layer that was built for tvm_attn; pass attn_implementation='eager'"
        )
    batch, heads, queries, _ = query.shape
    slots = torch.arange(key.shape[2], device=key.device)
    blocks = -(-key.shape[2] // block_size)
    chosen = block_indices.new_zeros((*block_indices.shape[:3], blocks + 1), dtype=torch.bool)
    chosen.scatter_(-1, block_indices.masked_fill(block_indices < 0, blocks).long(), True)

    entries = (slots - counts[:, :1]).clamp(max=counts.shape[1] - 2)
    is_real = counts.diff().gather(1, entries) > 0
    is_past = slots <= options["cache_position"][:, None]
    shown = chosen[..., slots // block_size] & is_past & is_real[:, None, None]
    shown = shown.repeat_interleave(heads // shown.shape[1], 1)
    return MaskContents(
        Visibility(batch, queries, key.shape[2], key.device, shown=shown), query.dtype
    )


def _block_size(layer: nn.Module) -> int | None:
    return getattr(getattr(layer, "indexer", None), "block_size", None)


def _pass_counts(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return args, {**kwargs, COUNTS: kwargs.get("attention_mask")}
