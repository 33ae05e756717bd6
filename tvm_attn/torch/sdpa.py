"""PyTorch's `scaled_dot_product_attention` on these kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from tvm_attn.runtime.torch_tensors import redefines_functions
from tvm_attn.torch.broadcast import attend_broadcast, traced_broadcast
from tvm_attn.torch.conventions import autocast, require_tensors, unwrap_mask
from tvm_attn.torch.jagged import are_packed, attend_jagged
from tvm_attn.torch.memory_order import attend_in_order

# This name stays PyTorch's own, even in a program that assigns the drop-in to the public one.
_pytorchs = torch._C._nn.scaled_dot_product_attention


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
    require_tensors(query, key, value)
    if attn_mask is not None:
        attn_mask, is_causal = unwrap_mask(attn_mask, is_causal, query)
    elif query.is_nested and are_packed(query, key, value):
        return attend_jagged(query, key, value, is_causal, scale, enable_gqa, dropout_p)
    for tensor in (query, key, value, attn_mask):
        if tensor is not None and (
            tensor.is_nested or (type(tensor) is not Tensor and redefines_functions(tensor))
        ):
            # A subclass may give this very function a meaning of its own.
            return _pytorchs(
                query,
                key,
                value,
                attn_mask,
                dropout_p,
                is_causal,
                scale=scale,
                enable_gqa=enable_gqa,
            )
    query, key, value = autocast(query, key, value)
    return attend_dense(query, key, value, attn_mask, is_causal, scale, enable_gqa, dropout_p)


def attend_dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dropout_p: float,
) -> Tensor:
    q, k, v = query.shape, key.shape, value.shape
    if len(q) == len(k) == len(v) == 4:  # This is the usual case, which needs no broadcasting.
        same_heads = k[1] == v[1] and (enable_gqa or k[1] == q[1])
        if same_heads and q[0] == k[0] == v[0]:
            return attend_in_order(query, key, value, attn_mask, is_causal, scale, dropout_p)
    run = traced_broadcast if torch.jit.is_tracing() else attend_broadcast
    return run(query, key, value, attn_mask, is_causal, scale, enable_gqa, dropout_p)
