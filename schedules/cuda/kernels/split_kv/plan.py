"""How a block finds its work in a batch of packed sequences."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common import tokens
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.schedules.cuda.threads import LANE, WARP, across_lanes, wide

_FEWEST_IN_A_RUN = 16


class Plan:
    """Numbers the tasks of packed sequences, whose sizes the host does not know.

    It has a column for each launch, which holds the tasks of all the sequences before. The table
    starts at the word `first` of the shared memory, and ends before the word `stop`.
    """

    def __init__(self, context: Context, columns: int, first: Expr) -> None:
        self.context = context
        self.columns = columns
        self._words = ir.memory(context.args.shared, "int64")
        self._first = first
        self.stop = self._place(3 * columns, 0)

    def write(self, tasks: Callable[[tokens.Sequence], Sequence[Expr]]) -> None:
        """Sums in two steps, over runs of sequences. After a refusal no launch has a task."""
        context = self.context
        batch = context.args.batch
        columns = range(self.columns)
        with ir.when(context.status.is_clear), ir.each("sequence", batch) as b:
            for n, count in enumerate(tasks(context.sequence(b))):
                assign(self._at(self.columns + n, b), count)
        run = let("run", (batch >> 8) + _FEWEST_IN_A_RUN)
        with ir.each("run", ir.quotient(batch, run)) as r:
            for n, total in enumerate(self._sums(1, r * run, run)):
                assign(self._at(2 * self.columns + n, r), total)
        is_clear = let("is_clear", context.status.is_clear)
        with ir.each("sequence", batch + 1) as b:
            runs, rest = ir.divide(b, run)
            earlier, own = self._sums(2, 0, runs), self._sums(1, runs * run, rest)
            for n in columns:
                assign(self._at(n, b), tirx.Select(is_clear, earlier[n] + own[n], ir.index(0)))

    @contextmanager
    def each(self, column: int, first: Expr, step: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Gives a block's tasks, each as a sequence and a number within it."""
        total = let("total", self._at(column, self.context.args.batch))
        task = ir.variable("task")
        assign(task, first)
        with ir.repeat_while(task < total), ir.stage("task_of_plan"):
            b = self._find(column, let("task", task))
            yield b, let("number", task - self._at(column, b))
            assign(task, task + step)

    def _find(self, column: int, task: Expr) -> Expr:
        """A warp looks at 32 places at once, since each look waits for memory."""
        batch = self.context.args.batch
        low, span = ir.variable("low"), ir.variable("span")
        assign(low, 0)
        assign(span, batch)
        with ir.repeat_while(span > 1):
            assign(span, ir.ceil_div(span, WARP))
            before = self._at(column, tirx.min(low + wide(LANE) * span, batch))
            reached = across_lanes((before <= task).astype("int32"), WARP)
            assign(low, low + wide(reached - 1) * span)
        return let("found", low)

    def _sums(self, part: int, first: Expr, count: Expr) -> list[Expr]:
        totals = [ir.variable("total") for _ in range(self.columns)]
        for total in totals:
            assign(total, 0)
        with ir.loop("term", count) as m:
            for n, total in enumerate(totals):
                assign(total, total + self._at(part * self.columns + n, first + m))
        return totals

    def _place(self, column: int, b: Expr) -> Expr:
        return self._first + column * (self.context.args.batch + 1) + b

    def _at(self, column: int, b: Expr) -> Expr:
        return self._words[self._place(column, b)]
