"""Rings of stages between the threads that feed a Hopper block and those that multiply."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels.tiles import CHUNKS, Tile
from tvm_attn.schedules.cuda.space.limits import PANEL
from tvm_attn.schedules.cuda.threads import (
    LANE,
    TENSOR_MAPS,
    THREAD,
    on_host,
    ptx,
    shared_address,
    synchronize,
    u32,
    unrolled,
)

_TMA = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"


class Ring:
    """Each stage has a barrier for "full" and one for "free". `number` counts the ring's uses.

    A stage is full after `feeders` arrivals, and free once so many `warps` have released it.
    """

    def __init__(self, stages: int, warps: int, feeders: int = 1) -> None:
        self.stages = stages
        self._barriers = shared_address(
            ir.allocate("barriers", (2 * stages,), "uint64", "shared")[0]
        )
        with ir.when(THREAD.equal(0)), unrolled(stages) as stage:
            ptx("mbarrier.init.shared.b64", self.full(stage), u32(feeders))
            ptx("mbarrier.init.shared.b64", self._free(stage), u32(warps))

    def claim(self, number: Expr) -> Expr:
        """Waits until a stage may be filled, and returns it."""
        stage = self.stage(number)
        # A new barrier passes for the phase before its first, so the first claims do not wait.
        self._wait(self._free(stage), number + self.stages)
        return stage

    def fill(self, stage: Expr) -> None:
        """Says that this feeder's part of a claimed stage is there."""
        ptx("mbarrier.arrive.shared.b64", self.full(stage))

    def acquire(self, number: Expr) -> Expr:
        """Waits until a stage is full, and returns it."""
        stage = self.stage(number)
        self._wait(self.full(stage), number)
        return stage

    def release(self, number: Expr) -> None:
        with ir.when(LANE.equal(0)):
            ptx("mbarrier.arrive.shared.b64", self._free(self.stage(number)))

    def stage(self, number: Expr) -> Expr:
        return let("stage", tirx.truncmod(number, self.stages).astype("int32"))

    def wrap(self, counter: Expr) -> None:
        """Keeps a variable that counts the uses from overflowing, at the same stage and phase."""
        assign(counter, tirx.truncmod(counter, 2 * self.stages))

    def full(self, stage: Expr) -> Expr:
        return self._barriers + u32(stage * 8)

    def _free(self, stage: Expr) -> Expr:
        return self.full(stage + self.stages)

    def _wait(self, barrier: Expr, number: Expr) -> None:
        phase = u32(tirx.truncdiv(number, self.stages) & 1)
        passed = ir.variable("passed", "uint32")
        assign(passed, 0)
        with ir.repeat_while(passed.equal(u32(0))):
            ptx("mbarrier.try_wait.parity.shared.b64", passed, barrier, phase)


def open_rings() -> None:
    """Makes the new rings' barriers visible to the whole block, and to the copy engine."""
    ptx("fence.proxy.async.shared::cta")
    synchronize()


class TensorMap:
    """Describes an operand to the copy engine (TMA), in tiles of so many `rows`.

    It is made before the grid opens. `sizes` are the operand's sequences, heads and tokens.
    """

    def __init__(self, number: int, operand: Operand, rows: int, sizes: Sequence[Expr]) -> None:
        self.operand = operand
        self.rows = rows
        self._map = TENSOR_MAPS[number]
        shape = map(ir.index, (rows, operand.width, *reversed(sizes)))
        strides = (2 * stride for stride in reversed(operand.strides))
        on_host("map", ir.index(number), operand.pointer, *shape, *strides)

    def copy(self, tile: Tile, stage: Expr, place: Sequence[Expr], barrier: Expr) -> None:
        """Starts copying the tile at a sequence, head and token. Its bytes count at `barrier`."""
        axes = zip(place, self.operand.strides, strict=True)
        outer = [tirx.Select(stride.equal(0), ir.index(0), n).astype("int32") for n, stride in axes]
        for panel in range(tile.panels):
            start = tile.address(stage, 0, panel * CHUNKS)
            column = tirx.const(panel * PANEL, "int32")
            ptx(_TMA, start, tirx.address_of(self._map), column, *outer[::-1], barrier)


class Stream(Ring):
    """A ring of an operand's tiles, which one thread fetches through TMA."""

    def __init__(self, source: TensorMap, dtype: str, stages: int, warps: int) -> None:
        self.source = source
        self.tile = Tile("stream", source.rows, source.operand.width, dtype, stages)
        super().__init__(stages, warps)

    def fetch(self, number: Expr, place: Sequence[Expr]) -> None:
        stage = self.claim(number)
        ptx("mbarrier.arrive.expect_tx.shared.b64", self.full(stage), u32(self.tile.bytes))
        self.source.copy(self.tile, stage, place, self.full(stage))
