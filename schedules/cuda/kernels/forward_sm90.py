"""The forward kernel on sm90: one thread feeds K and V through TMA, and warpgroups multiply them.

A warpgroup starts a tile's q.k together with the p.v of the tile before, and takes the softmax of
the one while the other still runs.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.forward_sm80 import finish, open_context, weigh
from tvm_attn.schedules.cuda.kernels.fragments import (
    PTX_TYPES,
    Fragment,
    sum_registers,
    weight_registers,
)
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Rows, Softmax, each_block
from tvm_attn.schedules.cuda.kernels.tiles import ROW_BYTES, Tile
from tvm_attn.schedules.cuda.space import PANEL, TileDecisions
from tvm_attn.schedules.cuda.threads import (
    LANE,
    TENSOR_MAPS,
    THREAD,
    WARP,
    either,
    from_lane,
    on_host,
    ptx,
    registers,
    shared_address,
    synchronize,
    u32,
    unrolled,
    wide,
)
from tvm_attn.spec import KernelSpec

_GROUP, _GROUP_ROWS = 128, 64
_WRITES_BARRIER, _TURN_BARRIERS = 1, 2
_REGISTERS = 3 * 168  # for a thread of each of three warpgroups
_TMA = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
# The compiler must not move a register's uses across the instructions that order a `wgmma`.
_PIN = """
__forceinline__ __device__ void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
__forceinline__ __device__ void pin(unsigned& x) { asm volatile("" : "+r"(x) :: "memory"); }
"""


def descriptor(start: Expr, panel_bytes: int) -> Expr:
    """Of swizzled rows. `start` counts 16 bytes, as do the steps to the next panel and 8 rows."""
    with_swizzle = 1 << 62
    return start + (with_swizzle + (8 * ROW_BYTES >> 4 << 32) + (panel_bytes >> 4 << 16))


def forward(spec: KernelSpec, decisions: TileDecisions) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        context, workers = open_context(spec, args), decisions.warps * WARP
        for n, operand in enumerate((context.k, context.v)):
            sizes = decisions.key_tile, operand.width, args.keys, args.kv_heads, args.batch
            strides = (2 * stride for stride in reversed(operand.strides))
            on_host("map", ir.index(n), operand.pointer, *map(ir.index, sizes), *strides)
        with each_block(RowBlocks(context, decisions.rows), "warpgroups", workers + _GROUP) as rows:
            q = Tile("q", decisions.rows, spec.head_dim, spec.dtype)
            k, v = (_Stream(x, spec.dtype, decisions) for x in (context.k, context.v))
            ptx("fence.proxy.async.shared::cta")
            synchronize()
            # Through a shuffle, so that the compiler knows that a whole warp takes one branch.
            group = from_lane(THREAD >> 7, 0)
            spared = 56 if context.blocks else 24  # for the feeder, which may search a block mask
            with either(group.equal(workers // _GROUP)) as (feeding, working):
                with feeding, ir.stage("feed"):
                    if workers > _GROUP:
                        ptx("setmaxnreg.dec.sync.aligned.u32", spared)
                    with ir.when(THREAD.equal(workers)):
                        _feed(rows, k, v)
                with working, ir.stage("work"):
                    if workers > _GROUP:
                        ptx("setmaxnreg.inc.sync.aligned.u32", (_REGISTERS - spared) // 2)
                    _Worker(context, rows, decisions, group, (q, k, v)).run()

    return ir.kernel(spec.op, body)


class _Stream:
    """The stages of K or V. Each has a barrier for "full", and one for "free"."""

    def __init__(self, operand: Operand, dtype: str, decisions: TileDecisions) -> None:
        self.operand, self.stages = operand, decisions.stages
        self.tile = Tile("kv", decisions.key_tile, operand.width, dtype, self.stages)
        self._barriers = shared_address(
            ir.allocate("barriers", (2 * self.stages,), "uint64", "shared")[0]
        )
        with ir.when(THREAD.equal(0)), unrolled(self.stages) as stage:
            ptx("mbarrier.init.shared.b64", self._full(stage), u32(1))
            ptx("mbarrier.init.shared.b64", self._free(stage), u32(decisions.warps))

    def fetch(self, turn: Expr, tensor_map: Expr, place: tuple[Expr, Expr, Expr]) -> None:
        stage, tile = self.stage(turn), self.tile
        self._wait(
            self._free(stage), turn + self.stages
        )  # a new barrier passes for the phase before
        ptx("mbarrier.arrive.expect_tx.shared.b64", self._full(stage), u32(tile.bytes))
        steps = zip(place, self.operand.strides, strict=True)
        outer = [tirx.Select(step.equal(0), ir.index(0), n).astype("int32") for n, step in steps]
        for panel in range(tile.panels):
            start, column = (
                tile.address(stage, 0, panel * tiles.CHUNKS),
                tirx.const(panel * PANEL, "int32"),
            )
            ptx(_TMA, start, tirx.address_of(tensor_map), column, *outer[::-1], self._full(stage))

    def acquire(self, turn: Expr) -> Expr:
        stage = self.stage(turn)
        self._wait(self._full(stage), turn)
        return stage

    def release(self, turn: Expr) -> None:
        with ir.when(LANE.equal(0)):
            ptx("mbarrier.arrive.shared.b64", self._free(self.stage(turn)))

    def stage(self, turn: Expr) -> Expr:
        return let("stage", tirx.truncmod(turn, self.stages))

    def _wait(self, barrier: Expr, turn: Expr) -> None:
        phase, passed = u32(tirx.truncdiv(turn, self.stages) & 1), ir.variable("passed", "uint32")
        assign(passed, 0)
        with ir.repeat_while(passed.equal(u32(0))):
            ptx("mbarrier.try_wait.parity.shared.b64", passed, barrier, phase)

    def _full(self, stage: Expr) -> Expr:
        return self._barriers + u32(stage * 8)

    def _free(self, stage: Expr) -> Expr:
        return self._full(stage + self.stages)


def _feed(rows: Rows, k: _Stream, v: _Stream) -> None:
    walk, turn = rows.walk(k.tile.rows), ir.variable("turn", "int32")
    origin = walk.cursor()
    assign(turn, 0)
    with ir.repeat_while(origin < walk.stop):
        place = rows.pairs.batch, rows.pairs.kv_head, rows.sequence.first_key + origin
        for stream, tensor_map in zip((k, v), TENSOR_MAPS, strict=True):
            stream.fetch(turn, tensor_map, place)
        walk.advance(origin)
        assign(turn, turn + 1)


class _Worker:
    def __init__(
        self,
        context: Context,
        rows: Rows,
        decisions: TileDecisions,
        group: Expr,
        held: tuple[Tile, _Stream, _Stream],
    ) -> None:
        self.context, self.rows, self.group = context, rows, group
        self.workers, self.alternates = decisions.warps * WARP, decisions.alternates
        self.q, self.k, self.v = held
        tiles.load([(self.q, context.q)], 0, self.workers, rows.place)
        self.own = OwnRows(rows, 1)
        self.sums = Softmax(Fragment.of("weighted", 1, self.v.tile.panels * PANEL))
        self.logits = Fragment.of("logits", 1, self.k.tile.rows)
        self.weights = registers("weights", "uint32", 2, self.logits.columns // 2)
        self.logits.clear()
        tiles.finish_loads()
        self._share_writes()

    def run(self) -> None:
        walk, turn = self.rows.walk(self.k.tile.rows), ir.variable("turn", "int32")
        origin, last = walk.cursor(), ir.variable("last_origin")
        assign(turn, 0)

        def step(is_first: bool) -> None:
            self._step(let("turn", turn), let("origin", origin), is_first)
            assign(last, origin)
            walk.advance(origin)
            assign(turn, turn + 1)

        with ir.when(origin < walk.stop):
            step(is_first=True)
            with ir.repeat_while(origin < walk.stop):
                step(is_first=False)
            self._signal("bar.sync", self.group, self.group.equal(0))  # the other's last one
            stage = self.v.acquire(turn - 1)
            if self.context.spec.is_packed:
                self._clear_strangers(stage, let("last", last))
            self._start_pv(stage)
            self._wait(0, self.sums.weighted.values)
        self.sums.gather()
        finish(self.context, self.own, self.sums)

    def _step(self, turn: Expr, origin: Expr, is_first: bool) -> None:
        stage = self.k.acquire(turn)
        self._signal("bar.sync", self.group, self.group > 0 if is_first else True)
        self._start_qk(stage)
        if not is_first:
            self._start_pv(self.v.acquire(turn - 1))
        self._signal("bar.arrive", 1 - self.group)
        self._wait(0 if is_first else 1, self.logits.values)
        self.k.release(turn)
        weigh(self.own, self.sums, self.logits, origin)
        if not is_first:
            # This passes at once. Without a branch here, ptxas would wait before the softmax.
            self.v.acquire(turn - 1)
            self._wait(0, self.sums.weighted.values, self.weights)
            self.v.release(turn - 1)
            self.sums.rescale()
        self.logits.round_into(self.weights, self.q.dtype)

    def _signal(self, instruction: str, group: Expr, condition: Expr = True) -> None:
        """A warpgroup starts its products after the other has, and so during that one's softmax."""
        if self.alternates:
            with ir.when(condition):
                ptx(instruction, u32(_TURN_BARRIERS + group), u32(self.workers))

    def _start_qk(self, stage: Expr) -> None:
        def factors(step: Expr) -> list[Expr]:
            q = _describe(self.q, 0, self.group * _GROUP_ROWS, 2 * step)
            return [q, _describe(self.k.tile, stage, 0, 2 * step), step > 0, 1, 1, 0, 0]

        self._start(self.logits, self.q.steps, factors)

    def _start_pv(self, stage: Expr) -> None:
        def factors(step: Expr) -> list[Expr]:
            weights = [self.weights[x] for x in weight_registers(0, step)]
            values = _describe(self.v.tile, stage, 16 * step, 0, is_transposed=True)
            return [*weights, values, T.ptx.pred(1), 1, 1, 1]

        _pin(self.weights)
        self._start(self.sums.weighted, self.v.tile.rows // 16, factors)

    def _start(self, sums: Fragment, steps: int, factors: Callable[[Expr], list[Expr]]) -> None:
        kind, columns = PTX_TYPES[self.q.dtype], 4 * sums.columns
        _pin(sums.values)
        ptx("wgmma.fence.sync.aligned")
        with unrolled(steps) as step:
            held = (sums[x] for n in range(columns // 8) for x in sum_registers(0, n))
            ptx(
                f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}",
                *held,
                *factors(step),
            )
        ptx("wgmma.commit_group.sync.aligned")

    def _wait(self, running: int, *used: Buffer) -> None:
        ptx("wgmma.wait_group.sync.aligned", running)
        for buffer in used:
            _pin(buffer)

    def _clear_strangers(self, stage: Expr, origin: Expr) -> None:
        """V's last tile may reach into the next sequence, whose NaN a weight of 0 would keep."""
        tile, keys = self.v.tile, self.rows.pairs.band.keys
        with ir.when(origin + tile.rows > keys):
            with (
                tiles.each_row(tile.rows, self.workers) as row,
                ir.when(origin + wide(row) >= keys),
            ):
                for chunk in tiles.each_chunk(tile):
                    ptx("st.shared.v4.b32", tile.address(stage, row, chunk), *[u32(0)] * 4)
            self._share_writes()

    def _share_writes(self) -> None:
        """With all workers, and with their tensor cores."""
        ptx("fence.proxy.async.shared::cta")
        ptx("bar.sync", u32(_WRITES_BARRIER), u32(self.workers))


def _describe(tile: Tile, stage: Expr, row: Expr, chunk: Expr, is_transposed: bool = False) -> Expr:
    """`row` is a multiple of 8. Only a transposed factor crosses panels within one instruction."""
    start = (tile.address(stage, row, chunk) & u32(0x3FFFF)) >> u32(4)
    return ir.unsigned(descriptor(wide(start), tile.rows * ROW_BYTES if is_transposed else 16))


def _pin(buffer: Buffer) -> None:
    with unrolled(int(buffer.shape[0])) as r, unrolled(int(buffer.shape[1])) as c:
        T.evaluate(T.cuda.func_call("pin", buffer[r, c], source_code=_PIN))
