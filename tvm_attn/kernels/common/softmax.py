"""The running softmax: a row's largest logit, its sum of weights and its weighted values.

Logits stay in natural units and the maximum is subtracted before anything is multiplied. That
keeps the lowest float from overflowing, and leaves no residue between equal, huge logits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.functions import exp_nonpositive
from tvm_attn.kernels.tir.ir import Expr
from tvm_attn.kernels.tir.operands import Operand


def weight(logit: Expr, maximum: Expr) -> Expr:
    """A logit's weight. Given an older maximum, the factor that brings its sums up to date."""
    return exp_nonpositive(logit - maximum)


def merge(old: Expr, factor: Expr, new: Expr) -> Expr:
    return old * factor + new


@dataclass(frozen=True)
class RowState:
    """One row's maximum and sum, as buffer elements."""

    maximum: Expr
    total: Expr

    def clear(self) -> None:
        # Finite, so that a row that has seen nothing yet never computes -inf - -inf.
        ir.assign(self.maximum, tirx.min_value(ir.dtype_of(self.maximum)))
        ir.assign(self.total, 0)

    def absorb(
        self,
        maximum: Expr,
        total: Expr,
        factor: Expr,
        exp: Callable[[Expr], Expr] = exp_nonpositive,
    ) -> None:
        """Take in weights relative to `maximum`. `factor` gets the scale of the older sums."""
        ir.assign(factor, exp(self.maximum - maximum))
        ir.assign(self.total, merge(self.total, factor, total))
        ir.assign(self.maximum, maximum)

    def absorb_sink(self, sink: Expr, factor: Expr) -> None:
        """A sink is a key with no value. A row that saw no key keeps a factor of 0."""
        saw_none = ir.let("saw_none", self._is_empty())
        maximum = ir.let("with_sink", tirx.max(sink, self.maximum))
        self.absorb(maximum, weight(sink, maximum), factor)
        ir.assign(factor, tirx.Select(saw_none, ir.like(factor, 0), factor))

    def normalizer(self, factor: Expr) -> Expr:
        return tirx.Select(self._is_empty(), ir.like(factor, 0), factor / self.total)

    def lse(self) -> Expr:
        return self._or_nothing(self.maximum + tirx.log(self.total))

    def store_lse(self, args: ir.Arguments, offset: Expr) -> None:
        """In two parts if the caller wants `peak`: their sum would lose the smaller."""
        real = ir.dtype_of(self.total)
        lse = Operand(args, "lse", [real]).data[offset]
        ir.assign(lse, self.lse())
        peak = Operand(args, "peak", [real])
        with ir.when(peak.given):
            ir.assign(peak.data[offset], self.maximum)
            ir.assign(lse, self._or_nothing(tirx.log(self.total)))

    def _or_nothing(self, logarithm: Expr) -> Expr:
        return tirx.Select(self._is_empty(), ir.like(logarithm, -math.inf), logarithm)

    def _is_empty(self) -> Expr:
        return self.total.equal(ir.like(self.total, 0))


def output(weighted: Expr, normalizer: Expr) -> Expr:
    """A row with no weight is 0, even if a hidden NaN value reached its sum."""
    zero = ir.like(weighted, 0)
    return tirx.Select(normalizer.equal(zero), zero, weighted * normalizer)
