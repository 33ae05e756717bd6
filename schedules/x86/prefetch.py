"""Software prefetches. They come a few at a time, since the CPU stalls on a burst or drops it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.decode.operands import Stream
from tvm_attn.kernels.decode.step import FewRowStep
from tvm_attn.kernels.prefill.step import Step
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.tiers import TIERS

_LINE_BITS = 512


@dataclass(frozen=True)
class Prefetcher:
    level: int  # Rows are fetched into this level of the CPU's cache.

    def element(self, element: Expr) -> None:
        for_reading = 0
        locality = 4 - self.level
        data = 1
        address = tirx.address_of(element)
        T.evaluate(tirx.call_intrin("void", "tirx.prefetch", address, for_reading, locality, data))

    def row(self, operand: Operand, offset: Expr) -> None:
        start = let("start", offset)
        for _, data in operand.cases():
            self._span(data, start, operand.stored_width)

    def sweep(self, stream: Stream, width: int, parts: int, visit: Expr, count: int) -> None:
        """Fetch the next `count` parts of a tile whose rows are each cut into `parts`.

        They come in the order of their addresses, so that the hardware's prefetcher follows too.
        """
        common = math.gcd(parts, count)
        parts, count = parts // common, count // common
        for n in range(count):
            number = let("number", visit * count + n)
            row, part = ir.quotient(number, parts), ir.remainder(number, parts)
            data = stream.row(row, ir.quotient(part * width, parts))
            self._span(data, ir.index(0), math.ceil(width / parts))

    def _span(self, data: Buffer, start: Expr, width: int) -> None:
        for column in range(0, width, _LINE_BITS // data.ty.dtype.dtype.bits):
            self.element(data[start + column])

    def __call__(self, step: Step) -> Callable[[Expr], None]:
        """Returns a function that, with a group of keys, fetches some rows that are needed next."""
        context = step.context
        rows = step.rows
        tile = step.tile
        s = step.s
        groups = let("groups", ir.ceil_div(step.count, step.tiling.key_group))
        keys = _share(step.tiling.key_tile - tile.fetched, (rows.strips - s) * groups)
        queries = _share(ir.index(step.strip), groups)
        tile_end = tile.origin + step.tiling.key_tile
        ends = let("ends", tirx.any(tile.is_last, rows.band.stop(rows.last_query(s)) <= tile_end))

        def fetch(g: Expr) -> None:
            with ir.loop("ahead", tirx.min(step.tiling.key_tile - tile.fetched, keys)):
                for tensor in (context.k, context.v):
                    self.row(tensor, tile.offset_ahead(tensor, tile.fetched))
                for result in rows.key_results:
                    self.row(result, tile.offset(result, tile.fetched))
                assign(tile.fetched, tile.fetched + 1)
            left = tirx.min(step.strip - g * queries, queries)
            with ir.when(tirx.any(tile.is_first, ends)), ir.loop("ahead", left) as n:
                self._query_rows(step, g * queries + n, ends)

        return fetch

    def _query_rows(self, step: Step, i: Expr, ends: Expr) -> None:
        """Fetch row i of the strip that begins next, and of this one if it `ends` with the step."""
        rows = step.rows
        has_next = step.s + 1 < rows.strips
        with ir.when(tirx.all(step.tile.is_first, has_next)):
            for operand in rows.inputs:
                self.row(operand, rows.offset(operand, step.s + 1, i))
        with ir.when(ends):
            self.row(rows.result, rows.offset(rows.result, step.s, i))
        if task := rows.next_task:
            with ir.when(tirx.all(step.tile.is_last, tirx.Not(has_next))):
                head, query = step.context.head_and_query(task.kv_head, task.first_row + i)
                place = task.sequence.batch, head, task.sequence.first_query + query
                for operand in rows.inputs:
                    self.row(operand, operand.offset(*place))


class Share:
    """A KV head's strips in the few-row loop share the prefetches of its next tile.

    Were each to fetch it all, the first would wait for memory and the others would only repeat it.
    The step's loop has `visits` iterations, and is pass `number` of its product's `passes`.
    """

    def __init__(self, step: FewRowStep, visits: Expr, number: Expr = 0, passes: int = 1) -> None:
        self.step = step
        self._first = number * visits
        # With 16 registers, the branch makes LLVM spill sums, which costs a lone strip up to 9%.
        self._is_shared = TIERS[step.context.spec.target].vector_registers >= 32
        if not self._is_shared:
            return
        self._strips = step.strips.of_a_head
        self._due = ir.variable("due")
        self._fetched = ir.variable("fetched")
        assign(self._due, 0)
        assign(self._fetched, step.n * passes * visits + self._first)
        with ir.when(self._strips > 1):
            assign(self._fetched, ir.narrow_quotient(self._fetched, self._strips))

    @contextmanager
    def if_due(self, visit: Expr) -> Iterator[Expr]:
        """Yields the visit, of all passes, in which a lone strip would fetch what is due now."""
        if not self._is_shared:
            yield self._first + visit
            return
        with ir.when(visit.equal(self._due)):
            yield let("visit", self._fetched)
            assign(self._due, self._due + self._strips)
            assign(self._fetched, self._fetched + 1)


def _share(total: Expr, parts: Expr) -> Expr:
    return ir.opaque("share", ir.narrow_quotient(total + parts - 1, parts))


def prefetcher(decision: int) -> Prefetcher | None:
    """The decision `prefetch` is 0 for none, 1 for the L2 cache and 2 for L1."""
    return Prefetcher(3 - decision) if decision else None
