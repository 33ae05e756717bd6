"""The operators that make, select and rearrange elements.

TVM's converters lose symbolic sizes, or take an index below minus the size for a valid one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax, tirx

from tvm_attn.onnx.frontend.builder import Builder, Operand, shape, sizes_array
from tvm_attn.onnx.frontend.node import Node, axis_in, converts
from tvm_attn.relax import sizes
from tvm_attn.relax.graph import Value, constant, dtype_of, shape_of
from tvm_attn.relax.sizes import Size


@converts("Identity", "Dropout")
def _identity(node: Node, b: Builder) -> Operand:
    node.ignore("ratio", "seed", "is_test")
    if any(node.constants(2) or ()):
        raise ValueError("dropout in training mode is not supported")
    return [node.inputs[0], b.full(shape(node.inputs[0]), True, "bool") if node.wants(1) else None]


@converts("Shape", "Size")
def _shape(node: Node, _: Builder) -> Operand:
    dims = shape(node.inputs[0])[node.attribute("start", 0) : node.attribute("end", None)]
    is_count = node.proto.op_type == "Size"
    return sizes_array([sizes.product(dims)], ()) if is_count else sizes_array(dims, (len(dims),))


@converts("If")
def _if(node: Node, _: Builder) -> list[Operand]:
    branches = node.attribute("else_branch"), node.attribute("then_branch")
    return node.inline(branches[all(node.constants(0) or ())], [])


@converts("Reshape")
def _reshape(node: Node, b: Builder) -> Value:
    before = shape(node.inputs[0])
    dims = list(node.sizes(1, "shape") or ())
    copies_zeros = not node.attribute("allowzero", 0)
    for n, size in enumerate(dims[: len(before)] if copies_zeros else ()):
        if sizes.equals(size, 0):
            dims[n] = before[n]
        elif size in b.read_from:
            dims[n] = tirx.Select(size.equal(0), sizes.expression(before[n]), size)
    if any(sizes.equals(x, -1) for x in dims):
        rest = sizes.quotient(before, [x for x in dims if not sizes.equals(x, -1)])
        dims = [rest if sizes.equals(x, -1) else x for x in dims]
    elif not all(sizes.at_most(0, x) for x in dims):  # Only a run knows whether one of them is -1.
        others = sizes.larger(sizes.product(sizes.larger(x, -x) for x in dims), 1)
        rest = sizes.expression(sizes.product(before) // others)
        dims = [x if sizes.at_most(0, x) else tirx.Select(x.equal(-1), rest, x) for x in dims]
    return b.reshape(node.tensor(0), dims)


@converts("Unsqueeze")
def _unsqueeze(node: Node, b: Builder) -> Value:
    """The recogniser sees through a reshape in more places than through TVM's `expand_dims`."""
    axes = node.constants(1, "axes") or []
    rank = len(shape(node.inputs[0])) + len(axes)
    return b.unsqueeze(node.tensor(0), *(axis_in(x, rank) for x in axes))


@converts("Squeeze")
def _squeeze(node: Node, b: Builder) -> Value:
    dims = shape(node.inputs[0])
    axes = node.constants(1, "axes")
    if axes is None and not all(isinstance(x, int) for x in dims):
        raise ValueError("without axes, the rank of its result depends on the inputs' sizes")
    gone = (
        [n for n, x in enumerate(dims) if x == 1]
        if axes is None
        else [axis_in(x, len(dims)) for x in axes]
    )
    return b.reshape(node.tensor(0), [x for n, x in enumerate(dims) if n not in gone])


@converts("Expand")
def _expand(node: Node, b: Builder) -> Value:
    own = shape(node.inputs[0])
    wanted = node.sizes(1) or []
    padded = ([1] * (max(len(own), len(wanted)) - len(x)) + list(x) for x in (own, wanted))

    def wider(size: Size, other: Size) -> Size:
        if sizes.equals(other, 1) or (isinstance(size, int) and size != 1):
            return size
        if other in b.read_from and not sizes.equals(size, 1):
            return tirx.Select(other.equal(1), size, other)
        return other

    return b.broadcast(node.tensor(0), [wider(*pair) for pair in zip(*padded, strict=True)])


@converts("Tile")
def _tile(node: Node, b: Builder) -> Value:
    return b.tile(node.tensor(0), node.sizes(1) or [])


@converts("ConstantOfShape")
def _constant_of_shape(node: Node, b: Builder) -> Value:
    value = node.attribute("value", np.zeros(1, "float32"))
    return b.broadcast(b.tensor(value.reshape(())), node.sizes(0) or [])


@converts("Range")
def _range(node: Node, b: Builder) -> Value:
    node.ignore("stash_type")
    first = node.tensor(0)
    (step,) = node.constants(2) or [0]
    if not step or step != int(step):
        raise ValueError(f"a step of {step} is not supported, only whole ones")
    if "float" in dtype_of(first):
        span = b.apply("divide", b.apply("subtract", node.tensor(1), first), step)
        (count,) = b.sizes(b.apply("ceil", span))
    else:
        (start,), (stop,) = (b.sizes(x) for x in node.inputs[:2])
        count = ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
    counts = b.astype(b.arange(sizes.larger(sizes.simplify(count), 0)), dtype_of(first))
    return b.apply("add", b.apply("multiply", counts, step), b.reshape(first, ()))


@converts("Concat")
def _concat(node: Node, b: Builder) -> Value:
    pieces = node.tensors()
    axis = node.attribute("axis")
    axis = axis_in(axis, len(shape_of(pieces[0])))
    return b.concat(pieces, axis)


@converts("Split")
def _split(node: Node, b: Builder) -> list[Value]:
    dims = shape(node.inputs[0])
    count = node.attribute("num_outputs", len(node.proto.output))
    axis = axis_in(node.attribute("axis", 0), len(dims))
    widths = node.sizes(1, "split")
    if widths is None:
        each = sizes.simplify((dims[axis] + count - 1) // count)
        widths = [*[each] * (count - 1), dims[axis] - each * (count - 1)]
    return b.split(node.tensor(0), axis, widths)


@converts("Slice")
def _slice(node: Node, b: Builder) -> Value:
    x = node.tensor(0)
    starts = node.sizes(1, "starts") or []
    stops = node.sizes(2, "ends") or []
    axes = node.constants(3, "axes") or range(len(starts))
    steps = node.constants(4) or [1] * len(starts)
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        x = b.slice(x, axis_in(axis, len(shape_of(x))), start, stop, step)
    return x


@converts("Gather")
def _gather(node: Node, b: Builder) -> Value:
    axis = axis_in(node.attribute("axis", 0), len(shape(node.inputs[0])))
    return b.take(node.tensor(0), node.tensor(1), axis)


@converts("GatherElements")
def _gather_elements(node: Node, b: Builder) -> Value:
    axis = axis_in(node.attribute("axis", 0), len(shape(node.inputs[0])))
    return b.emit(relax.op.gather_elements(*node.tensors(), axis))


@converts("GatherND")
def _gather_nd(node: Node, b: Builder) -> Value:
    data = node.tensor(0)
    indices = b.astype(node.tensor(1), "int64")
    return b.emit(relax.op.gather_nd(data, indices, node.attribute("batch_dims", 0)))


@converts("ScatterND")
def _scatter_nd(node: Node, b: Builder) -> Value:
    data, indices, updates = node.tensors()
    *lead, depth = shape_of(indices)
    updates = b.broadcast(updates, [*lead, *shape_of(data)[depth:]])
    reduction: Any = node.choice("reduction", "none", "add", "mul", "max", "min")
    return b.emit(relax.op.scatter_nd(data, indices, updates, reduction.replace("none", "update")))


@converts("Pad")
def _pad(node: Node, b: Builder) -> Value:
    node.choice("mode", "constant")
    x = node.tensor(0)
    pads = node.constants(1, "pads") or []
    fill = node.tensor(2) if node.has(2) else constant(node.attribute("value", 0), dtype_of(x))
    axes = node.constants(3) or range(len(shape_of(x)))
    for axis, *ends in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x = b.pad_or_crop(x, axis_in(axis, len(shape_of(x))), ends, b.reshape(fill, ()))
    return x
