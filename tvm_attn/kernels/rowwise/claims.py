"""Finds out which slots of a cache a call writes, in time that does not grow with the cache.

Each writer notes its number at its slot and at its page. Those two tables are never cleared: an
entry counts only if the writer that it names has that target in this call.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Expr, assign, let
from tvm_attn.kernels.tir.operands import Status

NOBODY = -1


class Claims:
    """The tables of `writers` writers take the first `bytes` of the shared memory."""

    def __init__(self, args: Arguments, status: Status, writers: Expr) -> None:
        self.status = status
        self.writers = writers
        self.page_size = args.page_size
        self._words = ir.memory(args.shared, "int64")
        self._first_slot = let("first_slot", writers + args.pages)
        self.bytes = (self._first_slot + args.pages * args.page_size) * 8

    def stake(self, target: Callable[[Expr], Expr]) -> None:
        """`target` gives each writer's slot, or -1 for none. Two with one slot refuse the call."""
        words = self._words
        with ir.each("writer", self.writers) as n:
            slot = let("slot", target(n))
            assign(words[n], slot)
            with ir.when(slot >= 0):
                assign(words[self.writers + ir.quotient(slot, self.page_size)], n)
                assign(words[self._first_slot + slot], n)
        with ir.each("writer", self.writers) as n, ir.when(words[n] >= 0):
            self.status.refuse(words[self._first_slot + words[n]] != n)

    def touches(self, page: Expr) -> Expr:
        """Whether any slot of this page is written."""
        slot = self._target(let("writer", self._words[self.writers + page]))
        return tirx.all(slot >= page * self.page_size, slot < (page + 1) * self.page_size)

    def writer_of(self, page: Expr, slot: Expr) -> Expr:
        """Returns the number of the slot's writer, or NOBODY."""
        slot = let("slot", page * self.page_size + slot)
        n = let("writer", self._words[self._first_slot + slot])
        return let("writer", tirx.Select(self._target(n).equal(slot), n, ir.index(NOBODY)))

    def _target(self, n: Expr) -> Expr:
        is_writer = tirx.all(n >= 0, n < self.writers)
        return let("target", tirx.if_then_else(is_writer, self._words[n], ir.index(-1)))
