"""The 4-bit cache format, and the rotation that lets so few levels do.

A row is rotated before it is stored, which spreads its outliers over all columns. A query is
rotated in the same way, so q.k keeps its value, and the weighted values are rotated back.

Eight columns fill a 32-bit word, from its lowest bits up. The words take the row's scales in turn,
so a vector of any width has the same scale in every fourth lane. A nibble n stands for n - 7.5
times its scale.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.spec import HIGHEST_LEVELS, INT4, INT4_GROUPS, INT4_MULTIPLE

IN_A_WORD = 8
MIDDLE = 7.5
HIGHEST_LEVEL = HIGHEST_LEVELS[INT4]

# It emits a loop whose iterations may run side by side, and have all ended after it.
Each = Callable[[Expr], AbstractContextManager[Expr]]


def group_of(word: Expr) -> Expr:
    return word & (INT4_GROUPS - 1)


def level(word: Expr, column: Expr) -> Expr:
    """Returns a column of a word, in steps of its scale."""
    nibble = (word >> (column * 4).astype("uint32")) & tirx.const(15, "uint32")
    return nibble.astype("int32").astype("float32") - tirx.const(MIDDLE, "float32")


def nibble(steps: Expr) -> Expr:
    """Returns the nibble that is nearest to so many steps."""
    raised = tirx.min(tirx.max(steps + like(steps, HIGHEST_LEVEL), like(steps, 0)), like(steps, 15))
    return raised.astype("int32")


def largest_of_groups(row: Buffer, width: Expr) -> Buffer:
    """Returns each group's largest magnitude, or NaN if it holds one."""
    bits = ir.allocate("magnitudes", (INT4_MULTIPLE,), "int32")
    largest = ir.allocate("largest", (INT4_GROUPS,), "float32")
    with ir.row(INT4_MULTIPLE) as d:
        assign(bits[d], 0)
    with ir.loop("round", ir.quotient(width, INT4_MULTIPLE)) as n, ir.row(INT4_MULTIPLE) as d:
        own = ir.magnitude_bits(row[n * INT4_MULTIPLE + d])
        assign(bits[d], tirx.max(bits[d], own))
    with ir.each("group", INT4_GROUPS) as g:
        peak = tirx.max(*(bits[g * IN_A_WORD + d] for d in range(IN_A_WORD)))
        assign(largest[g], tirx.reinterpret("float32", peak))
    return largest


@contextmanager
def each_level(data: Buffer, start: Expr, width: int) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Yields each column of the row at `start`, its group and its level."""
    start = let("start", start)
    with ir.loop("word", width // IN_A_WORD) as n:
        word = let("word", tirx.reinterpret("uint32", data[ir.span(start + n * 4, 4)]))
        with ir.row(IN_A_WORD) as column:
            yield n * IN_A_WORD + column, group_of(n), level(word, column)


def _each_column(count: Expr) -> AbstractContextManager[Expr]:
    return ir.each("column", count)


def rotate(row: Buffer, spare: Buffer, width: Expr, each: Each = _each_column) -> None:
    """Flip some signs, and apply the largest Hadamard transform whose size divides the width."""
    with each(width) as d:
        assign(row[d], _with_sign(row[d], d))
    with _each_stage(row, spare, width, each) as (half, n):
        first, second = _butterfly(row[2 * n], row[2 * n + 1])
        assign(spare[n], first)
        assign(spare[half + n], second)


def rotate_back(row: Buffer, spare: Buffer, width: Expr) -> None:
    with _each_stage(row, spare, width, _each_column) as (half, n):
        first, second = _butterfly(row[n], row[half + n])
        assign(spare[2 * n], first)
        assign(spare[2 * n + 1], second)
    with _each_column(width) as d:
        assign(row[d], _with_sign(row[d], d))


@contextmanager
def _each_stage(row: Buffer, spare: Buffer, width: Expr, each: Each) -> Iterator[tuple[Expr, Expr]]:
    """Yields half the width and each pair's number. A stage reads `row` and writes `spare`."""
    width = ir.index(width)
    half = width >> 1
    stages = sum((width & (2**n - 1)).equal(0).astype("int64") for n in range(1, 11))
    with ir.loop("stage", ir.opaque("stages", stages)):
        with each(half) as n:
            yield half, n
        with each(width) as d:
            assign(row[d], spare[d])


def _butterfly(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    a, b = (let("scaled", x * like(x, math.sqrt(0.5))) for x in (a, b))
    return a + b, a - b


def _with_sign(value: Expr, column: Expr) -> Expr:
    """These are the Rudin-Shapiro signs. With them, a constant row comes out flat too."""
    bits = column.astype("int32")
    bits = let("pairs", bits & (bits >> 1))
    for shift in (8, 4, 2, 1):
        bits = let("parity", bits ^ (bits >> shift))
    return tirx.reinterpret("float32", tirx.reinterpret("int32", value) ^ (bits << 31))
