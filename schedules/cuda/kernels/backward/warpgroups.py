"""The threads of a walk on sm90: one feeds tiles through TMA, and warpgroups multiply them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.schedules.cuda.kernels import tiles, wgmma
from tvm_attn.schedules.cuda.kernels.backward.warps import Course, Source, Warps
from tvm_attn.schedules.cuda.kernels.fragments import Fragment
from tvm_attn.schedules.cuda.kernels.rings import Ring, TensorMap, open_rings
from tvm_attn.schedules.cuda.kernels.wgmma import GROUP, GROUP_ROWS
from tvm_attn.schedules.cuda.space.backward import BackwardWalk
from tvm_attn.schedules.cuda.space.limits import PANEL
from tvm_attn.schedules.cuda.threads import (
    TEAM_BARRIER,
    THREAD,
    either,
    from_lane,
    ptx,
    registers,
    shared_address,
    u32,
)

_REGISTERS = 3 * 168  # for a thread of each of three warpgroups
_BULK_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"


class Warpgroups(Warps):
    """Products run while the workers go on. A tile's last ones overlap the next tile's first."""

    reads_past_the_end = True

    def __init__(self, plan: BackwardWalk, source: Source) -> None:
        super().__init__(plan, source)
        self.threads = self.workers + GROUP
        self._maps = [
            TensorMap(n, x, plan.tile, source.sizes) for n, x in enumerate(source.operands)
        ]
        # The feeding thread keeps so many registers. It needs more to search a survey.
        self._spared = 40 if source.spec.mask or source.spec.mask_mod else 24
        self._running: list[Fragment] = []  # the sums of this tile's products, in their order

    @contextmanager
    def working(self, courses: Iterator[Course]) -> Iterator[None]:
        self._allocate()
        self._rings = [Ring(stages, self.plan.warps) for stages in self.plan.stages]
        open_rings()
        self._number = ir.variable("number", "int32")
        assign(self._number, 0)
        # The shuffle tells the compiler that a whole warp takes one branch.
        group = from_lane(THREAD >> 7, 0)
        with either(group.equal(self.workers // GROUP)) as (feeding, working):
            with feeding, ir.stage("feed"):
                if self.workers > GROUP:
                    ptx("setmaxnreg.dec.sync.aligned.u32", self._spared)
                with ir.when(THREAD.equal(self.workers)):
                    for course in courses:
                        self._feed(course)
            with working, ir.stage("work"):
                if self.workers > GROUP:
                    ptx("setmaxnreg.inc.sync.aligned.u32", (_REGISTERS - self._spared) // 2)
                self._sums: list[Buffer] = []
                shape = 2, self.plan.tile // 8
                self._weights = {n: registers("weights", "uint32", *shape) for n in self.plan.kept}
                yield

    def sums(self, name: str, width: int) -> Fragment:
        sums = super().sums(name, -(-width // PANEL) * PANEL)
        self._sums.append(sums.values)
        return sums

    def finish_holding(self) -> None:
        tiles.finish_loads()
        self.share_writes()

    @contextmanager
    def each_tile(self, course: Course) -> Iterator[tuple[Expr, Expr]]:
        self._first = let("first_number", self._number)
        cursor = course.walk.cursor()
        with ir.when(cursor < course.walk.stop):
            with self._each_origin(course, cursor) as origin, ir.stage("tile"):
                self._running = []
                # After a shuffle, descriptors are made in uniform registers and are not hoisted.
                assign(self._number, from_lane(self._number, 0))
                self._row = from_lane(THREAD >> 7, 0) * GROUP_ROWS
                yield origin, self.stage(0)
            self._finish_tile(0)

    def stage(self, n: int) -> Expr:
        return self._rings[n].acquire(self._number)

    def multiply(self, sums: Fragment, n: int) -> None:
        stage = self.stage(n) if n else self._rings[n].stage(self._number)
        wgmma.multiply(sums, self.held[n], self._row, self.streamed[n], stage)
        self._running.append(sums)
        if n == 0:
            self._finish_tile(1)

    def add_weighted(self, sums: Fragment, weights: Fragment, n: int) -> None:
        is_acquired = n < self.plan.products
        stage = self._rings[n].stage(self._number) if is_acquired else self.stage(n)
        weights.round_into(self._weights[n], self.source.spec.dtype)
        wgmma.add_weighted(sums, self._weights[n], self.streamed[n], stage)
        self._running.append(sums)

    def wait_for(self, product: Fragment) -> None:
        place = self._running.index(product)
        wgmma.wait(len(self._running) - 1 - place, product.values)
        if place == 1 and 1 not in self.plan.kept:
            self._rings[1].release(self._number)

    def share_writes(self) -> None:
        wgmma.share_writes(TEAM_BARRIER, self.workers)

    def _finish_tile(self, running: int) -> None:
        """Waits for the last products of the tile before, and releases its remaining stages."""
        wgmma.wait(running, *self._weights.values(), *(() if running else self._sums))
        with ir.when(self._number > self._first):
            for n in sorted({0, *self.plan.kept}):
                self._rings[n].release(self._number - 1)

    def _feed(self, course: Course) -> None:
        """Fetches every tile of a course. One thread runs this."""
        with self._each_origin(course, course.walk.cursor()) as origin:
            place = course.batch, course.head, course.first + origin
            for n, (ring, tile) in enumerate(zip(self._rings, self.streamed, strict=True)):
                stage = ring.claim(self._number)
                full = ring.full(stage)
                records = self.source.records if n == 0 else None
                size = tile.bytes + (0 if records is None else self.records.bytes)
                ptx("mbarrier.arrive.expect_tx.shared.b64", full, u32(size))
                self._maps[n].copy(tile, stage, place, full)
                if records is not None:
                    target = shared_address(self.records.words[stage, 0, 0])
                    first = tirx.address_of(records[course.record(origin)])
                    ptx(_BULK_COPY, target, first, u32(self.records.bytes), full)

    @contextmanager
    def _each_origin(self, course: Course, origin: Expr) -> Iterator[Expr]:
        with ir.repeat_while(origin < course.walk.stop):
            yield let("origin", origin)
            course.walk.advance(origin)
            assign(self._number, self._number + 1)
