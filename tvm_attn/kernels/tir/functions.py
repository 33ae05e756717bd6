"""The exponential and its relatives in plain arithmetic, so that they vectorise on every target."""

from __future__ import annotations

import math
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.tir.ir import Expr, dtype_of, let, like, opaque


class _Format(NamedTuple):
    integer: str
    mantissa_bits: int
    exponent_bias: int
    series: tuple[float, ...]  # (2^r - 1) / r for |r| <= 1/2, constant term first


_FORMATS = {
    "float32": _Format(
        integer="int32",
        mantissa_bits=23,
        exponent_bias=127,
        # This is a minimax fit, within 5e-7.
        series=(0.693147144, 0.240223513, 0.0555050021, 0.00966624542, 0.00133335385),
    ),
    "float64": _Format(
        integer="int64",
        mantissa_bits=52,
        exponent_bias=1023,
        series=tuple(math.log(2) ** n / math.factorial(n) for n in range(1, 13)),
    ),
}
# This fit is within 3e-6, which a 16-bit result does not show.
_SHORT_SERIES = (0.693124193, 0.240240986, 0.0559064256, 0.00958285311)
# The series gives the normal tail beyond x, divided by t * exp(-x^2 / 2), in powers of t = 1 / (1 +
# _TAIL_SLOPE * x).
_TAIL_SLOPE = 0.28
_TAIL_SERIES = (
    0.111556418,
    0.114277318,
    0.0842194816,
    0.159195466,
    -0.108741281,
    0.262012088,
    -0.147000841,
    0.0244808597,
)
# This is the Taylor series of erf(x) / x in x^2, which suits float32 up to _ERF_NEAR.
_ERF_NEAR = 0.75
_ERF_SERIES = tuple(
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(8)
)


def _polynomial(coefficients: tuple[float, ...], x: Expr) -> Expr:
    value = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + like(x, coefficient)
    return value


def _split_exp(x: Expr, base: float = math.e, lift: int = 0) -> tuple[Expr, Expr]:
    """Returns (power, r) with base^x = power * 2^(r + lift), if that is finite.

    `power` is a power of two, or 0 where it would be subnormal. NaN stays NaN in r.
    """
    form = _FORMATS[dtype_of(x)]
    log2e = like(x, math.log2(base))
    bias = form.exponent_bias - lift
    # At the floor the exponent field is zero, so -inf gives exactly 0.
    floor = like(x, -bias / math.log2(base))
    x = tirx.Select(floor > x, floor, x)
    # Adding this rounds to an integer and leaves the biased exponent in the low bits.
    rounder = like(x, 1.5 * 2.0**form.mantissa_bits + bias)
    rounded = x * log2e + rounder
    r = x * log2e + (rounder - rounded)
    exponent = tirx.reinterpret(form.integer, rounded) << form.mantissa_bits
    return tirx.reinterpret(dtype_of(x), exponent), r


def _exp2m1(r: Expr) -> Expr:
    return r * _polynomial(_FORMATS[dtype_of(r)].series, r)


def nearest_even(x: Expr) -> Expr:
    """Rounds `x`, which has to be far below the size from which all floats are integers."""
    rounder = like(x, 1.5 * 2.0 ** _FORMATS[dtype_of(x)].mantissa_bits)
    return x + rounder - rounder


def exp_nonpositive(x: Expr, base: float = math.e) -> Expr:
    power, r = _split_exp(x, base)
    return power * (_exp2m1(r) + like(x, 1))


def flushed_exp(x: Expr, is_short: bool = False) -> Expr:
    """Returns e^x for x below 80, but 0 under 2^-100, or in float64 under 2^-967.

    Its product with any ordinary value is then no subnormal number either. Intel CPUs take over a
    hundred cycles for each of those. `is_short` suits float32 whose results end in 16 bits or less.
    """
    form = _FORMATS[dtype_of(x)]
    lift = form.mantissa_bits + 4
    power, r = _split_exp(x, lift=lift)
    series = (1, *(_SHORT_SERIES if is_short else form.series))
    return power * _polynomial(tuple(term * 2.0**lift for term in series), r)


def exp(x: Expr, base: float = math.e) -> Expr:
    small = let("small", exp_nonpositive(let("negative", like(x, 0) - tirx.abs(x)), base))
    return tirx.Select(x > like(x, 0), like(x, 1) / small, small)


def log(x: Expr, base: float = math.e) -> Expr:
    """With x = 2^n * m and m near 1, log(m) = 2 atanh((m - 1) / (m + 1))."""
    real = dtype_of(x)
    zero = like(x, 0)
    form = _FORMATS[real]
    is_tiny = let("is_tiny", x < like(x, 2.0**-100))  # It may be subnormal.
    bits = tirx.reinterpret(form.integer, tirx.Select(is_tiny, x * like(x, 2.0**60), x))
    lowest = tirx.reinterpret(form.integer, like(x, math.sqrt(0.5)))
    n = let("n", (bits - lowest) >> form.mantissa_bits)
    m = let("m", tirx.reinterpret(real, bits - (n << form.mantissa_bits)))
    s = let("s", (m - like(x, 1)) / (m + like(x, 1)))
    series = tuple(2 / (2 * k + 1) / math.log(base) for k in range(form.mantissa_bits // 5 + 1))
    power = n.astype("int32").astype(real) - tirx.Select(is_tiny, like(x, 60), zero)
    value = s * _polynomial(series, let("square", s * s)) + power * like(x, 1 / math.log2(base))
    special = tirx.Select(x.equal(zero), like(x, -math.inf), tirx.sqrt(x))  # NaN or infinity
    return tirx.Select(tirx.all(x > zero, x < like(x, math.inf)), value, special)


def log1p(x: Expr) -> Expr:
    """The quotient makes up for what 1 + x has rounded away."""
    one = like(x, 1)
    total = opaque("total", x + one)
    kept = let("kept", total - one)
    is_own_value = tirx.any(kept.equal(like(x, 0)), x.equal(like(x, math.inf)))
    return tirx.Select(is_own_value, x, log(total) * (x / kept))


def expm1(x: Expr) -> Expr:
    power, r = _split_exp(let("negative", like(x, 0) - tirx.abs(x)))
    rest = let("rest", power * _exp2m1(r))
    below = let("below", rest + opaque("whole", power - like(x, 1)))
    return tirx.Select(x > like(x, 0), (like(x, 0) - below) / (rest + power), below)


def tanh(x: Expr) -> Expr:
    """This goes through e^y - 1, to keep the relative error small near 0.

    A large softcap works there.
    """
    integer = _FORMATS[dtype_of(x)].integer
    bits = tirx.reinterpret(integer, x)
    sign = tirx.min_value(integer)
    power, r = _split_exp(tirx.reinterpret(dtype_of(x), bits | sign), math.e**2)
    expm1 = power * _exp2m1(r) + (power - like(x, 1))
    magnitude = tirx.abs(expm1 / (like(x, 2) + expm1))
    return tirx.reinterpret(dtype_of(x), tirx.reinterpret(integer, magnitude) | (bits & sign))


def sigmoid(x: Expr) -> Expr:
    small = let("small", exp_nonpositive(let("negative", like(x, 0) - tirx.abs(x))))
    return tirx.Select(x < like(x, 0), small, like(x, 1)) / (small + like(x, 1))


def normal_cdf(x: Expr) -> Expr:
    if dtype_of(x) == "float64":  # No short series is accurate enough.
        return (tirx.erf(x * like(x, math.sqrt(0.5))) + like(x, 1)) * like(x, 0.5)
    t = let("t", like(x, 1) / (tirx.abs(x) * like(x, _TAIL_SLOPE) + like(x, 1)))
    density = exp_nonpositive(let("exponent", x * x * like(x, -0.5)))
    tail = let("tail", t * _polynomial(_TAIL_SERIES, t) * density)
    return tirx.Select(x < like(x, 0), tail, like(x, 1) - tail)


def erf(x: Expr) -> Expr:
    if dtype_of(x) == "float64":
        return tirx.erf(x)
    near = x * _polynomial(_ERF_SERIES, let("square", x * x))
    far = normal_cdf(let("scaled", x * like(x, math.sqrt(2)))) * like(x, 2) - like(x, 1)
    return tirx.Select(tirx.abs(x) < like(x, _ERF_NEAR), near, far)
