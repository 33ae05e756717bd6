"""Exponential and tanh in plain arithmetic, so that they vectorise on every target."""

from __future__ import annotations

import math
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.ir import Expr, dtype_of, like


class _Format(NamedTuple):
    integer: str
    mantissa_bits: int
    exponent_bias: int
    series: tuple[float, ...]  # (2^r - 1) / r for |r| <= 1/2, constant term first


_FORMATS = {
    # A minimax fit, within 5e-7.
    "float32": _Format(
        "int32", 23, 127, (0.693147144, 0.240223513, 0.0555050021, 0.00966624542, 0.00133335385)
    ),
    "float64": _Format(
        "int64", 52, 1023, tuple(math.log(2) ** n / math.factorial(n) for n in range(1, 13))
    ),
}


def _split_exp(x: Expr) -> tuple[Expr, Expr, Expr]:
    """(power, r, series) with e^x = power * (1 + r * series), for x <= 0. NaN stays NaN."""
    form = _FORMATS[dtype_of(x)]
    log2e = like(x, math.log2(math.e))
    # At the floor the exponent field is zero, so -inf gives exactly 0.
    floor = like(x, -form.exponent_bias * math.log(2))
    x = tirx.Select(floor > x, floor, x)
    # Adding this rounds to an integer and leaves the biased exponent in the low bits.
    rounder = like(x, 1.5 * 2.0**form.mantissa_bits + form.exponent_bias)
    rounded = x * log2e + rounder
    r = x * log2e + (rounder - rounded)
    series = like(x, form.series[-1])
    for coefficient in reversed(form.series[:-1]):
        series = series * r + like(x, coefficient)
    exponent = tirx.reinterpret(form.integer, rounded) << form.mantissa_bits
    return tirx.reinterpret(dtype_of(x), exponent), r, series


def exp_nonpositive(x: Expr) -> Expr:
    power, r, series = _split_exp(x)
    return power * (r * series + like(x, 1))


def tanh(x: Expr) -> Expr:
    """Through e^y - 1, which keeps the relative error small near 0, where a large cap works."""
    power, r, series = _split_exp(tirx.abs(x) * like(x, -2))
    expm1 = power * (r * series) + (power - like(x, 1))
    magnitude = expm1 / (like(x, -2) - expm1)
    return tirx.Select(x < like(x, 0), like(x, 0) - magnitude, magnitude)
