"""Rows of any width and dtype in the registers of four lanes, each of which has runs of 8 columns.

A product's terms may come in any order, as long as both factors agree. So these registers are the
operands of `mma.sync` as they are, and V's columns are put in the order that gives such a result.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.parameters import ALIGNMENT
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.fragments import QUAD
from tvm_attn.schedules.cuda.space.tiled import byte_width
from tvm_attn.schedules.cuda.threads import (
    LANE,
    across_lanes,
    ptx,
    registers,
    result_of,
    u32,
    unrolled,
    wide,
)
from tvm_attn.spec import ITEM_BYTES

_RUN = 8


def column_in_quad(c: Expr) -> Expr:
    """Returns the column in this lane's register c."""
    return ((c >> 3) * QUAD + (LANE & 3)) * _RUN + (c & 7)


def low_bytes(value: Callable[[Expr], Expr], word: Expr) -> Expr:
    """Returns one word that holds the low byte of each of its four values."""

    def pick(a: Expr, b: Expr, selector: int) -> Expr:
        return result_of("prmt.b32", "uint32", a, b, u32(selector))

    a, b, c, d = (tirx.reinterpret("uint32", let("level", value(4 * word + n))) for n in range(4))
    return pick(pick(a, b, 0x40), pick(c, d, 0x40), 0x5410)


class QuadRows:
    """Loads and stores an operand's rows. A lane has `count` columns, with zeros past the end."""

    def __init__(self, operand: Operand, dtype: str) -> None:
        self.operand = operand
        self.element = ELEMENTS[dtype]
        self.count = byte_width(operand.width) // QUAD
        item = ITEM_BYTES[dtype]
        self._bits = 8 * item
        self._is_wide = operand.width * item % ALIGNMENT == 0
        self._together = min(_RUN, ALIGNMENT // item) if self._is_wide else 1
        self._words = self._together * item // 4
        if self._is_wide:
            tiles.require_aligned(operand)

    def load(self, start: Expr) -> Buffer:
        start = let("start", start)
        row = registers("row", self.element.real, self.count)
        with unrolled(self.count) as c:
            assign(row[c], 0)
        with unrolled(self.count // self._together) as n, self._if_real(n):
            first = self._first(start, n)
            if not self._is_wide:
                assign(row[n], self.element.widen(first))
                return row
            words = registers("words", "uint32", self._words)
            held = (words[x] for x in range(self._words))
            ptx(f"ld.global.v{self._words}.b32", *held, tirx.address_of(first))
            with unrolled(self._together) as x:
                word = words[x * self._bits >> 5] >> u32(x * self._bits & 31)
                stored = tirx.reinterpret(self.element.storage, word.astype(f"uint{self._bits}"))
                assign(row[n * self._together + x], self.element.widen(stored))
        return row

    def store(self, start: Expr, value: Callable[[Expr], Expr]) -> None:
        with unrolled(self.count // self._together) as n, self._if_real(n):
            first = self._first(start, n)
            stored = [
                let("stored", self.element.narrow(let("value", value(n * self._together + x))))
                for x in range(self._together)
            ]
            if not self._is_wide:
                assign(first, stored[0])
                return
            words = [u32(0)] * self._words
            for x, one in enumerate(stored):
                word, shift = divmod(x * self._bits, 32)
                words[word] |= u32(tirx.reinterpret(f"uint{self._bits}", one)) << u32(shift)
            ptx(f"st.global.v{self._words}.b32", tirx.address_of(first), *words)

    def combined(
        self, term: Callable[[Expr], Expr], combine: Callable[[Expr, Expr], Expr] = tirx.Add
    ) -> Expr:
        """Combines a term of each of a row's columns, and gives all four lanes the result."""
        first = let("term", term(tirx.const(0, "int32")))
        found = ir.variable("found", ir.dtype_of(first))
        assign(found, first)
        with unrolled(self.count - 1) as c:
            assign(found, combine(found, term(c + 1)))
        return across_lanes(found, QUAD, combine)

    def largest_bits(self, value: Callable[[Expr], Expr]) -> Expr:
        return self.combined(lambda c: ir.magnitude_bits(let("value", value(c))), tirx.max)

    def _if_real(self, n: Expr) -> AbstractContextManager[None]:
        width = self.operand.width
        return ir.when(self.count * QUAD == width or column_in_quad(n * self._together) < width)

    def _first(self, start: Expr, n: Expr) -> Expr:
        return self.operand.data[start + wide(column_in_quad(n * self._together))]
