"""The tasks of a persistent block: one thread chooses them, and hands them to the other warps.

It stays a task ahead, so the next task's tiles are on their way while this one's last are used.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.parameters import WORKERS_PER_MULTIPROCESSOR
from tvm_attn.schedules.cuda.kernels.pairs import Pairs, Span
from tvm_attn.schedules.cuda.kernels.rings import Ring
from tvm_attn.schedules.cuda.kernels.rows import Rows
from tvm_attn.schedules.cuda.kernels.survey import Survey
from tvm_attn.schedules.cuda.threads import BLOCK, WARP, either, next_in_queue, synchronize, wide

_SLOTS = 2
_SORTED_ROUNDS = 6  # The last tasks, so many for each block, are taken by their cost.
# What a slot holds. A worker marks a task as spoiled, and it then comes again as a careful one.
_STOP, _NOTHING, _PLAIN, _CAREFUL = range(4)
_KIND, _IS_SPOILED, _BATCH, _KV_HEAD, _FIRST_ROW, _ROWS, _FIRST_QUERY = _FIELDS = range(7)


class Order:
    """Says which task comes n-th, and how many `blocks` share them.

    Heads follow each other, so that the blocks read the same K and V from L2. The last heads go
    together instead, with their last rows first. Under `causal` those cost most, so the cheap
    tasks fill the gaps at the end.
    """

    def __init__(self, tasks: RowBlocks) -> None:
        args = tasks.context.args
        self.tasks = tasks
        most = ir.quotient(args.threads, WORKERS_PER_MULTIPROCESSOR)
        self.blocks = let("blocks", tirx.min(tasks.count, most))
        self.has_queue = let("has_queue", tasks.count > 2 * self.blocks)
        heads = args.kv_heads * (1 if tasks.context.spec.is_packed else args.batch)
        # After bad offsets there is no task.
        self._of_a_head = let("of_a_head", tirx.max(ir.quotient(tasks.count, heads), ir.index(1)))
        wanted = ir.ceil_div(most * _SORTED_ROUNDS, self._of_a_head)
        self._sorted_heads = let("sorted_heads", tirx.min(wanted, heads))

    def __getitem__(self, n: Expr) -> Expr:
        left = let("left", self.tasks.count - 1 - n)
        number = let("number", ir.narrow_quotient(left, self._sorted_heads))
        head = left - number * self._sorted_heads
        is_sorted = left < self._sorted_heads * self._of_a_head
        return let("task", tirx.Select(is_sorted, head * self._of_a_head + number, left))


class Taken(NamedTuple):
    """A task in its slot. A careful one has to keep hidden values that are not finite out."""

    rows: Rows
    is_careful: Expr
    is_spoiled: Expr  # A worker sets this to have the task again, as a careful one.


class Scheduler:
    """A ring of slots for tasks. So many `warps` take each of them."""

    def __init__(self, order: Order, warps: int, survey: Survey | None) -> None:
        self.survey = survey
        self.order = order
        self.context = order.tasks.context
        self._ring = Ring(_SLOTS, warps)
        self._slots = ir.allocate("slots", (_SLOTS, len(_FIELDS)), "int64", "shared")

    def run(self) -> None:
        """Fills the slots until each has come back unspoiled. One thread runs this."""
        # This thread has few registers, so it counts in shared memory.
        counters = ir.allocate("counters", (3,), "int32", "shared")
        number, drawn, idle = (counters[n] for n in range(3))
        for counter in (number, drawn, idle):
            assign(counter, 0)
        with ir.repeat_while(idle < _SLOTS):
            slot = self._ring.claim(number)
            kind, is_spoiled = self._slots[slot, _KIND], self._slots[slot, _IS_SPOILED]
            repeats = let("repeats", tirx.all(number >= _SLOTS, is_spoiled != 0))
            assign(is_spoiled, 0)
            with either(repeats) as (again, anew):
                with again:
                    assign(kind, _CAREFUL)
                with anew:
                    self._draw(slot, drawn)
            assign(idle, tirx.Select(kind.equal(_NOTHING), idle + 1, 0))
            with ir.when(idle.equal(_SLOTS)):
                assign(kind, _STOP)
            self._ring.fill(slot)
            assign(number, number + 1)

    @contextmanager
    def each(self, in_warps: bool = True) -> Iterator[Taken]:
        """Gives the block's tasks to a whole warp, or else to its first lane alone."""
        number, kind = ir.variable("slot_number", "int32"), ir.variable("kind", "int32")
        assign(number, 0)
        assign(kind, _NOTHING)
        with ir.repeat_while(kind != _STOP):
            slot = self._ring.acquire(number)
            assign(kind, self._slots[slot, _KIND].astype("int32"))
            with ir.when(kind >= _PLAIN), ir.stage("task"):
                is_careful = let("is_careful", kind.equal(_CAREFUL))
                yield Taken(self._rows(slot), is_careful, self._slots[slot, _IS_SPOILED])
            if in_warps:
                synchronize(WARP)
            self._ring.release(number)
            assign(number, number + 1)

    def _draw(self, slot: Expr, drawn: Expr) -> None:
        """Puts the next task that has rows into the slot, or nothing."""
        order, slots = self.order, self._slots
        n = ir.variable("n")
        assign(n, 0)
        assign(slots[slot, _KIND], _NOTHING)
        with ir.repeat_while(tirx.all(n < order.tasks.count, slots[slot, _KIND].equal(_NOTHING))):
            # The first two rounds are dealt out, the second backwards, which evens out the costs.
            dealt = 2 * order.blocks
            assign(n, tirx.Select(drawn.equal(0), wide(BLOCK), dealt - 1 - wide(BLOCK)))
            with ir.when(drawn >= 2):
                assign(n, dealt)
                with ir.when(order.has_queue):
                    assign(n, dealt + next_in_queue(self.context.args))
            assign(drawn, drawn + 1)
            with ir.when(n < order.tasks.count):
                task = order.tasks.task(order[n])
                for field, value in (
                    (_KIND, tirx.Select(task.rows > 0, ir.index(_PLAIN), ir.index(_NOTHING))),
                    (_BATCH, task.sequence.batch),
                    (_KV_HEAD, task.kv_head),
                    (_FIRST_ROW, task.first_row),
                    (_ROWS, task.rows),
                    (_FIRST_QUERY, ir.quotient(task.first_row, self.context.group)),
                ):
                    assign(slots[slot, field], value)

    def _rows(self, slot: Expr) -> Rows:
        first_row, first_query = (
            let("first", self._slots[slot, x]) for x in (_FIRST_ROW, _FIRST_QUERY)
        )
        # These fit 32 bits, and then take one register each.
        batch, kv_head, count = (
            wide(let("field", self._slots[slot, x].astype("uint32")))
            for x in (_BATCH, _KV_HEAD, _ROWS)
        )
        pairs = _TaskPairs(self.context, batch, kv_head, first_query)
        return Rows(pairs, first_row, count, self.survey)


class _TaskPairs(Pairs):
    """Counts rows from a task's first query."""

    def __init__(self, context: Context, batch: Expr, kv_head: Expr, first_query: Expr) -> None:
        super().__init__(context, context.sequence(batch), kv_head)
        self._first_query = first_query

    def head_and_query(self, row: Expr) -> tuple[Expr, Expr]:
        return self.head_and_query_from(self._first_query, row)

    def queries(self, rows: Span) -> tuple[Expr, Expr]:
        return self.head_and_query(rows[0])[1], self.head_and_query(rows[1] - 1)[1]
