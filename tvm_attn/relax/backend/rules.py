"""The Relax operators that become fusable tensors directly.

A rule takes the result's shape and dtype, the call's attributes and its lowered arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_attn.kernels.model.nodes import REDUCTIONS, arithmetic_of
from tvm_attn.kernels.model.operations import OPERATIONS
from tvm_attn.relax import views
from tvm_attn.relax.backend.plan import Word
from tvm_attn.relax.backend.products import product
from tvm_attn.relax.backend.tensors import Axis, Dims, Tensor, Tensors, whole_axis
from tvm_attn.relax.graph import Attrs

Rule = Callable[..., Tensor]
_RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten", "nn.batch_flatten")
_DIVISIONS = ("divide", "mod", "floor_mod")


def _elementwise(name: str) -> Rule:
    def rule(tensors: Tensors, shape: Dims, dtype: str, _attrs: Attrs, *given: Tensor) -> Tensor:
        operands = list(given)
        if name in _DIVISIONS and "int" in dtype:
            divisor = operands[1]
            if not (divisor.op == "number" and divisor.attrs[0]):
                operands[1] = tensors.elementwise("divisor", [divisor])
        return tensors.elementwise(name, operands, shape, dtype)

    return rule


def _reduction(name: str) -> Rule:
    def rule(tensors: Tensors, shape: Dims, dtype: str, attrs: Attrs, x: Tensor) -> Tensor:
        wide = tensors.astype(x, "uint8" if dtype == "bool" else dtype)
        reduced = tensors.reduce(name, wide, _axes(attrs, wide))
        return tensors.reshape(tensors.astype(reduced, dtype), shape)

    return rule


def _reshape(
    tensors: Tensors, shape: Dims, _dtype: str, _attrs: Attrs, x: Tensor, *_: object
) -> Tensor:
    return tensors.reshape(x, shape)


def _astype(tensors: Tensors, _shape: Dims, dtype: str, _attrs: Attrs, x: Tensor) -> Tensor:
    return tensors.astype(x, dtype)


def _add(tensors: Tensors, shape: Dims, _dtype: str, _attrs: Attrs, *terms: Tensor) -> Tensor:
    for x, other in (terms, terms[::-1]):
        if x.op == "erf" and x.shape == shape and (other.op, other.attrs) == ("number", (1,)):
            return tensors.elementwise("one_plus_erf", x.inputs)  # as in GELU
    return tensors.elementwise("add", terms, shape)


def _power(
    tensors: Tensors, shape: Dims, dtype: str, _attrs: Attrs, x: Tensor, exponent: Tensor
) -> Tensor:
    if exponent.op == "number" and exponent.attrs[0] in (2, 3):
        square = tensors.elementwise("multiply", [x, x], shape)
        return square if exponent.attrs[0] == 2 else tensors.elementwise("multiply", [square, x])
    real = dtype if "float" in dtype else "float64"
    operands = [tensors.astype(one, real) for one in (x, exponent)]
    return tensors.astype(tensors.elementwise("power", operands, shape), dtype)


def _permute_dims(tensors: Tensors, shape: Dims, _dtype: str, attrs: Attrs, x: Tensor) -> Tensor:
    return tensors.permute(x, views.permutation(attrs, len(shape)))


def _broadcast_to(
    tensors: Tensors, shape: Dims, _dtype: str, _attrs: Attrs, x: Tensor, _: list[Word]
) -> Tensor:
    tensors.require_sizes(shape)
    return tensors.broadcast(x, shape, may_stretch=True)


def _strided_slice(
    tensors: Tensors, shape: Dims, _dtype: str, _attrs: Attrs, x: Tensor, *cuts: Any
) -> Tensor:
    axes: list[Axis] = [whole_axis(n) for n in range(len(shape))]
    if x.op == "constant" and all(isinstance(n, int) for cut in cuts for n in cut):
        spans = {axis: slice(*span) for axis, *span in zip(*cuts, strict=True)}
        part = x.content[tuple(spans.get(n, slice(None)) for n in range(len(shape)))]
        if part.shape == shape:  # A slice of a weight stays a constant, and so is packed too.
            return tensors.constant(part)
    tensors.require_sizes(shape)
    for axis, start, stop, stride in zip(*cuts, strict=True):
        axes[axis] = (axis, start, stride)
        size = x.shape[axis]
        inside = tensors.plan.compute("less", stop, tensors.plan.compute("add", size, 1))
        tensors.plan.require(inside, f"it needs {stop} entries of an axis that has {size}")
    return tensors.view(x, shape, axes)


def _arange(
    tensors: Tensors, shape: Dims, dtype: str, _attrs: Attrs, start: Word, _: Word, stride: Word
) -> Tensor:
    return tensors.astype(tensors.make("arange", "int64", shape, (), (start, stride)), dtype)


def _shape_to_tensor(
    tensors: Tensors, shape: Dims, dtype: str, _attrs: Attrs, words: list[Word]
) -> Tensor:
    return tensors.make("sizes", dtype, shape, (), tuple(words))


def _concat(
    tensors: Tensors, shape: Dims, dtype: str, attrs: Attrs, pieces: list[Tensor]
) -> Tensor:
    axis = int(attrs.axis) % len(shape)
    problem = f"cannot join {[list(x.shape) for x in pieces]} along axis {axis}"
    for piece in pieces:
        for n in set(range(len(shape))) - {axis}:
            tensors.plan.require_equal(piece.shape[n], shape[n], problem)
    is_appended = axis == 0 and pieces[0].storage.op == "given"
    return tensors.make("appended" if is_appended else "concat", dtype, shape, pieces, (axis,))


def _take(
    tensors: Tensors, shape: Dims, _dtype: str, attrs: Attrs, x: Tensor, index: Tensor
) -> Tensor:
    axis = int(attrs.axis) % len(x.shape)
    added = len(index.shape) - 1
    size = x.shape[axis]
    is_fixed = (index.op, index.shape) == ("number", ())  # One fixed entry needs no gather.
    if is_fixed and isinstance(size, int) and -size <= index.attrs[0] < size:
        walked = [whole_axis(n - (n > axis)) for n in range(len(x.shape))]
        walked[axis] = (None, index.attrs[0] % size, 0)
        return tensors.view(x, shape, walked)
    axes = [None if n == axis else n + added * (n > axis) for n in range(len(x.shape))]
    index = tensors.reshape(index, index.shape + (1,) * (len(x.shape) - axis - 1))
    return tensors.gather(x, shape, axes, [index])


def _gather_elements(
    tensors: Tensors, shape: Dims, _dtype: str, attrs: Attrs, x: Tensor, index: Tensor
) -> Tensor:
    axes = [None if n == int(attrs.axis) % len(shape) else n for n in range(len(shape))]
    for n in (n for n in axes if n is not None):
        is_inside = tensors.plan.compute(
            "less", shape[n], tensors.plan.compute("add", x.shape[n], 1)
        )
        tensors.plan.require(
            is_inside, f"the indices {list(shape)} outgrow the data {list(x.shape)}"
        )
    return tensors.gather(x, shape, axes, [index])


def _gather_nd(
    tensors: Tensors, shape: Dims, _dtype: str, attrs: Attrs, x: Tensor, index: Tensor
) -> Tensor:
    batch = int(attrs.batch_dims)
    *lead, depth = index.shape
    assert isinstance(depth, int)
    for ours, theirs in zip(x.shape[:batch], lead, strict=False):
        tensors.plan.require_equal(ours, theirs, "the data and the indices differ in their batch")
    spread = (*lead, *[1] * (len(shape) - len(lead)))
    walked = [whole_axis(n) for n in range(len(lead))]
    parts = [tensors.view(index, spread, [*walked, (None, n, 0)]) for n in range(depth)]
    axes = [*range(batch), *[None] * depth, *range(len(lead), len(shape))]
    return tensors.gather(x, shape, axes, parts)


def _mean(tensors: Tensors, shape: Dims, dtype: str, attrs: Attrs, x: Tensor) -> Tensor:
    axes = _axes(attrs, x)
    real = arithmetic_of(dtype)
    count = tensors.plan.product([x.shape[n] for n in axes])
    divisor = tensors.size(count)
    total = tensors.reduce("sum", tensors.astype(x, real), axes)
    mean = tensors.elementwise("divide", [total, tensors.astype(divisor, real)])
    return tensors.reshape(tensors.astype(mean, dtype), shape)


def _softmax(tensors: Tensors, _shape: Dims, dtype: str, attrs: Attrs, x: Tensor) -> Tensor:
    axes = [int(attrs.axis) % len(x.shape)]
    x = tensors.astype(x, arithmetic_of(dtype))
    shifted = tensors.elementwise("subtract", [x, tensors.reduce("max", x, axes)])
    weights = tensors.elementwise("exp", [shifted])
    shares = tensors.elementwise("divide", [weights, tensors.reduce("sum", weights, axes)])
    return tensors.astype(shares, dtype)


def _quantize(
    tensors: Tensors, shape: Dims, dtype: str, attrs: Attrs, x: Tensor, *pair: Tensor
) -> Tensor:
    scale, zero = _pair(tensors, shape, attrs, pair)
    limits = np.iinfo(dtype)
    levels = tensors.elementwise("divide", [tensors.astype(x, "float32"), scale])
    levels = tensors.elementwise("add", [tensors.elementwise("round", [levels]), zero])
    low, high = (tensors.number(limit, "float32", ()) for limit in (limits.min, limits.max))
    # NaN takes the lowest level, as in ONNX Runtime. Its cast would differ from CPU to CPU.
    is_above = tensors.elementwise("greater", [levels, low], dtype="bool")
    levels = tensors.elementwise("where", [is_above, levels, low], dtype="float32")
    levels = tensors.elementwise("minimum", [levels, high])
    return tensors.astype(levels, dtype)


def _dequantize(
    tensors: Tensors, shape: Dims, dtype: str, attrs: Attrs, x: Tensor, *pair: Tensor
) -> Tensor:
    scale, zero = _pair(tensors, shape, attrs, pair)
    levels = tensors.elementwise("subtract", [tensors.astype(x, "float32"), zero])
    return tensors.astype(tensors.elementwise("multiply", [levels, scale]), dtype)


def _pair(tensors: Tensors, shape: Dims, attrs: Attrs, pair: tuple[Tensor, ...]) -> list[Tensor]:
    """Returns a scale and a zero point in float32, along their axis."""
    after = (1,) * (len(shape) - 1 - int(attrs.axis) % len(shape)) if shape else ()
    spread = (tensors.reshape(x, () if x.shape in ((), (1,)) else x.shape + after) for x in pair)
    return [tensors.astype(x, "float32") for x in spread]


def _matmul(
    tensors: Tensors, shape: Dims, dtype: str, _attrs: Attrs, x: Tensor, w: Tensor
) -> Tensor:
    return product(tensors, shape, dtype, x, w)


def _axes(attrs: Attrs, x: Tensor) -> list[int]:
    rank = len(x.shape)
    return [*range(rank)] if attrs.axis is None else [int(n) % rank for n in attrs.axis]


RULES: dict[str, Rule] = {
    **{name: _elementwise(name) for name in OPERATIONS},
    **{name: _reduction(name) for name in REDUCTIONS},
    **dict.fromkeys(_RESHAPES, _reshape),
    "astype": _astype,
    "add": _add,
    "power": _power,
    "permute_dims": _permute_dims,
    "broadcast_to": _broadcast_to,
    "strided_slice": _strided_slice,
    "arange": _arange,
    "shape_to_tensor": _shape_to_tensor,
    "concat": _concat,
    "take": _take,
    "gather_elements": _gather_elements,
    "gather_nd": _gather_nd,
    "mean": _mean,
    "nn.softmax": _softmax,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "matmul": _matmul,
}
