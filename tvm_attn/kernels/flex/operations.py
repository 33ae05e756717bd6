"""The arithmetic of a traced mod, in forms that vectorise and never trap."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.tir import functions
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Expr, dtype_of, is_nan, let, like, unsigned


def _from_libm(name: str, *values: Expr) -> Expr:
    dtype = dtype_of(values[0])
    return tirx.call_pure_extern(dtype, f"{name}f" if dtype == "float32" else name, *values)


def _differ(a: Expr, b: Expr) -> Expr:
    return tirx.Select(a, tirx.Not(b), b)


def _ceil(x: Expr) -> Expr:
    return tirx.floor(x * like(x, -1)) * like(x, -1)


def _round(x: Expr) -> Expr:
    low = let("low", tirx.floor(x))
    is_odd = tirx.floor(low * like(x, 0.5)) * like(x, 2) < low
    is_up = tirx.any(x - low > like(x, 0.5), tirx.all((x - low).equal(like(x, 0.5)), is_odd))
    return tirx.Select(is_up, low + like(x, 1), low)


def _float_remainder(a: Expr, b: Expr) -> Expr:
    rest = let("rest", _from_libm("fmod", a, b))
    zero = like(a, 0)
    return tirx.Select(tirx.all(rest != zero, _differ(rest < zero, b < zero)), rest + b, rest)


def _float_quotient(a: Expr, b: Expr) -> Expr:
    whole = _round(let("whole", (a - _float_remainder(a, b)) / b))
    return tirx.Select(b.equal(like(b, 0)), a / b, whole)


def _integer_quotient(a: Expr, b: Expr) -> Expr:
    """The quotient is rounded down. A divisor of 0 is reported elsewhere."""
    if dtype_of(a) == "int32":  # This is exact in float64, which has a vector division.
        divisor = tirx.Select(b.equal(like(b, 0)), like(b, 1), b).astype("float64")
        return tirx.floor(a.astype("float64") / divisor).astype("int32").astype("int64")
    b = b.astype("int64")
    is_negation = b.equal(like(b, -1))  # Dividing the lowest integer by -1 would trap.
    divisor = let("divisor", tirx.Select(tirx.any(is_negation, b.equal(like(b, 0))), like(b, 1), b))
    whole = let("whole", tirx.truncdiv(a, divisor))
    rest = let("rest", a - whole * divisor)
    is_over = tirx.all(rest != like(a, 0), (rest ^ divisor) < like(a, 0))
    return tirx.Select(is_negation, _negative(a), whole - is_over.astype("int64"))


def _wrapping(combine: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """Makes an operation wrap around. LLVM may assume that a signed one never overflows."""

    def apply(a: Expr, b: Expr) -> Expr:
        if dtype_of(a) == "int32":  # Only a result that is known to fit has this dtype.
            return combine(a, b)
        return tirx.reinterpret("int64", combine(unsigned(a), unsigned(b)))

    return apply


def _negative(a: Expr) -> Expr:
    return _mul(a, like(a, -1))


def _shift(a: Expr, bits: Expr, is_left: bool) -> Expr:
    fits = unsigned(bits) < tirx.const(64, "uint64")
    safe = tirx.Select(fits, bits, like(bits, 63))
    return tirx.Select(fits, a << safe, like(a, 0)) if is_left else a >> safe


def to_integer(x: Expr) -> Expr:
    limit = like(x, 2.0**62)
    bounded = tirx.Select(is_nan(x), like(x, 0), tirx.max(tirx.min(x, limit), -limit))
    return bounded.astype("int64")


def rounded_to(dtype: str, x: Expr) -> Expr:
    element = ELEMENTS[dtype]
    return element.widen(element.narrow(x.astype("float32"))).astype(dtype_of(x))


_add, _sub, _mul = map(_wrapping, (operator.add, operator.sub, operator.mul))
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": tirx.EQ, "ne": tirx.NE}
FROM_LIBM = ("pow", "fmod", "sin", "cos", "tan")
ON_BOOLS = {"and": tirx.And, "or": tirx.Or, "xor": _differ, "not": tirx.Not}
ON_INTEGERS = {
    **_COMPARISONS,
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "neg": _negative,
    "abs": lambda a: tirx.max(a, _negative(a)),
    "min": tirx.min,
    "max": tirx.max,
    "floordiv": _integer_quotient,
    "mod": lambda a, b: _sub(a.astype("int64"), _mul(_integer_quotient(a, b), b.astype("int64"))),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": lambda a: a ^ like(a, -1),
    "shl": functools.partial(_shift, is_left=True),
    "shr": functools.partial(_shift, is_left=False),
}
ON_FLOATS = {
    **_COMPARISONS,
    "ne": lambda a, b: tirx.Not(a.equal(b)),  # This is true of NaN.
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": lambda a: a * like(a, -1),
    "abs": tirx.abs,
    "min": lambda a, b: tirx.Select(tirx.any(a < b, is_nan(a)), a, b),
    "max": lambda a, b: tirx.Select(tirx.any(a > b, is_nan(a)), a, b),
    "floordiv": _float_quotient,
    "mod": _float_remainder,
    "exp": functions.exp,
    "exp2": functools.partial(functions.exp, base=2),
    "expm1": functions.expm1,
    "log": functions.log,
    "log1p": functions.log1p,
    "log2": functools.partial(functions.log, base=2),
    "sqrt": tirx.sqrt,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "cdf": functions.normal_cdf,
    "erf": functions.erf,
    "floor": tirx.floor,
    # TVM vectorises no other rounding.
    "ceil": _ceil,
    "trunc": lambda x: tirx.Select(x < like(x, 0), _ceil(x), tirx.floor(x)),
    "round": _round,
    **{name: functools.partial(_from_libm, name) for name in FROM_LIBM},
}


def reach(op: str, reaches: list[float]) -> float:
    """Returns a bound on an integer result's magnitude, from those of its operands."""
    if op in ("add", "sub"):
        return sum(reaches)
    if op in ("neg", "abs", "min", "max", "where"):
        return max(reaches)
    return reaches[0] if op == "floordiv" else math.inf
