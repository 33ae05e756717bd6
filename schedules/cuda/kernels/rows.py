"""A block's query rows on tensor cores: where they are, which keys they walk, and their softmax."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels.fragments import QUAD, Fragment, column_of, exp, row_in_block
from tvm_attn.schedules.cuda.kernels.mask_rows import MaskTile
from tvm_attn.schedules.cuda.kernels.pairs import Entries, Pair, Pairs, Span
from tvm_attn.schedules.cuda.kernels.survey import Survey
from tvm_attn.schedules.cuda.kernels.tiles import Place, Walk
from tvm_attn.schedules.cuda.space.tiled import stages_mask
from tvm_attn.schedules.cuda.threads import LANE, across_lanes, grid, registers, unrolled, wide


class Rows:
    """The `count` query rows of a block, from `first` on, and the `keys` that they may see."""

    def __init__(
        self, pairs: Pairs, first: Expr, count: Expr, survey: Survey | None = None
    ) -> None:
        self.pairs = pairs
        self.context = pairs.context
        self.sequence = pairs.sequence
        self.first = first
        self.count = count
        self.states = survey.of_rows(pairs, first) if survey else None
        self.queries = pairs.queries((first, first + count))
        self.keys: Span = (
            let("start", pairs.band.start(self.queries[0])),
            let("stop", pairs.band.stop(self.queries[1])),
        )

    def head_and_query(self, row: Expr) -> tuple[Expr, Expr]:
        """Returns a row's head and query. A row past the end stands for the last."""
        return self.pairs.head_and_query(
            let("row", self.first + tirx.min(wide(row), self.count - 1))
        )

    def place(self, row: Expr) -> tuple[Sequence[Expr], Expr]:
        """Returns a row's indices in q, and whether it exists."""
        head, query = self.head_and_query(row)
        return (self.pairs.batch, head, self.sequence.first_query + query), wide(row) < self.count

    def place_keys(self, origin: Expr, size: int) -> Place:
        def place(row: Expr) -> tuple[Sequence[Expr], Expr]:
            key, exists = self.key(origin, row)
            return (self.pairs.batch, self.pairs.kv_head, self.sequence.first_key + key), exists

        return place

    def key(self, origin: Expr, column: Expr) -> tuple[Expr, Expr]:
        """Returns the key in a tile's column, and whether it exists.

        If not, it gives the last key.
        """
        last = tirx.min(self.keys[1] - 1 - origin, ir.index(2**30)).astype("int32")
        return origin + wide(tirx.min(column, last)), column <= last

    def entries(
        self, head: Buffer, query: Buffer, origin: Expr, first: Expr, offset: Callable[[Expr], Expr]
    ) -> Entries:
        """Describes the pairs of a thread's rows with the tile of keys from `origin` on."""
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
        if self.states:
            return Walk(start, stop, size, hidden_from=self.states.hidden_from)

        def shows(origin: Expr) -> Expr:
            return self.pairs.shows(self.queries, (origin, tirx.min(origin + size, stop)))

        return Walk(start, stop, size, shows if self.context.blocks else None)

    def is_cut(self, origin: Expr, size: int) -> Expr:
        """Whether any pair of this tile may be hidden or past the end."""
        is_short = origin + size > self.keys[1]
        tile = self.queries, (origin, origin + size)
        if self.states and self.context.blocks:
            is_cut = tirx.any(self.pairs.leaves_band(*tile), self.states.is_altered(origin))
        else:
            is_cut = self.pairs.is_cut(*tile)
        return let("is_cut", tirx.any(is_short, is_cut))


@contextmanager
def each_block(
    blocks: RowBlocks, name: str, threads: int, survey: Survey | None = None, resident: int = 1
) -> Iterator[Rows]:
    with grid(name, blocks.count, threads, resident) as n:
        # Last rows go first. Under `causal` they cost most, so the cheap blocks fill the gaps.
        task = blocks.task(blocks.count - 1 - n)
        with ir.when(task.rows > 0), ir.stage("rows"):
            yield Rows(
                Pairs(task.context, task.sequence, task.kv_head), task.first_row, task.rows, survey
            )


class _Recomputed:
    """Stands in for an array of registers, and works an element out wherever it is used."""

    def __init__(self, element: Callable[[Expr], Expr]) -> None:
        self._element = element

    def __getitem__(self, r: Expr) -> Expr:
        return self._element(r)


class OwnRows:
    """The rows of a block for which this thread holds sums.

    Their heads and queries stay in registers, unless they are `seldom_needed`.
    """

    def __init__(self, rows: Rows, row_tiles: int, seldom_needed: bool = False) -> None:
        self.rows = rows
        self.count = 2 * row_tiles
        self.head: Buffer = _Recomputed(lambda r: rows.head_and_query(self.row(r))[0])
        self.query: Buffer = _Recomputed(lambda r: rows.head_and_query(self.row(r))[1])
        if not seldom_needed:
            self._keep_places()
        self._mask = MaskTile(self) if rows.states and stages_mask(rows.context.spec) else None

    def _keep_places(self) -> None:
        self.head, self.query = (registers(x, "int64", self.count) for x in ("head", "query"))
        with unrolled(self.count) as r:
            head, query = self.rows.head_and_query(self.row(r))
            assign(self.head[r], head)
            assign(self.query[r], query)

    def row(self, r: Expr) -> Expr:
        return row_in_block(self.count, r)

    def exists(self, r: Expr) -> Expr:
        return wide(self.row(r)) < self.rows.count

    def offset(self, operand: Operand, r: Expr) -> Expr:
        token = self.rows.sequence.first_query + self.query[r]
        return let("offset", operand.offset(self.rows.pairs.batch, self.head[r], token))

    def at(self, origin: Expr) -> Entries:
        at = self.rows.entries(
            self.head, self.query, origin, column_of(LANE, 0), partial(column_of, 0)
        )
        return at._replace(mask=self._mask.at(origin)) if self._mask else at


class Softmax:
    """The online softmax of a fragment's rows, each of which `lanes` threads share.

    Until `gather`, each thread keeps its own part of a row's sum.
    """

    def __init__(self, weighted: Fragment, lanes: int = QUAD) -> None:
        self.weighted = weighted
        self.lanes = lanes
        self.row_max, self.row_sum, self.factor = (
            registers(name, "float32", weighted.rows) for name in ("row_max", "row_sum", "factor")
        )
        self.clear()

    def clear(self) -> None:
        self.weighted.clear()
        with unrolled(self.weighted.rows) as r:
            self.state(r).clear()

    def state(self, r: Expr) -> softmax.RowState:
        return softmax.RowState(self.row_max[r], self.row_sum[r])

    def weigh(self, logits: Fragment) -> None:
        """Turns logits into weights. `rescale` then has to correct the older weighted values."""
        tile_max, tile_sum = ir.variable("tile_max", "float32"), ir.variable("tile_sum", "float32")
        with unrolled(logits.rows) as r:
            assign(tile_max, self.row_max[r])
            assign(tile_sum, 0)
            with unrolled(logits.columns) as c:
                assign(tile_max, tirx.max(tile_max, logits[r, c]))
            maximum = across_lanes(tile_max, self.lanes, tirx.max)
            with unrolled(logits.columns) as c:
                assign(logits[r, c], exp(logits[r, c] - maximum))
                assign(tile_sum, tile_sum + logits[r, c])
            self.state(r).absorb(maximum, tile_sum, self.factor[r], exp)

    def rescale(self) -> None:
        with self.weighted.each() as (r, c):
            assign(self.weighted[r, c], self.weighted[r, c] * self.factor[r])

    def gather(self) -> None:
        with unrolled(self.weighted.rows) as r:
            assign(self.row_sum[r], across_lanes(self.row_sum[r], self.lanes))
