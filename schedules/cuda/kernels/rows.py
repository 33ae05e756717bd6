"""A block's query rows on tensor cores: where they are, which keys they walk, and their softmax."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.context import Call
from tvm_attn.kernels.common.visibility import Band
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels.fragments import QUAD, Fragment, column_of, exp, row_of
from tvm_attn.schedules.cuda.kernels.pairs import Entries, Pair, Pairs, Span
from tvm_attn.schedules.cuda.kernels.tiles import Place, Walk
from tvm_attn.schedules.cuda.threads import (
    LANE,
    WARP_INDEX,
    across_lanes,
    grid,
    registers,
    unrolled,
    wide,
)


class Rows:
    """`count` rows from `first` on. `tokens` are the sequence's first query and key in a pack."""

    def __init__(
        self, pairs: Pairs, first: Expr, count: Expr, tokens: Sequence[Expr] = (0, 0)
    ) -> None:
        self.pairs, self.call, self.first, self.count, self.tokens = (
            pairs,
            pairs.call,
            first,
            count,
            tokens,
        )
        self.queries = pairs.queries((first, first + count))
        self.keys: Span = (
            let("start", pairs.band.start(self.queries[0])),
            let("stop", pairs.band.stop(self.queries[1])),
        )

    def head_and_query(self, row: Expr) -> tuple[Expr, Expr]:
        """Rows past the end stand for the last."""
        return self.pairs.head_and_query(
            let("row", self.first + tirx.min(wide(row), self.count - 1))
        )

    def place(self, row: Expr) -> tuple[Sequence[Expr], Expr]:
        head, query = self.head_and_query(row)
        return (self.pairs.batch, head, self.tokens[0] + query), wide(row) < self.count

    def place_keys(self, origin: Expr, size: int) -> Place:
        def place(row: Expr) -> tuple[Sequence[Expr], Expr]:
            key, exists = self.key(origin, row)
            return (self.pairs.batch, self.pairs.kv_head, self.tokens[1] + key), exists

        return place

    def key(self, origin: Expr, column: Expr) -> tuple[Expr, Expr]:
        """Keys past the end stand for the last. Also gives whether it exists."""
        last = tirx.min(self.keys[1] - 1 - origin, ir.index(2**30)).astype("int32")
        return origin + wide(tirx.min(column, last)), column <= last

    def entries(
        self, head: Buffer, query: Buffer, origin: Expr, first: Expr, offset: Callable[[Expr], Expr]
    ) -> Entries:
        """For a thread's rows, and the tile of keys from `origin` on."""
        band = self.pairs.band
        return Entries(
            lambda r, c: Pair(head[r], query[r], self.key(origin, first + offset(c))[0]),
            lambda r: (
                band.start(query[r]) - origin,
                tirx.min(band.stop(query[r]), self.keys[1]) - origin,
            ),
            first,
            offset,
        )

    def walk(self, size: int) -> Walk:
        """Tiles start at multiples of their size, so a row's bits do not depend on its block."""
        start, stop = self.keys
        return self.walk_from(tirx.Select(start < stop, ir.round_down(start, size), stop), size)

    def walk_from(self, start: Expr, size: int) -> Walk:
        stop = self.keys[1]

        def shows(origin: Expr) -> Expr:
            return self.pairs.shows(self.queries, (origin, tirx.min(origin + size, stop)))

        return Walk(start, stop, size, shows if self.call.blocks else None)

    def is_cut(self, origin: Expr, size: int) -> Expr:
        is_short = origin + size > self.keys[1]
        return let(
            "is_cut", tirx.any(is_short, self.pairs.is_cut(self.queries, (origin, origin + size)))
        )


@contextmanager
def each_block(call: Call, name: str, threads: int) -> Iterator[Rows]:
    tasks = let("tasks", call.count_tasks())
    with grid(name, tasks, threads) as task:
        # Last rows first: under `causal` they cost most, so the cheap blocks fill the gaps.
        sequence = call.source.locate(tasks - 1 - task, call.task_rows)
        first, count = call.rows_of(sequence)
        with ir.when(count > 0), ir.stage("rows"):
            band = Band.aligned(call.args, sequence.queries, sequence.keys)
            pairs = Pairs(call, sequence.batch, sequence.kv_head, band)
            yield Rows(pairs, first, count, (sequence.first_query, sequence.first_key))


class OwnRows:
    """Those of which a thread holds sums."""

    def __init__(self, rows: Rows, row_tiles: int) -> None:
        self.rows, self.count = rows, 2 * row_tiles
        self.head, self.query = (registers(x, "int64", self.count) for x in ("head", "query"))
        with unrolled(self.count) as r:
            for known, value in zip(
                (self.head, self.query), rows.head_and_query(self.row(r)), strict=True
            ):
                assign(known[r], value)

    def row(self, r: Expr) -> Expr:
        return WARP_INDEX * (self.count * 8) + row_of(LANE, r)

    def exists(self, r: Expr) -> Expr:
        return wide(self.row(r)) < self.rows.count

    def offset(self, operand: Operand, r: Expr) -> Expr:
        token = self.rows.tokens[0] + self.query[r]
        return let("offset", operand.offset(self.rows.pairs.batch, self.head[r], token))

    def at(self, origin: Expr) -> Entries:
        return self.rows.entries(
            self.head, self.query, origin, column_of(LANE, 0), partial(column_of, 0)
        )


class Softmax:
    """The running softmax of a fragment's rows, each of which `lanes` threads share. Until
    `gather`, each keeps its own part of the sum."""

    def __init__(self, weighted: Fragment, lanes: int = QUAD) -> None:
        self.weighted, self.lanes = weighted, lanes
        self.maximum, self.total, self.factor = (
            registers(name, "float32", weighted.rows) for name in ("maximum", "total", "factor")
        )
        weighted.clear()
        with unrolled(weighted.rows) as r:
            self.state(r).clear()

    def state(self, r: Expr) -> softmax.RowState:
        return softmax.RowState(self.maximum[r], self.total[r])

    def weigh(self, logits: Fragment) -> None:
        """Turn them into weights. The older weighted values then await `rescale`."""
        peak, mass = ir.variable("peak", "float32"), ir.variable("mass", "float32")
        with unrolled(logits.rows) as r:
            assign(peak, self.maximum[r])
            assign(mass, 0)
            with unrolled(logits.columns) as c:
                assign(peak, tirx.max(peak, logits[r, c]))
            maximum = across_lanes(peak, self.lanes, tirx.max)
            with unrolled(logits.columns) as c:
                assign(logits[r, c], exp(logits[r, c] - maximum))
                assign(mass, mass + logits[r, c])
            self.state(r).absorb(maximum, mass, self.factor[r], exp)

    def rescale(self) -> None:
        with self.weighted.each() as (r, c):
            assign(self.weighted[r, c], self.weighted[r, c] * self.factor[r])

    def gather(self) -> None:
        with unrolled(self.weighted.rows) as r:
            assign(self.total[r], across_lanes(self.total[r], self.lanes))
