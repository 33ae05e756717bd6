"""Probabilities, computed again from each row's lse. The kernel here returns them."""

from __future__ import annotations

import math

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.prefill.products import RealProducts
from tvm_attn.kernels.prefill.rows import Rows, each_block
from tvm_attn.kernels.prefill.step import Step
from tvm_attn.kernels.prefill.tiles import each_tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.spec import KernelSpec


class Lse:
    """This reads the rows' lse in two parts: `row_max`, and the log of `row_sum`.

    Without the argument `peak`, the first part is 0 and the second is the whole lse. A row that
    sees no key, or is filler, does not count and gets no probability.
    """

    def __init__(self, context: Context) -> None:
        self.log_sum = Operand(context.args, "lse", [context.real])
        self._row_max = Operand(context.args, "peak", [context.real])

    def counts(self, offset: Expr, is_real: Expr) -> Expr:
        lse = self.log_sum.data[offset]
        return let("counts", tirx.all(is_real, tirx.Not(lse.equal(like(lse, -math.inf)))))

    def parts(self, offset: Expr, counts: Expr) -> tuple[Expr, Expr]:
        lse = self.log_sum.data[offset]
        zero = like(lse, 0)
        infinity = like(lse, math.inf)
        row_max = tirx.if_then_else(self._row_max.given, self._row_max.data[offset], zero)
        return tirx.Select(counts, row_max, infinity), tirx.Select(counts, lse, zero)

    @staticmethod
    def bounded(logit: Expr, row_max: Expr, log_sum: Expr) -> Expr:
        """Returns `logit - row_max`, but no more than `log_sum`.

        An lse that has lost its sum to rounding, or is another schedule's, may fall short.
        """
        below = logit - row_max
        return let("bounded", tirx.Select(below > log_sum, log_sum, below))


class Normalizers:
    """This holds the lse of a task's rows, by strip and row."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._lse = Lse(rows.context)
        self.row_max = ir.allocate("row_max", rows.shape, rows.context.real)
        self.log_sum = ir.allocate("log_sum", rows.shape, rows.context.real)

    def load(self, s: Expr, i: Expr) -> Expr:
        """Load a row's lse, and return whether the row counts."""
        offset = let("offset", self.rows.offset(self._lse.log_sum, s, i))
        counts = self._lse.counts(offset, s * self.rows.strip + i < self.rows.task.rows)
        row_max, log_sum = self._lse.parts(offset, counts)
        assign(self.row_max[s, i], row_max)
        assign(self.log_sum[s, i], log_sum)
        return counts

    def probabilities(self, step: Step) -> Buffer:
        """Returns a step's probabilities. q.k's epilogue computes them if no logit is altered."""
        context = step.context
        s = step.s

        def convert(logits: Buffer, first: Expr, count: Expr) -> None:
            with ir.each("key", count) as j, ir.row(step.strip) as i:
                logit = logits[i, first + j]
                bounded = Lse.bounded(logit, self.row_max[s, i], self.log_sum[s, i])
                weight = softmax.weight(bounded, self.log_sum[s, i], context.has_short_results)
                assign(logit, weight)

        if not step.tiling.weighs_early or context.score_mod or context.spec.softcap:
            logits = step.logits()
            convert(logits, 0, step.padded)
            return logits

        def convert_group(logits: Buffer, first: Expr) -> None:
            with ir.when(tirx.Not(step.may_hide)):
                convert(logits, first, step.tiling.key_group)

        logits = step.logits(convert_group)
        with ir.when(step.may_hide):
            convert(logits, 0, step.padded)
        return logits


def probabilities(spec: KernelSpec, tiling: Tiling) -> tirx.PrimFunc:
    """Returns the kernel that writes the visible steps into `out`, which starts as zeros."""

    def body(args: ir.Arguments) -> None:
        blocks = RowBlocks.for_threads(Context(spec, args), tiling, tiling.strips)
        with each_block(blocks, tiling, blocks.count) as rows:
            products = RealProducts(rows)
            normalizers = Normalizers(rows)
            with each_tile(rows, rows.visible_keys()) as tile, ir.loop("strip", rows.strips) as s:
                with ir.when(tile.is_first), ir.stage("begin"):
                    products.load_queries(s)
                    with ir.each("row", rows.strip) as i:
                        normalizers.load(s, i)
                with ir.stage("step"):
                    step = Step(products, s, tile)
                    with ir.when(step.is_visible):
                        with tile.loaded.first_time():
                            products.load_keys(tile)
                        with ir.stage("visible"):
                            _store(step, normalizers.probabilities(step))

    return ir.kernel(spec.op, body)


def _store(step: Step, p: Buffer) -> None:
    rows = step.rows
    out = step.context.out
    with ir.each("row", rows.real_rows(step.s)) as i:
        start = rows.offset(out, step.s, i) + step.first
        out.store_row(start, step.count, lambda j: p[i, j])
