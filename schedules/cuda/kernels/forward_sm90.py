"""The forward kernel on sm90: one thread feeds K and V through TMA, and warpgroups multiply them.

A warpgroup starts a tile's q.k together with the p.v of the tile before, and takes the softmax of
the one while the other still runs.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.schedules.cuda.kernels import tiles, wgmma
from tvm_attn.schedules.cuda.kernels.forward_sm80 import finish, open_context, weigh
from tvm_attn.schedules.cuda.kernels.fragments import Fragment
from tvm_attn.schedules.cuda.kernels.rings import Stream, TensorMap, open_rings
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Rows, Softmax, each_block
from tvm_attn.schedules.cuda.kernels.survey import Survey
from tvm_attn.schedules.cuda.kernels.tiles import Tile
from tvm_attn.schedules.cuda.kernels.wgmma import GROUP, GROUP_ROWS
from tvm_attn.schedules.cuda.space import PANEL, TileDecisions
from tvm_attn.schedules.cuda.threads import (
    THREAD,
    WARP,
    either,
    from_lane,
    ptx,
    registers,
    u32,
    wide,
)
from tvm_attn.spec import KernelSpec

_WRITES_BARRIER = 1
_ORDER_BARRIERS = 2  # the first of two, one for each warpgroup
_REGISTERS = 3 * 168  # for a thread of each of three warpgroups


def forward(spec: KernelSpec, decisions: TileDecisions) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        context = open_context(spec, args)
        workers = decisions.warps * WARP
        sizes = args.batch, args.kv_heads, args.keys
        maps = [
            TensorMap(n, x, decisions.key_tile, sizes) for n, x in enumerate((context.k, context.v))
        ]
        survey = Survey.take(context, decisions.rows, decisions.key_tile)
        blocks = RowBlocks(context, decisions.rows)
        with each_block(blocks, "warpgroups", workers + GROUP, survey) as rows:
            q = Tile("q", decisions.rows, spec.head_dim, spec.dtype)
            k, v = (Stream(x, spec.dtype, decisions.stages, decisions.warps) for x in maps)
            open_rings()
            # The shuffle tells the compiler that a whole warp takes one branch.
            group = from_lane(THREAD >> 7, 0)
            # The feeding thread keeps so many registers. It needs more to search a survey.
            spared = 40 if survey else 24
            with either(group.equal(workers // GROUP)) as (feeding, working):
                with feeding, ir.stage("feed"):
                    if workers > GROUP:
                        ptx("setmaxnreg.dec.sync.aligned.u32", spared)
                    with ir.when(THREAD.equal(workers)):
                        _feed(rows, k, v)
                with working, ir.stage("work"):
                    if workers > GROUP:
                        ptx("setmaxnreg.inc.sync.aligned.u32", (_REGISTERS - spared) // 2)
                    _Worker(context, rows, decisions, group, (q, k, v)).run()

    return ir.kernel(spec.op, body)


def _feed(rows: Rows, k: Stream, v: Stream) -> None:
    """Fetches every tile of K and V. One thread runs this."""
    walk = rows.walk(k.tile.rows)
    number = ir.variable("number", "int32")
    origin = walk.cursor()
    assign(number, 0)
    with ir.repeat_while(origin < walk.stop):
        place = rows.pairs.batch, rows.pairs.kv_head, rows.sequence.first_key + origin
        for stream in (k, v):
            stream.fetch(number, place)
        walk.advance(origin)
        assign(number, number + 1)


class _Worker:
    """What the warpgroups that multiply run."""

    def __init__(
        self,
        context: Context,
        rows: Rows,
        decisions: TileDecisions,
        group: Expr,
        held: tuple[Tile, Stream, Stream],
    ) -> None:
        self.context = context
        self.rows = rows
        self.group = group
        self.workers = decisions.warps * WARP
        self.alternates = decisions.alternates
        self.q, self.k, self.v = held
        tiles.load([(self.q, context.q)], 0, self.workers, rows.place)
        self.own = OwnRows(rows, 1)
        self.sums = Softmax(Fragment.of("weighted", 1, self.v.tile.panels * PANEL))
        self.logits = Fragment.of("logits", 1, self.k.tile.rows)
        self.weights = registers("weights", "uint32", 2, self.logits.columns // 2)
        self.logits.clear()
        tiles.finish_loads()
        wgmma.share_writes(_WRITES_BARRIER, self.workers)

    def run(self) -> None:
        walk = self.rows.walk(self.k.tile.rows)
        number = ir.variable("number", "int32")
        origin = walk.cursor()
        last = ir.variable("last_origin")
        assign(number, 0)

        def next_tile(is_first: bool) -> None:
            self._attend_tile(let("number", number), let("origin", origin), is_first)
            assign(last, origin)
            walk.advance(origin)
            assign(number, number + 1)

        with ir.when(origin < walk.stop):
            next_tile(is_first=True)
            with ir.repeat_while(origin < walk.stop):
                next_tile(is_first=False)
            # This takes the other warpgroup's last signal.
            self._signal("bar.sync", self.group, self.group.equal(0))
            stage = self.v.acquire(number - 1)
            if self.context.spec.is_packed:
                self._clear_past_the_end(stage, let("last", last))
            self._start_pv(stage)
            wgmma.wait(0, self.sums.weighted.values)
        self.sums.gather()
        finish(self.context, self.own, self.sums)

    def _attend_tile(self, number: Expr, origin: Expr, is_first: bool) -> None:
        stage = self.k.acquire(number)
        self._signal("bar.sync", self.group, self.group > 0 if is_first else True)
        wgmma.multiply(self.logits, self.q, self.group * GROUP_ROWS, self.k.tile, stage)
        if not is_first:
            self._start_pv(self.v.acquire(number - 1))
        self._signal("bar.arrive", 1 - self.group)
        wgmma.wait(0 if is_first else 1, self.logits.values)
        self.k.release(number)
        weigh(self.own, self.sums, self.logits, origin)
        if not is_first:
            # This passes at once. Without a branch here, ptxas would wait before the softmax.
            self.v.acquire(number - 1)
            wgmma.wait(0, self.sums.weighted.values, self.weights)
            self.v.release(number - 1)
            self.sums.rescale()
        self.logits.round_into(self.weights, self.q.dtype)

    def _signal(self, instruction: str, group: Expr, condition: Expr = True) -> None:
        """Orders the two warpgroups, so that each one multiplies during the other's softmax."""
        if self.alternates:
            with ir.when(condition):
                ptx(instruction, u32(_ORDER_BARRIERS + group), u32(self.workers))

    def _start_pv(self, stage: Expr) -> None:
        wgmma.add_weighted(self.sums.weighted, self.weights, self.v.tile, stage)

    def _clear_past_the_end(self, stage: Expr, origin: Expr) -> None:
        """Zeroes the rows of V's last tile that are the next sequence's, as 0 times NaN is NaN."""
        tile = self.v.tile
        keys = self.rows.pairs.band.keys
        with ir.when(origin + tile.rows > keys):
            with (
                tiles.each_row(tile.rows, self.workers) as row,
                ir.when(origin + wide(row) >= keys),
            ):
                for chunk in tiles.each_chunk(tile):
                    ptx("st.shared.v4.b32", tile.address(stage, row, chunk), *[u32(0)] * 4)
            wgmma.share_writes(_WRITES_BARRIER, self.workers)
