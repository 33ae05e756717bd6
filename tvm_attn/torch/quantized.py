"""torchao's 8-bit attention on these kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops import quantized
from tvm_attn.ops.dispatch import autograd_for
from tvm_attn.torch.conventions import require_tensors, unwrap_mask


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
    require_tensors(query, key, value)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.is_nested:
            raise TypeError(f"{name}: got a nested tensor, expected a dense one")
    if dropout_p != 0:
        raise ValueError(f"dropout_p: got {dropout_p!r}, expected 0: int8 is for inference")
    if attn_mask is not None:
        attn_mask, is_causal = unwrap_mask(attn_mask, is_causal, query)
    mask = attn_mask if attn_mask is not None and attn_mask.numel() else None
    scales = [q_scale, k_scale, v_scale, a_scale, o_scale]
    zeros = [q_zp, k_zp, v_zp, a_zp, o_zp]
    run = _quantized_op if autograd_for(query, key, value, mask) else _quantized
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


def _tokens_first(q: Tensor, k: Tensor, v: Tensor, *options: object) -> Tensor:
    """torchao's result lies in memory as `[B,L,H,D]`, and its callers view it so."""
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3])).transpose(1, 2)


_quantized_op.register_fake(_tokens_first)
