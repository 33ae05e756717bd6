"""A layer's projection, with its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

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
        source, added = describe("x", x), None if bias is None else describe("bias", bias)
        return products.project(source, describe("w", w), added, source).tensor

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, w = ctx.saved_tensors
        wanted = zip((x.shape, w.shape, w.shape[:1]), ctx.needs_input_grad, strict=True)
        found = [x.new_zeros(shape) if is_wanted else None for shape, is_wanted in wanted]
        dx, dw, db = (None if one is None else describe("gradient", one) for one in found)
        if dx:
            products.add_input_gradient(describe("dy", dy), describe("w", w), dx)
        products.add_weight_gradients(describe("dy", dy), describe("x", x), dw, db)
        return tuple(found)
