"""The online softmax. A row keeps its largest logit, its sum of weights and its weighted values.

Logits stay in natural units and the maximum is subtracted before anything is multiplied. That
keeps the lowest float from overflowing, and leaves no residue between equal, huge logits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.functions import flushed_exp
from tvm_attn.kernels.tir.ir import Expr
from tvm_attn.kernels.tir.operands import Operand


def weight(logit: Expr, row_max: Expr, is_short: bool = False) -> Expr:
    """Returns a logit's weight. For an older maximum, that is the factor of the older sums."""
    return flushed_exp(logit - row_max, is_short)


def merge(old: Expr, factor: Expr, new: Expr) -> Expr:
    return old * factor + new


@dataclass(frozen=True)
class RowState:
    """A row's `row_max` and `row_sum` are elements of buffers, which these methods update."""

    row_max: Expr
    row_sum: Expr

    def clear(self) -> None:
        # The maximum is finite, so that a row that has seen nothing never computes -inf - -inf.
        ir.assign(self.row_max, tirx.min_value(ir.dtype_of(self.row_max)))
        ir.assign(self.row_sum, 0)

    def absorb(
        self,
        new_max: Expr,
        new_sum: Expr,
        factor: Expr,
        exp: Callable[[Expr], Expr] = flushed_exp,
    ) -> None:
        """Take in weights that are relative to `new_max`. `factor` gets the older sums' scale."""
        ir.assign(factor, exp(self.row_max - new_max))
        ir.assign(self.row_sum, merge(self.row_sum, factor, new_sum))
        ir.assign(self.row_max, new_max)

    def absorb_sink(self, sink: Expr, factor: Expr) -> None:
        """A sink is a key with no value. A row that saw no key keeps a factor of 0."""
        saw_none = ir.let("saw_none", self._is_empty())
        new_max = ir.let("with_sink", tirx.max(sink, self.row_max))
        self.absorb(new_max, weight(sink, new_max), factor)
        ir.assign(factor, tirx.Select(saw_none, ir.like(factor, 0), factor))

    def normalizer(self, factor: Expr) -> Expr:
        return tirx.Select(self._is_empty(), ir.like(factor, 0), factor / self.row_sum)

    def lse(self) -> Expr:
        return self._or_nothing(self.row_max + tirx.log(self.row_sum))

    def store_lse(self, args: ir.Arguments, offset: Expr) -> None:
        """If the caller gives `peak`, the maximum goes there and the lse leaves it out. Their sum
        would lose the smaller."""
        real = ir.dtype_of(self.row_sum)
        lse = Operand(args, "lse", [real])
        peak = Operand(args, "peak", [real])
        ir.assign(lse.data[offset], self.lse())
        with ir.when(peak.given):
            ir.assign(peak.data[offset], self.row_max)
            ir.assign(lse.data[offset], self._or_nothing(tirx.log(self.row_sum)))

    def _or_nothing(self, logarithm: Expr) -> Expr:
        return tirx.Select(self._is_empty(), ir.like(logarithm, -math.inf), logarithm)

    def _is_empty(self) -> Expr:
        return self.row_sum.equal(ir.like(self.row_sum, 0))


class Accumulator:
    """It holds `row_max`, `row_sum` and the weighted values of a task, by strip and row."""

    def __init__(self, shape: tuple[int, int], width: int, real: str, dtype: str = "") -> None:
        self.strip = shape[1]
        self.width = width
        self.row_max = ir.allocate("row_max", shape, real)
        self.row_sum = ir.allocate("row_sum", shape, real)
        self.weighted = ir.allocate("weighted", (*shape, width), dtype or real)

    def state(self, s: Expr, i: Expr) -> RowState:
        return RowState(self.row_max[s, i], self.row_sum[s, i])

    def clear(self, s: Expr) -> None:
        with ir.block("clear_state", self.strip) as (i,):
            self.state(s, i).clear()
        with ir.block("clear_weighted", self.strip, self.width) as (i, d):
            ir.assign(self.weighted[s, i, d], 0)


def output(weighted: Expr, normalizer: Expr) -> Expr:
    """A row with no weight is 0, whatever its weighted values hold."""
    zero = ir.like(weighted, 0)
    return tirx.Select(normalizer.equal(zero), zero, weighted * normalizer)
