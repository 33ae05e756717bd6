"""This kernel converts floats to uint8 levels, or back."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.rowwise.rows import PIECE, RowTiling, each_piece, load
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.functions import nearest_even
from tvm_attn.kernels.tir.ir import Arguments, assign, let
from tvm_attn.kernels.tir.operands import Operand, Status, floats
from tvm_attn.parameters import TYPE_CODES


def convert(args: Arguments, real: str, tiling: RowTiling) -> None:
    source, out = (Operand(args, name, [*floats(real), "uint8"]) for name in ("x", "out"))
    scale = let("scale", args.scale.astype(real))
    zero = let("zero", args.zero.astype(real))
    status = Status(args)
    quantizes = args.out_type.equal(TYPE_CODES["uint8"])
    with each_piece(args.rows, args.width, tiling) as (row, first, width):
        x = ir.allocate("x", (PIECE,), real)
        nans = ir.variable("nans", "int32")
        load(x, source, source.offset(row, first), width)
        with ir.when(quantizes):
            assign(nans, 0)
            with ir.loop("column", width) as d:
                assign(nans, nans | ir.is_nan(x[d]).astype("int32"))
            status.refuse(nans != 0)
            with ir.row(width) as d:
                level = tirx.min(tirx.max(x[d] / scale, ir.like(zero, 0) - zero), 255 - zero)
                assign(x[d], nearest_even(level) + zero)
        with ir.when(tirx.Not(quantizes)), ir.row(width) as d:
            assign(x[d], (x[d] - zero) * scale)
        out.store_row(out.offset(row, first), width, lambda d: x[d])
