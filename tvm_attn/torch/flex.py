"""PyTorch's `flex_attention` and `create_block_mask` on these kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from tvm_attn.ops import scalars
from tvm_attn.ops.autograd.block_lists import Settings, block_lists
from tvm_attn.ops.block_mask import checked_sizes
from tvm_attn.ops.dispatch import uncompiled
from tvm_attn.ops.flex import flex_in_parts
from tvm_attn.ops.mask_layout import SortedMod
from tvm_attn.ops.options import Options
from tvm_attn.torch.conventions import autocast, require_tensors
from tvm_attn.torch.memory_order import TOKENS_FIRST, in_order, order_of
from tvm_attn.tracing.trace import trace
from tvm_attn.tracing.values import is_compiled


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, object] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """A drop-in for `torch.nn.attention.flex_attention.flex_attention`.

    Of the `kernel_options` it reads `PARTITION_SIZE`. The others tune PyTorch's own kernels.
    """
    _check(query, key, value, enable_gqa, return_lse, return_aux)
    split = _partition_size(kernel_options)
    query, key, value = autocast(query, key, value)
    key, value = _widened(key, query), _widened(value, query)

    # The result lies in memory as the query does. The kernels write the two usual orders.
    order = order_of(query)
    options = Options(scale=scale, layout="blhd" if order == TOKENS_FIRST else "bhld")
    if order == TOKENS_FIRST:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out, log_sum, row_max = flex_in_parts(query, key, value, options, score_mod, block_mask, split)
    out = out.transpose(1, 2) if order == TOKENS_FIRST else in_order(out, order)

    if return_aux is None:
        return (out, log_sum + row_max) if return_lse else out
    lse = log_sum + row_max if return_aux.lse else None
    if not return_aux.max_scores:
        return out, AuxOutput(lse, None)
    return out, AuxOutput(lse, row_max.masked_fill(log_sum == -math.inf, -math.inf))


def _check(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, return_lse: bool, aux: object
) -> None:
    require_tensors(query, key, value)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.is_nested:
            raise TypeError(f"{name}: got a nested tensor, expected a dense one")
        if tensor.dim() != 4:
            raise ValueError(f"{name}: got shape {tuple(tensor.shape)}, expected [B, H, L, D]")
    if not scalars.flag("enable_gqa", enable_gqa) and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"key: got {key.shape[1]} heads, expected the query's {query.shape[1]}, or "
            "enable_gqa=True"
        )
    if aux is not None and not isinstance(aux, AuxRequest):
        raise TypeError(f"return_aux: got {type(aux).__name__}, expected an AuxRequest or None")
    if scalars.flag("return_lse", return_lse) and aux is not None:
        raise ValueError("return_lse: got True beside return_aux, expected only one of the two")


def _partition_size(kernel_options: Mapping[str, object] | None) -> int:
    if kernel_options is None:
        return 0
    if not isinstance(kernel_options, Mapping):
        raise TypeError(f"kernel_options: got {type(kernel_options).__name__}, expected a dict")
    size = kernel_options.get("PARTITION_SIZE")
    return 0 if size is None else scalars.partition_size(scalars.integer("PARTITION_SIZE", size, 1))


def _widened(tensor: Tensor, query: Tensor) -> Tensor:
    """PyTorch takes keys and values of a lower precision than the query's."""
    is_narrower = tensor.is_floating_point() and tensor.dtype.itemsize < query.dtype.itemsize
    return tensor.to(query.dtype) if is_narrower else tensor


def create_block_mask(
    mask_mod: Callable[..., Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """A drop-in for PyTorch's function of this name, which returns PyTorch's own `BlockMask`.

    `_compile` and the last two arguments have no effect. The backward pass here has a fixed order.
    """
    sizes = {"B": B, "H": H, "Q_LEN": Q_LEN, "KV_LEN": KV_LEN}
    shape, block_size = checked_sizes(sizes, BLOCK_SIZE, "BLOCK_SIZE")
    if device is None:
        device = torch.accelerator.current_accelerator() or "cpu"
    separates = scalars.flag("separate_full_blocks", separate_full_blocks)
    settings = Settings(shape, block_size, separates, torch.device(device))
    if is_compiled():
        from tvm_attn.ops.autograd import flex_compiled

        lists = flex_compiled.list_blocks(mask_mod, settings, lambda: _sort(mask_mod, settings)[0])
        tells_apart = True
    else:
        lists, tells_apart = _sort(mask_mod, settings)
    partial, full = lists[:4], lists[4:] if separates else [None] * 4
    return BlockMask(
        seq_lengths=(Q_LEN, KV_LEN),
        kv_num_blocks=partial[0],
        kv_indices=partial[1],
        full_kv_num_blocks=full[0],
        full_kv_indices=full[1],
        q_num_blocks=partial[2],
        q_indices=partial[3],
        full_q_num_blocks=full[2],
        full_q_indices=full[3],
        BLOCK_SIZE=(block_size[0], block_size[1]),
        mask_mod=SortedMod(mask_mod) if tells_apart else mask_mod,
    )


@uncompiled
def _sort(mask_mod: Callable[..., Tensor], settings: Settings) -> tuple[list[Tensor], bool]:
    """Returns the lists of blocks, and whether the mod tells sequences or heads apart."""
    mod = trace("mask_mod", mask_mod, "float32", True)
    return block_lists(mod, settings), mod.uses("b") or mod.uses("h")
