"""Writes new keys and values into a cache.

It first checks the lengths and tables that attending to them will need, so that `decode_step` fails
on those before it writes. The scales of older tokens are checked only where attention reads them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.cache import Cache
from tvm_attn.kernels.rowwise.cache_side import CacheSide, WorkRows
from tvm_attn.kernels.rowwise.claims import NOBODY, Claims
from tvm_attn.kernels.rowwise.rows import RowTiling, Token, Tokens, each_token
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand, Status
from tvm_attn.spec import INDICES


class Heads(NamedTuple):
    first: Expr
    count: Expr


class Append:
    def __init__(self, args: Arguments, real: str, checks_reads: bool = False) -> None:
        self.args = args
        self.real = real
        self.status = Status(args)
        self.cache = Cache(args, self.status, checks_reads)
        self.tokens = Tokens(args, self.status)
        self.counts = Operand(args, "counts", INDICES)
        self.slots = Operand(args, "slots", INDICES)
        self.sides = [CacheSide(args, name, real) for name in "kv"]

    def extent(self, b: Expr) -> tuple[Expr, Expr, Expr]:
        """Returns the first old token that is still needed, the first new one, and their count."""
        start = let("start", self.cache.lengths.read_or(0, b))
        count = let("count", self.counts.read_or(self.tokens.length(b), b))
        return let("needed", tirx.max(start - self.args.left, ir.index(0))), start, count

    def target(self, token: Token) -> Expr:
        """Returns a token's slot, counted through all pages, or -1 if the token is left out."""
        b = token.batch
        target = ir.variable("target")
        assign(target, self.slots.read_or(-1, token.index))
        _, start, count = self.extent(b)
        is_written = tirx.all(self.cache.is_active(b), token.position < count)
        with ir.when(tirx.all(tirx.Not(self.slots.given), is_written)):
            page, slot = self.cache.locate(b, start + token.position, start)
            assign(target, page * self.args.page_size + slot)
        return let("target", target)

    def check_places(self) -> None:
        args = self.args
        status = self.status
        with ir.when(self.slots.given), ir.each("token", args.tokens) as n:
            status.refuse_outside(self.slots.read(n), -1, args.pages * args.page_size - 1)
        with ir.when(tirx.Not(self.slots.given)), ir.each("sequence", args.batch) as b:
            with ir.when(self.cache.is_active(b)):
                needed, start, count = self.extent(b)
                status.refuse_outside(count, 0, self.tokens.length(b))
                status.refuse_outside(start, 0, args.keys - count)
                self.cache.check_tables(b, needed, start + count, start)

    def check_conflicts(self) -> None:
        """Refuse two tokens for one slot, and a write over a token that is still in use."""
        args = self.args
        cache = self.cache
        status = self.status
        has_tables = cache.has_tables
        may_conflict = let("may_conflict", tirx.any(has_tables, self.slots.given))
        claims = Claims(args, status, args.tokens)
        status.need_shared(tirx.Select(may_conflict, claims.bytes, ir.index(0)))
        with ir.when(tirx.all(may_conflict, status.is_clear)):
            claims.stake(lambda n: self.target(self.tokens.locate(n)))
        with ir.when(tirx.all(has_tables, status.is_clear)), ir.each("sequence", args.batch) as b:
            with ir.when(cache.is_active(b)):
                self.check_in_use(claims, b)

    def check_in_use(self, claims: Claims, b: Expr) -> None:
        args = self.args
        cache = self.cache
        size = self.args.page_size
        stop = let("stop", cache.lengths.read_or(0, b))
        start = let("start", tirx.max(stop - args.in_use, ir.index(0)))
        first_own = let("first_own", self.tokens.offsets.read_or(b * args.length, b))

        def check(page: Expr, slot: Expr) -> None:
            writer = claims.writer_of(page, slot)
            is_own = tirx.all(writer >= first_own, writer < first_own + self.tokens.length(b))
            may_write = tirx.all(is_own, args.attends.equal(0))
            self.status.refuse(tirx.all(writer != NOBODY, tirx.Not(may_write)))

        @contextmanager
        def written_slots(entry: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
            """Yields a page that the call writes to, and the first and count of its used slots."""
            page = let("page", cache.within(cache.page_table.read(b, entry), args.pages - 1))
            # Nothing has checked the entries of tokens that this call does not read.
            with ir.when(tirx.all(page >= 0, page < args.pages)), ir.when(claims.touches(page)):
                low = let("low", tirx.max(start - entry * size, ir.index(0)))
                yield page, low, tirx.min(stop - entry * size, size) - low

        with ir.when(cache.beam_table.given), ir.each("token", stop - start) as n:
            check(*cache.locate(b, start + n, stop))
        with ir.when(tirx.all(tirx.Not(cache.beam_table.given), start < stop)):
            first, last = (let("entry", ir.quotient(x, size)) for x in (start, stop - 1))
            with (
                ir.each("entry", last - first) as n,
                written_slots(first + n) as (page, low, count),
            ):
                with ir.loop("slot", count) as m:
                    check(page, low + m)
            # The last page is nearly always written to, so a GPU's threads share its slots.
            with written_slots(last) as (page, low, count), ir.each("slot", count) as m:
                check(page, low + m)

    @property
    def has_scales(self) -> Expr:
        return tirx.any(*(side.scales.given for side in self.sides))

    def check_new_values(self, n: Expr, heads: Heads) -> None:
        with self._token(n) as (rows, token, page, slot):
            for side in self.sides:
                with ir.when(side.scales.given), ir.loop("head", heads.count) as m:
                    side.check(rows, token, (page, heads.first + m, slot), self.status)

    def write(self, n: Expr, heads: Heads) -> None:
        with self._token(n) as (rows, token, page, slot):
            for side in self.sides:
                largest = side.largest_of_all_heads(rows, token)
                with ir.when(side.is_written), ir.loop("head", heads.count) as m:
                    side.load(rows, token, heads.first + m)
                    side.store(rows, largest, (page, heads.first + m, slot))

    @contextmanager
    def each_token(self, tiling: RowTiling) -> Iterator[tuple[Expr, Heads]]:
        args = self.args
        tokens = self.status.if_clear(args.tokens)
        with each_token(tokens, args.kv_heads, args.k_width + args.v_width, tiling) as (n, *heads):
            yield n, Heads(*heads)

    @contextmanager
    def _token(self, n: Expr) -> Iterator[tuple[WorkRows, Token, Expr, Expr]]:
        """If token n is written, this yields rows to work in, the token, and its page and slot."""
        rows = WorkRows(self.real)
        token = self.tokens.locate(n)
        target = self.target(token)
        with ir.when(target >= 0):
            yield rows, token, *ir.divide(target, self.args.page_size)


def write_cache(args: Arguments, real: str, tiling: RowTiling) -> None:
    append = Append(args, real)
    append.check_places()
    append.check_conflicts()
    if real == "float32":
        with ir.when(append.has_scales), append.each_token(tiling) as task:
            append.check_new_values(*task)
    with append.each_token(tiling) as task:
        append.write(*task)
