"""The functions that a mod may use, by their names in torch, NumPy and Python's operators."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tvm_attn.runtime.tensors import dtype_name
from tvm_attn.spec import FLOAT_KINDS
from tvm_attn.tracing.graph import (
    Node,
    TraceError,
    as_kind,
    cast,
    comparison,
    node,
    operation,
    power,
    promoted,
    where,
)

Function = Callable[..., Node]

add, mul = operation("add", 2, "bool", "or"), operation("mul", 2, "bool", "and")
minimum, maximum = operation("min", 2, "bool", "and"), operation("max", 2, "bool", "or")
sub, floor_divide, remainder = (operation(op, 2, "int") for op in ("sub", "floordiv", "mod"))
negative, absolute = (operation(op, 1, "int") for op in ("neg", "abs"))
true_divide = operation("div", 2, "float")
less = comparison("lt")
greater = comparison("lt", True)
exp, log, log1p, sqrt, tanh, sigmoid, cdf = (
    operation(op, 1, "float") for op in ("exp", "log", "log1p", "sqrt", "tanh", "sigmoid", "cdf")
)
equal, unequal = comparison("eq"), comparison("ne")


def _logical(op: str, count: int) -> Function:
    return lambda *values: operation(op, count, "bool")(*(as_kind(x, "bool") for x in values))


def _rounding(op: str) -> Function:
    return lambda x: operation(op, 1, "float")(x) if node(x).kind in FLOAT_KINDS else node(x)


def _sign(x: object) -> Node:
    return as_kind(sub(greater(x, 0), less(x, 0)), node(x).kind)


def _divide(a: object, b: object, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "trunc":
        return mul(floor_divide(absolute(a), absolute(b)), mul(_sign(a), _sign(b)))
    if rounding_mode not in (None, "floor"):
        raise TypeError(f"rounding_mode is {rounding_mode!r}")
    return (floor_divide if rounding_mode else true_divide)(a, b)


def _clamp(
    x: object, min: object = None, max: object = None, a_min: object = None, a_max: object = None
) -> Node:
    for bound, is_past in ((min, less), (a_min, less), (max, greater), (a_max, greater)):
        x = x if bound is None else where(is_past(x, bound), bound, x)  # a tie keeps x's gradient
    return node(x)


def _gelu(x: object, approximate: str = "none") -> Node:
    if approximate == "none":
        return mul(x, cdf(x))
    return mul(x, sigmoid(mul(add(x, mul(power(x, 3), 0.044715)), math.sqrt(8 / math.pi))))


def _log_sigmoid(x: object) -> Node:
    x = node(x)
    return sub(minimum(x, 0), log1p(exp(negative(absolute(x)))))


def _softplus(x: object, beta: object = 1.0, threshold: object = 20.0) -> Node:
    scaled = mul(x, beta)
    smooth = true_divide(negative(_log_sigmoid(negative(scaled))), beta)
    return where(greater(scaled, threshold), x, smooth)


def _fmod(a: object, b: object) -> Node:
    """This remainder has the sign of `a`, as in C."""
    a, b = promoted((a, b), "int")
    if a.kind != "int":
        return Node("fmod", a.kind, a, b)
    rest = remainder(a, b)
    return where(mul(unequal(rest, 0), unequal(less(a, 0), less(b, 0))), sub(rest, b), rest)


def _named(dtype: object) -> str:
    for kind, name in ((bool, "bool"), (int, "int64"), (float, "float64")):
        if dtype is kind:
            return name
    name = dtype_name(dtype)
    return name if name in ("cpu", "bfloat16") else np.dtype(name).name


def _to(x: object, *targets: object, dtype: object = None, **placement: object) -> Node:
    """`Tensor.to` also takes a device, or a tensor to be like."""
    for target in (*targets, dtype):
        target = target if isinstance(target, type) else getattr(target, "dtype", target)
        if target is not None and _named(target) != "cpu":
            x = cast(x, _named(target))
    return node(x)


def _filled(like: object, fill_value: object, dtype: object = None, **placement: object) -> Node:
    return _to(fill_value, dtype) if dtype else as_kind(fill_value, node(like).kind)


def _new(fill: bool) -> Function:
    return lambda like, size=(), **options: _filled(like, fill, **options)


def _casting(dtype: str) -> Function:
    return lambda x: cast(x, dtype)


_BY_NAMES: dict[str, Function] = {
    "add": add,
    "sub subtract": sub,
    "mul multiply": mul,
    "div divide truediv true_divide": _divide,
    "floordiv floor_divide": floor_divide,
    "mod remainder": remainder,
    "fmod": _fmod,
    "pow power": power,
    "square": lambda x: power(x, 2),
    "reciprocal": lambda x: true_divide(1, x),
    "neg negative": negative,
    "pos positive clone contiguous": node,
    "abs absolute fabs": absolute,
    "sign": _sign,
    "minimum min": minimum,
    "maximum max": maximum,
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "lt less": less,
    "gt greater": greater,
    "le less_equal": comparison("le"),
    "ge greater_equal": comparison("le", swaps=True),
    "eq equal": equal,
    "ne not_equal": unequal,
    "isnan": lambda x: unequal(x, x),
    "isinf": lambda x: equal(absolute(x), math.inf),
    "isposinf": lambda x: equal(x, math.inf),
    "isneginf": lambda x: equal(x, -math.inf),
    "isfinite": lambda x: less(absolute(x), math.inf),
    **{f"{op} bitwise_{op}": operation(op, 2, "bool") for op in ("and", "or", "xor")},
    **{f"logical_{op}": _logical(op, 2) for op in ("and", "or", "xor")},
    "invert bitwise_not": operation("not", 1, "bool"),
    "logical_not": _logical("not", 1),
    "lshift left_shift bitwise_left_shift": operation("shl", 2, "int"),
    "rshift right_shift bitwise_right_shift": operation("shr", 2, "int"),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "exp": exp,
    "log": log,
    "log1p": log1p,
    "sqrt": sqrt,
    "rsqrt": lambda x: true_divide(1, sqrt(x)),
    "tanh": tanh,
    "sigmoid expit": sigmoid,
    **{op: operation(op, 1, "float") for op in ("exp2", "expm1", "log2", "sin", "cos", "tan")},
    "erf": operation("erf", 1, "float"),
    "relu": lambda x, inplace=False: where(comparison("le")(x, 0), 0, x),
    "silu": lambda x, inplace=False: mul(x, sigmoid(x)),
    "gelu": _gelu,
    "softplus": _softplus,
    "logsigmoid log_sigmoid log_expit": _log_sigmoid,
    **{op: _rounding(op) for op in ("floor", "ceil", "trunc")},
    "round rint": _rounding("round"),
    "to astype type type_as": _to,
    **{x: _casting(x) for x in ("bool", "bfloat16")},
    **{x: _casting(f"float{bits}") for x, bits in (("half", 16), ("float", 32), ("double", 64))},
    **{x: _casting(f"int{bits}") for x, bits in (("short", 16), ("int", 32), ("long", 64))},
    "detach": lambda x: Node("detach", node(x).kind, node(x)),
    "new_tensor": _filled,
    "new_ones ones_like": _new(True),
    "new_zeros zeros_like": _new(False),
    "full_like": _filled,
    "new_full": lambda like, size, fill_value, **options: _filled(like, fill_value, **options),
}
FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}


def unknown(name: str) -> TraceError:
    return TraceError(
        f"got a call of {name}, which cannot be compiled; expected operators and elementwise "
        "functions such as where, abs, minimum, clamp, exp, log and tanh. For anything else, "
        "compute a tensor beforehand and index it"
    )


def call(name: str, *arguments: object, **options: object) -> Node:
    if name not in FUNCTIONS:
        raise unknown(name)
    if "input" in options and name != "where":
        arguments = options.pop("input"), *arguments
    if "other" in options and len(options) == 1:
        arguments = *arguments, options.pop("other")
    try:
        return FUNCTIONS[name](*arguments, **options)
    except TraceError:
        raise
    except TypeError:
        given = ", ".join([f"{len(arguments)} arguments", *options])
        expected = "its plain form, on values that are passed by position"
        raise TraceError(f"got a form of {name} with {given}; expected {expected}") from None
