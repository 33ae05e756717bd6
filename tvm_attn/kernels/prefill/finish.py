"""Turns a strip's accumulator into its rows of the output and of the lse."""

from __future__ import annotations

import math

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.softmax import Accumulator
from tvm_attn.kernels.prefill.rows import Rows
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, block, let


def finish_strip(rows: Rows, accumulator: Accumulator, s: Expr) -> None:
    """Add any sink to strip `s`, normalise its rows and store them."""
    context = rows.context
    strip = rows.strip
    out = rows.context.out
    factor = ir.allocate("out_factor", (strip,), context.real)
    with ir.row(strip) as i:
        assign(factor[i], 1)
    with ir.when(context.sinks.given), block("sinks", strip) as (i,):
        sink = context.sinks.read(rows.head[s, i], dtype=context.real)
        is_idle = context.kv.is_idle(rows.sequence, rows.query[s, i])
        sink = let("sink", tirx.Select(is_idle, ir.like(sink, -math.inf), sink))
        accumulator.state(s, i).absorb_sink(sink, factor[i])
    with ir.when(context.lse.given), ir.each("row", strip) as i:
        accumulator.state(s, i).store_lse(context.args, rows.offset(context.lse, s, i))
    with ir.row(strip) as i:
        assign(factor[i], accumulator.state(s, i).normalizer(factor[i]))

    def output(i: Expr, d: Expr) -> Expr:
        return softmax.output(accumulator.weighted[s, i, d], factor[i])

    offsets = rows.offsets(out, s)
    if out.has_one_dtype:
        with block("store", strip, out.width) as (i, d):
            assign(out.data[offsets[i] + d], context.element.narrow(output(i, d)))
        return
    staged = ir.allocate("out_rows", (strip, out.width), context.real)
    with block("store", strip, out.width) as (i, d):
        assign(staged[i, d], output(i, d))
    with ir.each("row", rows.real_rows(s)) as i:
        out.store_row(offsets[i], out.width, lambda d: staged[i, d], context.out_scale)
