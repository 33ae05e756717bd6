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
    """The rows' lse, in two parts. A row that sees no key, or is filler, gets no probability."""

    def __init__(self, context: Context) -> None:
        self.rest, self._peak = (Operand(context.args, x, [context.real]) for x in ("lse", "peak"))

    def counts(self, offset: Expr, is_real: Expr) -> Expr:
        lse = self.rest.data[offset]
        return let("counts", tirx.all(is_real, tirx.Not(lse.equal(like(lse, -math.inf)))))

    def parts(self, offset: Expr, counts: Expr) -> tuple[Expr, Expr]:
        lse = self.rest.data[offset]
        zero, infinity = like(lse, 0), like(lse, math.inf)
        peak = tirx.if_then_else(self._peak.given, self._peak.data[offset], zero)
        return tirx.Select(counts, peak, infinity), tirx.Select(counts, lse, zero)

    @staticmethod
    def bounded(logit: Expr, peak: Expr, rest: Expr) -> Expr:
        """Less the peak. An lse that has lost its sum, or is another schedule's, may fall short."""
        below = logit - peak
        return let("bounded", tirx.Select(below > rest, rest, below))


class Normalizers:
    """The lse of a task's rows."""

    def __init__(self, rows: Rows) -> None:
        self.rows, self._lse, real = rows, Lse(rows.context), rows.context.real
        self.peak, self.rest = (ir.allocate(x, rows.shape, real) for x in ("peak", "rest"))

    def load(self, s: Expr, i: Expr) -> Expr:
        """Returns whether the row counts."""
        offset = let("offset", self.rows.offset(self._lse.rest, s, i))
        counts = self._lse.counts(offset, s * self.rows.strip + i < self.rows.task.rows)
        peak, rest = self._lse.parts(offset, counts)
        assign(self.peak[s, i], peak)
        assign(self.rest[s, i], rest)
        return counts

    def probabilities(self, step: Step) -> Buffer:
        logits, s = step.logits(), step.s
        with ir.each("key", step.padded) as j, ir.row(step.strip) as i:
            bounded = Lse.bounded(logits[i, j], self.peak[s, i], self.rest[s, i])
            assign(logits[i, j], softmax.weight(bounded, self.rest[s, i]))
        return logits


def probabilities(spec: KernelSpec, tiling: Tiling) -> tirx.PrimFunc:
    """Writes the visible steps into `out`, which starts as zeros."""

    def body(args: ir.Arguments) -> None:
        blocks = RowBlocks.for_threads(Context(spec, args), tiling, tiling.strips)
        with each_block(blocks, tiling, blocks.count) as rows:
            products, normalizers = RealProducts(rows), Normalizers(rows)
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
    rows, out = step.rows, step.context.out
    with ir.each("row", rows.real_rows(step.s)) as i:
        start = rows.offset(out, step.s, i) + step.first
        out.store_row(start, step.count, lambda j: p[i, j])
