"""The elementwise operations, under their names in Relax."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.tir import functions
from tvm_attn.kernels.tir.ir import Expr, dtype_of, is_nan, let, like

_SMALL = 0.25  # Below this, erf takes its own series, to keep its relative error small.
_ERF_SERIES = tuple((-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5))


def _is_float(x: Expr) -> bool:
    return dtype_of(x).startswith("float")


def _extreme(beats: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """Returns a maximum or a minimum in which NaN wins."""
    return lambda a, b: tirx.Select(
        tirx.any(beats(a, b), is_nan(a)) if _is_float(a) else beats(a, b), a, b
    )


def _guarded(divide: Callable[[Expr, Expr], Expr], at_minus_one: int) -> Callable[..., Expr]:
    """x86 traps on an integer division by 0, which a "divisor" node reports, and on one by -1."""

    def guarded(a: Expr, b: Expr) -> Expr:
        safe = tirx.Select(b.equal(like(b, 0)), like(b, 1), b)
        if dtype_of(b).startswith("uint"):
            return divide(a, safe)
        is_minus_one = let("is_minus_one", b.equal(like(b, -1)))
        result = divide(a, let("divisor", tirx.Select(is_minus_one, like(b, 1), safe)))
        return tirx.Select(is_minus_one, a * like(a, at_minus_one), result)

    return guarded


def one_plus_erf(x: Expr) -> Expr:
    return functions.normal_cdf(let("x", x * like(x, math.sqrt(2)))) * like(x, 2)


def _erf(x: Expr) -> Expr:
    if dtype_of(x) == "float64":
        return tirx.erf(x)
    series = like(x, 0)
    for coefficient in reversed(_ERF_SERIES):
        series = series * (x * x) + like(x, coefficient * 2 / math.sqrt(math.pi))
    return tirx.Select(tirx.abs(x) < like(x, _SMALL), x * series, one_plus_erf(x) - like(x, 1))


def _gelu_tanh(x: Expr) -> Expr:
    inner = x * like(x, math.sqrt(8 / math.pi)) * (x * x * like(x, 0.044715) + like(x, 1))
    return x * functions.sigmoid(let("inner", inner))


def _fmod(a: Expr, b: Expr) -> Expr:
    name = "fmodf" if dtype_of(a) == "float32" else "fmod"
    return tirx.call_pure_extern(dtype_of(a), name, a, b)


def _round(x: Expr) -> Expr:
    """Ties go to even. From `whole` on, every float is an integer."""
    whole = like(x, 2.0 ** (23 if dtype_of(x) == "float32" else 52))
    shift = let("shift", tirx.Select(x < like(x, 0), like(x, 0) - whole, whole))
    return tirx.Select(tirx.abs(x) < whole, let("shifted", x + shift) - shift, x)


maximum = _extreme(operator.gt)
minimum = _extreme(operator.lt)


def vectorizes(op: str, dtype: str) -> bool:
    """TVM cannot put a branch or most C library calls into a vector loop that has a `let`."""
    is_library_call = (op == "mod" and "float" in dtype) or (
        op in ("erf", "one_plus_erf", "nn.gelu") and dtype == "float64"
    )
    return not is_library_call and op not in ("index", "divisor")


OPERATIONS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda a, b: a / b if _is_float(a) else _guarded(tirx.truncdiv, -1)(a, b),
    "mod": lambda a, b: _fmod(a, b) if _is_float(a) else _guarded(tirx.truncmod, 0)(a, b),
    "floor_mod": _guarded(tirx.floormod, 0),
    "power": tirx.power,
    "maximum": maximum,
    "minimum": minimum,
    "equal": lambda a, b: a.equal(b),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": tirx.And,
    "logical_or": tirx.Or,
    "logical_xor": lambda a, b: tirx.And(tirx.Or(a, b), tirx.Not(tirx.And(a, b))),
    "logical_not": tirx.Not,
    "where": tirx.Select,
    "negative": lambda x: x * like(x, -1),
    "abs": tirx.abs,
    "floor": tirx.floor,
    "ceil": tirx.ceil,
    "round": _round,
    "sqrt": tirx.sqrt,
    "rsqrt": lambda x: like(x, 1) / tirx.sqrt(x),
    "sin": tirx.sin,
    "cos": tirx.cos,
    "exp": functions.exp,
    "log": functions.log,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "erf": _erf,
    "one_plus_erf": one_plus_erf,
    "isnan": is_nan,
    "nn.relu": lambda x: maximum(x, like(x, 0)),
    "nn.gelu": lambda x: x * functions.normal_cdf(x),
    "nn.gelu_tanh": _gelu_tanh,
}
