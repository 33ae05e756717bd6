"""Normalisations and statistics, as plain operations that fuse into one kernel."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import relax

from tvm_attn.kernels.model.nodes import arithmetic_of
from tvm_attn.relax import sizes
from tvm_attn.relax.backend.expansions.table import expands
from tvm_attn.relax.builder import Builder
from tvm_attn.relax.graph import Value, dtype_of, op_name, shape_of


def normalized(
    b: Builder,
    x: Value,
    axes: Sequence[int],
    epsilon: float,
    centers: bool,
    weights: Sequence[Value | None],
) -> list[Value]:
    """Returns the result, the mean if it `centers`, and the inverse deviation.

    `weights` are a scale and a bias.
    """
    wide = b.astype(x, arithmetic_of(dtype_of(x)))
    mean = b.mean(wide, axes) if centers else None
    wide = wide if mean is None else b.apply("subtract", wide, mean)
    inverse = b.apply(
        "rsqrt", b.apply("add", b.mean(b.apply("multiply", wide, wide), axes), epsilon)
    )
    result = b.astype(
        b.apply("multiply", wide, inverse), dtype_of(x if weights[0] is None else weights[0])
    )
    for op, weight in zip(("multiply", "add"), weights, strict=True):
        result = result if weight is None else b.apply(op, result, weight)
    return [result, mean, inverse] if centers else [result, inverse]


def _along(b: Builder, weight: Value, axes: Sequence[int], rank: int) -> Value:
    """Returns a weight of these axes in a shape that broadcasts."""
    own = {int(x) % rank for x in axes}
    return b.unsqueeze(weight, *(n for n in range(rank) if n not in own))


def _weights(b: Builder, call: Value, axes: Sequence[int]) -> list[Value | None]:
    rank = len(shape_of(call.args[0]))
    used = call.attrs.scale, call.attrs.center
    pairs = zip(call.args[1:3], used, strict=True)
    return [_along(b, weight, axes, rank) if is_used else None for weight, is_used in pairs]


def _scaled(b: Builder, x: Value, weights: Sequence[Value | None]) -> Value:
    for op, weight in zip(("multiply", "add"), weights, strict=True):
        x = x if weight is None else b.apply(op, x, b.astype(weight, dtype_of(x)))
    return x


@expands("nn.layer_norm")
def _layer_norm(b: Builder, call: Value) -> Value:
    axes = [*map(int, call.attrs.axes)]
    return normalized(b, call.args[0], axes, call.attrs.epsilon, True, _weights(b, call, axes))[0]


@expands("nn.rms_norm")
def _rms_norm(b: Builder, call: Value) -> Value:
    x, gain = call.args
    axes = [*map(int, call.attrs.axes)]
    weights = _along(b, gain, axes, len(shape_of(x))), None
    return normalized(b, x, axes, call.attrs.epsilon, False, weights)[0]


@expands("nn.instance_norm")
def _instance_norm(b: Builder, call: Value) -> Value:
    attrs = call.attrs
    weights = _weights(b, call, [attrs.channel_axis])
    return normalized(b, call.args[0], [*map(int, attrs.axes)], attrs.epsilon, True, weights)[0]


def _has_channels_first(call: Value) -> bool:
    rank = len(shape_of(call))
    axes = sorted(int(x) % rank for x in (call.attrs.channel_axis, *call.attrs.axes))
    return call.attrs.channel_axis == 1 and axes == [*range(1, rank)]


@expands("nn.group_norm", when=_has_channels_first)
def _group_norm(b: Builder, call: Value) -> Value:
    dims = shape_of(call)
    groups = int(call.attrs.num_groups)
    rows = b.reshape(call.args[0], [dims[0], groups, sizes.quotient(dims[1:], [groups])])
    rows = b.astype(rows, arithmetic_of(dtype_of(call)))
    result = normalized(b, rows, [2], call.attrs.epsilon, True, [None, None])[0]
    return b.astype(_scaled(b, b.reshape(result, dims), _weights(b, call, [1])), dtype_of(call))


@expands("nn.batch_norm", when=lambda call: not call.attrs.training)
def _batch_norm(b: Builder, call: Value) -> Value:
    x, _, _, *statistics = call.args
    real = arithmetic_of(dtype_of(x))
    axes = [call.attrs.axis]
    mean, variance = (_along(b, b.astype(one, real), axes, len(shape_of(x))) for one in statistics)
    inverse = b.apply("rsqrt", b.apply("add", variance, call.attrs.epsilon))
    result = b.apply("multiply", b.apply("subtract", b.astype(x, real), mean), inverse)
    result = _scaled(b, result, _weights(b, call, axes))
    return relax.Tuple([b.astype(result, dtype_of(x)), *statistics])


@expands("variance", "std")
def _variance(b: Builder, call: Value) -> Value:
    x = b.astype(call.args[0], arithmetic_of(dtype_of(call)))
    axes = [*map(int, range(len(shape_of(x))) if call.attrs.axis is None else call.attrs.axis)]
    x = b.apply("subtract", x, b.mean(x, axes))
    result = b.mean(b.apply("multiply", x, x), axes)
    result = b.apply("sqrt", result) if op_name(call) == "std" else result
    return b.reshape(b.astype(result, dtype_of(call)), shape_of(call))


@expands("nn.log_softmax")
def _log_softmax(b: Builder, call: Value) -> Value:
    """The largest weight stays out of the sum, in which it would swamp the small ones."""
    axis = int(call.attrs.axis)
    x = b.astype(call.args[0], arithmetic_of(dtype_of(call)))
    x = b.apply("subtract", x, b.emit(relax.op.max(x, axis, keepdims=True)))
    is_max = b.apply("equal", x, 0)
    terms = b.apply("where", is_max, 0, b.apply("exp", x)), b.astype(is_max, dtype_of(x))
    small, maxima = (b.emit(relax.op.sum(one, axis, keepdims=True)) for one in terms)
    rest = b.apply("add", small, b.apply("subtract", maxima, 1))
    total = b.apply("add", rest, 1)
    rounded = b.apply("subtract", total, 1)
    logarithm = b.apply("multiply", b.apply("log", total), b.apply("divide", rest, rounded))
    logarithm = b.apply("where", b.apply("equal", rounded, 0), rest, logarithm)
    return b.astype(b.apply("subtract", x, logarithm), dtype_of(call))
