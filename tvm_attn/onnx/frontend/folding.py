"""Works out at compile time what needs only constants and sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tvm_attn.onnx.frontend.builder import Operand, sizes_array
from tvm_attn.onnx.frontend.node import Node
from tvm_attn.relax import sizes
from tvm_attn.relax.sizes import Size, expression

_MOST_GROWTH = 2**16  # A broadcast to more elements than this stays in the graph.
_MOVES = (
    "Gather",
    "Slice",
    "Squeeze",
    "Unsqueeze",
    "Reshape",
    "Expand",
    "Split",
    "Transpose",
    "Flatten",
)
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": lambda a, b: a // b if sizes.at_most(0, a) and sizes.at_most(0, b) else None,
    "Mod": lambda a, b: a % b if sizes.at_most(0, a) and sizes.at_most(0, b) else None,
    "Abs": lambda a: a if sizes.at_most(0, a) else None,
    "Min": sizes.smaller,
    "Max": sizes.larger,
    "Where": lambda condition, a, b: a if condition else b,
}
_COMPARISONS: dict[str, Callable[[Size, Size], Any]] = {
    "Equal": lambda a, b: a.equal(b),
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
}


def fold(node: Node, opsets: Mapping[str, int]) -> list[np.ndarray] | None:
    """Returns the node's outputs, or None if only a run can compute them."""
    inputs: list[Operand] = node.inputs
    kind = node.proto.op_type
    if not all(x is None or isinstance(x, np.ndarray) for x in inputs):
        return None
    symbolic = [n for n, x in enumerate(inputs) if x is not None and x.dtype == object]
    if not symbolic:
        if kind in ("Expand", "ConstantOfShape") and np.prod(inputs[-1]) > _MOST_GROWTH:
            return None
        if kind.endswith("antizeLinear"):  # The evaluator lacks the older, narrower versions.
            opsets = {"": max(opsets[""], 19)}
        with suppress(NotImplementedError, RuntimeError):
            return _evaluate(node.proto, opsets, inputs)
        return None
    if kind == "Concat" or (kind in _MOVES and symbolic == [0]):
        return _moved(node, opsets, len(inputs) if kind == "Concat" else 1)
    if kind == "Cast" and node.attributes["to"] == onnx.TensorProto.INT64:
        return inputs
    if kind == "ReduceProd" and inputs[0].ndim == 1:
        shape = (1,) if node.attributes.get("keepdims", 1) else ()
        return [sizes_array([sizes.product(inputs[0].tolist())], shape)]
    if kind not in (*_ARITHMETIC, *_COMPARISONS) or len(inputs) > 2 + (kind == "Where"):
        return None
    spread = np.broadcast_arrays(*inputs)
    rows = [*zip(*(x.reshape(-1).tolist() for x in spread), strict=True)]
    if kind in _ARITHMETIC:
        values = [_ARITHMETIC[kind](*row) for row in rows]
        return None if any(x is None for x in values) else [sizes_array(values, spread[0].shape)]
    truths = sizes_array([_COMPARISONS[kind](*map(expression, x)) for x in rows], spread[0].shape)
    return None if truths.dtype == object else [truths.astype(bool)]


def _moved(node: Node, opsets: Mapping[str, int], count: int) -> list[np.ndarray]:
    """Runs a node that only moves elements on the sizes' indices, which are plain numbers."""
    table: list[Size] = []
    inputs: list[Operand] = list(node.inputs)
    for n, array in enumerate(inputs[:count]):
        inputs[n] = np.arange(len(table), len(table) + array.size).reshape(array.shape)
        table += array.reshape(-1).tolist()
    moved = _evaluate(node.proto, opsets, inputs)
    return [sizes_array([table[n] for n in x.flat], x.shape) for x in moved]


def _evaluate(
    proto: onnx.NodeProto, opsets: Mapping[str, int], inputs: list[Operand]
) -> list[np.ndarray]:
    copy = onnx.NodeProto(op_type=proto.op_type, output=proto.output, attribute=proto.attribute)
    copy.input.extend("" if x is None else f"input {n}" for n, x in enumerate(inputs))
    feeds = {name: x for name, x in zip(copy.input, inputs, strict=True) if name}
    infos = [[onnx.ValueInfoProto(name=x) for x in names] for names in (feeds, copy.output)]
    graph = onnx.helper.make_graph([copy], "folded", *infos)
    with np.errstate(all="ignore"):
        return [*map(np.asarray, ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, feeds))]
