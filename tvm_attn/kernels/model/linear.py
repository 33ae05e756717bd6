"""`out = x w^T + bias`, for a layer's projections. Either axis of x or w may be dense."""

from __future__ import annotations

from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.prefill.products import multiply, rounded_up
from tvm_attn.kernels.rowwise.rows import load
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Buffer, Expr, assign, block, let
from tvm_attn.kernels.tir.operands import Operand, floats
from tvm_attn.spec import FLOAT_DTYPES, KernelSpec

_TRANSPOSED_ROWS = 16  # So many rows of an operand are transposed at a time.
_SPARE = 16  # So many spare columns spread a tile's rows over the cache's sets.


class Part(NamedTuple):
    side: int = 192  # A task takes a square of the output with this side.
    depth: int = 128  # One pass sums so many terms.


class _Range(NamedTuple):
    first: Expr
    size: Expr


def linear(spec: KernelSpec, tiling: Tiling, size: Part = Part()) -> tirx.PrimFunc:  # noqa: B008
    def body(args: Arguments) -> None:
        across = let("across", ir.ceil_div(args.columns, size.side))
        with ir.tasks(ir.ceil_div(args.rows, size.side) * across) as task:
            top = let("edge", ir.quotient(task, across) * size.side)
            left = let("edge", ir.remainder(task, across) * size.side)
            _part(args, spec.real, tiling, size, top, left)

    return ir.kernel(spec.op, body)


def _part(args: Arguments, real: str, tiling: Tiling, size: Part, top: Expr, left: Expr) -> None:
    strip = tiling.strip
    group = tiling.key_group
    side = ir.index(size.side)
    rows = let("rows", tirx.min(args.rows - top, side))
    columns = let("columns", tirx.min(args.columns - left, side))
    x, w, out = (Operand(args, name, floats(real)) for name in ("x", "w", "out"))
    bias = Operand(args, "bias", FLOAT_DTYPES)
    sums = ir.allocate(
        "sums", (rounded_up(size.side, group), rounded_up(size.side, strip) + _SPARE), real
    )
    with ir.each("row", ir.round_up(rows, group)) as m, ir.row(int(sums.shape[1])) as n:
        assign(sums[m, n], 0)
    with ir.loop("pass", ir.ceil_div(args.terms, size.depth)) as p, ir.stage("pass"):
        terms = let("terms", tirx.min(args.terms - p * size.depth, ir.index(size.depth)))
        summed = _Range(p * size.depth, terms)
        x_tile = _tile("x", x, real, size, _Range(top, rows), summed)
        w_tile = _tile("w", w, real, size, _Range(left, columns), summed)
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


def _tile(name: str, source: Operand, real: str, size: Part, rows: _Range, terms: _Range) -> Buffer:
    """Returns a copy of a part of `source`, by term and then by row, filled up with zeros."""
    tile = ir.allocate(name, (size.depth, size.side + _SPARE), real)
    staged = ir.allocate("staged", (_TRANSPOSED_ROWS, size.depth), real)
    is_along_terms = let("is_along_terms", source.strides[1].equal(1))
    is_partial = tirx.any(rows.size < size.side, terms.size < size.depth)
    with ir.when(is_partial):
        for buffer in (tile, staged):
            with ir.each("line", buffer.shape[0]) as k, ir.row(buffer.shape[1]) as n:
                assign(buffer[k, n], 0)
    with ir.when(tirx.Not(is_along_terms)), ir.each("term", terms.size) as k:
        start = source.offset(rows.first, terms.first + k)
        source.each_in_row(start, rows.size, lambda n, value: assign(tile[k, n], value))
    with ir.when(is_along_terms), ir.loop("rows", ir.ceil_div(rows.size, _TRANSPOSED_ROWS)) as r:
        first = let("first", r * _TRANSPOSED_ROWS)
        with ir.each("row", tirx.min(rows.size - first, ir.index(_TRANSPOSED_ROWS))) as n:
            start = source.offset(rows.first + first + n, terms.first)
            source.each_in_row(start, terms.size, lambda k, value: assign(staged[n, k], value))
        with ir.stage("turning"), block(f"turn_{name}", _TRANSPOSED_ROWS, size.depth) as (n, k):
            assign(tile[k, first + n], staged[n, k])
    return tile
