"""TVM's scatters trust their indices, so here those first pick from the valid ones."""

from __future__ import annotations

import functools

from tvm import relax

from tvm_attn.relax.backend.expansions.table import expands
from tvm_attn.relax.builder import Builder
from tvm_attn.relax.graph import Value, dtype_of, shape_of

_CHECKED = "checked_indices"  # A `scatter_nd` at a variable of this name takes TVM's code.


def _is_checked(indices: Value) -> bool:
    return isinstance(indices, relax.Var) and indices.name == _CHECKED


@expands("scatter_nd", when=lambda call: not _is_checked(call.args[1]))
def _scatter_nd(b: Builder, call: Value) -> Value:
    data, indices, updates = call.args
    depth = shape_of(indices)[-1]
    parts = [b.reshape(x, shape_of(x)[:-1]) for x in b.split(indices, -1, [1] * depth)]
    return _scattered(b, data, parts, updates, call.attrs.reduction)


@expands("scatter_elements")
def _scatter_elements(b: Builder, call: Value) -> Value:
    data, indices, updates = call.args
    dims = shape_of(indices)
    parts = [b.unsqueeze(b.arange(size), *range(1, len(dims) - n)) for n, size in enumerate(dims)]
    parts[int(call.attrs.axis)] = indices
    for axis, size in enumerate(dims):
        updates = b.cut(updates, axis, 0, size)
    return _scattered(b, data, parts, updates, call.attrs.reduction)


@expands("index_put")
def _index_put(b: Builder, call: Value) -> Value:
    data, indices, updates = call.args
    reduction = "add" if call.attrs.accumulate else "update"
    return _scattered(b, data, b.fields(indices), updates, reduction)


def _scattered(
    b: Builder, data: Value, parts: list[Value], updates: Value, reduction: str
) -> Value:
    """`parts` are the indices along the first axes of the data."""
    if any("int" not in dtype_of(x) for x in parts):
        raise ValueError("its indices are not integers")
    dims = shape_of(data)
    checked = [b.take(b.arange(size), x) for size, x in zip(dims, parts, strict=False)]
    lead = shape_of(functools.reduce(functools.partial(b.apply, "add"), checked))
    columns = [b.unsqueeze(b.broadcast(x, lead), len(lead)) for x in checked]
    indices = b.blocks.emit(b.concat(columns, -1), _CHECKED)
    updates = b.broadcast(updates, [*lead, *dims[len(parts) :]])
    return b.emit(relax.op.scatter_nd(data, indices, updates, reduction))
