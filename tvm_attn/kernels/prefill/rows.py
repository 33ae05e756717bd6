"""A tiled task's query rows, in strips."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common.tasks import KeyRange, RowBlocks, Task
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.flex.blocks import Survey
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, block, let
from tvm_attn.kernels.tir.operands import Operand


class Rows:
    """This holds the head and the query of each row, by strip and by row within the strip.

    The heads that share a KV head alternate along the rows, so they share each tile of K and V.
    Filler rows past the end repeat the last one, so no load or store needs a guard. A narrow strip
    repeats its first `narrow_strip` rows instead, so that its products can copy their sums.
    """

    # This is a guess at the task that this thread takes next, for prefetching.
    next_task: Task | None = None

    def __init__(self, task: Task, tiling: Tiling) -> None:
        self.task = task
        self.context = task.context
        self.sequence = task.sequence
        self.tiling = tiling
        # These say what to prefetch beside K and V. The backward pass sets its own.
        self.inputs = [self.context.q]  # A strip reads its rows of these as it begins.
        self.result = self.context.out  # It writes its rows of this as it ends.
        self.key_results: list[Operand] = []  # A task adds to a tile's rows of these.
        self.strip = tiling.strip
        self.shape = (tiling.strips, tiling.strip)
        self.strips = let("strips", ir.ceil_div(task.rows, self.strip))
        self.band = task.sequence.band.up_to(task.keys.stop)
        self.head = ir.allocate("head", self.shape, "int64")
        self.query = ir.allocate("query", self.shape, "int64")
        self._count_out()
        if tiling.narrow_strip:
            self._repeat_narrow_strip()
        if blocks := self.context.blocks:
            self.block_row = ir.allocate("block_row", self.shape, "int64")
            with ir.loop("strip", self.strips) as s, ir.loop("row", self.strip) as i:
                row = blocks.row(self.sequence.batch, self.head[s, i], self.query[s, i])
                assign(self.block_row[s, i], row)

    def first_query(self, s: Expr) -> Expr:
        return self.query[s, 0]

    def last_query(self, s: Expr) -> Expr:
        return self.query[s, self.strip - 1]

    def place(self, s: Expr) -> Callable[[Expr], tuple[Expr, Expr]]:
        """Returns a function that gives the head and the query of each row of strip `s`."""
        return lambda i: (self.head[s, i], self.query[s, i])

    def real_rows(self, s: Expr) -> Expr:
        """Returns how many rows of strip `s` are not filler."""
        return tirx.min(self.task.rows - s * self.strip, ir.index(self.strip))

    def is_narrow(self, s: Expr) -> Expr:
        return self.task.rows - s * self.strip <= self.tiling.narrow_strip

    def announce(self, s: Expr) -> None:
        """Tell the lowering whether the products that follow are those of a narrow strip."""
        if self.tiling.narrow_strip:
            let(ir.NARROW, self.is_narrow(s))

    def offset(self, operand: Operand, s: Expr, i: Expr) -> Expr:
        """Returns where a row starts in a tensor that is laid out as q is."""
        token = self.sequence.first_query + self.query[s, i]
        return operand.offset(self.sequence.batch, self.head[s, i], token)

    def offsets(self, operand: Operand, s: Expr) -> Buffer:
        """Returns the `offset` of each row of strip `s`."""
        offsets = ir.allocate("offsets", (self.strip,), "int64")
        with block("locate", self.strip) as (i,):
            assign(offsets[i], self.offset(operand, s, i))
        return offsets

    def visible_keys(self) -> KeyRange:
        """Returns the part of the task's keys that any of its rows may see."""
        start = let("start", tirx.max(self.band.start(self.first_query(0)), self.task.keys.start))
        stop = let("stop", self.band.stop(self.last_query(tirx.max(self.strips - 1, 0))))
        if not self.context.blocks:
            return KeyRange(start, stop)
        low, high = ir.variable("lowest"), ir.variable("highest")
        assign(low, stop)
        assign(high, 0)
        with ir.loop("strip", self.strips) as s:
            shown = self.survey(s, start, stop)
            with ir.when(shown.start < shown.stop):
                assign(low, tirx.min(low, shown.start))
                assign(high, tirx.max(high, shown.stop))
        return KeyRange(let("start", tirx.min(low, high)), let("stop", high))

    def survey(self, s: Expr, start: Expr, stop: Expr) -> Survey:
        """Returns what the block mask shows a strip. Its rows mostly share one row of blocks."""
        blocks = self.context.blocks
        assert blocks
        is_one_head = tirx.any(blocks.states.strides[1].equal(0), self.context.group.equal(1))
        is_one_row = self.block_row[s, 0].equal(self.block_row[s, self.strip - 1])
        count = tirx.Select(tirx.all(is_one_head, is_one_row), ir.index(1), ir.index(self.strip))
        return blocks.survey(lambda i: self.block_row[s, i], let("rows", count), start, stop)

    def _count_out(self) -> None:
        """This is `Context.head_and_query`, without a division for each row."""
        task = self.task
        group = self.context.group
        query = ir.variable("next_query")
        member = ir.variable("next_member")
        assign(query, ir.quotient(task.first_row, group))
        assign(member, ir.remainder(task.first_row, group))
        with ir.loop("strip", self.strips) as s, ir.loop("row", self.strip) as i:
            assign(self.query[s, i], query)
            assign(self.head[s, i], task.kv_head * group + member)
            has_next = s * self.strip + i + 1 < task.rows
            advanced = let("advanced", member + has_next.astype("int64"))
            assign(query, query + advanced.equal(group).astype("int64"))
            assign(member, tirx.Select(advanced.equal(group), ir.index(0), advanced))

    def _repeat_narrow_strip(self) -> None:
        narrow = self.tiling.narrow_strip
        s = let("last_strip", tirx.max(self.strips - 1, 0))
        with ir.when(self.is_narrow(s)), ir.loop("row", self.strip - narrow) as i:
            assign(self.query[s, narrow + i], self.query[s, i])
            assign(self.head[s, narrow + i], self.head[s, i])


@contextmanager
def each_block(blocks: RowBlocks, tiling: Tiling, count: Expr) -> Iterator[Rows]:
    """Run `count` tasks, which is all of the blocks or, after a refusal, none."""
    with ir.tasks(count) as n:
        # Last rows go first. Under `causal` they cost most, so the cheap tasks fill the gaps.
        number = let("number", count - 1 - n)
        task = blocks.task(number)
        with ir.when(task.rows > 0), ir.stage("rows"):
            rows = Rows(task, tiling)
            if tiling.prefetch:
                rows.next_task = blocks.task(tirx.max(number - task.context.args.threads, 0))
            yield rows
