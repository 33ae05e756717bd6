"""The plan of a call: which loop each sequence takes, and how its work is cut into tasks.

One thread checks the call and writes the plan into shared memory, where each task looks itself up.
A sequence's loop and its splits follow from its own sizes alone. Only the grouping of its rows into
tasks looks at the batch and the threads, to balance their cost, and that changes no bit.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.splits import SplitRule, Splits, asked_size
from tvm_attn.kernels.common.tasks import TASKS_PER_THREAD, Task, even_block, evened
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.common.tokens import Sequence
from tvm_attn.kernels.int8.dynamic import centres_bytes
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.parameters import FEWEST_DECODE_ROWS, SERIAL_WORK
from tvm_attn.spec import ITEM_BYTES

MERGED_ELEMENTS = 2**14  # Merging so many is worth a task, and waking a thread.
_LOADING_ROWS = 8  # Copying a tile takes as long as the steps of so many rows.
_ENOUGH_ROWS = 128  # With so many in a task, that copy hardly counts.
_MIXED_ROUNDS = 3  # The tasks of several heads are mixed, up to about so many for each thread.


@dataclass(frozen=True)
class FewRowTiling:
    strip: int  # At most so many rows take a step together.
    strips: int  # A task has at most so many strips.
    key_tile: int
    most_rows: int  # A sequence with no more rows for a KV head takes this loop.
    takes_prefix: bool  # A shared prefix takes this loop too, whatever its rows.


@dataclass(frozen=True)
class Loops:
    """A kernel holds these loops, and cuts its keys into splits by this rule."""

    splits: SplitRule
    tiled: Tiling
    few_rows: FewRowTiling | None


class Column(enum.IntEnum):
    """The plan is a table with these columns, and a row for each sequence and one more.

    Up to RESULTS, a column holds the sum over all the sequences before.
    """

    TILED_TASKS = 0
    FEW_ROW_TASKS = 1
    MERGE_TASKS = 2
    RESULTS = 3  # There is one partial result for each split, KV head and row.
    TASK_ROWS = 4
    TASK_HEADS = 5


@dataclass(frozen=True)
class PlannedTask(Task):
    """This task takes the same rows of `kv_heads` KV heads, in one split of its sequence."""

    kv_heads: Expr
    split: Expr
    route: Route


class Route:
    """A route says which loop a sequence takes, how its keys split, and whether it is merged."""

    def __init__(self, context: Context, sequence: Sequence, loops: Loops) -> None:
        self.is_tiled = let("is_tiled", _is_tiled(context, sequence, loops.few_rows))
        key_tile = ir.index(loops.tiled.key_tile)
        if loops.few_rows:
            key_tile = tirx.Select(self.is_tiled, key_tile, ir.index(loops.few_rows.key_tile))
        self.splits = Splits(context, sequence, loops.splits, let("key_tile", key_tile))
        # A tiled task that walks all of its rows' keys stores their output itself.
        is_whole = tirx.all(self.is_tiled, self.splits.count.equal(1))
        self.is_merged = let("is_merged", tirx.any(tirx.Not(is_whole), _must_merge(context)))
        self.rows = let("all_rows", sequence.rows * context.args.kv_heads)
        row_elements = (self.splits.count + 1) * context.v.width
        self.merged_rows = let("merged_rows", ir.ceil_div(MERGED_ELEMENTS, row_elements))


class Plan:
    """The first phase writes the plan, and the tasks of the later phases read it."""

    def __init__(self, context: Context, loops: Loops) -> None:
        self.context = context
        self.loops = loops
        self._words = ir.memory(context.args.shared, "int64")
        self._start = context.tree.words if context.tree else 0
        if context.spec.family == "dynamic":
            self._start = ir.quotient(centres_bytes(context), 8)
        self.bytes = let("plan_bytes", (self._start + (context.args.batch + 1) * len(Column)) * 8)
        # A partial result holds the weighted values, the row's maximum and its sum.
        self.result_size = context.v.width + 2

    def at(self, b: Expr, column: Column) -> Expr:
        return self._words[self._start + b * len(Column) + int(column)]

    def total(self, column: Column) -> Expr:
        """After a refusal this is 0, and the plan may not be there."""
        total = self.at(self.context.args.batch, column)
        return let("total", tirx.if_then_else(self.context.status.is_clear, total, ir.index(0)))

    def find(self, column: Column, n: Expr) -> tuple[Sequence, Expr]:
        """Returns the sequence that task n belongs to, and the task's number within it."""
        b = ir.last_reached(self.context.args.batch, lambda b: self.at(b, column) <= n)
        return self.context.sequence(b), let("number", n - self.at(b, column))

    def task(self, column: Column, n: Expr) -> PlannedTask:
        context = self.context
        kv_heads = self.context.args.kv_heads
        sequence, number = self.find(column, n)
        route = Route(context, sequence, self.loops)
        size = let("task_rows", self.at(sequence.batch, Column.TASK_ROWS))
        heads = let("task_heads", self.at(sequence.batch, Column.TASK_HEADS))
        blocks = let("blocks", ir.ceil_div(sequence.rows, size))
        if column == Column.TILED_TASKS:
            walk, block = self._mixed(number, blocks, kv_heads * route.splits.count)
        else:
            walk, block = ir.divide(number, blocks)
        head_block, split = ir.divide(walk, route.splits.count)
        first_row = let("first_row", block * size)
        first_head = let("kv_head", head_block * heads)
        return PlannedTask(
            context=context,
            sequence=sequence,
            kv_head=first_head,
            first_row=first_row,
            rows=ir.opaque("rows", tirx.min(sequence.rows - first_row, size)),
            keys=route.splits.range_of(split),
            kv_heads=ir.opaque("kv_heads", tirx.min(kv_heads - first_head, heads)),
            split=split,
            route=route,
        )

    def _mixed(self, number: Expr, blocks: Expr, walks: Expr) -> tuple[Expr, Expr]:
        """Returns a task's walk, which is a split of a KV head, and its block of rows.

        Under `causal`, the last head's costly blocks would start too late for many threads to end
        together. So a few walks run side by side: as few as that takes, since each needs cache.
        """
        tasks = _MIXED_ROUNDS * (self.context.args.threads - 1)
        side_by_side = ir.opaque("side_by_side", tirx.max(ir.quotient(tasks, blocks), 1))
        earlier, number = ir.divide(number, side_by_side * blocks)
        first = let("first_walk", earlier * side_by_side)
        block, walk = ir.divide(number, tirx.min(side_by_side, walks - first))
        return let("walk", first + walk), block

    def write(self) -> None:
        """Check the call, plan it, and ask for the memory and the threads that it needs."""
        context = self.context
        args = self.context.args
        status = self.context.status
        context.check_offsets()
        status.need_shared(self.bytes)
        cost = self._check_and_weigh()
        with ir.when(status.is_clear):
            for column in Column:
                assign(self.at(0, column), 0)
            with ir.loop("sequence", args.batch) as b:
                self._plan_sequence(context.sequence(b), cost)
        results = self.total(Column.RESULTS) * self.result_size
        status.need_shared(self.bytes + results * ITEM_BYTES[context.real])
        tasks = self.total(Column.TILED_TASKS) + self.total(Column.FEW_ROW_TASKS)
        work = cost * (context.k.width + context.v.width)
        status.limit_threads(tirx.min(tasks, ir.ceil_div(work, SERIAL_WORK)))

    def _check_and_weigh(self) -> Expr:
        """Returns the call's cost, as the pairs of a row and a key that it may visit."""
        context = self.context
        status = self.context.status
        cost = ir.variable("cost")
        assign(cost, 0)
        with ir.loop("sequence", context.args.batch) as b, ir.when(status.is_clear):
            sequence = context.sequence(b)
            context.kv.check(sequence)
            if context.tree:
                context.tree.find_positions(sequence, status)
            keys = sequence.band.stop(sequence.queries - 1) - sequence.band.start(0)
            rows = tirx.max(sequence.rows, ir.index(FEWEST_DECODE_ROWS)) * context.args.kv_heads
            with ir.when(tirx.all(status.is_clear, sequence.rows > 0, keys > 0)):
                assign(cost, cost + rows * keys)
        return let("cost", cost)

    def _plan_sequence(self, sequence: Sequence, cost: Expr) -> None:
        """`cost` is the whole call's."""
        share = let("share", ir.quotient(cost, self.context.args.threads * TASKS_PER_THREAD))
        b = sequence.batch
        loops = self.loops
        kv_heads = self.context.args.kv_heads
        route = Route(self.context, sequence, loops)
        split_keys = ir.clamp(route.splits.keys, 1, route.splits.size)
        most_rows = ir.opaque("most_rows", ir.quotient(share, split_keys))
        size = self.at(b, Column.TASK_ROWS)
        heads = self.at(b, Column.TASK_HEADS)
        assign(size, even_block(sequence.rows, most_rows, loops.tiled))
        assign(heads, 1)
        # With far more keys than queries, all rows cost about the same, `causal` or not.
        with ir.when(tirx.all(route.is_tiled, 4 * sequence.queries < route.splits.keys)):
            self._widen(size, sequence, route.splits, cost)
        if few := loops.few_rows:
            with ir.when(tirx.Not(route.is_tiled)):
                assign(size, evened(sequence.rows, few.strip * few.strips))
                assign(heads, self._heads_in_a_task(few, size, most_rows))
        blocks = ir.ceil_div(sequence.rows, size) * ir.ceil_div(kv_heads, heads)
        tasks = let("tasks", blocks * route.splits.count)
        merged = let("merged", tirx.Select(route.is_merged, route.rows, ir.index(0)))
        own = {
            Column.TILED_TASKS: tirx.Select(route.is_tiled, tasks, ir.index(0)),
            Column.FEW_ROW_TASKS: tirx.Select(route.is_tiled, ir.index(0), tasks),
            Column.MERGE_TASKS: ir.ceil_div(merged, route.merged_rows),
            Column.RESULTS: merged * route.splits.count,
        }
        for column, count in own.items():
            assign(self.at(b + 1, column), self.at(b, column) + count)

    def _widen(self, size: Expr, sequence: Sequence, splits: Splits, cost: Expr) -> None:
        """Where all rows cost the same, give each task more if the threads then end sooner.

        Small tasks spend much of their time copying tiles, and large ones may leave threads idle.
        """
        tiling = self.loops.tiled
        rows = ir.opaque("rows", tirx.max(sequence.rows, 1))
        walks = ir.opaque("walks", ir.ceil_div(cost * splits.count, rows * splits.keys))

        def duration(size: Expr) -> Expr:
            rounds = ir.ceil_div(walks * ir.ceil_div(rows, size), self.context.args.threads)
            return ir.opaque("duration", rounds * (tirx.min(size, rows) + _LOADING_ROWS))

        with ir.loop("strips", min(_ENOUGH_ROWS // tiling.strip, tiling.strips)) as n:
            wider = ir.opaque("wider", (n + 1) * tiling.strip)
            with ir.when(wider > size), ir.when(duration(wider) < duration(size)):
                assign(size, wider)

    def _heads_in_a_task(self, few: FewRowTiling, rows: Expr, most_rows: Expr) -> Expr:
        """With several KV heads, a task waits for cold memory less often and reads whole pages."""
        fit = ir.quotient(few.strips, ir.ceil_div(rows, few.strip))
        affordable = ir.quotient(most_rows, 2 * tirx.max(rows, ir.index(FEWEST_DECODE_ROWS)))
        return evened(self.context.args.kv_heads, let("most_heads", ir.clamp(affordable, 1, fit)))


def _is_tiled(context: Context, sequence: Sequence, few: FewRowTiling | None) -> Expr:
    if few is None:
        return tirx.const(True, "bool")
    has_many = sequence.rows > few.most_rows
    if not context.spec.is_cached:
        return has_many
    # The rows of a shared prefix are a whole batch, whose size must not change the bits.
    is_prefix = tirx.all(Operand(context.args, "later", ["int64"]).given, asked_size(context) > 0)
    return tirx.Select(is_prefix, tirx.const(not few.takes_prefix, "bool"), has_many)


def _must_merge(context: Context) -> Expr:
    """Only the merge takes in an earlier result, and rotates 4-bit values back. It also waits until
    every scale is checked."""
    if not context.spec.is_cached:
        return tirx.const(False, "bool")
    has_scales = bool(context.k.scales or context.v.scales)
    return tirx.any(Operand(context.args, "earlier", [context.real]).given, has_scales)
