"""Functions of float32 scores on a GPU's special units. None has a branch, as IEEE division has."""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.flex.operations import ON_FLOATS
from tvm_attn.kernels.tir.ir import Expr, let, like
from tvm_attn.schedules.cuda.kernels.fragments import exp, exp2
from tvm_attn.schedules.cuda.threads import result_of

_ONE = tirx.const(1, "float32")
_TO_EXPONENT = 2 / math.log(2)  # e^2x is 2 to the power of x times this.
# This is a minimax fit of tanh(x) / x in x^2, within 3e-7 up to _TANH_NEAR.
_TANH_NEAR = 0.45
_TANH_SERIES = (1, -0.333304842, 0.132466425, -0.04632158)


def tanh(x: Expr, inner: Expr = _ONE, outer: Expr = _ONE) -> Expr:
    """Returns `outer * tanh(inner * x)`, within a relative 1e-6. `tanh.approx` has only 11 bits.

    Away from 0 that is 1 - 2 / (e^2x + 1). Near 0, where this would cancel, it is a series. Both
    factors go into the constants, and so cost nothing in a loop.
    """
    limit = tirx.max_value("float32")
    factor = tirx.max(tirx.min(inner * like(x, _TO_EXPONENT), limit), -limit)
    exponent = let("exponent", x * factor)
    power = exp2(exponent)
    far = let("far", outer - outer * inverse(power * like(x, 0.5) + like(x, 0.5)))
    square = let("square", exponent * exponent)
    *lower, series = (
        outer * like(x, term / _TO_EXPONENT ** (2 * n + 1)) for n, term in enumerate(_TANH_SERIES)
    )
    for term in reversed(lower):
        series = series * square + term
    near = let("near", exponent * series)
    return tirx.Select(square < like(x, (_TANH_NEAR * _TO_EXPONENT) ** 2), near, far)


def sigmoid(x: Expr) -> Expr:
    return inverse(exp(x * like(x, -1)) + _ONE)


def divide(a: Expr, b: Expr) -> Expr:
    """The remainder corrects the quick quotient, so one that float32 can hold is exact."""
    quick = result_of("div.full.f32", "float32", a, b)
    rest = fma(quick * like(a, -1), b, a)
    correction = result_of("div.full.f32", "float32", rest, b)
    # A zero keeps its sign, and the correction is NaN where anything is infinite.
    return tirx.Select(tirx.abs(correction) > like(a, 0), quick + correction, quick)


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """Returns `a * b + c` with one rounding, which the compiler would not promise."""
    return result_of("fma.rn.f32", "float32", a, b, c)


def inverse(x: Expr) -> Expr:
    return result_of("rcp.approx.ftz.f32", "float32", x)


ON_FLOAT32: dict[str, Callable[..., Expr]] = {
    **ON_FLOATS,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "div": divide,
}
