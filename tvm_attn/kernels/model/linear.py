"""`out = x w^T + bias`, for a layer's projections. Either axis of x or w may be dense."""

from __future__ import annotations

from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.prefill.products import multiply, whole
from tvm_attn.kernels.rowwise.rows import load
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Buffer, Expr, assign, block, let
from tvm_attn.kernels.tir.operands import Operand, floats
from tvm_attn.spec import FLOAT_DTYPES, KernelSpec

_TURNED_ROWS = 16
_SPARE = 16  # spreads a tile's rows over the cache's sets


class Part(NamedTuple):
    side: int = 192  # of a task's part of the output
    depth: int = 128  # the terms in one pass


def linear(spec: KernelSpec, tiling: Tiling, size: Part = Part()) -> tirx.PrimFunc:  # noqa: B008
    def body(args: Arguments) -> None:
        across = let("across", ir.ceil_div(args.columns, size.side))
        with ir.tasks(ir.ceil_div(args.rows, size.side) * across) as task:
            top, left = (
                let("edge", f(task, across) * size.side) for f in (ir.quotient, ir.remainder)
            )
            _part(args, spec.real, tiling, size, top, left)

    return ir.kernel(spec.op, body)


def _part(args: Arguments, real: str, tiling: Tiling, size: Part, top: Expr, left: Expr) -> None:
    strip, group, side = tiling.strip, tiling.key_group, ir.index(size.side)
    rows = let("rows", tirx.min(args.rows - top, side))
    columns = let("columns", tirx.min(args.columns - left, side))
    x, w, out = (Operand(args, name, floats(real)) for name in ("x", "w", "out"))
    bias = Operand(args, "bias", FLOAT_DTYPES)
    sums = ir.allocate("sums", (whole(size.side, group), whole(size.side, strip) + _SPARE), real)
    with ir.each("row", ir.round_up(rows, group)) as m, ir.row(int(sums.shape[1])) as n:
        assign(sums[m, n], 0)
    with ir.loop("pass", ir.ceil_div(args.terms, size.depth)) as p, ir.stage("pass"):
        terms = let("terms", tirx.min(args.terms - p * size.depth, ir.index(size.depth)))
        x_tile = _tile("x", x, real, size, (top, rows), (p * size.depth, terms))
        w_tile = _tile("w", w, real, size, (left, columns), (p * size.depth, terms))
        with ir.loop("strip", ir.ceil_div(columns, strip)) as s:
            with ir.loop("group", ir.ceil_div(rows, group)) as g, ir.stage("part"):
                part = ir.allocate("part", (strip, group), real, "local")
                multiply(
                    "product",
                    part,
                    ir.round_up(terms, tiling.key_multiple),
                    lambda n, k: w_tile[k, s * strip + n],
                    lambda m, k: x_tile[k, g * group + m],
                )
                with block("add", strip, group) as (n, m):
                    total = sums[g * group + m, s * strip + n]
                    assign(total, total + part[n, m])
    row = ir.allocate("row", (size.side,), real)
    with ir.each("row", rows) as m:
        with ir.row(size.side) as n:
            assign(row[n], sums[m, n])
        start = let("start", out.offset(top + m, left))
        with ir.when(bias.given):
            load(row, bias, left, columns, lambda a, b: a + b)
        with ir.when(args.accumulates != 0):
            load(row, out, start, columns, lambda a, b: a + b)
        out.store_row(start, columns, lambda n: row[n])


def _tile(
    name: str,
    source: Operand,
    real: str,
    size: Part,
    rows: tuple[Expr, Expr],
    terms: tuple[Expr, Expr],
) -> Buffer:
    """Indexed by term, then row, and filled up with zeros. Each pair is a start and a count."""
    tile = ir.allocate(name, (size.depth, size.side + _SPARE), real)
    staged = ir.allocate("staged", (_TURNED_ROWS, size.depth), real)
    is_along_terms = let("is_along_terms", source.strides[1].equal(1))
    is_partial = tirx.any(rows[1] < size.side, terms[1] < size.depth)
    with ir.when(is_partial):
        for buffer in (tile, staged):
            with ir.each("line", buffer.shape[0]) as k, ir.row(buffer.shape[1]) as n:
                assign(buffer[k, n], 0)
    with ir.when(tirx.Not(is_along_terms)), ir.each("term", terms[1]) as k:
        start = source.offset(rows[0], terms[0] + k)
        source.each_in_row(start, rows[1], lambda n, value: assign(tile[k, n], value))
    with ir.when(is_along_terms), ir.loop("rows", ir.ceil_div(rows[1], _TURNED_ROWS)) as r:
        first = let("first", r * _TURNED_ROWS)
        with ir.each("row", tirx.min(rows[1] - first, ir.index(_TURNED_ROWS))) as n:
            start = source.offset(rows[0] + first + n, terms[0])
            source.each_in_row(start, terms[1], lambda k, value: assign(staged[n, k], value))
        with ir.stage("turning"), block(f"turn_{name}", _TURNED_ROWS, size.depth) as (n, k):
            assign(tile[k, first + n], staged[n, k])
    return tile
