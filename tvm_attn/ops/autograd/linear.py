"""A layer's projection, with its gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from tvm_attn.ops import linear as products
from tvm_attn.ops.autograd import common
from tvm_attn.ops.autograd.common import Context
from tvm_attn.runtime.tensors import describe


def linear(x: Tensor, w: object, bias: object) -> Tensor:
    common.refuse_other_derivatives()
    return _Linear.apply(x, common.as_tensor("weights", w), common.as_tensor("weights", bias))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.bias_dtype = None if bias is None else bias.dtype
        source = describe("x", x)
        added = None if bias is None else describe("bias", bias)
        return products.project(source, describe("w", w), added, source).tensor

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        """This is differentiable, so a second derivative goes on to attention, which refuses it."""
        x, w = ctx.saved_tensors
        wants_x, wants_w, wants_bias = ctx.needs_input_grad
        by_channel = dy.flatten(0, -2).T
        db = None
        if wants_bias:
            summed = by_channel.to(torch.promote_types(dy.dtype, ctx.bias_dtype))
            db = linear(summed.new_ones(summed.shape[1]), summed, None)
        dx = linear(dy, w.T, None) if wants_x else None
        dw = linear(by_channel, x.flatten(0, -2).T, None) if wants_w else None
        return dx, dw, db
