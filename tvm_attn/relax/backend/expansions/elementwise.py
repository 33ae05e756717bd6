"""Elementwise operators."""

from __future__ import annotations

import math

import numpy as np

from tvm_attn.relax.backend.expansions.table import expands
from tvm_attn.relax.builder import Builder
from tvm_attn.relax.graph import Value, dtype_of, op_name, shape_of


@expands("clip")
def _clip(b: Builder, call: Value) -> Value:
    x, low, high = call.args
    for op, bound in (("maximum", low.value), ("minimum", high.value)):
        if "float" not in dtype_of(x):  # A bound may lie outside an integer's range.
            limits = np.iinfo(dtype_of(x))
            bound = min(max(bound, limits.min), limits.max)
        x = b.apply(op, x, bound)
    return x


@expands("sign")
def _sign(b: Builder, call: Value) -> Value:
    """Zeros and NaN stay as they are."""
    (x,) = call.args
    capped = b.apply("where", b.apply("greater", x, 0), 1, x)
    if dtype_of(x).startswith("uint"):
        return capped
    return b.apply("where", b.apply("less", x, 0), -1, capped)


@expands("nn.leakyrelu")
def _leaky_relu(b: Builder, call: Value) -> Value:
    (x,) = call.args
    return b.apply("where", b.apply("less", x, 0), b.apply("multiply", x, call.attrs.alpha), x)


@expands("nn.prelu")
def _prelu(b: Builder, call: Value) -> Value:
    x, slope = call.args
    rank = len(shape_of(x))
    slope = b.unsqueeze(slope, *range(1, rank - int(call.attrs.axis) % rank))
    return b.apply("where", b.apply("less", x, 0), b.apply("multiply", x, slope), x)


@expands("nn.silu")
def _silu(b: Builder, call: Value) -> Value:
    (x,) = call.args
    return b.apply("multiply", x, b.apply("sigmoid", x))


@expands("square")
def _square(b: Builder, call: Value) -> Value:
    return b.apply("multiply", *call.args, *call.args)


@expands("not_equal")
def _not_equal(b: Builder, call: Value) -> Value:
    return b.apply("logical_not", b.apply("equal", *call.args))


@expands("isinf", "isfinite", when=lambda call: "float" in dtype_of(call.args[0]))
def _is_infinite(b: Builder, call: Value) -> Value:
    comparison = "equal" if op_name(call) == "isinf" else "less"
    return b.apply(comparison, b.apply("abs", *call.args), math.inf)


@expands(
    *(f"bitwise_{x}" for x in ("and", "or", "xor", "not")),
    when=lambda call: dtype_of(call) == "bool",
)
def _bitwise(b: Builder, call: Value) -> Value:
    return b.apply(op_name(call).replace("bitwise", "logical"), *call.args)


@expands(
    *(f"logical_{x}" for x in ("and", "or", "xor", "not")),
    when=lambda call: dtype_of(call.args[0]) != "bool",
)
def _logical(b: Builder, call: Value) -> Value:
    result = b.apply(op_name(call), *(b.astype(x, "bool") for x in call.args))
    return b.astype(result, dtype_of(call))


@expands("floor_divide")
def _floor_divide(b: Builder, call: Value) -> Value:
    """TVM's own code would crash at an integer divisor of 0."""
    x, divisor = call.args
    if "float" in dtype_of(x):
        return b.apply("floor", b.apply("divide", x, divisor))
    rest = b.apply("floor_mod", x, divisor)
    return b.apply("divide", b.apply("subtract", x, rest), divisor)


@expands("floor_mod", when=lambda call: "float" in dtype_of(call))
def _floor_mod(b: Builder, call: Value) -> Value:
    divisor = call.args[1]
    rest = b.apply("mod", *call.args)
    is_opposite = b.apply("less", b.apply("multiply", rest, b.apply("sign", divisor)), 0)
    return b.apply("where", is_opposite, b.apply("add", rest, divisor), rest)
