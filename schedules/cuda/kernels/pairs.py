"""The call's scores, masks and mods, over the pairs of a row and a key that one thread holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.masks import BoolMask, Mask
from tvm_attn.kernels.common.scores import Softcapped
from tvm_attn.kernels.common.tokens import Sequence
from tvm_attn.kernels.flex.blocks import Blocks
from tvm_attn.kernels.flex.mods import Known, is_poison, poison
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.parameters import FAULTED, HIDES, SHOWS
from tvm_attn.schedules.cuda.kernels import arithmetic
from tvm_attn.schedules.cuda.kernels.fragments import Fragment
from tvm_attn.schedules.cuda.threads import either, pipelined, registers, unrolled

_COLUMNS_IN_FLIGHT = 4
_ZERO = tirx.const(0, "int32")
Span = tuple[Expr, Expr]  # a start and a stop


class Pair(NamedTuple):
    """A query and a key. A pair past the end has the indices of one that exists."""

    head: Expr
    query: Expr
    key: Expr


class StagedMask(NamedTuple):
    """A tile's part of the mask. If it `is_needed`, `reading` gives the entry for each (r, c)."""

    is_needed: Expr
    reading: Callable[[], AbstractContextManager[ir.Entry]]


class Entries(NamedTuple):
    """Says which pair each entry (r, c) of a fragment stands for.

    Entry c lies in the tile's column `first + offset(c)`.
    """

    pair: Callable[[Expr, Expr], Pair]
    seen: Callable[[Expr], Span]  # the columns that exist and lie in the band, for each row
    first: Expr
    offset: Callable[[Expr], Expr]
    mask: StagedMask | None = None  # Without it, each entry is loaded from the tensor.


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

    def head_and_query_from(self, first_query: Expr, row: Expr) -> tuple[Expr, Expr]:
        """Counts from a query shortly before, so that the division fits 32 bits and is no call."""
        group = self.context.group
        query = let("query", first_query + ir.narrow_quotient(row - first_query * group, group))
        return let("head", (self.kv_head - query) * group + row), query

    def queries(self, rows: Span) -> tuple[Expr, Expr]:
        """Returns the first and the last query of these rows."""
        first, last = (
            let("query", ir.quotient(x, self.context.group)) for x in (rows[0], rows[1] - 1)
        )
        return first, last

    def shows(self, queries: tuple[Expr, Expr], keys: Span) -> Expr:
        """Whether the block mask shows any of these pairs."""
        return self.in_blocks(queries, keys)[0]

    def is_cut(self, queries: tuple[Expr, Expr], keys: Span) -> Expr:
        """Whether the band or a mask mod may hide any of these pairs."""
        by_mod = bool(self.context.mask_mod)
        if self.context.blocks:
            _, by_mod = self.in_blocks(queries, (keys[0], tirx.min(keys[1], self.band.keys)))
        return tirx.any(self.leaves_band(queries, keys), by_mod)

    def leaves_band(self, queries: tuple[Expr, Expr], keys: Span) -> Expr:
        band = self.band
        return tirx.any(keys[0] < band.start(queries[1]), keys[1] > band.stop(queries[0]))

    def in_blocks(self, queries: tuple[Expr, Expr], keys: Span) -> tuple[Expr, Expr]:
        """Whether the block mask shows any of these pairs, and whether it may hide any."""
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

        low, high, hides = blocks.survey(row, (last - first + 1) * heads, *keys)
        return low < high, tirx.any(hides, low > keys[0], high < keys[1])

    def make_logits(
        self, x: Fragment, at: Entries, is_cut: Expr, scores: Fragment | None = None
    ) -> None:
        """Turns the products in `x` into logits, with -inf for a hidden pair.

        If `scores` is given, it keeps what the score mod was called with.
        """
        with x.each() as place:
            assign(x[place], self._logit(x[place]))
            if scores:
                assign(scores[place], x[place])
        self.modify(x, at, is_cut)

    def modify(self, x: Fragment, at: Entries, is_cut: Expr) -> None:
        """Applies the mods, the mask and the band to the scores in `x`."""
        context, b = self.context, self.batch
        has_faults = ir.variable("has_faults", "int32")
        assign(has_faults, 0)
        if context.score_mod:
            known = context.score_mod.given(b=b)
            with _each(x, at) as (logit, pair):
                given = self.given(known, pair, score=logit)
                assign(logit, given.logit())
                if (fault := given.result.fault) is not None:
                    assign(has_faults, has_faults | fault.astype("int32"))
        if context.mask_mod:
            with ir.when(is_cut):
                self._apply_mask_mod(x, at, context.mask_mod.given(b=b), has_faults)
        if context.mask:
            self._apply_mask(x, at, context.mask)
        with ir.when(is_cut), unrolled(x.rows) as r:
            # This compares in 32 bits and against constants, which takes few registers.
            low, high = (
                let("edge", ir.clamp(n, 0, 2**30).astype("int32") - at.first) for n in at.seen(r)
            )
            with unrolled(x.columns) as c:
                is_seen = tirx.all(at.offset(c) >= low, at.offset(c) < high)
                assign(x[r, c], tirx.Select(is_seen, x[r, c], like(x[r, c], -math.inf)))
        if self._can_fault():
            with ir.when(has_faults != 0):  # Only one in a visible pair counts.
                assign(has_faults, 0)
                with x.each() as place:
                    assign(has_faults, has_faults | is_poison(x[place]).astype("int32"))
                context.status.refuse(has_faults != 0, FAULTED)

    def given(self, known: Known, pair: Pair, **score: Expr) -> Known:
        i = self.context.query_position(self.sequence, pair.query)
        j = self.context.key_position(self.sequence, pair.key)
        if score:  # A mask mod has to round as it did when its blocks were sorted.
            known = replace(known, on_float32=arithmetic.ON_FLOAT32)
        return known.given(h=pair.head, i=i, j=j, **score)

    def kept(self, pair: Pair) -> Expr:
        """Returns dropout's factor for a pair."""
        draws = self.context.draws
        assert draws
        return draws.factor(
            draws.column(pair.key), *draws.row_keys(self.batch, pair.head, pair.query)
        )

    def _logit(self, product: Expr) -> Expr:
        score = self.context.score
        if isinstance(score, Softcapped):
            return arithmetic.tanh(product, inner=score.scale, outer=score.cap)
        return score.logit(product)

    def _apply_mask(self, x: Fragment, at: Entries, mask: Mask) -> None:
        def apply(entry: ir.Entry) -> None:
            with x.each() as place:
                logit = x[place]
                stored = let("stored", entry(*place))
                if isinstance(mask, BoolMask):
                    assign(logit, tirx.Select(mask.shows(stored), logit, like(logit, -math.inf)))
                else:
                    assign(logit, self._biased(logit, let("bias", mask.bias(stored))))

        if at.mask:
            with ir.when(at.mask.is_needed), at.mask.reading() as entry:
                apply(entry)
        else:
            apply(lambda r, c: mask.entry(self.sequence, *at.pair(r, c)))

    def _biased(self, logit: Expr, bias: Expr) -> Expr:
        # Unlike `Mask.apply`, this leaves the logit in its register, which `wgmma` writes again.
        hidden = like(bias, -math.inf)
        total = let("biased", tirx.Select(bias.equal(hidden), hidden, let("sum", logit + bias)))
        if not self._can_fault():
            return total
        # A GPU's sum does not keep the mark of a NaN.
        return tirx.Select(tirx.all(is_poison(logit), bias > hidden), logit, total)

    def _apply_mask_mod(self, x: Fragment, at: Entries, known: Known, has_faults: Expr) -> None:
        """Collects a bit for each entry first, in a loop, since unrolling it would spill."""
        hidden, faulty = _Bits("hidden", x), _Bits("faulty", x)
        with _each_in_a_loop(x, at) as (r, pair):
            result = self.given(known, pair).result
            hidden.push(r, tirx.Not(result.expr))
            faulty.push(r, tirx.const(False, "bool") if result.fault is None else result.fault)
        if self.context.blocks:
            is_partial, is_hidden = self._block_bits(x, at, self.context.blocks)
            with unrolled(x.rows) as r:  # The mod decides only in a block that it cuts through.
                assign(hidden.words[r], hidden.words[r] & is_partial[r] | is_hidden[r])
                assign(faulty.words[r], faulty.words[r] & is_partial[r])
        with x.each() as (r, c):
            assign(x[r, c], tirx.Select(hidden.has(r, c), like(x[r, c], -math.inf), x[r, c]))
        with unrolled(x.rows) as r, ir.when(faulty.words[r] != like(faulty.words[r], 0)):
            assign(has_faults, 1)
            with unrolled(x.columns) as c:
                assign(x[r, c], tirx.Select(faulty.has(r, c), poison("float32"), x[r, c]))

    def _block_bits(self, x: Fragment, at: Entries, blocks: Blocks) -> tuple[Buffer, Buffer]:
        """Returns the bits of the entries that lie in a partial block, and in a hidden one."""
        kinds = {SHOWS | HIDES: _Bits("is_partial", x), HIDES: _Bits("is_hidden", x)}

        def place(pair: Pair) -> Expr:
            row = blocks.row(self.batch, pair.head, pair.query)
            return let("place", row + blocks.of_key(pair.key))

        # Mostly all of a thread's entries lie in one block, and then its corners say so.
        first, last = at.pair(_ZERO, _ZERO), at.pair(_ZERO + x.rows - 1, _ZERO + x.columns - 1)
        ignores_heads = tirx.any(blocks.states.strides[1].equal(0), self.context.group.equal(1))
        corner = place(first)
        is_one_block = tirx.all(
            ignores_heads,
            blocks.of_query(first.query).equal(blocks.of_query(last.query)),
            blocks.of_key(first.key).equal(blocks.of_key(last.key)),
        )
        with either(is_one_block) as (at_once, one_by_one):
            with at_once:
                state = let("state", blocks.state(corner, 0))
                for kind, bits in kinds.items():
                    bits.fill(state.equal(kind))
            with one_by_one, _each_in_a_loop(x, at, in_flight=1) as (r, pair):
                state = let("state", blocks.state(place(pair), 0))
                for kind, bits in kinds.items():
                    bits.push(r, state.equal(kind))
        return kinds[SHOWS | HIDES].words, kinds[HIDES].words

    def _can_fault(self) -> bool:
        return any(mod and mod.can_fault for mod in (self.context.score_mod, self.context.mask_mod))


@contextmanager
def _each(x: Fragment, at: Entries) -> Iterator[tuple[Expr, Pair]]:
    with x.each() as place:
        yield x[place], at.pair(*place)


@contextmanager
def _each_in_a_loop(
    x: Fragment, at: Entries, in_flight: int = _COLUMNS_IN_FLIGHT
) -> Iterator[tuple[Expr, Pair]]:
    """Gives each entry's register row and pair, from the first column to the last."""
    with pipelined(ir.index(x.columns), in_flight) as c, unrolled(x.rows) as r:
        yield r, at.pair(r, c.astype("int32"))


class _Bits:
    """A bit for each entry of a fragment, in a word for each row."""

    def __init__(self, name: str, x: Fragment) -> None:
        self.x = x
        self.dtype = "uint32" if x.columns <= 32 else "uint64"
        self.words = registers(name, self.dtype, x.rows)
        self.fill(tirx.const(False, "bool"))

    def fill(self, bit: Expr) -> None:
        zero = tirx.const(0, self.dtype)
        with unrolled(self.x.rows) as r:
            assign(self.words[r], tirx.Select(bit, ~zero, zero))

    def push(self, r: Expr, bit: Expr) -> None:
        """Sets the bit of a row's next column."""
        assign(self.words[r], self.words[r] + self.words[r] + bit.astype(self.dtype))

    def has(self, r: Expr, c: Expr) -> Expr:
        one = tirx.const(1, self.dtype)
        return (self.words[r] >> (self.x.columns - 1 - c).astype(self.dtype) & one).equal(one)
