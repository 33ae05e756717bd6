"""Software prefetches. They come a few at a time, since the CPU stalls on a burst or drops it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.decode.operands import Stream
from tvm_attn.kernels.prefill.step import Step
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand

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

    def __call__(self, step: Step, g: Expr) -> None:
        """With a tiled step's group of keys g, fetch a few of the rows that are needed next."""
        context = step.context
        rows = step.rows
        tile = step.tile
        tiling = step.tiling
        s = step.s
        key = ir.variable("ahead")  # The strips share out the group's keys.
        assign(key, s)
        with ir.repeat_while(key < tiling.key_group):
            for tensor in (context.k, context.v):
                self.row(tensor, tile.offset_ahead(tensor, g * tiling.key_group + key))
            assign(key, key + rows.strips)
        share = math.ceil(step.strip * tiling.key_group / tiling.key_tile)
        with ir.loop("ahead", tirx.min(step.strip - g * share, ir.index(share))) as n:
            with ir.when(tirx.all(tile.is_first, s + 1 < rows.strips)):
                self.row(context.q, rows.offset(context.q, s + 1, g * share + n))
            with ir.when(tile.is_last):
                self.row(context.out, rows.offset(context.out, s, g * share + n))


def prefetcher(decision: int) -> Prefetcher | None:
    """The decision `prefetch` is 0 for none, 1 for the L2 cache and 2 for L1."""
    return Prefetcher(3 - decision) if decision else None
