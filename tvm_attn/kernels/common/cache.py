"""Where a sequence's keys are, one by one: in a plain batch, or in a cache with its tables."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.visibility import Band
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Expr, let
from tvm_attn.kernels.tir.operands import Operand, Status
from tvm_attn.spec import INDICES


def is_bad_scale(scale: Expr) -> Expr:
    """Zero, negative, infinite or NaN: as bits, one comparison."""
    bits = tirx.reinterpret("uint32", scale)
    return bits - ir.like(bits, 1) >= ir.like(bits, 0x7F7FFFFF)


class Cache:
    """Pages of slots. A beam table says whose pages hold a token, and a page table which.

    With `is_wary`, nothing has been checked before: each value is, where it is read.
    """

    def __init__(self, args: Arguments, status: Status, is_wary: bool = False) -> None:
        self.args, self.status, self.is_wary = args, status, is_wary
        self.lengths, self.page_table, self.beam_table = (
            Operand(args, name, INDICES) for name in ("lengths", "page_table", "beam_table")
        )
        self.active = Operand(args, "active", ["bool"])

    def is_active(self, b: Expr) -> Expr:
        return self.active.read_or(1, b) != 0

    def within(self, value: Expr, highest: Expr) -> Expr:
        """A wary cache refuses a value outside, and goes on with one that is safe."""
        if not self.is_wary:
            return value
        value = let("value", value)
        self.status.refuse_outside(value, 0, highest)
        return ir.clamp(value, 0, highest)

    def locate(self, b: Expr, token: Expr, own_from: Expr) -> tuple[Expr, Expr]:
        """A token's page and slot. Tokens from `own_from` on are new, and in no beam table."""
        page, slot = ir.variable("page"), ir.variable("slot")
        ir.assign(page, self.within(self._owner(b, token, own_from), self.args.batch - 1))
        ir.assign(slot, token)
        with ir.when(self.page_table.given):
            entry = let("entry", ir.quotient(token, self.args.page_size))
            ir.assign(page, self.within(self.page_table.read(page, entry), self.args.pages - 1))
            ir.assign(slot, token - entry * self.args.page_size)
        return let("page", page), let("slot", slot)

    def check_tables(self, b: Expr, start: Expr, stop: Expr, own_from: Expr) -> None:
        """Refuse an entry that leads outside the cache, for the tokens from `start` to `stop`."""
        args, status = self.args, self.status

        def check_page(owner: Expr, entry: Expr) -> None:
            status.refuse_outside(self.page_table.read(owner, entry), 0, args.pages - 1)

        with ir.when(tirx.all(status.is_clear, start < stop)):
            with ir.when(self.beam_table.given), ir.each("token", stop - start) as n:
                owner = let("owner", self._owner(b, start + n, own_from))
                status.refuse_outside(owner, 0, args.batch - 1)
                with ir.when(tirx.all(self.page_table.given, status.is_clear)):
                    check_page(owner, ir.quotient(start + n, args.page_size))
            with ir.when(tirx.all(self.page_table.given, tirx.Not(self.beam_table.given))):
                first = let("first_entry", ir.quotient(start, args.page_size))
                with ir.each("entry", ir.ceil_div(stop, args.page_size) - first) as n:
                    check_page(b, first + n)

    def _owner(self, b: Expr, token: Expr, own_from: Expr) -> Expr:
        is_listed = tirx.all(self.beam_table.given, token < own_from)
        return tirx.if_then_else(is_listed, self.beam_table.read(b, token), b)


class PlainKeys:
    """The keys of `attention`: sequence b has all of row b."""

    def __init__(self, args: Arguments) -> None:
        self.args = args

    def check(self, b: Expr) -> None:
        pass

    def band(self, b: Expr) -> Band:
        return Band.aligned(self.args, self.args.queries, self.args.keys)

    def locate(self, b: Expr, key: Expr, band: Band) -> tuple[Expr, Expr, Expr]:
        """A key's page and slot, and how many keys lie there in a row."""
        return b, key, band.keys - key

    def is_idle(self, query: Expr, band: Band) -> Expr:
        return tirx.const(False, "bool")


class CachedKeys:
    """The keys of `decode`. The queries are the last tokens of each sequence."""

    def __init__(self, args: Arguments, status: Status, is_wary: bool) -> None:
        self.args, self.status, self.cache = args, status, Cache(args, status, is_wary)
        self.later = Operand(args, "later", INDICES)

    def check(self, b: Expr) -> None:
        args, cache = self.args, self.cache
        with ir.when(cache.is_active(b)):
            self.status.refuse_outside(cache.lengths.read(b), 0, args.keys - args.appended)
            band = self.band(b)
            cache.check_tables(b, band.start(0), band.keys, band.keys - args.appended)

    def band(self, b: Expr) -> Band:
        args, cache = self.args, self.cache
        keys, room = ir.variable("keys"), tirx.Select(args.pages > 0, args.keys, ir.index(0))
        ir.assign(keys, 0)
        with ir.when(cache.is_active(b)):
            ir.assign(
                keys, cache.within(cache.lengths.read(b), room - args.appended) + args.appended
            )
        keys = let("keys", keys)
        first_position = let("position", keys + self.later.read_or(0, b) - args.queries)
        return Band(keys, first_position, args.left, args.right)

    def locate(self, b: Expr, key: Expr, band: Band) -> tuple[Expr, Expr, Expr]:
        page, slot = self.cache.locate(b, key, band.keys - self.args.appended)
        has_beams = self.cache.beam_table.given
        return page, slot, tirx.Select(has_beams, ir.index(1), self.args.page_size - slot)

    def is_idle(self, query: Expr, band: Band) -> Expr:
        return band.stop(query).equal(0)
