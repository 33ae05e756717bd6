"""Attention for few queries: a block takes a partition of the keys, and a launch merges them.

Lengths and tables are checked where they are read. Only the merge writes a result, and it does not
run after a refusal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_attn.kernels.common.merge import Merged
from tvm_attn.kernels.common.splits import SplitCall, SplitTiling
from tvm_attn.kernels.decode.split_kv import finish_row
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.parameters import ALIGNMENT
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.forward_sm80 import attend
from tvm_attn.schedules.cuda.kernels.fragments import column_of, exp, packed
from tvm_attn.schedules.cuda.kernels.pairs import Pairs
from tvm_attn.schedules.cuda.kernels.rows import Rows
from tvm_attn.schedules.cuda.kernels.tiles import CHUNK, Place, Tile, Walk
from tvm_attn.schedules.cuda.space import TileDecisions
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
from tvm_attn.spec import ITEM_BYTES, KernelSpec

_LOADS_IN_FLIGHT = 16


class Partition(Rows):
    """Some rows, and one partition of their keys."""

    call: SplitCall

    def __init__(self, results: Results, task: Expr) -> None:
        call, self.results = results.call, results
        task, block = ir.divide(task, call.row_blocks)
        task, kv_head = ir.divide(task, call.args.kv_heads)
        b, self.number = ir.divide(task, results.most)
        band, first = call.keys.band(b), let("first_row", block * call.tiling.task_rows)
        count = let("count", tirx.min(call.rows - first, ir.index(call.tiling.task_rows)))
        super().__init__(Pairs(call, b, kv_head, band), first, count)
        size = call.partition_size(band)
        edge = let("edge", band.start(0) + self.number * size)
        self.exists = self.number < call.count_partitions(band)
        self.keys = (
            let("start", tirx.max(edge, self.keys[0])),
            let("stop", tirx.min(edge + size, self.keys[1])),
        )

    def walk(self, size: int) -> Walk:
        return self.walk_from(self.keys[0], size)

    def locate(self, key: Expr) -> tuple[Expr, Expr, Expr]:
        page, slot, _ = self.call.keys.locate(self.pairs.batch, let("key", key), self.pairs.band)
        return page, self.pairs.kv_head, slot

    def place_keys(self, origin: Expr, size: int) -> Place:
        """Each lane reads the tables for one key, and passes it on to those that copy it."""
        if not self.call.is_cached:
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
        return self.results.start(
            self.pairs.batch, self.pairs.kv_head, self.first + wide(row), self.number
        )


class Results:
    """Each row's weighted values, maximum and sum, for as many partitions as any sequence has."""

    def __init__(self, call: SplitCall) -> None:
        self.call, args = call, call.args
        keys = tirx.min(args.keys, args.left + args.queries) if call.is_cached else args.keys
        self.most = let("most", tirx.max(call.most_partitions(keys), ir.index(1)))
        self.data, self.row_size = ir.memory(args.shared, call.real), call.v.width + 2
        call.status.need_shared(self.start(args.batch, 0, 0, 0) * 4)

    def start(self, b: Expr, kv_head: Expr, row: Expr, partition: Expr) -> Expr:
        row = (b * self.call.args.kv_heads + kv_head) * self.call.rows + row
        return let("result", (row * self.most + partition) * self.row_size)


def split(
    spec: KernelSpec, tiling: SplitTiling, threads: int, work: Callable[[Partition], None]
) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        call = SplitCall(spec, tiling, args, is_wary=True)
        tiles.require_aligned(
            *(x for x in (call.k, call.v) if x.width * ITEM_BYTES[spec.dtype] % ALIGNMENT == 0)
        )
        results, heads = Results(call), args.batch * args.kv_heads
        with grid("partitions", heads * results.most * call.row_blocks, threads) as task:
            partition = Partition(results, task)
            with ir.when(partition.exists), ir.stage("partition"):
                work(partition)
        with ir.tasks(call.status.if_clear(heads * call.rows)) as task:
            task, row = ir.divide(task, call.rows)
            _merge(results, *ir.divide(task, args.kv_heads), row)

    return ir.kernel(spec.op, body)


def on_tensor_cores(partition: Partition, decisions: TileDecisions) -> None:
    call, data = partition.call, partition.results.data
    q = Tile("q", decisions.rows, call.q.width, call.spec.dtype)
    _load_queries(partition, q, decisions.warps * WARP)
    own, sums = attend(partition, q, decisions)
    with unrolled(own.count) as r, ir.when(own.exists(r)):
        start = partition.result(own.row(r))
        with unrolled(call.v.width // 4) as c:
            assign(data[start + wide(column_of(LANE, c))], sums.weighted[r, c])
        assign(data[start + call.v.width], sums.maximum[r])
        assign(data[start + call.v.width + 1], sums.total[r])


def _load_queries(partition: Partition, tile: Tile, threads: int) -> None:
    """Through registers, since a step's rotated queries come as float32."""
    q = partition.call.q
    with tiles.each_row(tile.rows, threads) as row:
        place, exists = partition.place(row)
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


def _merge(results: Results, b: Expr, kv_head: Expr, row: Expr) -> None:
    """All partitions become one part first, in loops whose loads do not wait for each other."""
    call, data, width = results.call, results.data, results.call.v.width
    band, first = call.keys.band(b), results.start(b, kv_head, row, 0)
    parts = let("parts", call.count_partitions(band))

    def read(p: Expr, column: Expr) -> Expr:
        return let("part", data[first + p * results.row_size + column])

    def share(p: Expr, column: Expr) -> Expr:
        """A part that saw no key may hold a hidden NaN."""
        maximum, mass, value = (read(p, n) for n in (width, width + 1, column))
        return tirx.Select(mass.equal(like(mass, 0)), mass, value * exp(maximum - peak))

    def over_lanes(start: Expr, term: Callable[[Expr], Expr], combine: Callable[..., Expr]) -> Expr:
        found = ir.variable("found", call.real)
        assign(found, start)
        with ir.loop("parts", ir.ceil_div(parts, WARP)) as n:
            p = let("p", n * WARP + wide(LANE))
            own = let("own", term(tirx.min(p, parts - 1)))
            assign(found, tirx.Select(p < parts, combine(found, own), found))
        return across_lanes(found, WARP, combine)

    peak = over_lanes(tirx.min_value(call.real), lambda p: read(p, width), tirx.max)
    mass = over_lanes(0, lambda p: share(p, width + 1), tirx.Add)
    merged, total = Merged(call.real, width, width), ir.variable("total", call.real)
    with merged.adding(peak, mass) as add, ir.row(width) as d:
        assign(total, 0)
        with pipelined(parts, _LOADS_IN_FLIGHT) as p:
            assign(total, total + share(p, d))
        add(d, total)
    finish_row(call, merged, band, b, *call.head_and_query(kv_head, row))
