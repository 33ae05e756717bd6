"""The arithmetic for which TVM's converters are missing, wrong or slow."""

from __future__ import annotations

import functools
import math

from tvm import relax

from tvm_attn.kernels.model.nodes import arithmetic_of
from tvm_attn.onnx.frontend.builder import Builder
from tvm_attn.onnx.frontend.files import dtype_named
from tvm_attn.onnx.frontend.node import MICROSOFT, Node, axis_in, converts
from tvm_attn.relax.graph import Value, dtype_of, shape_of

_CHAINED = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


@converts(*_CHAINED)
def _chained(node: Node, b: Builder) -> Value:
    """TVM's would stack the operands in memory."""
    return functools.reduce(
        functools.partial(b.apply, _CHAINED[node.proto.op_type]), node.tensors()
    )


@converts("Pow")
def _pow(node: Node, b: Builder) -> Value:
    """TVM's takes no exponent of another dtype."""
    x, exponent = node.tensors()
    real = dtype_of(x if "float" in dtype_of(x) or "float" not in dtype_of(exponent) else exponent)
    return b.astype(b.apply("power", b.astype(x, real), b.astype(exponent, real)), dtype_of(x))


@converts("IsInf")
def _is_inf(node: Node, b: Builder) -> Value:
    """TVM's ignores the attributes."""
    ends = {"detect_negative": -math.inf, "detect_positive": math.inf}
    wanted = (end if node.attribute(name, 1) else math.nan for name, end in ends.items())
    return b.apply("logical_or", *(b.apply("equal", node.tensor(0), end) for end in wanted))


@converts("Clip")
def _clip(node: Node, b: Builder) -> Value:
    """TVM's is a kernel of its own, which loses NaN."""
    x = node.tensor(0)
    for place, name, op in ((1, "min", "maximum"), (2, "max", "minimum")):
        bound = node.tensor(place) if node.has(place) else node.attribute(name, None)
        x = x if bound is None else b.apply(op, x, bound)
    return x


@converts("Cast", "CastLike")
def _cast(node: Node, b: Builder) -> Value:
    """TVM's takes several more steps to an integer, of which some do not fuse."""
    node.ignore("saturate", "round_mode")  # Both only concern float8.
    dtype = dtype_of(node.tensor(1)) if node.has(1) else dtype_named(node.attribute("to"))
    return b.astype(node.tensor(0), dtype)


@converts("ThresholdedRelu")
def _thresholded_relu(node: Node, b: Builder) -> Value:
    """TVM's makes NaN of -inf."""
    x = node.tensor(0)
    return b.apply("where", b.apply("greater", x, node.attribute("alpha", 1.0)), x, 0)


@converts("Elu", "Selu")
def _elu(node: Node, b: Builder) -> Value:
    """TVM's takes only float32."""
    x = node.tensor(0)
    is_scaled = node.proto.op_type == "Selu"
    alpha = node.attribute("alpha", 1.6732632423543772 if is_scaled else 1.0)
    below = b.apply("multiply", b.apply("subtract", b.apply("exp", x), 1), alpha)
    result = b.apply("where", b.apply("less", x, 0), below, x)
    return b.apply(
        "multiply", result, node.attribute("gamma", 1.0507009873554805 if is_scaled else 1)
    )


@converts(MICROSOFT + "FastGelu")
def _fast_gelu(node: Node, b: Builder) -> Value:
    """TVM's rounds its constants to the input's dtype."""
    x = b.apply("add", *node.tensors()) if node.has(1) else node.tensor(0)
    return b.emit(relax.op.nn.gelu_tanh(x))


@converts("Swish", MICROSOFT + "QuickGelu")
def _swish(node: Node, b: Builder) -> Value:
    x = node.tensor(0)
    alpha = node.attribute("alpha", 1.0 if node.proto.op_type == "Swish" else 1.702)
    return b.apply("multiply", x, b.apply("sigmoid", b.apply("multiply", x, alpha)))


@converts("ReduceL2")
def _reduce_l2(node: Node, b: Builder) -> Value:
    """Over no axes, TVM's keeps the signs."""
    x = node.tensor(0)
    keeps = bool(node.attribute("keepdims", 1))
    rank = len(shape_of(x))
    spares = node.attribute("noop_with_empty_axes", 0)
    axes = [axis_in(n, rank) for n in node.constants(1, "axes") or ([] if spares else range(rank))]
    wide = b.astype(x, "float64" if "int" in dtype_of(x) else arithmetic_of(dtype_of(x)))
    total = b.emit(relax.op.sum(b.apply("multiply", wide, wide), axes, keeps))
    return b.astype(b.apply("sqrt", total), dtype_of(x))


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node, b: Builder) -> list[Value]:
    """TVM's divides by 0 if the input is all zeros."""
    x = node.tensor(0)
    low = b.apply("minimum", b.emit(relax.op.min(x)), 0)
    span = b.apply("subtract", b.apply("maximum", b.emit(relax.op.max(x)), 0), low)
    scale = b.apply("where", b.apply("equal", span, 0), 1, b.apply("divide", span, 255))
    zero = b.astype(b.apply("round", b.apply("divide", b.apply("negative", low), scale)), "uint8")
    return [b.emit(relax.op.quantize(x, scale, zero, -1, "uint8")), scale, zero]
