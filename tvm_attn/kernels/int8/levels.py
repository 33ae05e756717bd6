"""Rounds floats to the levels that an integer product takes."""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like

HIGHEST_WORD = 2**15 - 1
ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's low bits.
# Levels cover at least this span, so that the inverse of their step is finite.
_SMALLEST_SPAN = 2.0**-111


def nearest(value: Expr) -> Expr:
    """Rounds float32 with ties to even. The low 16 bits of each int32 hold the result."""
    lanes = value.ty.dtype.lanes
    rounder = tirx.const(ROUNDER, "float32")
    if lanes == 1:
        return tirx.reinterpret("int32", value + rounder)
    return tirx.reinterpret(f"int32x{lanes}", value + tirx.Broadcast(rounder, lanes))


def largest_bits(width: Expr, element: Callable[[Expr], Expr]) -> Expr:
    """Returns the largest `magnitude_bits` in a row."""
    peak = ir.variable("peak", "int32")
    assign(peak, 0)
    with ir.loop("column", width) as d:
        assign(peak, tirx.max(peak, ir.magnitude_bits(element(d))))
    return let("peak", peak)


def largest_magnitude(row: Buffer, width: Expr) -> Expr:
    """Returns NaN if the row holds one."""
    return let("largest", tirx.reinterpret("float32", largest_bits(width, lambda d: row[d])))


def scale_for(largest: Expr, highest: int) -> tuple[Expr, Expr]:
    """Returns the scale that makes `largest` the `highest` level, and its inverse.

    The scale is NaN if `largest` is not finite.
    """
    largest = let("largest", largest)
    span = let("span", tirx.max(largest, like(largest, _SMALLEST_SPAN)))
    step = span * like(span, 1 / highest)
    scale = tirx.Select(ir.is_nonfinite(largest), like(span, math.nan), step)
    return let("scale", scale), let("inverse", like(span, highest) / span)


def round_row(row: Buffer, width: int, highest_factor: int) -> tuple[Expr, Callable[[Expr], Expr]]:
    """Returns a row's scale, and a function for a column's 16-bit level, as `nearest` gives it.

    The row's product with levels up to `highest_factor` fits 32 bits.
    """
    highest = min(HIGHEST_WORD, (2**31 - 1) // (width * highest_factor))
    scale, inverse = scale_for(largest_magnitude(row, width), highest)
    return scale, lambda d: nearest(row[d] * inverse)
