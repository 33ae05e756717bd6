"""Elementwise operators, reductions and quantization."""

from __future__ import annotations

import functools
import math

import numpy as np
from tvm import relax

from tvm_attn.kernels.model.nodes import arithmetic_of
from tvm_attn.onnx.frontend.builder import Builder
from tvm_attn.onnx.frontend.files import dtype_named
from tvm_attn.onnx.frontend.node import MICROSOFT, Node, axis_in, converts
from tvm_attn.relax import sizes
from tvm_attn.relax.graph import Value, constant, dtype_of, shape_of

_SAME_NAME = "Abs Ceil Cos Erf Exp Floor IsNaN Log Round Sigmoid Sin Sqrt Tanh Where"
_DIRECT = {x: x.lower() for x in _SAME_NAME.split()} | {"Neg": "negative", "Not": "logical_not"}
_CHAINED = {
    "Add": "add",
    "Sum": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Max": "maximum",
    "Min": "minimum",
    "Equal": "equal",
    "Less": "less",
    "Greater": "greater",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
}
_REDUCTIONS = {f"Reduce{x}": x.lower() for x in ("Sum", "Mean", "Max", "Min", "Prod", "L2")}


@converts(*_DIRECT)
def _direct(node: Node, b: Builder) -> Value:
    return b.apply(_DIRECT[node.proto.op_type], *node.tensors())


@converts(*_CHAINED)
def _chained(node: Node, b: Builder) -> Value:
    return functools.reduce(
        functools.partial(b.apply, _CHAINED[node.proto.op_type]), node.tensors()
    )


@converts("Pow")
def _pow(node: Node, b: Builder) -> Value:
    x, exponent = node.tensors()
    real = dtype_of(x if "float" in dtype_of(x) or "float" not in dtype_of(exponent) else exponent)
    return b.astype(b.apply("power", b.astype(x, real), b.astype(exponent, real)), dtype_of(x))


@converts("Mod")
def _mod(node: Node, b: Builder) -> Value:
    is_float = "float" in dtype_of(node.tensor(0))
    truncates = node.choice("fmod", 1) if is_float else node.attribute("fmod", 0)
    return b.apply("mod" if truncates else "floor_mod", *node.tensors())


@converts("Reciprocal")
def _reciprocal(node: Node, b: Builder) -> Value:
    return b.apply("divide", 1, node.tensor(0))


@converts("IsInf")
def _is_inf(node: Node, b: Builder) -> Value:
    ends = {"detect_negative": -math.inf, "detect_positive": math.inf}
    wanted = (end if node.attribute(name, 1) else math.nan for name, end in ends.items())
    return b.apply("logical_or", *(b.apply("equal", node.tensor(0), end) for end in wanted))


@converts("Clip")
def _clip(node: Node, b: Builder) -> Value:
    x = node.tensor(0)
    for place, name, op in ((1, "min", "maximum"), (2, "max", "minimum")):
        bound = node.tensor(place) if node.has(place) else node.attribute(name, None)
        x = x if bound is None else b.apply(op, x, bound)
    return x


@converts("Cast", "CastLike")
def _cast(node: Node, b: Builder) -> Value:
    node.ignore("saturate", "round_mode")  # Both only concern float8.
    dtype = dtype_of(node.tensor(1)) if node.has(1) else dtype_named(node.attribute("to"))
    return b.astype(node.tensor(0), dtype)


@converts("PRelu")
def _prelu(node: Node, b: Builder) -> Value:
    x, slope = node.tensors()
    return b.apply("where", b.apply("less", x, 0), b.apply("multiply", x, slope), x)


@converts("ThresholdedRelu")
def _thresholded_relu(node: Node, b: Builder) -> Value:
    x = node.tensor(0)
    return b.apply("where", b.apply("greater", x, node.attribute("alpha", 1.0)), x, 0)


@converts("Elu", "Selu")
def _elu(node: Node, b: Builder) -> Value:
    x = node.tensor(0)
    is_scaled = node.proto.op_type == "Selu"
    alpha = node.attribute("alpha", 1.6732632423543772 if is_scaled else 1.0)
    below = b.apply("multiply", b.apply("subtract", b.apply("exp", x), 1), alpha)
    result = b.apply("where", b.apply("less", x, 0), below, x)
    return b.apply(
        "multiply", result, node.attribute("gamma", 1.0507009873554805 if is_scaled else 1)
    )


@converts("Relu")
def _relu(node: Node, b: Builder) -> Value:
    return b.emit(relax.op.nn.relu(node.tensor(0)))


@converts("Gelu", *(MICROSOFT + x for x in ("Gelu", "BiasGelu", "FastGelu")))
def _gelu(node: Node, b: Builder) -> Value:
    x = functools.reduce(
        functools.partial(b.apply, "add"),
        filter(lambda x: x is not None, map(node.optional, (0, 1))),
    )
    is_tanh = (
        node.choice("approximate", "none", "tanh") == "tanh" or node.proto.op_type == "FastGelu"
    )
    return b.emit((relax.op.nn.gelu_tanh if is_tanh else relax.op.nn.gelu)(x))


@converts("Swish", MICROSOFT + "QuickGelu")
def _swish(node: Node, b: Builder) -> Value:
    x = node.tensor(0)
    alpha = node.attribute("alpha", 1.0 if node.proto.op_type == "Swish" else 1.702)
    return b.apply("multiply", x, b.apply("sigmoid", b.apply("multiply", x, alpha)))


@converts("Softmax", "LogSoftmax")
def _softmax(node: Node, b: Builder) -> Value:
    # Before opset 13, a softmax takes all axes from `axis` on together.

    x = node.tensor(0)
    is_old = node.opset < 13
    dims = shape_of(x)
    axis = axis_in(node.attribute("axis", 1 if is_old else -1), len(dims))
    x = b.reshape(x, [*dims[:axis], sizes.product(dims[axis:])]) if is_old else x
    if node.proto.op_type == "Softmax":
        return b.reshape(b.emit(relax.op.nn.softmax(x, axis)), dims)
    return b.reshape(b.astype(_log_softmax(b, x, axis), dtype_of(x)), dims)


def _log_softmax(b: Builder, x: Value, axis: int) -> Value:
    """The largest weight stays out of the sum, in which it would swamp the small ones."""
    x = b.astype(x, arithmetic_of(dtype_of(x)))
    x = b.apply("subtract", x, b.emit(relax.op.max(x, axis, keepdims=True)))
    is_max = b.apply("equal", x, 0)
    terms = b.apply("where", is_max, 0, b.apply("exp", x)), b.astype(is_max, dtype_of(x))
    small, maxima = (b.emit(relax.op.sum(one, axis, keepdims=True)) for one in terms)
    rest = b.apply("add", small, b.apply("subtract", maxima, 1))
    total = b.apply("add", rest, 1)
    rounded = b.apply("subtract", total, 1)
    logarithm = b.apply("multiply", b.apply("log", total), b.apply("divide", rest, rounded))
    return b.apply("subtract", x, b.apply("where", b.apply("equal", rounded, 0), rest, logarithm))


@converts(*_REDUCTIONS)
def _reduce(node: Node, b: Builder) -> Value:
    x = node.tensor(0)
    name = _REDUCTIONS[node.proto.op_type]
    keeps = bool(node.attribute("keepdims", 1))
    rank = len(shape_of(x))
    spares = node.attribute("noop_with_empty_axes", 0)
    axes = [axis_in(n, rank) for n in node.constants(1, "axes") or ([] if spares else range(rank))]
    if name != "l2":
        return b.emit(getattr(relax.op, name)(x, axes, keeps))
    wide = b.astype(x, "float64" if "int" in dtype_of(x) else arithmetic_of(dtype_of(x)))
    total = b.emit(relax.op.sum(b.apply("multiply", wide, wide), axes, keeps))
    return b.astype(b.apply("sqrt", total), dtype_of(x))


@converts("ArgMax", "ArgMin")
def _place_of_best(node: Node, b: Builder) -> Value:
    x = node.tensor(0)
    keeps = bool(node.attribute("keepdims", 1))
    axis = axis_in(node.attribute("axis", 0), len(dims := shape_of(x)))
    best = b.emit(
        (relax.op.max if node.proto.op_type == "ArgMax" else relax.op.min)(x, [axis], True)
    )
    places = b.unsqueeze(b.arange(dims[axis]), *range(1, len(dims) - axis))
    none = np.iinfo("int64").max * (-1 if node.choice("select_last_index", 0, 1) else 1)
    is_best = b.apply("equal", x, best)
    if "float" in dtype_of(x):  # NaN wins, as it does in a maximum, but it equals nothing
        is_best = b.apply("logical_or", is_best, b.apply("isnan", x))
    places = b.apply("where", is_best, places, none)
    return b.emit((relax.op.max if none < 0 else relax.op.min)(places, [axis], keeps))


@converts("QuantizeLinear", "DequantizeLinear")
def _quantize(node: Node, b: Builder) -> Value:
    node.ignore("saturate")
    node.choice("block_size", 0)
    node.choice("precision", 0, 1)
    x = node.tensor(0)
    scale = node.tensor(1)
    axis = node.attribute("axis", 1)
    named = dtype_named(code) if (code := node.attribute("output_dtype", 0)) else None
    is_forward = node.proto.op_type == "QuantizeLinear"
    stored = (
        dtype_of(node.tensor(2))
        if node.has(2)
        else (named or "uint8")
        if is_forward
        else dtype_of(x)
    )
    zero = node.tensor(2) if node.has(2) else constant(0, stored)
    if sizes.equals(sizes.product(shape_of(scale)), 1):
        scale = b.reshape(scale, ())
        zero = b.reshape(zero, ())
        axis = -1
    if is_forward:
        return b.emit(relax.op.quantize(b.astype(x, "float32"), scale, zero, axis, stored))
    return b.emit(relax.op.dequantize(x, scale, zero, axis, named or dtype_of(scale)))


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node, b: Builder) -> list[Value]:
    x = node.tensor(0)
    low = b.apply("minimum", b.emit(relax.op.min(x)), 0)
    span = b.apply("subtract", b.apply("maximum", b.emit(relax.op.max(x)), 0), low)
    scale = b.apply("where", b.apply("equal", span, 0), 1, b.apply("divide", span, 255))
    zero = b.astype(b.apply("round", b.apply("divide", b.apply("negative", low), scale)), "uint8")
    return [b.emit(relax.op.quantize(x, scale, zero, -1, "uint8")), scale, zero]
