"""Finds the reshapes and slices that a custom node can do without, by reading what they read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tvm import tirx

from tvm_attn.relax import sizes, views
from tvm_attn.relax.graph import Value, op_name, shape_of


class Columns(NamedTuple):
    """An operand is these columns of `source`, cut into heads. With none, it is all of `source`."""

    source: Value
    first: int = 0
    total: int = 0


def columns_of(value: Value, values: Mapping[Value, Value], width: int) -> Columns:
    """`values` defines the variables, and `width` is the operand's head size."""
    call: Value = values.get(value)
    if op_name(call) != "reshape":
        return Columns(value)
    flat = call.args[0]
    if len(shape_of(value)) < 3 or len(shape_of(flat)) < 2:
        return Columns(value)
    *lead, heads, last = shape_of(value)
    flat_lead, total = shape_of(flat)[:-1], shape_of(flat)[-1]
    is_split = (
        isinstance(heads, int) and sizes.equals(last, width) and sizes.equals(total, heads * width)
    )
    if not (is_split and total and sizes.same_shape(lead, flat_lead)):
        return Columns(value)
    call = values.get(flat)
    if op_name(call) == "strided_slice":
        axes, starts, _, strides = ([*map(sizes.simplify, x.fields)] for x in call.args[1:5])
        rank = len(shape_of(flat))
        is_last = len(axes) == 1 and axes[0] % rank == rank - 1 and sizes.equals(strides[0], 1)
        if is_last and isinstance(starts[0], int) and starts[0] >= 0:
            return Columns(call.args[0], starts[0], total)
    return Columns(flat, 0, total)


def joined(value: Value, values: Mapping[Value, Value]) -> Value:
    """Returns a part of a cache before any reshape that only has a run compare two sizes.

    Such a reshape would copy a graph's input, and the custom node compares the sizes anyway.
    """
    call: Value = values.get(value)
    if op_name(call) != "reshape":
        return value
    old, new = shape_of(call.args[0]), shape_of(value)
    is_check = len(old) == len(new) and all(
        sizes.same(a, b) or (isinstance(a, tirx.Var) and n != 2)
        for n, (a, b) in enumerate(zip(old, new, strict=True))
    )
    return call.args[0] if is_check else value


def before_heads(value: Value, values: Mapping[Value, Value]) -> Value:
    """Returns the `[B,L,H*D]` that this `[B,H,L,D]` is made from, or else the value itself."""
    call: Value = values.get(value)
    width = shape_of(value)[3]
    if op_name(call) != "permute_dims" or views.permutation(call.attrs, 4) != [0, 2, 1, 3]:
        return value
    source, _, total = columns_of(call.args[0], values, width if isinstance(width, int) else 0)
    return source if total and sizes.equals(shape_of(source)[-1], total) else value
