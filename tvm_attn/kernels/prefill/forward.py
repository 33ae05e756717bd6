"""Flash attention: a block of query rows walks the tiles of keys with an online softmax.

A task owns several strips of rows. It loads a tile once, and each strip then takes one step over
the part of the tile that it sees. Rows never mix, so a row's bits depend neither on its neighbours
nor on how the rows were dealt into tasks.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.softmax import Accumulator
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.prefill.finish import finish_strip
from tvm_attn.kernels.prefill.products import Products, RealProducts
from tvm_attn.kernels.prefill.rows import Rows, each_block
from tvm_attn.kernels.prefill.step import Step
from tvm_attn.kernels.prefill.tiles import each_tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Entry, Expr, assign, block
from tvm_attn.spec import KernelSpec

Finish = Callable[[Rows, Accumulator, Expr], None]


def attend(products: Products, finish: Finish = finish_strip) -> None:
    """Run one task. `finish` gets each strip once it has seen all of the task's keys."""
    rows = products.rows
    context = products.context
    accumulator = Accumulator(rows.shape, context.v.width, context.real)
    weights_shape = rows.strip, rows.tiling.key_tile
    with each_tile(rows, rows.visible_keys()) as tile:
        nonfinite = products.nonfinite_values(tile)
        searched = ir.Once("searched")
        with ir.loop("strip", rows.strips) as s:
            with ir.when(tile.is_first), ir.stage("begin"):
                products.load_queries(s)
                accumulator.clear(s)
            with ir.stage("step"):
                step = Step(products, s, tile)
                with ir.when(step.is_visible), ir.stage("visible"):
                    with tile.loaded.first_time():
                        products.load_keys(tile)
                        products.load_values(tile)
                    logits = step.logits()
                    if nonfinite:
                        with ir.when(step.may_hide), searched.first_time():
                            products.set_aside(nonfinite)
                    weights = ir.allocate("weights", weights_shape, context.real)
                    factor = online_softmax(step, accumulator, logits, lambda i, j: weights[i, j])
                    if context.spec.dropout:  # The row's sum counts the dropped keys too.
                        _drop_out(step, weights)
                    _add_values(step, accumulator, weights, factor)
                    if nonfinite:
                        products.add_back(nonfinite, step, logits, weights, accumulator)
            with ir.when(tile.is_last), ir.stage("finish"):
                finish(rows, accumulator, s)


def online_softmax(step: Step, accumulator: Accumulator, logits: Buffer, weight: Entry) -> Buffer:
    """Store the logits' weights, and return the factors that rescale the rows' older sums."""
    s = step.s
    strip = step.strip
    keys = step.padded
    real = step.context.real
    new_max = ir.allocate("new_max", (strip,), real, "local")
    new_sum = ir.allocate("new_sum", (strip,), real, "local")
    # Were this local, TVM would shrink it to one lane in a kernel that does not read it again.
    factor = ir.allocate("factor", (strip,), real)
    with ir.stage("softmax"):
        with block("max", strip, keys, reduces=True) as (i, j):
            ir.reduce_into(
                new_max[i], accumulator.row_max[s, i], tirx.max(new_max[i], logits[i, j])
            )
        with block("exp", strip, keys) as (i, j):
            assign(weight(i, j), softmax.weight(logits[i, j], new_max[i]))
        with block("sum", strip, keys, reduces=True) as (i, j):
            ir.reduce_into(new_sum[i], 0, new_sum[i] + weight(i, j))
    with ir.stage("state"), block("absorb", strip) as (i,):
        accumulator.state(s, i).absorb(new_max[i], new_sum[i], factor[i])
    return factor


def _drop_out(step: Step, weights: Buffer) -> None:
    rows = step.rows
    s = step.s
    draws = step.context.draws
    assert draws
    at_key = draws.for_rows(rows.sequence.batch, step.strip, rows.place(s))
    with ir.stage("dropout"), ir.each("key", step.count) as j:
        kept = at_key(step.first + j)
        with ir.row(step.strip) as i:
            assign(weights[i, j], weights[i, j] * kept(i))


def _add_values(step: Step, accumulator: Accumulator, weights: Buffer, factor: Buffer) -> None:
    with ir.stage("weighting"):
        pv = step.products.real_pv(weights, step.slot, step.padded)
        with block("merge", step.strip, accumulator.width) as (i, d):
            weighted = accumulator.weighted[step.s, i, d]
            assign(weighted, softmax.merge(weighted, factor[i], pv(i, d)))


def forward(spec: KernelSpec, tiling: Tiling) -> tirx.PrimFunc:
    """Returns the kernel without split-KV, in which every task walks all of its rows' keys."""

    def body(args: ir.Arguments) -> None:
        blocks = RowBlocks.for_threads(Context(spec, args), tiling, tiling.strips)
        with each_block(blocks, tiling, blocks.count) as rows:
            attend(RealProducts(rows))

    return ir.kernel(spec.op, body)
