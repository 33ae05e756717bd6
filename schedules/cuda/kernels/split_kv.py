"""Split-KV on a GPU: a block takes some rows and one split of their keys, and a launch merges them.

Lengths and tables are checked where they are read. Only the merge writes a result, and it does not
run after a refusal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common import tokens
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.merge import Merged
from tvm_attn.kernels.common.splits import SplitRule, Splits, asked_size
from tvm_attn.kernels.decode.partials import finish_row
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.parameters import ALIGNMENT
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.forward_sm80 import attend
from tvm_attn.schedules.cuda.kernels.fragments import column_of, exp, packed
from tvm_attn.schedules.cuda.kernels.pairs import Pairs
from tvm_attn.schedules.cuda.kernels.rows import Rows
from tvm_attn.schedules.cuda.kernels.tiles import CHUNK, Place, Tile, Walk
from tvm_attn.schedules.cuda.space import SplitDecisions, TileDecisions
from tvm_attn.schedules.cuda.threads import (
    LANE,
    WARP,
    across_lanes,
    from_lane,
    grid,
    pipelined,
    ptx,
    unrolled,
    wide,
)
from tvm_attn.spec import ITEM_BYTES, KernelSpec, cached_bytes

_LOADS_IN_FLIGHT = 16
_MOST_SPLITS = 64
_MOST_RESULTS = 2048
MOST_SPLIT_ROWS = _MOST_RESULTS // 2  # More rows for a KV head leave room for one split only.


class Loop(NamedTuple):
    """One launch. Its blocks have `rows` rows each, of the sequences that it `takes`."""

    rows: int
    threads: int
    work: Callable[[Split], None]
    takes: Callable[[tokens.Sequence], Expr] = lambda _: True


class Split(Rows):
    """A block's rows and one split of their keys. Unless it `exists`, the block has no work."""

    def __init__(self, results: Results, loop: Loop, task: Expr) -> None:
        context = results.context
        self.results = results
        self.loop = loop
        task, self.number = ir.divide(task, results.most)
        block = context.queries.locate_block(task, *results.layout(loop.rows))
        sequence = context.sequence(block.batch)
        first = let("first_row", block.number * loop.rows)
        count = let("count", tirx.min(sequence.rows - first, ir.index(loop.rows)))
        super().__init__(Pairs(context, sequence, block.kv_head), first, count)
        if context.spec.is_cached:
            is_short = sequence.keys < sequence.queries
            context.status.refuse(tirx.all(context.args.holds_queries != 0, is_short))
        splits = results.splits(sequence)
        self.exists = tirx.all(count > 0, self.number < splits.count, loop.takes(sequence))
        edge, end = splits.range_of(self.number)
        start, stop = self.keys
        self.keys = let("start", tirx.max(edge, start)), let("stop", tirx.min(end, stop))

    def walk(self, size: int) -> Walk:
        return self.walk_from(self.keys[0], size)

    def locate(self, key: Expr) -> tuple[Expr, Expr, Expr]:
        page, slot, _ = self.context.kv.locate(self.sequence, let("key", key))
        return page, self.pairs.kv_head, slot

    def place_keys(self, origin: Expr, size: int) -> Place:
        """Each lane reads the tables for one key, and passes it on to those that copy it."""
        if not self.context.spec.is_cached:
            return super().place_keys(origin, size)
        found = [self.locate(self.key(origin, n + LANE)[0]) for n in range(0, size, WARP)]

        def place(row: Expr) -> tuple[Sequence[Expr], Expr]:
            page, _, slot = (
                found[0]
                if size <= WARP
                else (tirx.Select(row < WARP, *x) for x in zip(*found, strict=True))
            )
            page, slot = (from_lane(x, row & (WARP - 1)) for x in (page, slot))
            return (page, self.pairs.kv_head, slot), self.key(origin, row)[1]

        return place

    def result(self, row: Expr) -> Expr:
        """Returns where a row's partial result over this split starts."""
        row = self.first + wide(row)
        return self.results.start(self.sequence, self.pairs.kv_head, row, self.number)


class Results:
    """Each row's weighted values, maximum and sum, for each of its splits.

    The host sizes them without seeing a length or an offset. Either every row gets room for the
    `most` splits that any sequence has, or every sequence for the most results that the rule
    allows it, whichever takes less.
    """

    def __init__(self, context: Context, rule: SplitRule, key_tile: int) -> None:
        self.context = context
        self.rule = rule
        self.key_tile = key_tile
        args = context.args
        keys = tirx.min(args.keys, args.left + args.right + args.queries)
        asked = asked_size(context)
        if not context.spec.is_cached:
            keys = args.keys
        fewest_rows = context.group if context.spec.is_packed else args.queries * context.group
        own = tirx.min(ir.ceil_div(keys, rule.keys), rule.limit(fewest_rows))
        most = tirx.Select(asked > 0, ir.ceil_div(keys, tirx.max(asked, ir.index(1))), own)
        if not context.spec.is_cached:
            most = tirx.min(most, rule.limit(fewest_rows))
        self.most = let("most", tirx.max(most, ir.index(1)))
        rows = context.queries.total * context.group
        by_row, by_sequence = rows * self.most, rows + args.batch * rule.most_results
        self._is_by_row = let("is_by_row", tirx.any(asked > 0, by_row <= by_sequence))
        self._of_a_head = let("of_a_head", tirx.Select(self._is_by_row, by_row, by_sequence))
        self.data = ir.memory(args.shared, context.real)
        self.row_size = context.v.width + 2
        self._first = 2 * context.tree.words if context.tree else 0
        size = self._first + args.kv_heads * self._of_a_head * self.row_size
        context.status.need_shared(size * ITEM_BYTES[context.real])

    def layout(self, rows: int) -> tuple[Expr, Expr, Expr]:
        """Returns the arguments that cut the queries into blocks of so many rows."""
        return self.context.args.kv_heads, self.context.group, ir.index(rows)

    def splits(self, sequence: tokens.Sequence) -> Splits:
        return Splits(self.context, sequence, self.rule, ir.index(self.key_tile))

    def start(self, sequence: tokens.Sequence, kv_head: Expr, row: Expr, split: Expr) -> Expr:
        context = self.context
        b = sequence.batch
        before = sequence.first_query if context.spec.is_packed else b * sequence.queries
        before = before * context.group
        in_sequence = before + b * self.rule.most_results + row * self.rule.limit(sequence.rows)
        number = tirx.Select(self._is_by_row, (before + row) * self.most, in_sequence) + split
        return let("result", self._first + (kv_head * self._of_a_head + number) * self.row_size)


def split_kv(spec: KernelSpec, decisions: SplitDecisions, *loops: Loop) -> tirx.PrimFunc:
    rule = SplitRule(decisions.partition, _MOST_SPLITS, _MOST_RESULTS)

    def body(args: ir.Arguments) -> None:
        context = Context(spec, args, checks_reads=True)
        sides = (context.k, spec.dtype), (context.v, spec.v_dtype)
        tiles.require_aligned(
            *(x for x, own in sides if cached_bytes(own, x.width) % ALIGNMENT == 0)
        )
        results = Results(context, rule, decisions.key_tile)
        queries = context.queries
        status = context.status
        context.check_offsets()
        if context.tree:
            with ir.when(status.is_clear), ir.loop("sequence", args.batch) as b:
                context.tree.find_positions(context.sequence(b), status)
        for loop in loops:
            blocks = queries.count_blocks(*results.layout(loop.rows))
            with grid("splits", blocks * results.most, loop.threads) as task:
                split = Split(results, loop, task)
                with ir.when(split.exists), ir.stage("split"):
                    loop.work(split)
        with ir.tasks(status.if_clear(queries.count_blocks(*results.layout(1)))) as task:
            b, kv_head, row = queries.locate_block(task, *results.layout(1))
            sequence = context.sequence(b)
            with ir.when(row < sequence.rows if spec.is_packed else True):
                _merge(results, sequence, kv_head, row)

    return ir.kernel(spec.op, body)


def on_tensor_cores(split: Split, decisions: TileDecisions) -> None:
    """Attends to a split with the forward kernel's walk, and stores its partial results."""
    context = split.context
    data = split.results.data
    q = Tile("q", decisions.rows, context.q.width, context.spec.dtype)
    _load_queries(split, q, decisions.warps * WARP)
    own, sums = attend(split, q, decisions)
    with unrolled(own.count) as r, ir.when(own.exists(r)):
        start = split.result(own.row(r))
        with unrolled(context.v.width // 4) as c:
            assign(data[start + wide(column_of(LANE, c))], sums.weighted[r, c])
        assign(data[start + context.v.width], sums.row_max[r])
        assign(data[start + context.v.width + 1], sums.row_sum[r])


def _load_queries(split: Split, tile: Tile, threads: int) -> None:
    """Loads q through registers, since a decoding step's rotated queries come as float32."""
    q = split.context.q
    with tiles.each_row(tile.rows, threads) as row:
        place, exists = split.place(row)
        start = let("start", q.offset(*place))
        for chunk in tiles.each_chunk(tile):
            values = ir.allocate("values", (CHUNK,), "float32", "local")
            with unrolled(CHUNK) as n:
                assign(values[n], 0)
            with ir.when(tirx.all(exists, chunk * CHUNK < q.width)):
                for element, data in q.cases():
                    with unrolled(CHUNK) as n:
                        assign(values[n], element.widen(data[start + wide(chunk * CHUNK + n)]))
            words = [packed(tile.dtype, values[n], values[n + 1]) for n in range(0, CHUNK, 2)]
            ptx("st.shared.v4.b32", tile.address(0, row, chunk), *words)


def _merge(results: Results, sequence: tokens.Sequence, kv_head: Expr, row: Expr) -> None:
    """Merges a row's splits into one part and finishes it. No load here waits for another."""
    context = results.context
    data = results.data
    width = results.context.v.width
    first = results.start(sequence, kv_head, row, 0)
    parts = results.splits(sequence).count

    def read(p: Expr, column: Expr) -> Expr:
        return let("part", data[first + p * results.row_size + column])

    def share(p: Expr, column: Expr) -> Expr:
        """Returns a part's rescaled value, or 0 if it saw no key, as it may then hold a NaN."""
        part_max, part_sum, value = (read(p, n) for n in (width, width + 1, column))
        is_empty = part_sum.equal(like(part_sum, 0))
        return tirx.Select(is_empty, part_sum, value * exp(part_max - row_max))

    def over_lanes(start: Expr, term: Callable[[Expr], Expr], combine: Callable[..., Expr]) -> Expr:
        found = ir.variable("found", context.real)
        assign(found, start)
        with ir.loop("parts", ir.ceil_div(parts, WARP)) as n:
            p = let("p", n * WARP + wide(LANE))
            own = let("own", term(tirx.min(p, parts - 1)))
            assign(found, tirx.Select(p < parts, combine(found, own), found))
        return across_lanes(found, WARP, combine)

    row_max = over_lanes(tirx.min_value(context.real), lambda p: read(p, width), tirx.max)
    row_sum = over_lanes(0, lambda p: share(p, width + 1), tirx.Add)
    merged = Merged(context.real, width, width)
    total = ir.variable("total", context.real)
    with merged.adding(row_max, row_sum) as add, ir.row(width) as d:
        assign(total, 0)
        with pipelined(parts, _LOADS_IN_FLIGHT) as p:
            assign(total, total + share(p, d))
        add(d, total)
    finish_row(context, merged, sequence, *context.head_and_query(kv_head, row))
