"""A group with no product: a task takes some rows, and finishes each while it is in the cache."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.model.nodes import Group
from tvm_attn.kernels.model.values import Values, kernel
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import let


def rows(group: Group, task_elements: int) -> tirx.PrimFunc:
    last = group.nodes[-1]

    def body(values: Values) -> None:
        start = ir.index(0)
        if last.op != "concat":
            return _fill(values, values.last, 0, start, task_elements)
        for piece in last.inputs:
            _fill(values, piece, last.attrs[0], start, task_elements)
            start = start + values.size(group.nodes[piece].shape[last.attrs[0]])

    return kernel(group, body)


def _fill(values: Values, place: int, axis: int, start: ir.Expr, task_elements: int) -> None:
    """Store a node, moved by `start` along one axis of the result."""
    *lead, width = values.nodes[place].shape
    widest = ir.index(1)
    for node in values.nodes:  # A reduction's input has wider rows than its result.
        widest = tirx.max(widest, ir.index(values.size(node.shape[-1])))
    count = let("count", values.count(lead))
    per_task = let("per_task", ir.ceil_div(task_elements, widest))
    with ir.tasks(let("tasks", ir.ceil_div(count, per_task))) as task:
        first = let("first", task * per_task)
        with ir.loop("row", tirx.min(count - first, per_task)) as row, ir.stage("one_row"):
            row_index = values.unflatten(let("row", first + row), lead)
            with values.along(place, row_index, values.size(width)) as (_, index):
                moved = [x + start if n == axis else x for n, x in enumerate(index)]
                values.store(moved, values.at(place, index))
