"""Attention over any number of leading axes, which broadcast."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tvm_attn.torch.conventions import attend


def attend_broadcast(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dropout_p: float,
) -> Tensor:
    q, k, v, mask, shape = with_four_axes(query, key, value, attn_mask, enable_gqa)
    out = attend(q, k, v, mask, is_causal, scale, dropout_p=dropout_p)
    return out if len(shape) == 4 else out.view(shape)


def with_four_axes(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """Returns q, k, v and the mask as `attend` takes them, and the shape of PyTorch's result."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() < 2:
            raise ValueError(f"{name}: got shape {tuple(tensor.shape)}, expected 2 or more axes")
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (_with_rank(x, max(rank, 4)) for x in (query, key, value))
    heads, kv_heads = _count_heads(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)
    batch = _common_batch(q, k, v)
    if attn_mask is not None and attn_mask.dim() > max(rank, 2):
        raise ValueError(
            f"attn_mask: got shape {tuple(attn_mask.shape)}, expected at most {rank} axes"
        )
    if attn_mask is not None and len(batch) > 1:
        attn_mask = _with_rank(attn_mask, rank)
        if any(size not in (1, n) for size, n in zip(attn_mask.shape, batch, strict=False)):
            raise ValueError(
                f"attn_mask: got shape {tuple(attn_mask.shape)}, expected batch axes that "
                f"broadcast to {batch}"
            )
        attn_mask = _flatten_batch(attn_mask, batch, attn_mask.shape[-3])
    if v.shape[-3] not in (1, kv_heads) or k.shape[-3] not in (1, kv_heads):
        k, v = (x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (k, v))
    q = _flatten_batch(q, batch, heads)
    k, v = (_flatten_batch(x, batch, kv_heads) for x in (k, v))
    return q, k, v, attn_mask, (*batch, heads, q.shape[2], v.shape[3])[-rank:]


# `torch.jit.trace` would keep the branches above as they went for its example's sizes. It records
# this operator instead, which takes them anew on each run.
torch.library.define(
    "tvm_attn::broadcast", torch.library.infer_schema(attend_broadcast, mutates_args=())
)
torch.library.impl("tvm_attn::broadcast", "CompositeImplicitAutograd", attend_broadcast)
traced_broadcast = torch.ops.tvm_attn.broadcast.default


def _count_heads(q_heads: int, k_heads: int, v_heads: int, enable_gqa: bool) -> tuple[int, int]:
    """Returns H and Hkv. Without `enable_gqa` the heads broadcast like any other leading axis."""
    heads = q_heads if enable_gqa or q_heads != 1 else max(k_heads, v_heads)
    for name, count in (("key", k_heads), ("value", v_heads)):
        if count != heads and count != 1 and not (enable_gqa and count and heads % count == 0):
            expected = "a divisor of that" if enable_gqa else "as many, or enable_gqa=True"
            raise ValueError(f"{name}: got {count} heads for query's {heads}, expected {expected}")
    return heads, k_heads if k_heads == v_heads else math.lcm(k_heads, v_heads)


def _common_batch(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    batch = []
    for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True):
        others = [size for size in sizes if size != 1]
        if any(size != others[0] for size in others):
            shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
            raise ValueError(f"query, key, value: got {shapes}, expected batch axes that broadcast")
        batch.append(others[0] if others else 1)
    return tuple(batch)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _flatten_batch(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    shape = (*batch, heads, *tensor.shape[-2:])
    return (tensor if tensor.shape == shape else tensor.expand(shape)).flatten(0, -4)
