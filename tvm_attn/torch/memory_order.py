"""Lays a result out in memory as PyTorch would, since its callers go on to `view` it."""

from __future__ import annotations

import torch
from torch import Tensor

from tvm_attn.ops.dispatch import autograd_for
from tvm_attn.torch.conventions import attend

_HEADS_FIRST = [0, 1, 2]
TOKENS_FIRST = [0, 2, 1]


def attend_in_order(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout_p: float,
) -> Tensor:
    """Runs `attend` on four axes, and gives its result the memory order that PyTorch's has."""
    if q.is_contiguous() or not _keeps_order(q, k, v, mask, dropout_p):
        return attend(q, k, v, mask, causal, scale, dropout_p=dropout_p)
    if not autograd_for(q, k, v, mask) and q.shape[3] == v.shape[3]:
        return attend(q, k, v, mask, causal, scale, dropout_p=dropout_p, out=torch.empty_like(q))
    # The operator writes the two usual orders, and any other takes a copy.
    order = order_of(q)
    if order == TOKENS_FIRST:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = attend(q, k, v, mask, causal, scale, layout="blhd", dropout_p=dropout_p)
        return out.transpose(1, 2)
    return in_order(attend(q, k, v, mask, causal, scale, dropout_p=dropout_p), order)


def in_order(out: Tensor, order: list[int]) -> Tensor:
    """Returns a contiguous tensor's values with its first three axes in this order in memory."""
    if order == _HEADS_FIRST:
        return out
    inverse = [order.index(axis) for axis in _HEADS_FIRST]
    return out.permute(*order, 3).contiguous().permute(*inverse, 3)


def _keeps_order(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    """Whether one of PyTorch's fused kernels takes the call. Other results are contiguous."""
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1 or k.shape[2] == 0:
        return False
    if q.is_cuda:
        return True
    if mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)):
        return False
    return dropout_p == 0 and q.shape[3] == v.shape[3]


def order_of(q: Tensor) -> list[int]:
    """Returns q's first three axes, outermost first. A broadcast axis or one of size 1 stays.

    It sorts by hand, because `sorted` would break a compiled graph that has symbolic strides.
    """
    strides = q.stride()
    order = list(_HEADS_FIRST)
    places = [axis for axis in order if strides[axis] != 0 and q.shape[axis] != 1]
    for n, outer in enumerate(places):
        for inner in places[n + 1 :]:
            if strides[order[outer]] < strides[order[inner]]:
                order[outer], order[inner] = order[inner], order[outer]
    return order
