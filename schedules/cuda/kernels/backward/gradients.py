"""Turns a tile's two products into its probabilities and the gradients of its scores."""

from __future__ import annotations

from contextlib import nullcontext

from tvm import tirx

from tvm_attn.kernels.flex.derivatives import backpropagate
from tvm_attn.kernels.flex.mods import Known
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels.backward.records import DELTA, LOG2_SUM, ROW_MAX, Read
from tvm_attn.schedules.cuda.kernels.fragments import LOG2_E, Fragment, exp2
from tvm_attn.schedules.cuda.kernels.pairs import Entries, Pairs, StagedMask
from tvm_attn.schedules.cuda.threads import either
from tvm_attn.spec import FLOAT_KINDS


class TilePairs:
    """The pairs that a thread holds of one tile, and their rows' records.

    `is_cut` is for the band and the tensors' ends, and `is_altered` is what a survey has found.
    With `adds`, this also adds to the gradients of the mask and of the score mod's tensors.
    """

    def __init__(
        self,
        pairs: Pairs,
        at: Entries,
        record: Read,
        is_cut: Expr,
        has_unusual_row: Expr,
        is_altered: Expr | None,
        adds: bool = False,
    ) -> None:
        self.pairs = pairs
        self.context = context = pairs.context
        self.at = at
        self.record = record
        self.is_cut = let("is_cut", tirx.any(is_cut, is_altered) if context.blocks else is_cut)
        self.adds = adds
        self._scores: Fragment | None = None
        self._is_rare = tirx.any(self.is_cut, has_unusual_row)
        if mask := context.mask:
            # Beside a block mask, the survey knows nothing of a tensor.
            is_masked = tirx.const(True, "bool") if context.blocks else is_altered
            self._is_rare = tirx.any(self._is_rare, is_masked)

            def entry(r: Expr, c: Expr) -> Expr:
                return mask.entry(pairs.sequence, *at.pair(r, c))

            self.at = at._replace(mask=StagedMask(is_masked, lambda: nullcontext(entry)))

    def weigh(self, p: Fragment) -> None:
        """Turns q.k into probabilities, before dropout."""
        context = self.context
        if context.score_mod or context.spec.softcap:
            self._scores = Fragment("scores", p.rows, p.columns)
            self._weigh_logits(p)
            return
        with either(self._is_rare) as (rare, common):
            with rare:
                self._weigh_logits(p)
            with common:
                factor = let("factor", context.score.logit(tirx.const(LOG2_E, "float32")))
                with p.each() as place:
                    assign(p[place], exp2(p[place] * factor - self.record(LOG2_SUM, *place)))

    def differentiate(self, p: Fragment, ds: Fragment | None) -> None:
        """Applies dropout to `p`, and turns dout.v in `ds` into the scores' gradients."""
        context, pairs = self.context, self.pairs
        known = context.score_mod and context.score_mod.given(b=pairs.batch)
        dmask = Operand(context.args, "dmask", [context.real])
        with p.each() as place:
            pair = self.at.pair(*place)
            weight = let("weight", p[place])
            kept = pairs.kept(pair) if context.spec.dropout else like(weight, 1)
            assign(p[place], weight * kept)
            if not ds:
                return
            counts = tirx.Not(weight.equal(like(weight, 0)))
            if context.mask or context.mask_mod or context.score_mod:  # A hidden NaN stops here.
                assign(ds[place], tirx.Select(counts, ds[place], like(weight, 0)))
            assign(ds[place], weight * (kept * ds[place] - self.record(DELTA, *place)))
            adds = self.adds and counts
            if self.adds and context.mask:
                with ir.when(tirx.all(dmask.given, adds)):
                    ir.add_to(dmask.data[dmask.offset(pairs.batch, *pair)], ds[place])
            if not self._scores:
                return
            if known:
                given = pairs.given(known, pair, score=self._scores[place])
                assign(ds[place], _through_mod(context.args, given, let("ds", ds[place]), adds))
            assign(ds[place], context.score.chain(ds[place], self._scores[place]))

    def _weigh_logits(self, p: Fragment) -> None:
        """Subtracts the maximum first, which is exact for a logit of any size."""
        self.pairs.make_logits(p, self.at, self.is_cut, self._scores)
        with p.each() as place:
            below = p[place] - self.record(ROW_MAX, *place)
            power = let("power", below * like(below, LOG2_E) - self.record(LOG2_SUM, *place))
            # An lse that has lost its sum to rounding, or is another schedule's, may fall short.
            zero = like(power, 0)
            assign(p[place], exp2(tirx.Select(power > zero, zero, power)))


def _through_mod(args: ir.Arguments, known: Known, gradient: Expr, adds: Expr) -> Expr:
    """Returns the gradient of the score that the mod was given, and adds to its tables' ones."""
    program = known.mod.program
    found = backpropagate(known, gradient)
    zero = like(gradient, 0)
    addresses = ir.memory(args.table_gradients, "int64")
    for m, n in enumerate(n for n, x in enumerate(program) if x.op == "load"):
        if adds is not False and n in found and program[n].kind in FLOAT_KINDS:
            address, term = let("address", addresses[ir.index(m)]), let("term", found[n])
            with ir.when(tirx.all(adds, address != 0, tirx.Not(term.equal(zero)))):
                ir.add_to(ir.memory_at(address, known.mod.real)[known.values[n].place], term)
    return next((x for n, x in found.items() if program[n].op == "score"), zero)
