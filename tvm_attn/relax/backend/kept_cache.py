"""Turns a model's KV cache so that its tokens come first, and a step only adds to its end."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tvm import relax

from tvm_attn.relax import sizes
from tvm_attn.relax.backend.model import Model, Port
from tvm_attn.relax.graph import (
    Binding,
    Emitter,
    Graph,
    Value,
    as_shape,
    dtype_of,
    reshape,
    shape_of,
)


class _Growth(NamedTuple):
    """An output that is an input with more tokens."""

    past: Value  # the parameter
    present: Value  # the result of the `concat`
    pieces: list[Value]
    axis: int


def with_tokens_first(model: Model) -> Model:
    """Its readers get a transposed cache, which attention takes by its strides."""
    function = model.function
    old_bindings = [x for block in function.body.blocks for x in block.bindings]
    parameters = list(function.params)
    graph = Graph(old_bindings, set(function.body.body.fields))
    results = list(function.body.body.fields)
    inputs = list(model.inputs)
    outputs = list(model.outputs)
    cache = []
    first: list[Binding] = []
    replaced: dict[Value, list[Binding]] = {}
    for place, result in enumerate(results):
        growth = _growth(graph, result, parameters)
        if growth is None or growth.present in replaced:
            continue
        dims = shape_of(growth.past)
        order = [growth.axis, *(n for n in range(len(dims)) if n != growth.axis)]
        back = [order.index(n) for n in range(len(dims))]
        kind = relax.TensorType(as_shape(dims[n] for n in order), dtype_of(growth.past))
        rows = relax.Var(growth.past.name, kind)
        emit = Emitter(is_dataflow=False)
        old, *new = growth.pieces
        fitted = reshape(rows, [shape_of(old)[n] for n in order])
        joined = emit(relax.op.concat([fitted, *(relax.op.permute_dims(x, order) for x in new)]))
        first.append(_rebound(emit, growth.past, relax.op.permute_dims(rows, back)))
        present = _rebound(emit, growth.present, relax.op.permute_dims(joined, back))
        replaced[growth.present] = [*emit.bindings, present]
        model.labels.update({x.var: model.labels[growth.present] for x in emit.bindings})
        given = _place(parameters, growth.past)
        parameters[given], results[place] = rows, joined
        inputs[given], outputs[place] = (
            _turned(inputs[given], order),
            _turned(outputs[place], order),
        )
        cache.append((given, place))
    if not cache:
        raise ValueError("keep_cache: no output of the model is an input with more tokens appended")
    bindings = [*first, *(new for old in old_bindings for new in replaced.get(old.var, [old]))]
    body = relax.SeqExpr([relax.BindingBlock(bindings)], relax.Tuple(results))
    kinds = relax.TupleType([x.ty for x in results])
    function = relax.Function(parameters, body, kinds, function.is_pure)
    return replace(model, function=function, inputs=inputs, outputs=outputs, cache=cache)


def _growth(graph: Graph, result: Value, parameters: list[Value]) -> _Growth | None:
    present = graph.original(result)
    name, call = graph.producer(present)
    if name != "concat" or not isinstance(call.args[0], relax.Tuple):
        return None
    pieces = list(call.args[0].fields)
    # `Builder.concat` reshapes a piece to the others' names for the same sizes.
    past = graph.original(pieces[0], "reshape")
    if _place(parameters, past) < 0:
        return None
    own, fitted = shape_of(past), shape_of(pieces[0])
    axis = int(call.attrs.axis) % len(fitted)
    if (
        len(own) != len(fitted)
        or isinstance(own[axis], int)
        or not sizes.same(own[axis], fitted[axis])
    ):
        return None
    is_fitted = all(a == b for a, b in zip(own, fitted, strict=True) if isinstance(a, int))
    return _Growth(past, present, pieces, axis) if is_fitted else None


def _place(parameters: list[Value], value: Value) -> int:
    return next((n for n, x in enumerate(parameters) if x.same_as(value)), -1)


def _rebound(emit: Emitter, var: Value, call: Value) -> Binding:
    emit(call)
    return relax.VarBinding(var, emit.bindings.pop().value)


def _turned(port: Port, order: list[int]) -> Port:
    declared = port.declared if len(port.declared) == len(order) else [None] * len(order)
    return Port(port.name, [declared[n] for n in order])
