"""The online softmax between two products on tensor cores, with few instructions for each pair.

A row's maximum moves only when a logit passes it by far, so most tiles rescale nothing. One
multiply-add scales a product and subtracts the maximum. Each row decides by its own logits, so its
bits do not depend on its neighbours.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.schedules.cuda.kernels.arithmetic import fma
from tvm_attn.schedules.cuda.kernels.fragments import LOG2_E, Fragment, exp2
from tvm_attn.schedules.cuda.kernels.rows import Softmax
from tvm_attn.schedules.cuda.threads import (
    across_lanes,
    in_any_lane,
    registers,
    result_of,
    unrolled,
)

_HEADROOM = 8  # A weight may grow to 2 to this power.
# Rounding a scaled maximum leaves a residue in each exponent, below 2^-17 up to this maximum. A
# larger one is subtracted before the scaling.
_HUGE = 256
_MOST_SCALE = 2.0**60


class LazySoftmax(Softmax):
    """Until `gather`, logits and maxima may still lack the call's scale: see `takes_products`."""

    def __init__(self, context: Context, weighted: Fragment) -> None:
        super().__init__(weighted)
        spec = context.spec
        only_hides = not context.mask or spec.mask == "bool"
        self.takes_products = only_hides and not (spec.softcap or spec.score_mod)
        self._scale = context.score.scale
        # Other scales would not keep the order of the products, or the -inf of a hidden one.
        self._is_ordinary = let(
            "is_ordinary", tirx.all(self._scale > 1 / _MOST_SCALE, self._scale < _MOST_SCALE)
        )
        one = like(self._scale, 1)
        self._unit = let(
            "unit", tirx.Select(self._is_ordinary, self._scale, one) if self.takes_products else one
        )
        self._to_exponent = let("to_exponent", self._unit * like(one, LOG2_E))
        # Dropout multiplies the weights further, which could then overflow float16.
        self._headroom = like(one, 0 if spec.dropout else _HEADROOM)
        self._offset = registers("offset", "float32", weighted.rows)
        self._has_moved = ir.variable("has_moved", "bool")

    def scale_if_odd(self, products: Fragment) -> None:
        """Applies a scale that cannot wait for the exponentials, such as 0 or a negative one."""
        with ir.when(tirx.Not(self._is_ordinary)), products.each() as place:
            assign(products[place], products[place] * self._scale)

    def weigh(self, logits: Fragment) -> None:
        largest = registers("largest", "float32", logits.rows)
        with unrolled(logits.rows) as r:
            assign(self._offset[r], self._offset_of(self.row_max[r]))
            assign(largest[r], logits[r, 0])
            with unrolled(logits.columns) as c:
                assign(largest[r], tirx.max(largest[r], logits[r, c]))
        moves = [self._moves(r, largest[r]) for r in range(logits.rows)]
        assign(self._has_moved, in_any_lane(tirx.any(*moves)))
        with ir.when(self._has_moved), unrolled(logits.rows) as r:
            self._move(logits, r, across_lanes(largest[r], self.lanes, tirx.max))
        with logits.each() as (r, c):
            assign(logits[r, c], exp2(self._exponent(r, logits[r, c])))
            assign(self.row_sum[r], self.row_sum[r] + logits[r, c])

    def rescale(self) -> None:
        with ir.when(self._has_moved):
            super().rescale()

    def gather(self) -> None:
        super().gather()
        with unrolled(self.weighted.rows) as r:
            row_max = self.row_max[r]
            is_unset = row_max.equal(tirx.min_value("float32"))
            assign(row_max, tirx.Select(is_unset, row_max, row_max * self._unit))

    def _move(self, logits: Fragment, r: Expr, largest: Expr) -> None:
        old = let("old_max", self.row_max[r])
        new = let("new_max", tirx.Select(self._moves(r, largest), tirx.max(old, largest), old))
        assign(self.factor[r], exp2((old - new) * self._to_exponent))
        assign(self.row_sum[r], _product(self.row_sum[r], self.factor[r]))
        assign(self.row_max[r], new)
        assign(self._offset[r], self._offset_of(new))
        with ir.when(self._is_huge(r)):
            assign(self._offset[r], 0)
            with unrolled(logits.columns) as c:
                assign(logits[r, c], logits[r, c] - new)

    def _moves(self, r: Expr, logit: Expr) -> Expr:
        passes = self._exponent(r, logit) > self._headroom
        return let("moves", tirx.any(passes, self._is_huge(r)))

    def _is_huge(self, r: Expr) -> Expr:
        return tirx.abs(self._offset[r]) > _HUGE

    def _offset_of(self, row_max: Expr) -> Expr:
        return row_max * -self._to_exponent

    def _exponent(self, r: Expr, logit: Expr) -> Expr:
        return fma(logit, self._to_exponent, self._offset[r])


def _product(a: Expr, b: Expr) -> Expr:
    """Multiplies with a rounding of its own, which no later sum is fused with."""
    return result_of("mul.rn.f32", "float32", a, b)
