"""The partial results that the splits of a sequence leave in shared memory, and their merge."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.common import four_bits
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.merge import Merged
from tvm_attn.kernels.common.softmax import RowState
from tvm_attn.kernels.common.tokens import Sequence
from tvm_attn.kernels.decode.plan import MERGED_ELEMENTS, Column, Plan, PlannedTask, Route
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.spec import ITEM_BYTES


class Partials:
    """The partial results lie after the plan, by sequence, split, KV head and row."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.context = plan.context
        self.width = plan.context.v.width
        self._data = ir.memory(self.context.args.shared, self.context.real)
        self._first = let("first", ir.quotient(plan.bytes, ITEM_BYTES[self.context.real]))

    def store(
        self,
        task: PlannedTask,
        kv_head: Expr,
        row: Expr,
        state: RowState,
        weighted: Callable[[Expr], Expr],
    ) -> None:
        """Store a row's partial result. `row` counts from the task's first row."""
        row = kv_head * task.sequence.rows + task.first_row + row
        start = self._start(task.sequence, task.route, task.split, row)
        with ir.row(self.width) as d:
            assign(self._data[start + d], weighted(d))
        assign(self._data[start + self.width], state.row_max)
        assign(self._data[start + self.width + 1], state.row_sum)

    def merge(self) -> None:
        """Merge each row's partial results, in the order of their keys, and store the row."""
        plan = self.plan
        context = self.context
        data = self._data
        width = self.width
        elements = plan.total(Column.RESULTS) * width
        context.status.limit_threads(ir.quotient(elements, MERGED_ELEMENTS))
        with ir.tasks(plan.total(Column.MERGE_TASKS)) as n:
            sequence, number = plan.find(Column.MERGE_TASKS, n)
            route = Route(context, sequence, plan.loops)
            first = let("first_row", number * route.merged_rows)
            with ir.loop("row", tirx.min(route.rows - first, route.merged_rows)) as i:
                merged = Merged(context.real, width, width)
                with ir.loop("split", route.splits.count) as split:
                    start = self._start(sequence, route, split, first + i)
                    with merged.adding(data[start + width], data[start + width + 1]) as add:
                        with ir.row(width) as d:
                            add(d, data[start + d])
                kv_head, row = ir.divide(first + i, sequence.rows)
                finish_row(context, merged, sequence, *context.head_and_query(kv_head, row))

    def _start(self, sequence: Sequence, route: Route, split: Expr, row: Expr) -> Expr:
        number = self.plan.at(sequence.batch, Column.RESULTS) + split * route.rows + row
        return let("result", self._first + number * self.plan.result_size)


def finish_row(
    context: Context, merged: Merged, sequence: Sequence, head: Expr, query: Expr
) -> None:
    """Add any earlier result and any sink to a row's merged splits, and store the row."""
    place = sequence.batch, head, sequence.first_query + query
    if context.v.is_four_bits:
        spare = ir.allocate("spare", (context.v.width,), context.real)
        four_bits.rotate_back(merged.weighted, spare, context.v.width)
    with ir.when(tirx.Not(context.kv.is_idle(sequence, query))):
        if context.spec.is_cached:
            _add_earlier(context, merged, place)
        with ir.when(context.sinks.given):
            merged.add_sink(context.sinks.read(head, dtype=context.real))
    with ir.when(context.lse.given):
        merged.state.store_lse(context.args, context.lse.offset(*place))
    merged.store(context.out, context.out.offset(*place), context.out_scale)


def _add_earlier(context: Context, merged: Merged, place: tuple[Expr, Expr, Expr]) -> None:
    """Take in the result over earlier keys, such as a shared prefix, if the call has one."""
    names = "earlier", "earlier_lse", "earlier_peak"
    earlier, lse, peak = (Operand(context.args, name, [context.real]) for name in names)
    row = earlier.offset(*place)
    at = lse.offset(*place)
    with ir.when(peak.given):
        merged.add_parts(earlier, row, peak.data[at], lse.data[at])
    with ir.when(tirx.all(earlier.given, tirx.Not(peak.given))):
        merged.add_result(earlier, row, lse.data[at])
