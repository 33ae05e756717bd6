"""The online softmax of one step, which turns its logits into weights.

Plainly, a step finds each row's largest logit and then weighs all of them. Where the products have
a unit of their own, `row_max` moves only when a logit passes it by far. A step can then guess that
it stays, and weigh each group of keys in q.k's epilogue, beside the next group's product. If the
guess fails for any row, the step weighs its logits again. That gives the other rows the same bits.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.softmax import Accumulator
from tvm_attn.kernels.prefill.step import Step
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Entry, Expr, assign, block, let

_HEADROOM = 5.5  # A logit may pass `row_max` by so much, which keeps every weight below 256.


class OnlineSoftmax:
    """This computes a step's `logits`, stores their weights, and updates the rows' state.

    `factor` then holds what the rows' older sums have to be multiplied by.
    """

    def __init__(self, step: Step, accumulator: Accumulator, weight: Entry) -> None:
        self._step = step
        self._accumulator = accumulator
        self._weight = weight
        shape = (step.strip,)
        real = step.context.real
        self._new_max = ir.allocate("new_max", shape, real, "local")
        self._new_sum = ir.allocate("new_sum", shape, real, "local")
        # Were this local, TVM would shrink it to one lane in a kernel that does not read it again.
        self.factor = ir.allocate("factor", shape, real)
        self._is_lazy = step.tiling.weighs_early and not step.context.score_mod
        if self._is_lazy:
            self.logits, is_weighed = self._weigh_early()
            with ir.when(tirx.Not(is_weighed)):
                self._weigh()
        else:
            self.logits = step.logits()
            self._weigh()
        with ir.stage("state"), block("absorb", step.strip) as (i,):
            state = accumulator.state(step.s, i)
            state.absorb(self._new_max[i], self._new_sum[i], self.factor[i])

    def _weigh_early(self) -> tuple[Buffer, Expr]:
        """Returns the logits, and whether their weights are done."""
        step = self._step
        group = step.tiling.key_group
        largest = ir.allocate("largest", (step.strip,), step.context.real)
        has_max = self._old_max(0) > tirx.min_value(step.context.real)
        is_whole = ir.remainder(step.count, group).equal(0)
        guesses = let("guesses", tirx.all(has_max, is_whole, tirx.Not(step.may_hide)))
        with ir.row(step.strip) as i:
            assign(largest[i], self._old_max(i))
            assign(self._new_max[i], self._old_max(i))
            assign(self._new_sum[i], 0)

        def weigh_group(logits: Buffer, first: Expr) -> None:
            with ir.when(guesses), ir.loop("key", group) as n, ir.row(step.strip) as i:
                logit = let("logit", logits[i, first + n])
                assign(largest[i], tirx.max(largest[i], logit))
                weight = ir.opaque("weight", self._weight_of(logit, self._new_max[i]))
                assign(self._weight(i, first + n), weight)
                assign(self._new_sum[i], self._new_sum[i] + weight)

        logits = step.logits(weigh_group)
        moves = ir.summed(step.strip, "int32", lambda i: self._moves(i, largest[i]).astype("int32"))
        return logits, tirx.all(guesses, moves.equal(0))

    def _weigh(self) -> None:
        logits = self.logits
        new_max = self._new_max
        new_sum = self._new_sum
        strip = self._step.strip
        keys = self._step.padded
        with ir.stage("maximum"), block("max", strip, keys, reduces=True) as (i, j):
            ir.reduce_into(new_max[i], self._old_max(i), tirx.max(new_max[i], logits[i, j]))
        if self._is_lazy:
            with ir.row(strip) as i:
                moves = self._moves(i, new_max[i])
                assign(new_max[i], tirx.Select(moves, new_max[i], self._old_max(i)))
        with ir.stage("softmax"):
            with block("exp", strip, keys) as (i, j):
                assign(self._weight(i, j), self._weight_of(logits[i, j], new_max[i]))
            with block("sum", strip, keys, reduces=True) as (i, j):
                ir.reduce_into(new_sum[i], 0, new_sum[i] + self._weight(i, j))

    def _old_max(self, i: Expr) -> Expr:
        return self._accumulator.row_max[self._step.s, ir.index(i)]

    def _moves(self, i: Expr, largest: Expr) -> Expr:
        return largest - self._old_max(i) > ir.like(largest, _HEADROOM)

    def _weight_of(self, logit: Expr, row_max: Expr) -> Expr:
        return softmax.weight(logit, row_max, self._step.context.has_short_results)
