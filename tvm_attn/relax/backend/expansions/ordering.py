"""The operators that rank elements. NaN counts as the largest, and ties keep their order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tvm import relax, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tvm_attn.kernels.model.nodes import arithmetic_of
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.relax import sizes
from tvm_attn.relax.backend.expansions.table import expands
from tvm_attn.relax.builder import Builder
from tvm_attn.relax.graph import Value, as_shape, dtype_of, op_name, shape_of
from tvm_attn.relax.sizes import Size


@expands("argmax", "argmin")
def _place_of_best(b: Builder, call: Value) -> Value:
    """NaN wins here in a minimum too, as in PyTorch."""
    (x,) = call.args
    if call.attrs.axis is None:
        x = b.reshape(x, [sizes.product(shape_of(x))])
    dims = shape_of(x)
    axis = int(call.attrs.axis or 0) % len(dims)
    best = b.emit((relax.op.max if op_name(call) == "argmax" else relax.op.min)(x, [axis], True))
    is_best = b.apply("equal", x, best)
    if "float" in dtype_of(x):
        is_best = b.apply("logical_or", is_best, b.apply("isnan", x))
    places = b.unsqueeze(b.arange(dims[axis]), *range(1, len(dims) - axis))
    places = b.apply("where", is_best, places, np.iinfo("int64").max)
    return b.astype(b.reshape(b.emit(relax.op.min(places, [axis])), shape_of(call)), dtype_of(call))


@expands("topk")
def _top_k(b: Builder, call: Value) -> Value:
    (x,), attrs = call.args, call.attrs
    count = int(attrs.k) if attrs.k > 0 else shape_of(x)[attrs.axis]
    values, places = _ranked(b, x, int(attrs.axis), count, attrs.largest)
    places = b.astype(places, str(attrs.dtype))
    results = {"both": relax.Tuple([values, places]), "values": values, "indices": places}
    return results[attrs.ret_type]


@expands("sort", "argsort")
def _sort(b: Builder, call: Value) -> Value:
    (x,), axis = call.args, int(call.attrs.axis)
    values, places = _ranked(b, x, axis, shape_of(x)[axis], call.attrs.descending)
    return values if op_name(call) == "sort" else b.astype(places, dtype_of(call))


def _ranked(b: Builder, x: Value, axis: int, count: Size, descends: bool) -> tuple[Value, Value]:
    """Returns the first `count` elements along the axis, and their places."""
    dims = shape_of(x)
    axis %= len(dims)
    b.cut(x, axis, 0, count)  # This refuses a count beyond the axis.
    order = [*(n for n in range(len(dims)) if n != axis), axis]
    lead = [dims[n] for n in order[:-1]]
    rows = b.reshape(b.permute(x, *order), [sizes.product(lead), dims[axis]])
    rows = b.astype(rows, "uint8" if dtype_of(x) == "bool" else arithmetic_of(dtype_of(x)))
    function = b.blocks.add_func(_heap_select(dtype_of(rows), descends), "heap_select")
    kind = relax.TensorType(as_shape([sizes.product(lead), count]), "int64")
    places = b.reshape(b.emit(relax.call_tir(function, [rows], kind)), [*lead, count])
    places = b.permute(places, *map(order.index, range(len(dims))))
    return b.emit(relax.op.gather_elements(x, places, axis)), places


def _heap_select(dtype: str, descends: bool) -> tirx.PrimFunc:
    """Each row of the result is first a heap of the best places so far, with the worst on top."""
    rows, width, count = map(sizes.symbol, ("rows", "width", "count"))
    with IRBuilder() as builder, T.prim_func(is_private=True, s_tir=True):
        x = T.match_buffer(T.arg("x", T.handle()), (rows, width), dtype)
        out = T.match_buffer(T.arg("out", T.handle()), (rows, count), "int64")
        with ir.block("select", rows) as (row,):
            T.reads()
            T.writes()

            def is_behind(i: Expr, j: Expr) -> Expr:
                high, low = (x[row, j], x[row, i]) if descends else (x[row, i], x[row, j])
                return _is_above(high, low, on_tie=i > j)

            _select(lambda n: out[row, n], is_behind, width, count)
    return builder.get()


def _is_above(a: Expr, b: Expr, on_tie: Expr) -> Expr:
    """No comparison here meets NaN, since TVM rewrites them as if there were none."""
    if "float" in ir.dtype_of(a):
        flags = (ir.is_nan(x).astype("int32") for x in (a, b))
        on_tie = _is_above(next(flags), next(flags), on_tie)
        a, b = (tirx.Select(ir.is_nan(x), ir.like(x, np.inf), x) for x in (a, b))
    return tirx.any(a > b, tirx.all(a.equal(b), on_tie))


def _select(
    heap: Callable[[Expr], Expr], is_behind: Callable[[Expr, Expr], Expr], width: Expr, count: Expr
) -> None:
    parent, child, held = map(ir.variable, ("parent", "child", "held"))

    def sink(start: Expr, size: Expr) -> None:
        """Puts the place that is `held` at `start`, or below it if others are behind it."""
        assign(parent, start)
        assign(child, 2 * parent + 1)
        with ir.repeat_while(child < size):
            sibling = tirx.min(child + 1, size - 1)
            assign(child, tirx.Select(is_behind(heap(sibling), heap(child)), sibling, child))
            with T.If(is_behind(heap(child), held)):
                with T.Then():
                    assign(heap(parent), heap(child))
                    assign(parent, child)
                    assign(child, 2 * parent + 1)
                with T.Else():
                    assign(child, size)
        assign(heap(parent), held)

    with ir.loop("filled", count) as n:
        assign(held, count - 1 - n)
        sink(count - 1 - n, count)
    with ir.loop("other", width - count) as n, ir.when(is_behind(heap(0), count + n)):
        assign(held, count + n)
        sink(ir.index(0), count)
    with ir.loop("sorted", count - 1) as n:
        last = let("last", count - 1 - n)
        assign(held, heap(last))
        assign(heap(last), heap(0))
        sink(ir.index(0), last)
