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

_GROUP = 128  # the threads of a warpgroup
_GROUP_ROWS = 64
_WRITES_BARRIER = 1
_ORDER_BARRIERS = 2  # the first of two, one for each warpgroup
_REGISTERS = 3 * 168  # for a thread of each of three warpgroups
# The last operands of `wgmma` give each factor's sign, and say whether it is transposed.
_KEEP_SIGN = 1
_AS_STORED = 0
_TRANSPOSED = 1
_TMA = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
# The compiler must not move a register's uses across the instructions that order a `wgmma`.
_PIN = """
__forceinline__ __device__ void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
__forceinline__ __device__ void pin(unsigned& x) { asm volatile("" : "+r"(x) :: "memory"); }
"""


def descriptor(start: Expr, panel_bytes: int) -> Expr:
    """Returns the `wgmma` descriptor of swizzled rows.

    `start` is in units of 16 bytes, as are the strides to the next panel and to the next 8 rows.
    """
    with_swizzle = 1 << 62
    return start + (with_swizzle + (8 * ROW_BYTES >> 4 << 32) + (panel_bytes >> 4 << 16))


def forward(spec: KernelSpec, decisions: TileDecisions) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        context = open_context(spec, args)
        workers = decisions.warps * WARP
        for n, operand in enumerate((context.k, context.v)):
            sizes = decisions.key_tile, operand.width, args.keys, args.kv_heads, args.batch
            strides = (2 * stride for stride in reversed(operand.strides))
            on_host("map", ir.index(n), operand.pointer, *map(ir.index, sizes), *strides)
        with each_block(RowBlocks(context, decisions.rows), "warpgroups", workers + _GROUP) as rows:
            q = Tile("q", decisions.rows, spec.head_dim, spec.dtype)
            k, v = (_Stream(x, spec.dtype, decisions) for x in (context.k, context.v))
            ptx("fence.proxy.async.shared::cta")
            synchronize()
            # The shuffle tells the compiler that a whole warp takes one branch.
            group = from_lane(THREAD >> 7, 0)
            # The feeding thread keeps so many registers. It needs more to search a block mask.
            spared = 56 if context.blocks else 24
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
    """A ring of stages for the tiles of K or V. Each has a barrier for "full" and one for "free".

    `number` counts the tiles that have gone through the ring.
    """

    def __init__(self, operand: Operand, dtype: str, decisions: TileDecisions) -> None:
        self.operand = operand
        self.stages = decisions.stages
        self.tile = Tile("kv", decisions.key_tile, operand.width, dtype, self.stages)
        self._barriers = shared_address(
            ir.allocate("barriers", (2 * self.stages,), "uint64", "shared")[0]
        )
        with ir.when(THREAD.equal(0)), unrolled(self.stages) as stage:
            ptx("mbarrier.init.shared.b64", self._full(stage), u32(1))
            ptx("mbarrier.init.shared.b64", self._free(stage), u32(decisions.warps))

    def fetch(self, number: Expr, tensor_map: Expr, place: tuple[Expr, Expr, Expr]) -> None:
        stage = self.stage(number)
        tile = self.tile
        # A new barrier passes for the phase before its first, so the first fetches do not wait.
        self._wait(self._free(stage), number + self.stages)
        ptx("mbarrier.arrive.expect_tx.shared.b64", self._full(stage), u32(tile.bytes))
        axes = zip(place, self.operand.strides, strict=True)
        outer = [tirx.Select(stride.equal(0), ir.index(0), n).astype("int32") for n, stride in axes]
        for panel in range(tile.panels):
            start = tile.address(stage, 0, panel * tiles.CHUNKS)
            column = tirx.const(panel * PANEL, "int32")
            ptx(_TMA, start, tirx.address_of(tensor_map), column, *outer[::-1], self._full(stage))

    def acquire(self, number: Expr) -> Expr:
        stage = self.stage(number)
        self._wait(self._full(stage), number)
        return stage

    def release(self, number: Expr) -> None:
        with ir.when(LANE.equal(0)):
            ptx("mbarrier.arrive.shared.b64", self._free(self.stage(number)))

    def stage(self, number: Expr) -> Expr:
        return let("stage", tirx.truncmod(number, self.stages))

    def _wait(self, barrier: Expr, number: Expr) -> None:
        phase = u32(tirx.truncdiv(number, self.stages) & 1)
        passed = ir.variable("passed", "uint32")
        assign(passed, 0)
        with ir.repeat_while(passed.equal(u32(0))):
            ptx("mbarrier.try_wait.parity.shared.b64", passed, barrier, phase)

    def _full(self, stage: Expr) -> Expr:
        return self._barriers + u32(stage * 8)

    def _free(self, stage: Expr) -> Expr:
        return self._full(stage + self.stages)


def _feed(rows: Rows, k: _Stream, v: _Stream) -> None:
    """Fetches every tile of K and V. One thread runs this."""
    walk = rows.walk(k.tile.rows)
    number = ir.variable("number", "int32")
    origin = walk.cursor()
    assign(number, 0)
    with ir.repeat_while(origin < walk.stop):
        place = rows.pairs.batch, rows.pairs.kv_head, rows.sequence.first_key + origin
        for stream, tensor_map in zip((k, v), TENSOR_MAPS, strict=True):
            stream.fetch(number, tensor_map, place)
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
        held: tuple[Tile, _Stream, _Stream],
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
        self._share_writes()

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
            self._wait(0, self.sums.weighted.values)
        self.sums.gather()
        finish(self.context, self.own, self.sums)

    def _attend_tile(self, number: Expr, origin: Expr, is_first: bool) -> None:
        stage = self.k.acquire(number)
        self._signal("bar.sync", self.group, self.group > 0 if is_first else True)
        self._start_qk(stage)
        if not is_first:
            self._start_pv(self.v.acquire(number - 1))
        self._signal("bar.arrive", 1 - self.group)
        self._wait(0 if is_first else 1, self.logits.values)
        self.k.release(number)
        weigh(self.own, self.sums, self.logits, origin)
        if not is_first:
            # This passes at once. Without a branch here, ptxas would wait before the softmax.
            self.v.acquire(number - 1)
            self._wait(0, self.sums.weighted.values, self.weights)
            self.v.release(number - 1)
            self.sums.rescale()
        self.logits.round_into(self.weights, self.q.dtype)

    def _signal(self, instruction: str, group: Expr, condition: Expr = True) -> None:
        """Orders the two warpgroups, so that each one multiplies during the other's softmax."""
        if self.alternates:
            with ir.when(condition):
                ptx(instruction, u32(_ORDER_BARRIERS + group), u32(self.workers))

    def _start_qk(self, stage: Expr) -> None:
        def factors(part: Expr) -> list[Expr]:
            q = _describe(self.q, 0, self.group * _GROUP_ROWS, 2 * part)
            k = _describe(self.k.tile, stage, 0, 2 * part)
            accumulates = part > 0
            return [q, k, accumulates, _KEEP_SIGN, _KEEP_SIGN, _AS_STORED, _AS_STORED]

        self._start(self.logits, self.q.slices, factors)

    def _start_pv(self, stage: Expr) -> None:
        def factors(part: Expr) -> list[Expr]:
            weights = [self.weights[x] for x in weight_registers(0, part)]
            values = _describe(self.v.tile, stage, 16 * part, 0, is_transposed=True)
            return [*weights, values, T.ptx.pred(1), _KEEP_SIGN, _KEEP_SIGN, _TRANSPOSED]

        _pin(self.weights)
        self._start(self.sums.weighted, self.v.tile.rows // 16, factors)

    def _start(self, sums: Fragment, slices: int, factors: Callable[[Expr], list[Expr]]) -> None:
        kind = PTX_TYPES[self.q.dtype]
        columns = 4 * sums.columns
        _pin(sums.values)
        ptx("wgmma.fence.sync.aligned")
        with unrolled(slices) as part:
            held = (sums[x] for n in range(columns // 8) for x in sum_registers(0, n))
            ptx(
                f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}",
                *held,
                *factors(part),
            )
        ptx("wgmma.commit_group.sync.aligned")

    def _wait(self, running: int, *used: Buffer) -> None:
        """Waits until only `running` groups of products are left, and then frees `used`."""
        ptx("wgmma.wait_group.sync.aligned", running)
        for buffer in used:
            _pin(buffer)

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
            self._share_writes()

    def _share_writes(self) -> None:
        """Makes writes to shared memory visible to all workers and to their tensor cores."""
        ptx("fence.proxy.async.shared::cta")
        ptx("bar.sync", u32(_WRITES_BARRIER), u32(self.workers))


def _describe(tile: Tile, stage: Expr, row: Expr, chunk: Expr, is_transposed: bool = False) -> Expr:
    """Returns the descriptor of a tile from `row` on, which is a multiple of 8.

    Only a transposed factor crosses panels within one instruction.
    """
    start = (tile.address(stage, row, chunk) & u32(0x3FFFF)) >> u32(4)
    return ir.unsigned(descriptor(wide(start), tile.rows * ROW_BYTES if is_transposed else 16))


def _pin(buffer: Buffer) -> None:
    with unrolled(int(buffer.shape[0])) as r, unrolled(int(buffer.shape[1])) as c:
        T.evaluate(T.cuda.func_call("pin", buffer[r, c], source_code=_PIN))
