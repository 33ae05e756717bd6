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
from tvm_attn.kernels.prefill.weights import OnlineSoftmax
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, block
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
                    weights = ir.allocate("weights", weights_shape, context.real)
                    update = OnlineSoftmax(step, accumulator, lambda i, j: weights[i, j])
                    if nonfinite:
                        with ir.when(step.may_hide), searched.first_time():
                            products.set_aside(nonfinite)
                    if context.spec.dropout:  # The row's sum counts the dropped keys too.
                        _drop_out(step, weights)
                    _add_values(step, accumulator, weights, update.factor)
                    if nonfinite:
                        products.add_back(nonfinite, step, update.logits, weights, accumulator)
            with ir.when(tile.is_last), ir.stage("finish"):
                finish(rows, accumulator, s)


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
