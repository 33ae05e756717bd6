"""How split-KV cuts a sequence's keys on a GPU, and how a block finds its work.

The splits follow from a sequence's own sizes. Only their places in a launch look at the batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.common import tokens
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.splits import asked_size
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.schedules.cuda.space import MMA_ROWS, SplitDecisions
from tvm_attn.schedules.cuda.threads import LANE, WARP, across_lanes, from_host, wide

_MOST_SPLITS = 128
MOST_RESULTS = 2048  # This limits rows times splits, for one KV head.
_SHORTEST_SPLIT_BITS = 7
_SPLIT_MULTIPLE = 64
_FEWEST_IN_A_RUN = 16


@dataclass(frozen=True)
class Splits:
    """A sequence's `keys` from `start` on are cut into splits of `size`."""

    start: Expr
    keys: Expr
    size: Expr

    def count(self) -> Expr:
        return ir.opaque("splits", ir.ceil_div(self.keys, self.size))

    def has(self, number: Expr) -> Expr:
        return number * self.size < self.keys


def _limit(rows: Expr) -> Expr:
    share = ir.narrow_quotient(ir.index(MOST_RESULTS), ir.clamp(rows, 1, MOST_RESULTS))
    return tirx.min(share, ir.index(_MOST_SPLITS))


class Rule:
    """Long sequences get splits of the tuned size, and shorter ones enough to fill the chip."""

    def __init__(self, context: Context, decisions: SplitDecisions) -> None:
        self.context = context
        self.partition = decisions.partition
        self.asked = asked_size(context)
        args = context.args
        self._spread = from_host("spread", ir.ceil_div(decisions.spread, args.kv_heads))
        self._fewest_rows = context.group * (1 if context.spec.is_packed else args.queries)
        self._highest_limit = from_host("limit", _limit(self._fewest_rows))

    def limit(self, rows: Expr) -> Expr:
        """Returns the most splits for a sequence that has so many rows for each KV head."""
        return _limit(rows) if self.context.spec.is_packed else self._highest_limit

    def most(self, keys: Expr) -> Expr:
        """Bounds the splits of every sequence of the call, if none has more keys than these."""
        as_asked = ir.ceil_div(keys, tirx.max(self.asked, ir.index(1)))
        if not self.context.spec.is_cached:
            as_asked = tirx.min(as_asked, self._highest_limit)
        most = tirx.Select(self.asked > 0, as_asked, self._wanted(keys, self._fewest_rows))
        return from_host("most", tirx.max(most, ir.index(1)))

    def splits(self, sequence: tokens.Sequence) -> Splits:
        band = sequence.band
        start = let("start", band.start(0))
        keys = let("keys", tirx.max(band.stop(sequence.queries - 1) - start, 0))
        share = ir.ceil_div(tirx.max(keys, ir.index(1)), self._wanted(keys, sequence.rows))
        own = ir.round_up(let("share", share), _SPLIT_MULTIPLE)
        # A cache's caller gets just what it asks for, since a shared prefix's rows are a batch.
        given = self.asked
        if not self.context.spec.is_cached:
            given = tirx.max(given, ir.ceil_div(keys, self.limit(sequence.rows)))
        size = tirx.if_then_else(self.asked > 0, given, own)
        return Splits(start, keys, ir.opaque("split_size", size))

    def _wanted(self, keys: Expr, rows: Expr) -> Expr:
        """Each split leaves a partial result for each row, so splits grow with the rows."""

        def pieces(bits: Expr) -> Expr:
            return ((keys - 1) >> bits) + 1

        has_some, has_many = (wide(rows > n) for n in (MMA_ROWS // 2, MMA_ROWS))
        to_fill = tirx.min(self._spread, pieces(has_some + has_many + _SHORTEST_SPLIT_BITS))
        wanted = tirx.max(pieces(has_many + self.partition.bit_length() - 1), to_fill)
        return ir.opaque("wanted", ir.clamp(wanted, 1, self.limit(rows)))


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
