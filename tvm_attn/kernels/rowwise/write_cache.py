"""Writes new keys and values into a cache.

It first checks all that attending to them will need, so that `decode_step` fails before it writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.cache import Cache, is_bad_scale
from tvm_attn.kernels.rowwise.claims import NOBODY, Claims
from tvm_attn.kernels.rowwise.rows import RowTiling, Token, Tokens, each_token, load
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import Element
from tvm_attn.kernels.tir.ir import Arguments, Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand, Status, floats, storable
from tvm_attn.spec import FLOAT_DTYPES, INDICES, MAX_HEAD_DIM, SCALED_DTYPES

_SMALLEST_SCALE = 2.0**-126  # A computed scale stays a normal number in float32.
_FLOAT16_NORMAL = 2.0**-14  # Below this, float16's numbers are _FLOAT16_GAP apart.
_FLOAT16_GAP = 2.0**-24


class _Heads(NamedTuple):
    first: Expr
    count: Expr


def _stored_scale(exact: Expr, element: Element) -> Expr:
    """A scale is never 0. A coarse one is rounded up, since the row would saturate otherwise."""
    if element.storage != "float16":
        return element.narrow(tirx.max(exact, ir.like(exact, _SMALLEST_SCALE)))
    gap = ir.like(exact, _FLOAT16_GAP)
    raised = tirx.max(exact + gap * ir.like(exact, 0.5), gap)
    return element.narrow(tirx.Select(exact < ir.like(exact, _FLOAT16_NORMAL), raised, exact))


class _Side:
    """A side is the keys or the values: the new rows, the cache and its scales."""

    def __init__(self, args: Arguments, name: str, real: str) -> None:
        self.new = Operand(args, f"new_{name}", floats(real))
        self.stored = Operand(args, name, storable(real))
        self.scales = Operand(args, f"{name}_scale", FLOAT_DTYPES)
        self.width = getattr(args, f"{name}_width")
        self.computes_scale = getattr(args, f"computes_{name}_scale") != 0
        self.shares_scale = getattr(args, f"shares_{name}_scale") != 0
        self.kv_heads = args.kv_heads
        self.is_written = name == "k" or args.keys_only.equal(0)

    def load(self, row: Buffer, b: Expr, h: Expr, index: Expr) -> None:
        load(row, self.new, self.new.offset(b, h, index), self.width)

    def largest(self, row: Buffer) -> Expr:
        """Returns the largest magnitude. As bits, they keep their order, with NaN above all."""
        bits = ir.variable("largest", "int32")
        assign(bits, 0)
        with ir.loop("column", self.width) as d:
            assign(bits, tirx.max(bits, tirx.reinterpret("int32", row[d]) & 0x7FFFFFFF))
        return let("largest", tirx.reinterpret("float32", bits))

    def largest_of_all_heads(self, row: Buffer, token: Token) -> Expr:
        """Returns the largest magnitude in a token if its heads share a scale, or else 0."""
        largest = ir.variable("of_all_heads", "float32")
        assign(largest, 0)
        with ir.when(self.shares_scale), ir.loop("head", self.kv_heads) as h:
            self.load(row, token.batch, h, token.index)
            assign(largest, tirx.max(largest, self.largest(row)))
        return let("largest", largest)

    def check_magnitude(self, largest: Expr, status: Status) -> None:
        """Refuse a row that is not finite, or whose computed scale would not be."""
        status.refuse(tirx.Not(largest <= tirx.max_value("float32")))
        has_float16_scales = self.scales.has_dtype("float16")
        with ir.when(tirx.all(self.computes_scale, has_float16_scales)):
            scale = largest / self.stored.highest_level()
            status.refuse(scale > tirx.max_value("float16").astype("float32"))

    def store(self, row: Buffer, of_all_heads: Expr | None, *place: Expr) -> None:
        """`of_all_heads` is None in a kernel whose caches have no scales."""
        scale = None
        if of_all_heads is not None:
            with ir.when(self.computes_scale):
                largest = tirx.max(self.largest(row), of_all_heads)
                exact = largest / self.stored.highest_level()
                for element, data in self.scales.cases():
                    assign(data[self.scales.offset(*place)], _stored_scale(exact, element))
            given = self.scales.read(*place, dtype="float32")
            scale = let("scale", tirx.if_then_else(self.scales.given, given, ir.like(given, 1)))
        self.stored.store_row(self.stored.offset(*place), self.width, lambda d: row[d], scale)


class _Append:
    def __init__(self, args: Arguments, real: str) -> None:
        self.args = args
        self.real = real
        self.status = Status(args)
        self.cache = Cache(args, self.status)
        self.tokens = Tokens(args, self.status)
        self.counts = Operand(args, "counts", INDICES)
        self.slots = Operand(args, "slots", INDICES)
        self.sides = [_Side(args, name, real) for name in "kv"]
        self.can_quantize = any(dtype in SCALED_DTYPES for dtype in storable(real))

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
        has_tables = tirx.any(cache.page_table.given, cache.beam_table.given)
        may_conflict = let("may_conflict", tirx.any(has_tables, self.slots.given))
        claims = Claims(args, status, args.tokens)
        status.need_shared(tirx.Select(may_conflict, claims.bytes, ir.index(0)))
        with ir.when(tirx.all(may_conflict, status.is_clear)):
            claims.stake(lambda n: self.target(self.tokens.locate(n)))
        with ir.when(tirx.all(has_tables, status.is_clear)), ir.each("sequence", args.batch) as b:
            with ir.when(cache.is_active(b)):
                self._check_in_use(claims, b)

    def _check_in_use(self, claims: Claims, b: Expr) -> None:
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

        with ir.when(cache.beam_table.given), ir.loop("token", stop - start) as n:
            check(*cache.locate(b, start + n, stop))
        with ir.when(tirx.all(tirx.Not(cache.beam_table.given), start < stop)):
            first = let("first_entry", ir.quotient(start, size))
            with ir.loop("entry", ir.ceil_div(stop, size) - first) as n:
                # Nothing has checked the entries of tokens that this call does not read.
                page = let("page", cache.page_table.read(b, first + n))
                edge = (first + n) * size
                with ir.when(tirx.all(page >= 0, page < args.pages)), ir.when(claims.touches(page)):
                    low = let("low", tirx.max(start - edge, ir.index(0)))
                    with ir.loop("slot", tirx.min(stop - edge, size) - low) as m:
                        check(page, low + m)

    def check_old_scales(self) -> None:
        args = self.args
        cache = self.cache
        has_scales = tirx.any(*(side.scales.given for side in self.sides))
        with ir.when(tirx.all(has_scales, args.left > 0)):
            with ir.tasks(self.status.if_clear(args.batch * args.kv_heads)) as task:
                b, h = ir.divide(task, args.kv_heads)
                needed, start, _ = self.extent(b)
                for side in self.sides:
                    with ir.when(tirx.all(cache.is_active(b), side.scales.given)):
                        with ir.each("token", start - needed) as n:
                            page, slot = cache.locate(b, needed + n, start)
                            scale = side.scales.read(page, h, slot, dtype=self.real)
                            self.status.refuse(is_bad_scale(scale))

    def check_new_values(self, tiling: RowTiling) -> None:
        """A quantized cache takes finite values only, under good scales."""
        has_scales = tirx.any(*(side.scales.given for side in self.sides))
        with ir.when(has_scales), self._each_token(tiling) as (row, token, page, slot, heads):
            for side in self.sides:
                with ir.when(side.scales.given), ir.loop("head", heads.count) as m:
                    with ir.when(tirx.Not(side.computes_scale)):
                        scale = side.scales.read(page, heads.first + m, slot, dtype=self.real)
                        self.status.refuse(is_bad_scale(scale))
                    side.load(row, token.batch, heads.first + m, token.index)
                    side.check_magnitude(side.largest(row), self.status)

    def write(self, tiling: RowTiling) -> None:
        with self._each_token(tiling) as (row, token, page, slot, heads):
            for side in self.sides:
                largest = side.largest_of_all_heads(row, token) if self.can_quantize else None
                with ir.when(side.is_written), ir.loop("head", heads.count) as m:
                    side.load(row, token.batch, heads.first + m, token.index)
                    side.store(row, largest, page, heads.first + m, slot)

    @contextmanager
    def _each_token(self, tiling: RowTiling) -> Iterator[tuple[Buffer, Token, Expr, Expr, _Heads]]:
        """Yields a row to work in, a token that is written, its page and slot, and some heads."""
        args = self.args
        tokens = self.status.if_clear(args.tokens)
        width = args.k_width + args.v_width
        with each_token(tokens, args.kv_heads, width, tiling) as (n, first, heads):
            row = ir.allocate("row", (MAX_HEAD_DIM,), self.real)
            token = self.tokens.locate(n)
            target = self.target(token)
            with ir.when(target >= 0):
                yield row, token, *ir.divide(target, args.page_size), _Heads(first, heads)


def write_cache(args: Arguments, real: str, tiling: RowTiling) -> None:
    append = _Append(args, real)
    append.check_places()
    append.check_conflicts()
    if append.can_quantize:
        append.check_old_scales()
        append.check_new_values(tiling)
    append.write(tiling)
