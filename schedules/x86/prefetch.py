"""Software prefetches. They come a few at a time, since the CPU stalls on a burst or drops it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.prefill.step import Step
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand

_LINE_BITS = 512


@dataclass(frozen=True)
class Prefetcher:
    level: int  # of the cache that rows are fetched into

    def element(self, element: Expr) -> None:
        for_reading, locality, data = 0, 4 - self.level, 1
        address = tirx.address_of(element)
        T.evaluate(tirx.call_intrin("void", "tirx.prefetch", address, for_reading, locality, data))

    def row(self, operand: Operand, offset: Expr) -> None:
        start = let("start", offset)
        for _, data in operand.cases():
            self.part(data, start, operand.width, 0, 1)

    def part(self, data: Buffer, start: Expr, width: int, n: Expr, parts: int) -> None:
        """Fetch part n of a row that is cut into so many."""
        line = _LINE_BITS // data.ty.dtype.dtype.bits
        first = start + ir.quotient(n * width, parts)
        for column in range(0, math.ceil(width / parts), line):
            self.element(data[first + column])

    def __call__(self, step: Step, g: Expr) -> None:
        """With a tiled step's group of keys g, fetch a few of the rows that are needed next."""
        context, rows, tile, tiling, s = step.context, step.rows, step.tile, step.tiling, step.s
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
