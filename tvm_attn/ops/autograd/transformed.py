"""Attention under `torch.func`, which differentiates a `Function` but no operator's own formula.

Importing this loads PyTorch's compiler, so only a call under a transform does it.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from tvm_attn.ops.autograd.attention import (
    backward_operator,
    differentiate,
    forward_operator,
    save,
)
from tvm_attn.ops.autograd.common import Context, Results, refuse_second_derivative


@torch.compiler.allow_in_graph
def forward(*values: Any) -> Results:
    """The compiler's front end would lose the gradient if it looked inside."""
    return _Forward.apply(*values)


def backward(*values: Any) -> tuple[Tensor, ...]:
    return _Backward.apply(*values)


class _Forward(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(save)
    backward = staticmethod(differentiate)

    @staticmethod
    def forward(*values: Any) -> Results:
        return forward_operator(*values)


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(lambda ctx, inputs, output: None)

    @staticmethod
    def forward(*values: Any) -> tuple[Tensor, ...]:
        return backward_operator(*values)

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> NoReturn:
        refuse_second_derivative()
