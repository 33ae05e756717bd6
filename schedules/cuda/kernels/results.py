"""The end of a forward walk: the sink, the lse and the output of a thread's rows."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Softmax
from tvm_attn.schedules.cuda.threads import LANE, unrolled


class Results:
    """Closes a thread's rows. Only `store` reads the weighted values."""

    def __init__(self, own: OwnRows, sums: Softmax) -> None:
        self.own = own
        self.weighted = sums.weighted
        self._starts = [own.offset(own.rows.context.out, r) for r in range(own.count)]
        self._normalizers = [close_row(own, sums, r) for r in range(own.count)]

    def store(self) -> None:
        context = self.own.rows.context
        for r, (start, normalizer) in enumerate(zip(self._starts, self._normalizers, strict=True)):
            with unrolled(self.weighted.columns) as c:
                assign(self.weighted[r, c], self.weighted[r, c] * normalizer)
            self.weighted.store_wide(r, context.out, start, context.spec.dtype, self.own.exists(r))


def close_row(own: OwnRows, sums: Softmax, r: Expr, stores_lse: Expr | None = None) -> Expr:
    """Adds any sink and stores the lse. It returns the factor for the row's weighted values.

    A row's first lane stores the lse. Where warps share a row, `stores_lse` has to pick the thread.
    """
    context = own.rows.context
    state = sums.state(r)
    factor = sums.factor[r]
    assign(factor, 1)
    with ir.when(context.sinks.given):
        sink = let("sink", context.sinks.read(own.head[r], dtype=context.real))
        state.absorb_sink(sink, factor)
    conditions = [own.exists(r), (LANE & 3).equal(0)] if stores_lse is None else [stores_lse]
    with ir.when(tirx.all(context.lse.given, *conditions)):
        state.store_lse(context.args, own.offset(context.lse, r))
    return let("normalizer", state.normalizer(factor))
