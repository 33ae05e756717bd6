"""A feed-forward layer's bias and activation, gated or not."""

from __future__ import annotations

import math

from tvm_attn.kernels.rowwise.rows import PIECE, Projection, RowTiling, each_piece
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.functions import normal_cdf, sigmoid
from tvm_attn.kernels.tir.ir import Arguments, Expr, assign, like
from tvm_attn.kernels.tir.operands import Operand, storable
from tvm_attn.parameters import ACTIVATIONS


def _tanh_cdf(x: Expr) -> Expr:
    return sigmoid(x * like(x, math.sqrt(8 / math.pi)) * (x * x * like(x, 0.044715) + like(x, 1)))


# Each activation is x times one of these.
_GATES = {"gelu": normal_cdf, "gelu_tanh": _tanh_cdf, "silu": sigmoid}


def activation(args: Arguments, real: str, tiling: RowTiling) -> None:
    projection = Projection(args, real)
    out = Operand(args, "out", storable(real))
    with each_piece(args.rows, args.width, tiling) as (row, first, width):
        x, up = (ir.allocate(name, (PIECE,), real) for name in ("x", "up"))
        projection.load(x, projection.x.offset(row, first), first, width)
        for code, name in enumerate(ACTIVATIONS):
            with ir.when(args.activation.equal(code)), ir.row(width) as d:
                assign(x[d], x[d] * _GATES[name](x[d]))
        with ir.when(args.gated != 0):
            second = first + args.width
            projection.load(up, projection.x.offset(row, second), second, width)
            with ir.row(width) as d:
                assign(x[d], x[d] * up[d])
        out.store_row(out.offset(row, first), width, lambda d: x[d], args.out_scale.astype(real))
