"""A layer's projection, with its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops import linear as products
from tvm_attn.ops.autograd import common
from tvm_attn.runtime.tensors import describe


def linear(x: Any, w: Any, bias: Any) -> Any:
    common.refuse_other_derivatives()
    return _Linear.apply(x, common.as_tensor("weights", w), common.as_tensor("weights", bias))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(x, w)
        ctx.bias_dtype = None if bias is None else bias.dtype
        source, added = describe("x", x), None if bias is None else describe("bias", bias)
        return products.project(source, describe("w", w), added, source).tensor

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        """In terms of itself, so that a second derivative goes on to attention's error."""
        (x, w), (wants_x, wants_w, wants_bias) = ctx.saved_tensors, ctx.needs_input_grad
        by_channel, db = dy.flatten(0, -2).T, None
        if wants_bias:
            summed = by_channel.to(torch.promote_types(dy.dtype, ctx.bias_dtype))
            db = linear(summed.new_ones(summed.shape[1]), summed, None)
        dx = linear(dy, w.T, None) if wants_x else None
        return dx, linear(by_channel, x.flatten(0, -2).T, None) if wants_w else None, db
