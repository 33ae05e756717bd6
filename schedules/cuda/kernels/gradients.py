"""Turns a tile's two products into its probabilities and the gradients of its scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_attn.kernels.backward.probabilities import Lse
from tvm_attn.kernels.flex.derivatives import backpropagate
from tvm_attn.kernels.flex.mods import Known
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels.fragments import Fragment, exp
from tvm_attn.schedules.cuda.kernels.pairs import Entries, Pairs
from tvm_attn.spec import FLOAT_KINDS

# For an entry (r, c), a record gives its row's maximum, the log of its sum, and its delta.
Record = Callable[[Expr, Expr], Sequence[Expr]]


def differentiate(
    pairs: Pairs,
    p: Fragment,
    ds: Fragment,
    at: Entries,
    is_cut: Expr,
    record: Record,
    adds: bool = False,
) -> None:
    """Turns q.k in `p` into probabilities, and dout.v in `ds` into the scores' gradients.

    With `adds`, it also adds to the gradients of the mask and of the score mod's tensors.
    """
    context = pairs.context
    scores = Fragment("scores", p.rows, p.columns)
    pairs.make_logits(p, at, is_cut, scores if context.score_mod or context.spec.softcap else None)
    known = context.score_mod and context.score_mod.given(b=pairs.batch)
    dmask = Operand(context.args, "dmask", [context.real])
    with p.each() as place:
        row_max, log_sum, delta = record(*place)
        pair = at.pair(*place)
        weight = exp(Lse.bounded(p[place], row_max, log_sum) - log_sum)
        kept = pairs.kept(pair) if context.spec.dropout else like(weight, 1)
        assign(p[place], weight * kept)
        assign(ds[place], weight * (kept * ds[place] - delta))
        counts = tirx.Not(weight.equal(like(weight, 0)))
        if adds and context.mask:
            with ir.when(tirx.all(dmask.given, counts)):
                ir.add_to(dmask.data[dmask.offset(pairs.batch, *pair)], ds[place])
        if known:
            given = pairs.given(known, pair, score=scores[place])
            assign(
                ds[place], _through_mod(context.args, given, let("ds", ds[place]), adds and counts)
            )
        assign(ds[place], context.score.chain(ds[place], scores[place]))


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
