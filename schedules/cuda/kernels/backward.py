"""The backward pass on `mma.sync`, in two walks, so that no block adds to another's gradients.

In the first, a block owns some rows and their dq, and walks the keys. In the second it owns some
keys and their dk and dv, and walks the rows, whose lse and delta the first has left for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tvm import tirx

from tvm_attn.kernels.backward.probabilities import Lse
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.kv import PlainKV
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.common.tokens import DenseTokens
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.forward_sm80 import open_context
from tvm_attn.schedules.cuda.kernels.fragments import QUAD, Fragment, column_of
from tvm_attn.schedules.cuda.kernels.gradients import Record, differentiate
from tvm_attn.schedules.cuda.kernels.pairs import Entries, Pair, Pairs
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Rows, each_block
from tvm_attn.schedules.cuda.kernels.tiles import Tile, Walk
from tvm_attn.schedules.cuda.space import MOST_SUMS, TileDecisions
from tvm_attn.schedules.cuda.threads import (
    LANE,
    THREAD,
    WARP,
    across_lanes,
    grid,
    registers,
    shared_address,
    synchronize,
    u32,
    unrolled,
    wide,
)
from tvm_attn.spec import KernelSpec

_MOD_REGISTERS = 32
# A row's record has four float32: its maximum, the log of its sum, its delta, and the bits of its
# query's index.
_RECORD = 4
_DELTA_FIELD = 2
_QUERY_FIELD = 3


def backward(spec: KernelSpec, decisions: TileDecisions) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        walks = _Walks(open_context(spec, args), decisions)
        with each_block(RowBlocks(walks.context, decisions.rows), "dq", walks.threads) as rows:
            walks.over_keys(rows)
        sums = (spec.head_dim + spec.value_dim) // 2 + decisions.key_tile
        if spec.score_mod or spec.mask_mod:
            sums += _MOD_REGISTERS
        # If dk and dv do not fit the registers together, each gets a walk of its own.
        for names in [("dk", "dv")] if sums <= MOST_SUMS else [("dk",), ("dv",)]:
            walks.over_rows(names)

    return ir.kernel(spec.op, body)


class _Walks:
    def __init__(self, context: Context, decisions: TileDecisions) -> None:
        self.context = context
        self.decisions = decisions
        args = context.args
        spec = context.spec
        self.threads = decisions.warps * WARP
        self.size = decisions.key_tile
        self.lse = Lse(context)
        widths = {
            "dout": spec.value_dim,
            "dq": spec.head_dim,
            "dk": spec.head_dim,
            "dv": spec.value_dim,
        }
        self.tensors = {x: Operand(args, x, [spec.dtype], width) for x, width in widths.items()}
        tiles.require_aligned(*self.tensors.values())
        self.scale = let("scale", args.scale.astype(context.real))
        self.records = ir.memory(args.shared, context.real)
        context.status.need_shared(context.queries.total * args.heads * (4 * _RECORD))

        # The gradient of K or V of batch 1 sums over all sequences, which one block then takes.
        is_shared = tirx.any(*(self.tensors[x].strides[0].equal(0) for x in ("dk", "dv")))
        self.sequences = let(
            "sequences",
            tirx.Select(tirx.all(is_shared, not spec.is_packed), args.batch, ir.index(1)),
        )
        # The keys are cut into blocks as the rows are.
        assert isinstance(context.kv, PlainKV)
        self.keys = context.kv.tokens
        if not spec.is_packed:
            self.keys = DenseTokens(ir.quotient(args.batch, self.sequences), args.keys)

    def over_keys(self, rows: Rows) -> None:
        """Emits the first walk, which gives dq and leaves each row's record."""
        context = self.context
        size = self.size
        stages = self.decisions.stages
        q, dout = self._tiles(self.decisions.rows)
        k, v = self._tiles(size, stages)
        self._load_rows(rows, q, dout, 0)
        own = OwnRows(rows, 1)
        dq = Fragment.of("dq", 1, k.width)
        record = self._make_records(own)
        dq.clear()

        def fetch(origin: Expr, stage: Expr) -> None:
            tiles.load(
                [(k, context.k), (v, context.v)], stage, self.threads, rows.place_keys(origin, size)
            )

        with tiles.pipeline(rows.walk(size), stages, fetch) as (origin, stage):
            p, ds = Fragment.of("p", 1, size), Fragment.of("ds", 1, size)
            p.multiply(q, k, stage)
            ds.multiply(dout, v, stage)
            differentiate(
                rows.pairs, p, ds, own.at(origin), rows.is_cut(origin, size), record, adds=True
            )
            dq.add_weighted(ds, k, stage)
        with unrolled(own.count) as r, ir.when(own.exists(r)):
            out = self.tensors["dq"]
            dq.store_row(r, out, own.offset(out, r), context.spec.dtype, lambda x: x * self.scale)

    def over_rows(self, names: Sequence[str]) -> None:
        """Emits a launch of the second walk, which gives the gradients in `names`."""
        context = self.context
        most = self.decisions.rows
        layout = context.args.kv_heads, ir.index(1), ir.index(most)
        tasks = let("tasks", self.keys.count_blocks(*layout))
        with grid("_".join(names), tasks, self.threads) as task:
            block = self.keys.locate_block(task, *layout)
            first = let("first_key", block.number * most)
            keys = first, let("stop", tirx.min(first + most, self.keys.length(block.batch)))
            sums = {name: Fragment.of(name, 1, self.tensors[name].width) for name in names}
            for one in sums.values():
                one.clear()
            with (
                ir.when(first < keys[1]),
                ir.loop("sequence", self.sequences) as n,
                ir.stage("sequence"),
            ):
                pairs = Pairs(context, context.sequence(let("b", block.batch + n)), block.kv_head)
                self._add_rows(pairs, keys, sums)
                for name, one in sums.items():
                    out = self.tensors[name]
                    factor = self.scale if name == "dk" else like(self.scale, 1)
                    with ir.when(tirx.any(out.strides[0] != 0, n.equal(self.sequences - 1))):
                        with unrolled(one.rows) as r, ir.when(first + wide(one.row(r)) < keys[1]):
                            start = let(
                                "start",
                                out.offset(
                                    pairs.batch,
                                    pairs.kv_head,
                                    pairs.sequence.first_key + first + wide(one.row(r)),
                                ),
                            )
                            one.store_row(r, out, start, context.spec.dtype, factor.__mul__)
                        one.clear()
                synchronize()

    def _add_rows(
        self,
        pairs: Pairs,
        keys: tuple[Expr, Expr],
        sums: dict[str, Fragment],
    ) -> None:
        """Adds to `sums` what one sequence's rows give to these keys."""
        context = self.context
        size = self.size
        stages = self.decisions.stages
        band = pairs.band
        k, v = self._tiles(self.decisions.rows)
        q, dout = self._tiles(size, stages)
        held = ir.allocate("records", (stages, size, _RECORD), context.real, "shared")

        def key(row: Expr) -> tuple[Expr, Expr]:
            return tirx.min(keys[0] + wide(row), keys[1] - 1), keys[0] + wide(row) < keys[1]

        def place(row: Expr) -> tuple[Sequence[Expr], Expr]:
            return (pairs.batch, pairs.kv_head, pairs.sequence.first_key + key(row)[0]), key(row)[1]

        tiles.load([(k, context.k), (v, context.v)], 0, self.threads, place)

        def rows_seeing(start: Expr, stop: Expr) -> list[Expr]:
            edges = start - band.after + 1, stop - band.before
            return [
                let("edge", ir.clamp(x, 0, pairs.sequence.queries) * context.group) for x in edges
            ]

        start, stop = rows_seeing(*keys)

        def rows_at(origin: Expr) -> Rows:
            return Rows(pairs, origin, let("count", tirx.min(stop - origin, ir.index(size))))

        def fetch(origin: Expr, stage: Expr) -> None:
            rows = rows_at(origin)
            self._load_rows(rows, q, dout, stage)
            with ir.when(size > THREAD):
                record = self.records[self._record_at(rows, tirx.min(wide(THREAD), rows.count - 1))]
                tiles.copy(shared_address(held[stage, THREAD, 0]), record, tirx.const(True, "bool"))

        shows = (
            (lambda origin: pairs.shows(rows_at(origin).queries, keys)) if context.blocks else None
        )
        walk = Walk(tirx.Select(start < stop, ir.round_down(start, size), stop), stop, size, shows)
        with tiles.pipeline(walk, stages, fetch) as (origin, stage):
            rows = rows_at(origin)
            p = Fragment.of("p", 1, size)
            ds = Fragment.of("ds", 1, size)

            def pair(r: Expr, c: Expr) -> Pair:
                row = column_of(LANE, c)
                query = let(
                    "query", wide(tirx.reinterpret("uint32", held[stage, row, _QUERY_FIELD]))
                )
                last = origin + tirx.min(wide(row), rows.count - 1)
                return Pair((pairs.kv_head - query) * context.group + last, query, key(p.row(r))[0])

            def seen(r: Expr) -> tuple[Expr, Expr]:
                j, exists = key(p.row(r))
                low, high = rows_seeing(j, j + 1)
                return low - origin, tirx.Select(exists, high, origin) - origin

            at = Entries(pair, seen, column_of(LANE, 0), partial(column_of, 0))
            is_short = tirx.any(rows.count < size, keys[1] - keys[0] < k.rows)
            is_cut = let("is_cut", tirx.any(is_short, pairs.is_cut(rows.queries, keys)))
            p.multiply(k, q, stage)
            if "dk" in sums:
                ds.multiply(v, dout, stage)
            else:
                ds.clear()
            differentiate(
                pairs,
                p,
                ds,
                at,
                is_cut,
                lambda _, c: [held[stage, column_of(LANE, c), n] for n in range(_QUERY_FIELD)],
            )
            for name, one in sums.items():
                one.add_weighted(*((ds, q) if name == "dk" else (p, dout)), stage)

    def _tiles(self, rows: int, stages: int = 1) -> list[Tile]:
        """Returns a tile as wide as K and one as wide as V."""
        context = self.context
        return [
            Tile("tile", rows, x.width, context.spec.dtype, stages) for x in (context.k, context.v)
        ]

    def _load_rows(self, rows: Rows, q: Tile, dout: Tile, stage: Expr) -> None:
        """Loads q and dout. A row that does not count becomes zeros, even if it holds NaN."""

        def place(row: Expr) -> tuple[Sequence[Expr], Expr]:
            indices, exists = rows.place(row)
            return indices, self.lse.counts(self.lse.log_sum.offset(*indices), exists)

        tiles.load([(q, self.context.q), (dout, self.tensors["dout"])], stage, self.threads, place)

    def _record_at(self, rows: Rows, row: Expr) -> Expr:
        context = self.context
        args = self.context.args
        head = rows.pairs.kv_head + (
            0 if context.spec.is_packed else rows.pairs.batch * args.kv_heads
        )
        return let(
            "record",
            ((head * args.queries + rows.sequence.first_query) * context.group + rows.first + row)
            * _RECORD,
        )

    def _make_records(self, own: OwnRows) -> Record:
        """Computes the records of a thread's rows, and stores them for the second walk."""
        context = self.context
        dout = self.tensors["dout"]
        dlse, deltas = (Operand(context.args, name, [context.real]) for name in ("dlse", "delta"))
        record = registers("record", context.real, own.count, _QUERY_FIELD)
        with unrolled(own.count) as r:
            offset = own.offset(self.lse.log_sum, r)
            delta = record[r, _DELTA_FIELD]
            counts = self.lse.counts(offset, own.exists(r))
            starts = [own.offset(x, r) for x in (dout, context.out)]
            for n, part in enumerate(self.lse.parts(offset, counts)):
                assign(record[r, n], part)
            assign(delta, 0)
            with ir.when(counts), unrolled(dout.width // QUAD) as c:
                d = wide(column_of(LANE, c))
                assign(
                    delta, delta + dout.read_at(starts[0] + d) * context.out.read_at(starts[1] + d)
                )
            assign(delta, across_lanes(delta, QUAD))
            with ir.when(tirx.all(counts, dlse.given)):
                assign(delta, delta - dlse.data[offset])
            with ir.when(tirx.all(own.exists(r), (LANE & 3).equal(0))):
                with ir.when(tirx.all(counts, deltas.given)):
                    assign(deltas.data[offset], delta)
                start = self._record_at(own.rows, wide(own.row(r)))
                query = tirx.reinterpret(context.real, u32(own.query[r]))
                for n, value in enumerate([*(record[r, n] for n in range(_QUERY_FIELD)), query]):
                    assign(self.records[start + n], value)
        return lambda r, _: [record[r, n] for n in range(_QUERY_FIELD)]
