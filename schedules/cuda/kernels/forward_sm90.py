"""The forward kernel on sm90: a block stays on its multiprocessor, and goes from task to task.

Its last warpgroup feeds the others. One thread of it chooses the tasks, one fetches K and V through
TMA, and two warps load q. Each other warpgroup starts a tile's q.k together with the p.v of the
tile before, and takes the softmax of the one while the other still runs.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.schedules.cuda.kernels import nonfinite, tiles, wgmma
from tvm_attn.schedules.cuda.kernels.fragments import Fragment, left_factor
from tvm_attn.schedules.cuda.kernels.lazy_softmax import LazySoftmax
from tvm_attn.schedules.cuda.kernels.results import Results
from tvm_attn.schedules.cuda.kernels.rings import Ring, Stream, TensorMap, open_rings
from tvm_attn.schedules.cuda.kernels.rows import OwnRows
from tvm_attn.schedules.cuda.kernels.scheduler import Order, Scheduler, Taken
from tvm_attn.schedules.cuda.kernels.survey import Survey
from tvm_attn.schedules.cuda.kernels.tiles import CHUNKS, Tile, open_context
from tvm_attn.schedules.cuda.kernels.weighing import weigh
from tvm_attn.schedules.cuda.kernels.wgmma import GROUP, GROUP_ROWS
from tvm_attn.schedules.cuda.space.limits import PANEL
from tvm_attn.schedules.cuda.space.tiled import TileDecisions
from tvm_attn.schedules.cuda.threads import (
    LANE,
    TEAM_BARRIER,
    WARP,
    WARP_INDEX,
    either,
    from_lane,
    grid,
    pipelined,
    ptx,
    registers,
    u32,
)
from tvm_attn.spec import KernelSpec

_LOADING_WARPS = 2
_ORDER_BARRIERS = TEAM_BARRIER + 1  # the first of one for each warpgroup
# With so many working warpgroups, a feeding and a working thread get these registers.
_REGISTERS = {2: (40, 232), 3: (32, 160)}


def forward(spec: KernelSpec, decisions: TileDecisions) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        context = open_context(spec, args)
        sizes = args.batch, args.kv_heads, args.keys
        maps = [
            TensorMap(n, x, decisions.key_tile, sizes) for n, x in enumerate((context.k, context.v))
        ]
        survey = Survey.take(context, decisions.rows, decisions.key_tile)
        order = Order(RowBlocks(context, decisions.rows))
        threads = decisions.warps * WARP + GROUP
        with grid("warpgroups", order.blocks, threads, has_queue=order.has_queue):
            scheduler = Scheduler(order, decisions.warps + 1 + _LOADING_WARPS, survey)
            block = _Block(context, decisions, scheduler, maps)
            # The shuffle tells the compiler that a whole warp takes one branch.
            warp = from_lane(WARP_INDEX, 0)
            with either(warp >= decisions.warps) as (feeding, working):
                with feeding, ir.stage("feed"):
                    if block.groups in _REGISTERS:
                        ptx("setmaxnreg.dec.sync.aligned.u32", _REGISTERS[block.groups][0])
                    block.feed(warp - decisions.warps)
                with working, ir.stage("work"):
                    if block.groups in _REGISTERS:
                        ptx("setmaxnreg.inc.sync.aligned.u32", _REGISTERS[block.groups][1])
                    block.work(let("group", warp >> 2))

    return ir.kernel(spec.op, body)


class _Block:
    """What a block holds in shared memory, and what each of its warps does."""

    def __init__(
        self,
        context: Context,
        decisions: TileDecisions,
        scheduler: Scheduler,
        maps: list[TensorMap],
    ) -> None:
        spec, warps = context.spec, decisions.warps
        self.context = context
        self.decisions = decisions
        self.groups = warps * WARP // GROUP
        self.scheduler = scheduler
        stages = decisions.query_stages(spec)
        self.q = Tile("q", decisions.rows, spec.head_dim, spec.dtype, stages)
        self.queries = Ring(stages, warps, feeders=_LOADING_WARPS * WARP)
        self.k, self.v = (Stream(x, spec.dtype, decisions.stages, warps) for x in maps)
        open_rings()

    def feed(self, warp: Expr) -> None:
        with either(warp < _LOADING_WARPS) as (loading, others):
            with loading:
                self._load_queries(warp)
            with others, ir.when(LANE.equal(0)), either(warp.equal(_LOADING_WARPS)) as (a, b):
                with a:
                    self._fetch_keys()
                with b:
                    self.scheduler.run()

    def work(self, group: Expr) -> None:
        turns = _Turns(group, self.groups if self.decisions.alternates else 1)
        task_number, tile_number = _counter("task_number"), _counter("tile_number")
        with self.scheduler.each() as task:
            _Worker(self, task, turns, let("task_number", task_number)).run(tile_number)
            assign(task_number, task_number + 1)
            self.k.wrap(tile_number)
        turns.close()

    def _fetch_keys(self) -> None:
        """Fetches K a tile ahead of V, which is the order that they are needed in."""
        number = _counter("number")
        with self.scheduler.each(in_warps=False) as task:
            rows = task.rows
            walk = rows.walk(self.decisions.key_tile)
            origin = walk.cursor()

            def place(origin: Expr) -> tuple[Expr, Expr, Expr]:
                return rows.pairs.batch, rows.pairs.kv_head, rows.sequence.first_key + origin

            with ir.when(origin < walk.stop):
                self.k.fetch(number, place(origin))
            with ir.repeat_while(origin < walk.stop):
                last = let("last", origin)
                walk.advance(origin)
                with ir.when(origin < walk.stop):
                    self.k.fetch(number + 1, place(origin))
                self.v.fetch(number, place(last))
                assign(number, number + 1)
            self.k.wrap(number)

    def _load_queries(self, warp: Expr) -> None:
        """Copies q with `cp.async`, since TMA could not interleave any number of heads.

        Each lane finds where one of 32 rows starts, and then eight lanes share each row.
        """
        q, tile = self.context.q, self.q
        parts = tile.rows // (_LOADING_WARPS * WARP)
        number = _counter("number")
        with self.scheduler.each() as task:
            stage = self.queries.claim(number)
            with pipelined(ir.index(parts), 1) as part:
                first = wgmma.unhoisted((warp * parts + part.astype("int32")) * WARP)
                start = let("start", q.offset(*task.rows.place(first + LANE)[0]))
                # Unrolled, this would take more registers than a feeding thread has.
                with pipelined(ir.index(CHUNKS), 1) as n:
                    lane = let("lane", n.astype("int32") * (WARP // CHUNKS) + (LANE >> 3))
                    exists = first + lane < task.rows.count.astype("int32")
                    tiles.load_row(tile, stage, first + lane, q, from_lane(start, lane), exists)
            tiles.finish_loads()
            ptx("fence.proxy.async.shared::cta")
            self.queries.fill(stage)
            assign(number, number + 1)


class _Turns:
    """Orders so many warpgroups, so that each one multiplies during the others' softmax."""

    def __init__(self, group: Expr, groups: int) -> None:
        self.group = group
        self.groups = groups
        with ir.when(group.equal(groups - 1)):
            self.pass_on()

    def take(self) -> None:
        self._signal("bar.sync", self.group)

    def pass_on(self) -> None:
        self._signal("bar.arrive", tirx.Select(self.group < self.groups - 1, self.group + 1, 0))

    def close(self) -> None:
        with ir.when(self.group.equal(0)):
            self.take()

    def _signal(self, instruction: str, group: Expr) -> None:
        if self.groups > 1:
            ptx(instruction, u32(_ORDER_BARRIERS + group), u32(2 * GROUP))


class _Worker:
    """A warpgroup's part of the block's task of this `number`."""

    def __init__(self, block: _Block, task: Taken, turns: _Turns, number: Expr) -> None:
        self.block = block
        self.task = task
        self.turns = turns
        self.number = number
        self.k, self.v = block.k, block.v
        self.walk = task.rows.walk(self.k.tile.rows)
        spec = block.context.spec
        only_at_edges = not (spec.score_mod or spec.mask_mod or spec.mask or spec.dropout)
        self.own = OwnRows(task.rows, 1, seldom_needed=only_at_edges)
        weighted = Fragment.of("weighted", 1, self.v.tile.panels * PANEL)
        self.sums = LazySoftmax(block.context, weighted)
        self.logits = Fragment.of("logits", 1, self.k.tile.rows)
        self.weights = registers("weights", "uint32", 2, self.logits.columns // 2)
        self.q_stage = block.queries.acquire(number)
        self.held = None
        if block.decisions.holds_queries:
            self.held = left_factor(block.q, self.q_stage)
            block.queries.release(number)

    def run(self, tile_number: Expr) -> None:
        origin = self.walk.cursor()
        with either(origin < self.walk.stop) as (some, none):
            with some:
                self._attend_tile(tile_number, origin, is_first=True)
                with ir.repeat_while(origin < self.walk.stop):
                    self._attend_tile(tile_number, origin, is_first=False)
                self._finish(let("last", tile_number - 1))
            with none:
                self._release_queries(True)
                Results(self.own, self.sums).store()

    def _finish(self, last: Expr) -> None:
        self._start_pv(last)
        self.sums.gather()
        results = Results(self.own, self.sums)
        wgmma.wait(0, self.sums.weighted.values)
        self.v.release(last)
        is_spoiled = nonfinite.is_spoiled(self.sums.weighted)
        with ir.when(tirx.all(is_spoiled, tirx.Not(self.task.is_careful))):
            assign(self.task.is_spoiled, 1)
        results.store()

    def _attend_tile(self, counter: Expr, cursor: Expr, is_first: bool) -> None:
        number, origin = let("number", counter), let("origin", cursor)
        stage = self.k.acquire(number)
        self.turns.take()
        self._start_qk(stage)
        if not is_first:
            self._start_pv(number - 1)
        self.turns.pass_on()
        self.walk.advance(cursor)
        assign(counter, number + 1)
        wgmma.wait(0 if is_first else 1, self.logits.values)
        self.k.release(number)
        self._release_queries(cursor >= self.walk.stop)
        weigh(self.own, self.sums, self.logits, origin, lambda: self._take_care(number))
        if not is_first:
            # This passes at once. Without a branch here, ptxas would wait before the softmax.
            self.v.acquire(self._after_the_softmax(number - 1))
            wgmma.wait(0, self.sums.weighted.values, self.weights)
            self.v.release(number - 1)
            self.sums.rescale()
        self.logits.round_into(self.weights, self.block.q.dtype)

    def _after_the_softmax(self, number: Expr) -> Expr:
        """Returns the number, as no sum is negative. With dropout, ptxas needs this dependence."""
        if not self.block.context.spec.dropout:
            return number
        total = self.sums.row_sum[0] + self.sums.row_sum[1]
        return let("number", number + u32(total < 0))

    def _start_qk(self, stage: Expr) -> None:
        if self.held is not None:
            wgmma.multiply_held(self.logits, self.held, self.k.tile, stage)
        else:
            first_row = wgmma.unhoisted(self.turns.group * GROUP_ROWS)
            wgmma.multiply(self.logits, self.block.q, first_row, self.k.tile, stage, self.q_stage)

    def _start_pv(self, number: Expr) -> None:
        wgmma.add_weighted(self.sums.weighted, self.weights, self.v.tile, self.v.acquire(number))

    def _release_queries(self, are_used_up: Expr) -> None:
        if self.held is None:
            with ir.when(are_used_up):
                self.block.queries.release(self.number)

    def _take_care(self, number: Expr) -> None:
        """On a task's second walk, takes NaN and infinite values out of this tile of V."""
        workers = self.block.groups * GROUP
        with ir.when(self.task.is_careful):
            wgmma.wait(0, self.sums.weighted.values)
            stage = self.v.acquire(number)
            nonfinite.set_aside(self.logits, self.sums.weighted, self.v.tile, stage, workers)
            wgmma.share_writes(TEAM_BARRIER, workers)


def _counter(name: str) -> Expr:
    counter = ir.variable(name, "uint32")
    assign(counter, 0)
    return counter
