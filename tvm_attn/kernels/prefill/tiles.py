"""A task's query rows, and its walk over the tiles of keys."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common.context import Call
from tvm_attn.kernels.common.sequences import Sequence
from tvm_attn.kernels.common.visibility import Band
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, block, let
from tvm_attn.kernels.tir.operands import Operand


class Rows:
    """Strips of rows, indexed `[strip, row]`. A row is one query of one head.

    The heads that share a KV head take turns along the rows, so they share each tile of K and V.
    Rows past the end repeat the last one, so no load or store needs a guard.
    """

    following: Sequence | None = None  # a guess at that of this thread's next task

    def __init__(
        self, call: Call, sequence: Sequence, first: Expr, count: Expr, band: Band | None = None
    ) -> None:
        self.call, self.sequence, self.strip = call, sequence, call.tiling.strip
        self.count, self.strips = count, let("strips", ir.ceil_div(count, self.strip))
        self.shape = (call.tiling.strips, self.strip)
        self.head = ir.allocate("head", self.shape, "int64")
        self.query = ir.allocate("query", self.shape, "int64")
        self.band = band or Band.aligned(call.args, sequence.queries, sequence.keys)

        # Counted out, to spare each row a division.
        query, member = ir.variable("next_query"), ir.variable("next_member")
        assign(query, ir.quotient(first, call.group))
        assign(member, ir.remainder(first, call.group))
        with ir.loop("strip", self.strips) as s, ir.loop("row", self.strip) as i:
            assign(self.query[s, i], query)
            assign(self.head[s, i], sequence.kv_head * call.group + member)
            advanced = let("advanced", member + (s * self.strip + i + 1 < count).astype("int64"))
            assign(query, query + advanced.equal(call.group).astype("int64"))
            assign(member, tirx.Select(advanced.equal(call.group), ir.index(0), advanced))
        if call.blocks:
            self.block_row = ir.allocate("block_row", self.shape, "int64")
            with ir.loop("strip", self.strips) as s, ir.loop("row", self.strip) as i:
                row = call.blocks.row(sequence.batch, self.head[s, i], self.query[s, i])
                assign(self.block_row[s, i], row)

    def first_query(self, s: Expr) -> Expr:
        return self.query[s, 0]

    def last_query(self, s: Expr) -> Expr:
        return self.query[s, self.strip - 1]

    def offset(self, operand: Operand, s: Expr, i: Expr) -> Expr:
        token = self.sequence.first_query + self.query[s, i]
        return operand.offset(self.sequence.batch, self.head[s, i], token)

    def real_rows(self, s: Expr) -> Expr:
        return tirx.min(self.count - s * self.strip, ir.index(self.strip))

    def offsets(self, operand: Operand, s: Expr) -> Buffer:
        """Those of a whole strip."""
        offsets = ir.allocate("offsets", (self.strip,), "int64")
        with block("locate", self.strip) as (i,):
            assign(offsets[i], self.offset(operand, s, i))
        return offsets

    def keys(self) -> tuple[Expr, Expr]:
        """The start and the stop of the keys that any row may see."""
        start = let("start", self.band.start(self.first_query(0)))
        stop = let("stop", self.band.stop(self.last_query(tirx.max(self.strips - 1, 0))))
        if not self.call.blocks:
            return start, stop
        low, high = ir.variable("lowest"), ir.variable("highest")
        assign(low, stop)
        assign(high, 0)
        with ir.loop("strip", self.strips) as s:
            shown = self.survey(s, start, stop)
            with ir.when(shown[0] < shown[1]):
                assign(low, tirx.min(low, shown[0]))
                assign(high, tirx.max(high, shown[1]))
        return let("start", tirx.min(low, high)), let("stop", high)

    def survey(self, s: Expr, start: Expr, stop: Expr) -> tuple[Expr, Expr, Expr]:
        """What the block mask shows a strip. Its rows mostly share one row of blocks."""
        blocks, first, last = (
            self.call.blocks,
            self.block_row[s, 0],
            self.block_row[s, self.strip - 1],
        )
        assert blocks
        is_one_head = tirx.any(blocks.states.strides[1].equal(0), self.call.group.equal(1))
        count = tirx.Select(
            tirx.all(is_one_head, first.equal(last)), ir.index(1), ir.index(self.strip)
        )
        return blocks.survey(lambda i: self.block_row[s, i], let("rows", count), start, stop)


@contextmanager
def each_task(call: Call, tasks: Expr) -> Iterator[Rows]:
    tasks = let("tasks", tasks)
    with ir.tasks(tasks) as task:
        # Last rows first: under `causal` they cost most, so the cheap tasks fill the gaps.
        sequence = call.source.locate(tasks - 1 - task, call.task_rows)
        first, count = call.rows_of(sequence)
        with ir.when(count > 0), ir.stage("rows"):
            rows = Rows(call, sequence, first, count)
            if call.tiling.prefetch:
                later = tirx.max(tasks - 1 - task - call.args.threads, ir.index(0))
                rows.following = call.source.locate(later, call.task_rows)
            yield rows


class Tile:
    """The keys from `origin` on: one of `count` tiles that lie between `start` and `stop`."""

    def __init__(self, rows: Rows, number: Expr, start: Expr, count: Expr, stop: Expr) -> None:
        size = self._size = rows.call.tiling.key_tile
        self._following = rows.following
        self.sequence, self.number, self.stop = rows.sequence, number, stop
        self.is_first, self.is_last = number.equal(0), number.equal(count - 1)
        self.origin = let("origin", start + number * size)
        self.count = let("tile_keys", tirx.min(stop - self.origin, ir.index(size)))
        self._loaded = ir.variable("loaded")
        assign(self._loaded, 0)

    def offset(self, operand: Operand, j: Expr) -> Expr:
        """Where a key's row starts. Keys past the task's last stand for that one."""
        token = self.sequence.first_key + tirx.min(self.origin + j, self.stop - 1)
        return operand.offset(self.sequence.batch, self.sequence.kv_head, token)

    def offset_ahead(self, operand: Operand, j: Expr) -> Expr:
        """Of a key of the tile that the thread is likely to load next."""
        ahead, other = self.offset(operand, self._size + j), self._following
        if other is None:
            return ahead
        first = operand.offset(other.batch, other.kv_head, other.first_key + j)
        return tirx.Select(self.is_last, first, ahead)

    @property
    def is_loaded(self) -> Expr:
        return self._loaded != 0

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Runs its body when a strip first needs the tile, so hidden tiles are never read."""
        with ir.when(self._loaded.equal(0)):
            assign(self._loaded, 1)
            yield


@contextmanager
def each_tile(rows: Rows, start: Expr, stop: Expr) -> Iterator[Tile]:
    """Tiles start at multiples of their size, whatever the task."""
    size = rows.call.tiling.key_tile
    first = let("first_tile", ir.quotient(start, size))
    # Rows that see no key still begin and finish, on one tile that they skip.
    count = let("tiles", tirx.max(ir.ceil_div(stop, size) - first, ir.index(1)))
    with ir.loop("tile", count) as t, ir.stage("tile"):
        yield Tile(rows, t, first * size, count, stop)
