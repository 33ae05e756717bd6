"""The threads of a walk: how they get their tiles, and multiply them with `mma.sync`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.backward.records import RecordTile
from tvm_attn.schedules.cuda.kernels.fragments import Fragment
from tvm_attn.schedules.cuda.kernels.tiles import Place, Tile, Walk
from tvm_attn.schedules.cuda.space.backward import RECORD_FIELDS, BackwardWalk
from tvm_attn.schedules.cuda.threads import (
    THREAD,
    WARP,
    forget_thread,
    ptx,
    shared_address,
    synchronize,
    u32,
    wide,
)
from tvm_attn.spec import KernelSpec


class Source(NamedTuple):
    """What a walk streams: K and V, or q and dout with their records."""

    operands: Sequence[Operand]
    spec: KernelSpec
    sizes: tuple[Expr, Expr, Expr]  # sequences, heads and tokens
    records: Buffer | None = None


class Course(NamedTuple):
    """The tiles of one head of one sequence, whose `length` tokens start at `first`."""

    walk: Walk
    batch: Expr
    head: Expr
    first: Expr
    length: Expr
    first_record: Expr = None

    def record(self, origin: Expr) -> Expr:
        return self.first_record + origin * RECORD_FIELDS


class Warps:
    """All warps load and multiply, and a product is ready at once.

    A block holds two tiles of its own and streams two others. `n` says which of the two is meant.
    """

    reads_past_the_end = False  # whether a tile may hold tokens of the next sequence

    def __init__(self, plan: BackwardWalk, source: Source) -> None:
        self.plan = plan
        self.source = source
        self.workers = self.threads = plan.warps * WARP

    @contextmanager
    def working(self, courses: Iterator[Course]) -> Iterator[None]:
        """Opens the code of the threads that multiply, which has to walk all these courses."""
        self._allocate()
        yield

    def sums(self, name: str, width: int) -> Fragment:
        sums = Fragment.of(name, self.plan.row_tiles, width)
        sums.clear()
        return sums

    def hold(self, operands: Sequence[Operand], place: Place) -> None:
        """Starts loading the block's own rows."""
        tiles.load(list(zip(self.held, operands, strict=False)), 0, self.workers, place)

    def finish_holding(self) -> None:
        """The pipeline waits for those rows anyway."""

    @contextmanager
    def each_tile(self, course: Course) -> Iterator[tuple[Expr, Expr]]:
        """Gives each tile's origin, and the stage of its records."""
        source = self.source

        def fetch(origin: Expr, stage: Expr) -> None:
            forget_thread()
            last = ir.let("last", tirx.min(course.length - 1 - origin, 2**30).astype("int32"))

            def place(row: Expr) -> tuple[Sequence[Expr], Expr]:
                token = course.first + origin + wide(tirx.min(row, last))
                return (course.batch, course.head, token), row <= last

            pairs = list(zip(self.streamed, source.operands, strict=True))
            tiles.load(pairs, stage, self.workers, place)
            if source.records is not None:
                with ir.when(self.records.bytes // 16 > THREAD):
                    target = shared_address(self.records.words[stage, 0, 0]) + u32(THREAD * 16)
                    record = source.records[course.record(origin) + wide(THREAD * 4)]
                    tiles.copy(target, record, tirx.const(True, "bool"))

        with tiles.pipeline(course.walk, self.plan.stages[0], fetch) as (origin, self._stage):
            forget_thread()
            yield origin, self._stage
        self.share_writes()

    def stage(self, n: int) -> Expr:
        """Returns the stage of a streamed tile, once it is there."""
        return self._stage

    def multiply(self, sums: Fragment, n: int) -> None:
        """Starts setting `sums` to a held tile times the transpose of a streamed one."""
        sums.multiply(self.held[n], self.streamed[n], self._stage)

    def add_weighted(self, sums: Fragment, weights: Fragment, n: int) -> None:
        sums.add_weighted(weights, self.streamed[n], self._stage)

    def wait_for(self, product: Fragment) -> None:
        """Waits for what `multiply` has started."""

    def share_writes(self) -> None:
        """Waits for all workers, and lets the products see what they have written."""
        synchronize()

    def clear_rows(self, is_cleared: Callable[[Expr], Expr]) -> None:
        """Zeroes some rows of the streamed tiles, as 0 times NaN is NaN."""
        forget_thread()
        stages = [self.stage(n) for n in range(len(self.streamed))]
        with tiles.each_row(self.plan.tile, self.workers) as row, ir.when(is_cleared(row)):
            for tile, stage in zip(self.streamed, stages, strict=True):
                for chunk in tiles.each_chunk(tile):
                    ptx("st.shared.v4.b32", tile.address(stage, row, chunk), *[u32(0)] * 4)
        self.share_writes()

    def _allocate(self) -> None:
        plan, source = self.plan, self.source
        widths = [x.width for x in source.operands]
        self.held = [Tile("held", plan.rows, x, source.spec.dtype) for x in widths[: plan.products]]
        self.streamed = [
            Tile("streamed", plan.tile, width, source.spec.dtype, stages)
            for width, stages in zip(widths, plan.stages, strict=True)
        ]
        if source.records is not None:
            self.records = RecordTile(plan.tile, plan.stages[0])
