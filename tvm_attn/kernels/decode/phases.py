"""The CPU's attention kernel, as three phases that a schedule puts into one file.

1. `plan` checks the call, and gives each sequence a loop and its splits.
2. `tiled_tasks` and `few_row_tasks` run in one launch. Its threads take the costly tiled tasks
   first, and fill the gaps with the others.
3. `merge` finishes the rows that have partial results.

The context's parts make it `attention`, `varlen_attention`, `flex_attention`, `decode` or
`paged_attention`. With `quantize`, `centres` comes before them.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.softmax import Accumulator
from tvm_attn.kernels.decode.few_rows import attend_few_rows
from tvm_attn.kernels.decode.partials import Partials
from tvm_attn.kernels.decode.plan import Column, Loops, Plan
from tvm_attn.kernels.decode.step import FewRowProducts
from tvm_attn.kernels.int8.cached import CachedIntegerProducts
from tvm_attn.kernels.int8.dynamic import DynamicProducts, find_centres
from tvm_attn.kernels.prefill.finish import finish_strip
from tvm_attn.kernels.prefill.forward import attend
from tvm_attn.kernels.prefill.products import Products, RealProducts
from tvm_attn.kernels.prefill.rows import Rows
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let
from tvm_attn.spec import KernelSpec


class Phases:
    """Each method returns one of the kernel's functions, for a schedule to work on."""

    def __init__(self, spec: KernelSpec, loops: Loops) -> None:
        self.spec = spec
        self.loops = loops

    def centres(self) -> tirx.PrimFunc:
        return self._function(lambda plan: find_centres(plan.context))

    def plan(self) -> tirx.PrimFunc:
        return self._function(Plan.write)

    def tiled_tasks(self) -> tirx.PrimFunc:
        return self._function(_tiled_tasks)

    def few_row_tasks(self, make_products: Callable[[Context], FewRowProducts]) -> tirx.PrimFunc:
        def body(plan: Plan) -> None:
            assert self.loops.few_rows
            with ir.tasks(plan.total(Column.FEW_ROW_TASKS)) as n:
                task = plan.task(Column.FEW_ROW_TASKS, n)
                products = make_products(plan.context)
                attend_few_rows(task, self.loops.few_rows, products, Partials(plan))

        return self._function(body)

    def merge(self) -> tirx.PrimFunc:
        return self._function(lambda plan: Partials(plan).merge())

    def _function(self, body: Callable[[Plan], None]) -> tirx.PrimFunc:
        return ir.kernel(self.spec.op, lambda x: body(Plan(Context(self.spec, x), self.loops)))


def _tiled_tasks(plan: Plan) -> None:
    context = plan.context
    count = plan.total(Column.TILED_TASKS)
    with ir.tasks(count) as n:
        # Last rows go first. Under `causal` they cost most, so the cheap tasks fill the gaps.
        number = let("number", count - 1 - n)
        task = plan.task(Column.TILED_TASKS, number)
        rows = Rows(task, plan.loops.tiled)
        if rows.tiling.prefetch and not context.spec.is_cached:
            later = tirx.max(number - context.args.threads, ir.index(0))
            rows.next_task = plan.task(Column.TILED_TASKS, later)

        def finish(rows: Rows, accumulator: Accumulator, s: Expr) -> None:
            with ir.when(tirx.Not(task.route.is_merged)):
                finish_strip(rows, accumulator, s)
            with ir.when(task.route.is_merged):
                partials = Partials(plan)
                with ir.loop("row", rows.real_rows(s)) as i:
                    row = s * rows.strip + i
                    state = accumulator.state(s, i)
                    weighted = accumulator.weighted
                    partials.store(task, task.kv_head, row, state, lambda d: weighted[s, i, d])

        attend(_products(rows), finish)


def _products(rows: Rows) -> Products:
    spec = rows.context.spec
    if spec.family == "dynamic":
        return DynamicProducts(rows)
    return CachedIntegerProducts(rows) if spec.has_integer_cache else RealProducts(rows)
