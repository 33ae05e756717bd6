"""A KV cache's tables, which say where each of a sequence's tokens lies."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Expr, let
from tvm_attn.kernels.tir.operands import Operand, Status
from tvm_attn.spec import INDICES


def is_bad_scale(scale: Expr) -> Expr:
    """Finds a zero, negative, infinite or NaN scale. On the bits, that is one comparison."""
    bits = tirx.reinterpret("uint32", scale)
    return bits - ir.like(bits, 1) >= ir.like(bits, 0x7F7FFFFF)


class Cache:
    """A cache is pages of slots. A beam table names the sequence whose pages hold a token, and a
    page table names the page.

    With `checks_reads`, nothing has been checked before, so each value is checked where it is read.
    """

    def __init__(self, args: Arguments, status: Status, checks_reads: bool = False) -> None:
        self.args = args
        self.status = status
        self.checks_reads = checks_reads
        self.lengths, self.page_table, self.beam_table = (
            Operand(args, name, INDICES) for name in ("lengths", "page_table", "beam_table")
        )
        self.active = Operand(args, "active", ["bool"])
        self.has_tables = tirx.any(self.page_table.given, self.beam_table.given)

    def is_active(self, b: Expr) -> Expr:
        return self.active.read_or(1, b) != 0

    def within(self, value: Expr, highest: Expr) -> Expr:
        """With `checks_reads`, refuse a value outside, and go on with one that is safe."""
        if not self.checks_reads:
            return value
        value = let("value", value)
        self.status.refuse_outside(value, 0, highest)
        return ir.clamp(value, 0, highest)

    def locate(self, b: Expr, token: Expr, own_from: Expr) -> tuple[Expr, Expr]:
        """Returns a token's page and slot. Tokens from `own_from` on are in no beam table yet."""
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
        args = self.args
        status = self.status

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
