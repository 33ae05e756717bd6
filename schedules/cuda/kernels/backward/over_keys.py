"""The first walk, which gives dq and leaves each row's record."""

from __future__ import annotations

from collections.abc import Iterator

from tvm import tirx

from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.schedules.cuda.kernels.backward.gradients import TilePairs
from tvm_attn.schedules.cuda.kernels.backward.records import ROW_MAX, counts
from tvm_attn.schedules.cuda.kernels.backward.walks import Walks, add_tile, costliest_first
from tvm_attn.schedules.cuda.kernels.backward.warps import Course, Source, Warps
from tvm_attn.schedules.cuda.kernels.pairs import Pairs
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Rows
from tvm_attn.schedules.cuda.space.backward import BackwardWalk
from tvm_attn.schedules.cuda.threads import grid, in_any_lane, unrolled, wide


class _Rows(Rows):
    def head_and_query(self, row: Expr) -> tuple[Expr, Expr]:
        row = let("row", self.first + tirx.min(wide(row), self.count - 1))
        return self.pairs.head_and_query_from(self.queries[0], row)


class OverKeys:
    def __init__(self, walks: Walks, plan: BackwardWalk) -> None:
        self.walks = walks
        self.context = walks.context
        self.plan = plan
        self.survey = walks.survey(plan.rows, plan.tile)

    def launch(self) -> None:
        context = self.context
        args = self.context.args
        plan = self.plan
        if self.survey:
            self.survey.launch()
        sizes = args.batch, args.kv_heads, args.keys
        blocks = RowBlocks(context, plan.rows)
        team = self.walks.team(plan, Source((context.k, context.v), context.spec, sizes))
        heads = args.kv_heads * (1 if context.spec.is_packed else args.batch)
        with grid("dq", blocks.count, team.threads) as n:

            def each_block() -> Iterator[tuple[Rows, Course]]:
                """On Hopper this is emitted twice: for the feeder, and for the workers."""
                task = blocks.task(costliest_first(n, blocks.count, heads, costs_rise=True))
                with ir.when(task.rows > 0), ir.stage("rows"):
                    pairs = Pairs(context, task.sequence, task.kv_head)
                    rows = _Rows(pairs, task.first_row, task.rows, self.survey)
                    tokens = task.sequence.first_key, rows.keys[1]
                    yield rows, Course(rows.walk(plan.tile), pairs.batch, pairs.kv_head, *tokens)

            with team.working(course for _, course in each_block()):
                for rows, course in each_block():
                    self._add_keys(team, rows, course)

    def _add_keys(self, team: Warps, rows: Rows, course: Course) -> None:
        context, pairs = self.context, rows.pairs
        size = team.plan.tile
        out = self.walks.tensors["dq"]
        team.hold((context.q, self.walks.tensors["dout"]), rows.place)
        own = OwnRows(rows, team.plan.row_tiles)
        record = self.walks.records.make(own)
        parts = (record[r, ROW_MAX] for r in range(own.count))
        has_unusual_row = in_any_lane(tirx.any(*(tirx.Not(x.equal(like(x, 0))) for x in parts)))
        dq = team.sums("dq", out.width)
        team.finish_holding()
        with team.each_tile(course) as (origin, _):
            if context.spec.is_packed and team.reads_past_the_end:
                with ir.when(origin + size > pairs.band.keys):
                    team.clear_rows(lambda row: origin + wide(row) >= pairs.band.keys)
            tile = TilePairs(
                pairs,
                own.at(origin),
                lambda field, r, _: record[r, field],
                rows.is_cut(origin, size),
                has_unusual_row,
                rows.states and rows.states.is_altered(origin),
                adds=True,
            )
            add_tile(team, tile, by_ds=dq, by_p=None)
        with unrolled(own.count) as r:
            # A row that does not count gets zeros, even if it holds NaN.
            is_real = let("counts", counts(record[r, ROW_MAX]))
            with unrolled(dq.columns) as c:
                scaled = dq[r, c] * self.walks.scale
                assign(dq[r, c], tirx.Select(is_real, scaled, like(scaled, 0)))
            dq.store_wide(r, out, own.offset(out, r), context.spec.dtype, own.exists(r))
