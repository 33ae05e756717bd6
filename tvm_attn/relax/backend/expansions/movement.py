"""The operators that make, select and rearrange elements."""

from __future__ import annotations

import functools

from tvm import relax

from tvm_attn.relax import sizes
from tvm_attn.relax.backend.expansions.table import expands
from tvm_attn.relax.builder import NO_BOUND, Builder
from tvm_attn.relax.graph import Value, constant, dtype_of, op_name, shape_of


@expands("full", "full_like")
def _full(b: Builder, call: Value) -> Value:
    return b.broadcast(b.astype(call.args[1], dtype_of(call)), shape_of(call))


@expands("zeros", "zeros_like", "ones", "ones_like")
def _zeros_or_ones(b: Builder, call: Value) -> Value:
    return b.full(shape_of(call), op_name(call).startswith("ones"), dtype_of(call))


@expands("arange", when=lambda call: any("float" in dtype_of(x) for x in call.args))
def _arange_of_floats(b: Builder, call: Value) -> Value:
    start, _, step = (x.value for x in call.args)
    counts = b.astype(b.arange(*shape_of(call)), "float64")
    return b.astype(b.apply("add", b.apply("multiply", counts, step), start), dtype_of(call))


@expands("nn.dropout")
def _dropout(b: Builder, call: Value) -> Value:
    """Relax has dropout only in its inference form."""
    (x,) = call.args
    return relax.Tuple([x, b.full(shape_of(x), 1, dtype_of(x))])


@expands("split")
def _split(b: Builder, call: Value) -> Value:
    axis = int(call.attrs.axis)
    widths = [shape_of(relax.Var("part", x))[axis] for x in call.ty.fields]
    return relax.Tuple(b.split(call.args[0], axis, widths))


@expands("stack")
def _stack(b: Builder, call: Value) -> Value:
    axis = int(call.attrs.axis or 0) % len(shape_of(call))
    return b.concat([b.unsqueeze(x, axis) for x in b.fields(call.args[0])], axis)


@expands("tile")
def _tile(b: Builder, call: Value) -> Value:
    repeats = [*map(int, call.attrs.repeats)]
    rank = len(shape_of(call))
    x = b.unsqueeze(call.args[0], *range(rank - len(shape_of(call.args[0]))))
    return b.tile(x, [1] * (rank - len(repeats)) + repeats)


@expands("repeat", when=lambda call: call.attrs.axis is not None)
def _repeat(b: Builder, call: Value) -> Value:
    dims = list(shape_of(call.args[0]))
    after = int(call.attrs.axis) % len(dims) + 1
    dims.insert(after, int(call.attrs.repeats))
    return b.reshape(b.broadcast(b.unsqueeze(call.args[0], after), dims), shape_of(call))


@expands("flip")
def _flip(b: Builder, call: Value) -> Value:
    return b.slice(call.args[0], int(call.attrs.axis), -1, -NO_BOUND, -1)


@expands("strided_slice", when=lambda call: not call.attrs.assume_inbound or len(call.args) < 5)
def _strided_slice(b: Builder, call: Value) -> Value:
    x, *lists = call.args
    axes, starts, stops, *given = ([*map(sizes.simplify, one.fields)] for one in lists)
    strides = given[0] if given else [1] * len(axes)
    for axis, start, stop, stride in zip(axes, starts, stops, strides, strict=True):
        if not isinstance(stride, int):
            raise ValueError("a stride is not a constant")
        x = b.slice(x, axis, start, stop, stride)
    return x


@expands("tril", "triu")
def _triangle(b: Builder, call: Value) -> Value:
    x, diagonal = call.args
    rows, columns = map(b.arange, shape_of(x)[-2:])
    distance = b.apply("subtract", columns, b.unsqueeze(rows, 1))
    comparison = "greater_equal" if op_name(call) == "triu" else "less_equal"
    return b.apply("where", b.apply(comparison, distance, b.size_tensor(diagonal)), x, 0)


@expands("nn.pad", when=lambda call: call.attrs.pad_mode == "constant")
def _pad(b: Builder, call: Value) -> Value:
    x, widths = call.args[0], [*map(int, call.attrs.pad_width)]
    for axis, ends in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        x = b.pad_or_crop(x, axis, ends, constant(call.attrs.pad_value, dtype_of(x)))
    return x


@expands("take", when=lambda call: call.attrs.axis is None or call.attrs.mode != "fast")
def _take(b: Builder, call: Value) -> Value:
    x, indices = call.args
    mode = call.attrs.mode
    if call.attrs.axis is None:
        x = b.reshape(x, [sizes.product(shape_of(x))])
    axis = int(call.attrs.axis or 0)
    size = b.reshape(b.size_tensor(shape_of(x)[axis]), ())
    indices = b.astype(indices, "int64")
    if mode == "wrap":
        indices = b.apply("floor_mod", indices, size)
    elif mode == "clip":
        indices = b.apply("maximum", b.apply("minimum", indices, b.apply("subtract", size, 1)), 0)
    elif mode != "fast":
        raise ValueError(f"the mode {mode!r} is not supported")
    return b.take(x, indices, axis)


@expands("index_tensor")
def _index_tensor(b: Builder, call: Value) -> Value:
    x, indices = call.args
    parts = b.aligned([b.astype(one, "int64") for one in b.fields(indices)])
    lead = shape_of(functools.reduce(functools.partial(b.apply, "add"), parts))
    columns = [b.unsqueeze(b.broadcast(one, lead), len(lead)) for one in parts]
    return b.emit(relax.op.gather_nd(x, b.concat(columns, -1)))
