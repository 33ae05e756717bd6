"""PyTorch's `scaled_dot_product_attention` on these kernels, as a `torch.library` operator."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops import autograd, forward, quantized  # noqa: F401 (defines the operators)
from tvm_attn.ops.dispatch import autograd_for

__all__ = ["qscaled_dot_product", "scaled_dot_product_attention"]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    layout: str = "bhld",
    quantize: str | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`attention`, with PyTorch's top-left alignment."""
    result: Tensor = forward.attention(
        q,
        k,
        v,
        mask=mask,
        causal=causal,
        align="top_left",
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        dropout_p=dropout_p,
        layout=layout,
        quantize=quantize,
    )
    return result


# Exported programs name this operator. It decomposes into `tvm_attn::forward`.
torch.library.define("tvm_attn::attention", torch.library.infer_schema(attend, mutates_args=()))
torch.library.impl("tvm_attn::attention", "CompositeImplicitAutograd", attend)
attention_op = torch.ops.tvm_attn.attention.default


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors in the dtype that autocast gives PyTorch's own attention."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: got {type(tensor).__name__}, expected a torch tensor")
        if tensor.is_nested:
            raise TypeError(
                f"{name}: got a nested tensor, expected a dense one; see varlen_attention"
            )
    query, key, value = autocast(query, key, value)
    if attn_mask is not None:
        attn_mask, is_causal = _unwrap_mask(attn_mask, is_causal, query)

    q, k, v = query.shape, key.shape, value.shape
    if len(q) == len(k) == len(v) == 4:  # the usual case, which needs no broadcasting
        same_heads = k[1] == v[1] and (enable_gqa or k[1] == q[1])
        if same_heads and q[0] == k[0] == v[0]:
            return attend(query, key, value, attn_mask, is_causal, scale, dropout_p=dropout_p)
    return _broadcast(query, key, value, attn_mask, is_causal, scale, enable_gqa, dropout_p)


def qscaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    q_scale: float = 1.0,
    q_zp: int = 0,
    k_scale: float = 1.0,
    k_zp: int = 0,
    v_scale: float = 1.0,
    v_zp: int = 0,
    a_scale: float = 1.0,
    a_zp: int = 0,
    o_scale: float = 1.0,
    o_zp: int = 0,
) -> Tensor:
    """A drop-in for `torchao.ops.qscaled_dot_product`. `a` stands for the probabilities."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: got {type(tensor).__name__}, expected a torch tensor")
    if dropout_p != 0:
        raise ValueError(f"dropout_p: got {dropout_p!r}, expected 0: int8 is for inference")
    if attn_mask is not None:
        attn_mask, is_causal = _unwrap_mask(attn_mask, is_causal, query)
    mask = attn_mask if attn_mask is not None and attn_mask.numel() else None
    scales, zeros = [q_scale, k_scale, v_scale, a_scale, o_scale], [q_zp, k_zp, v_zp, a_zp, o_zp]
    run = _quantized_op if autograd_for(query) else _quantized
    return run(query, key, value, mask, is_causal, scale, scales, zeros)


def _quantized(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    scales: list[float],
    zeros: list[int],
) -> Tensor:
    names = (f"{x}_quant" for x in ("q", "k", "v", "p", "out"))
    options: dict[str, Any] = dict(zip(names, zip(scales, zeros, strict=True), strict=True))
    out = _tokens_first(q, k, v) if q.dim() == v.dim() == 4 else None
    result: Tensor = quantized.quantized_attention(
        q, k, v, mask=mask, causal=causal, align="top_left", scale=scale, out=out, **options
    )
    return result


_quantized_op = torch.library.custom_op("tvm_attn::quantized", _quantized, mutates_args=())


def _tokens_first(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    """torchao's result lies in memory as `[B,L,H,D]`, and its callers view it so."""
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3])).transpose(1, 2)


_quantized_op.register_fake(_tokens_first)


def _broadcast(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dropout_p: float,
) -> Tensor:
    """Attention over any number of leading axes, which broadcast."""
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
        attn_mask = _flatten_batch(attn_mask, batch, attn_mask.shape[-3])
    if v.shape[-3] not in (1, kv_heads) or k.shape[-3] not in (1, kv_heads):
        k, v = (x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (k, v))
    q, k, v = _flatten_batch(q, batch, heads), *(_flatten_batch(x, batch, kv_heads) for x in (k, v))
    out = attend(q, k, v, attn_mask, is_causal, scale, dropout_p=dropout_p)
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])


def _unwrap_mask(mask: Tensor, is_causal: bool, query: Tensor) -> tuple[Tensor | None, bool]:
    """`torch.nn.attention.bias.CausalBias` is a tensor whose memory means nothing."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask: got {type(mask).__name__}, expected a torch tensor or None")
    if type(mask).__name__ != "CausalBias":
        return mask, is_causal
    bias: Any = mask
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return None, True
    everything = torch.ones(bias.seq_len_q, bias.seq_len_kv, dtype=torch.bool, device=query.device)
    return everything.tril(bias.seq_len_kv - bias.seq_len_q), is_causal


def _count_heads(q_heads: int, k_heads: int, v_heads: int, enable_gqa: bool) -> tuple[int, int]:
    """(H, Hkv). Without `enable_gqa` the heads broadcast like any other leading axis."""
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
