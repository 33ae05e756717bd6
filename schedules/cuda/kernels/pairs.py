"""The call's scores, masks and mods, over the pairs of a row and a key that one thread holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.dropout import Draws
from tvm_attn.kernels.common.tokens import Sequence
from tvm_attn.kernels.flex.mods import Known, is_poison, poison
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.parameters import FAULTED
from tvm_attn.schedules.cuda.kernels.fragments import Fragment
from tvm_attn.schedules.cuda.threads import pipelined, registers, unrolled, wide

_COLUMNS_IN_FLIGHT = 2
Span = tuple[Expr, Expr]  # a start and a stop


class Pair(NamedTuple):
    """A query and a key. A pair past the end has the indices of one that exists."""

    head: Expr
    query: Expr
    key: Expr


class Entries(NamedTuple):
    """Says which pair each entry (r, c) of a fragment stands for.

    Entry c lies in the tile's column `first + offset(c)`.
    """

    pair: Callable[[Expr, Expr], Pair]
    seen: Callable[[Expr], Span]  # the columns that exist and lie in the band, for each row
    first: Expr
    offset: Callable[[Expr], Expr]


class Pairs:
    """The pairs of one KV head of one sequence. Its query heads are interleaved along the rows."""

    def __init__(self, context: Context, sequence: Sequence, kv_head: Expr) -> None:
        self.context = context
        self.sequence = sequence
        self.kv_head = kv_head
        self.batch = sequence.batch
        self.band = sequence.band

    def head_and_query(self, row: Expr) -> tuple[Expr, Expr]:
        return self.context.head_and_query(self.kv_head, row)

    def queries(self, rows: Span) -> tuple[Expr, Expr]:
        """Returns the first and the last query of these rows."""
        first, last = (
            let("query", ir.quotient(x, self.context.group)) for x in (rows[0], rows[1] - 1)
        )
        return first, last

    def shows(self, queries: tuple[Expr, Expr], keys: Span) -> Expr:
        """Whether the block mask shows any of these pairs."""
        low, high, _ = self._survey(queries, keys)
        return low < high

    def is_cut(self, queries: tuple[Expr, Expr], keys: Span) -> Expr:
        """Whether the band or a mask mod may hide any of these pairs."""
        band, context = self.band, self.context
        reasons = [keys[0] < band.start(queries[1]), keys[1] > band.stop(queries[0])]
        if context.blocks:
            low, high, hides = self._survey(queries, (keys[0], tirx.min(keys[1], band.keys)))
            reasons += [hides, low > keys[0], high < keys[1]]
        return tirx.any(*reasons, bool(context.mask_mod and not context.blocks))

    def _survey(self, queries: tuple[Expr, Expr], keys: Span) -> tuple[Expr, Expr, Expr]:
        context = self.context
        blocks = self.context.blocks
        assert blocks
        first, last = (let("block", blocks.of_query(x)) for x in queries)
        heads = let(
            "heads", tirx.Select(blocks.states.strides[1].equal(0), ir.index(1), context.group)
        )

        def row(n: Expr) -> Expr:
            later = let("later", ir.narrow_quotient(n, heads))
            head = self.kv_head * context.group + n - later * heads
            return blocks.states.offset(self.batch, head, first + later)

        return blocks.survey(row, (last - first + 1) * heads, *keys)

    def make_logits(
        self, x: Fragment, at: Entries, is_cut: Expr, scores: Fragment | None = None
    ) -> None:
        """Turns the products in `x` into logits, with -inf for a hidden pair.

        If `scores` is given, it keeps what the score mod was called with.
        """
        context, b = self.context, self.batch
        with x.each() as place:
            assign(x[place], context.score.logit(x[place]))
            if scores:
                assign(scores[place], x[place])
        if context.score_mod:
            known = context.score_mod.given(b=b)
            with _each(x, at) as (logit, pair):
                assign(logit, self.given(known, pair, score=logit).logit())
        if context.mask_mod:
            with ir.when(is_cut):
                self._apply_mask_mod(x, at, context.mask_mod.given(b=b))
        if context.mask:
            with _each(x, at) as (logit, pair):
                bias = let("bias", context.mask.bias(context.mask.entry(self.sequence, *pair)))
                if self._can_fault():  # A GPU's sum does not keep the mark of a NaN.
                    keeps = tirx.all(is_poison(logit), bias > like(bias, -math.inf))
                    assign(logit, tirx.Select(keeps, logit, context.mask.apply(logit, bias)))
                else:
                    assign(logit, context.mask.apply(logit, bias))
        with ir.when(is_cut), unrolled(x.rows) as r:
            # This compares in 32 bits and against constants, which takes few registers.
            low, high = (
                let("edge", ir.clamp(n, 0, 2**30).astype("int32") - at.first) for n in at.seen(r)
            )
            with unrolled(x.columns) as c:
                is_seen = tirx.all(at.offset(c) >= low, at.offset(c) < high)
                assign(x[r, c], tirx.Select(is_seen, x[r, c], like(x[r, c], -math.inf)))
        if self._can_fault():
            found = ir.variable("poisoned", "int32")
            assign(found, 0)
            with x.each() as place:
                assign(found, found | is_poison(x[place]).astype("int32"))
            context.status.refuse(found != 0, FAULTED)

    def given(self, known: Known, pair: Pair, **score: Expr) -> Known:
        i = self.context.query_position(self.sequence, pair.query)
        j = self.context.key_position(self.sequence, pair.key)
        return known.given(h=pair.head, i=i, j=j, **score)

    def kept(self, pair: Pair) -> Expr:
        """Returns dropout's factor for a pair."""
        draws = Draws(self.context.args, self.context.real)
        return draws.factor(
            draws.column(pair.key), *draws.row_keys(self.batch, pair.head, pair.query)
        )

    def _apply_mask_mod(self, x: Fragment, at: Entries, known: Known) -> None:
        """Collects a bit for each entry first, in a loop, since unrolling it would spill."""
        blocks = self.context.blocks
        hidden, faulty = (registers(name, "int64", x.rows) for name in ("hidden", "faulty"))
        with unrolled(x.rows) as r:
            assign(hidden[r], 0)
            assign(faulty[r], 0)
        with pipelined(ir.index(x.columns), _COLUMNS_IN_FLIGHT) as c, unrolled(x.rows) as r:
            pair = at.pair(r, c.astype("int32"))
            bias = self.given(known, pair).bias()
            if blocks:
                row = blocks.row(self.batch, pair.head, pair.query)
                state = let("state", blocks.state(row, blocks.of_key(pair.key)))
                bias = blocks.bias(state, bias)
            bias = let("bias", bias)
            assign(hidden[r], hidden[r] | wide(bias < like(bias, 0)) << c)
            assign(faulty[r], faulty[r] | wide(is_poison(bias)) << c)
        with x.each() as (r, c):
            for bits, value in ((hidden, like(x[r, c], -math.inf)), (faulty, poison("float32"))):
                assign(x[r, c], tirx.Select((bits[r] >> wide(c) & 1).equal(0), x[r, c], value))

    def _can_fault(self) -> bool:
        return any(mod and mod.can_fault for mod in (self.context.score_mod, self.context.mask_mod))


@contextmanager
def _each(x: Fragment, at: Entries) -> Iterator[tuple[Expr, Pair]]:
    with x.each() as place:
        yield x[place], at.pair(*place)
