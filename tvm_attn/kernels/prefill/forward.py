"""Flash attention: for a block of query rows, walk the tiles of keys with a running softmax.

A task owns several strips of rows. It loads a tile once, and each strip then takes one step over
the part of the tile that it sees.

Rows never mix and tiles start at multiples of their size, so a row's bits depend neither on its
neighbours nor on how the rows were dealt into tasks.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.context import Call, Tiling
from tvm_attn.kernels.common.dropout import Dropout
from tvm_attn.kernels.prefill.products import Entry, Products, RealProducts
from tvm_attn.kernels.prefill.step import Step
from tvm_attn.kernels.prefill.tiles import Rows, Tile, each_task, each_tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, block, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.spec import KernelSpec


def forward(spec: KernelSpec, tiling: Tiling) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        call = Call(spec, tiling, args)
        with each_task(call, call.count_tasks()) as rows:
            attend(RealProducts(rows))

    return ir.kernel(spec.op, body)


def attend(products: Products) -> None:
    rows = products.rows
    sums = Sums(rows, rows.call.out.width, rows.call.real)
    with each_tile(rows, *rows.keys()) as tile, ir.loop("strip", rows.strips) as s:
        with ir.when(tile.is_first), ir.stage("begin"):
            products.load_queries(s)
            sums.clear(s)
        take_step(products, sums, tile, s)
        with ir.when(tile.is_last), ir.stage("finish"):
            _finish(sums, s)


def take_step(products: Products, sums: Sums, tile: Tile, s: Expr) -> None:
    with ir.stage("step"):
        step = Step(products, s, tile)
        with ir.when(step.is_visible):
            with tile.loading():
                products.load_keys(tile)
                products.load_values(tile)
            with ir.stage("visible"):
                _accumulate(step, sums)


class Sums:
    """Each row's softmax state and weighted values."""

    def __init__(self, rows: Rows, width: int, dtype: str) -> None:
        self.rows, self.width, real = rows, width, rows.call.real
        self.maximum, self.total = (ir.allocate(x, rows.shape, real) for x in ("maximum", "total"))
        self.weighted = ir.allocate("weighted", (*rows.shape, width), dtype)

    def state(self, s: Expr, i: Expr) -> softmax.RowState:
        return softmax.RowState(self.maximum[s, i], self.total[s, i])

    def clear(self, s: Expr) -> None:
        with block("clear_state", self.rows.strip) as (i,):
            self.state(s, i).clear()
        with block("clear_weighted", self.rows.strip, self.width) as (i, d):
            assign(self.weighted[s, i, d], 0)

    def absorb(self, step: Step, logits: Buffer, weight: Entry) -> Buffer:
        """Store the logits' weights, and return the factors that update the rows' older sums."""
        s, strip, keys = step.s, step.strip, step.padded
        peak, mass = (ir.allocate(x, (strip,), step.call.real, "local") for x in ("peak", "mass"))
        # Not local: TVM would shrink it to one lane in a kernel that does not read it again.
        factor = ir.allocate("factor", (strip,), step.call.real)
        with ir.stage("softmax"):
            with block("max", strip, keys, reduces=True) as (i, j):
                ir.reduce_into(peak[i], self.maximum[s, i], tirx.max(peak[i], logits[i, j]))
            with block("exp", strip, keys) as (i, j):
                assign(weight(i, j), softmax.weight(logits[i, j], peak[i]))
            with block("sum", strip, keys, reduces=True) as (i, j):
                ir.reduce_into(mass[i], 0, mass[i] + weight(i, j))
        with ir.stage("state"), block("absorb", strip) as (i,):
            self.state(s, i).absorb(peak[i], mass[i], factor[i])
        return factor


def _accumulate(step: Step, sums: Sums) -> None:
    weights = ir.allocate("weights", (step.strip, step.tiling.key_tile), step.call.real)
    factor = sums.absorb(step, step.logits(), lambda i, j: weights[i, j])
    if step.call.spec.dropout:  # after the sum, which counts the dropped keys too
        dropout = Dropout(step.rows, step.s)
        with ir.stage("dropout"), ir.each("key", step.count) as j:
            kept = dropout.at_key(step.first + j)
            with ir.row(step.strip) as i:
                assign(weights[i, j], weights[i, j] * kept(i))
    with ir.stage("weighting"):
        pv = step.products.real_pv(weights, step.slot, step.padded)
        with block("merge", step.strip, sums.width) as (i, d):
            weighted = sums.weighted[step.s, i, d]
            assign(weighted, softmax.merge(weighted, factor[i], pv(i, d)))


def _finish(sums: Sums, s: Expr) -> None:
    rows, call, strip = sums.rows, sums.rows.call, sums.rows.strip
    sinks, lse = Operand(call.args, "sinks", ["float64"]), Operand(call.args, "lse", [call.real])
    factor, offsets = ir.allocate("out_factor", (strip,), call.real), rows.offsets(call.out, s)
    with ir.row(strip) as i:
        assign(factor[i], 1)
    with ir.when(sinks.given), block("sinks", strip) as (i,):
        sink = let("sink", sinks.read(rows.head[s, i], dtype=call.real))
        sums.state(s, i).absorb_sink(sink, factor[i])
    with ir.when(lse.given), ir.each("row", strip) as i:
        sums.state(s, i).store_lse(call.args, rows.offset(lse, s, i))
    with ir.row(strip) as i:
        assign(factor[i], sums.state(s, i).normalizer(factor[i]))
    with block("store", strip, call.out.width) as (i, d):
        value = softmax.output(sums.weighted[s, i, d], factor[i])
        assign(call.out.data[offsets[i] + d], call.element.narrow(value))
