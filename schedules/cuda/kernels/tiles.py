"""Tiles of 16-bit rows in shared memory, and the pipeline that fills them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.space.limits import PANEL
from tvm_attn.schedules.cuda.threads import (
    THREAD,
    on_host,
    ptx,
    shared_address,
    synchronize,
    u32,
    unrolled,
)
from tvm_attn.spec import KernelSpec

CHUNK = 8  # the columns in 16 bytes
CHUNKS = 8  # the chunks across a panel
ROW_BYTES = 2 * PANEL
# A place gives a row's indices in its tensor, and whether the row exists.
Place = Callable[[Expr], tuple[Sequence[Expr], Expr]]


def swizzled(row: Expr, chunk: Expr, rows: int) -> Expr:
    """Returns a chunk's byte offset under what `wgmma` and TMA call the 128-byte swizzle.

    Panels of 64 columns follow each other. Within one, the chunks of 8 rows lie in different banks.
    """
    return ((chunk >> 3) * rows + row) * ROW_BYTES + ((chunk ^ row) & 7) * 16


def require_aligned(*operands: Operand) -> None:
    """Makes the host refuse operands whose rows do not start on 16 bytes."""
    for operand in operands:
        size = operand.data.ty.dtype.dtype.bits // 8
        bits = tirx.reinterpret("uint64", operand.pointer).astype("int64")
        for stride in operand.strides:
            bits = bits | stride * size
        on_host("require_aligned", bits)


def open_context(spec: KernelSpec, args: ir.Arguments) -> Context:
    """Returns the context of a kernel that moves its rows in chunks of 16 bytes."""
    context = Context(spec, args)
    require_aligned(context.q, context.k, context.v, context.out)
    return context


class Tile:
    """Room for `stages` tiles of so many rows.

    A row is filled up with zeros to whole `slices` of 16 columns, which one instruction multiplies.
    """

    def __init__(self, name: str, rows: int, width: int, dtype: str, stages: int = 1) -> None:
        self.rows = rows
        self.width = width
        self.dtype = dtype
        self.slices = -(-width // 16)
        self.panels = -(-width // PANEL)
        self.bytes = self.panels * rows * ROW_BYTES
        self.start = shared_address(ir.allocate(name, (stages * self.bytes,), "uint8", "shared")[0])

    def address(self, stage: Expr, row: Expr, chunk: Expr) -> Expr:
        return self.start + u32(stage * self.bytes + swizzled(row, chunk, self.rows))


@contextmanager
def each_row(rows: int, threads: int) -> Iterator[Expr]:
    """Gives a thread's rows. Eight threads share one, so that they read 128 bytes in one piece."""
    stride = threads // CHUNKS
    with unrolled(-(-rows // stride)) as n:
        row = let("row", n * stride + (THREAD >> 3))
        with ir.when(rows % stride == 0 or row < rows):
            yield row


def each_chunk(tile: Tile) -> Iterator[Expr]:
    """Gives a thread's chunks of a row."""
    for panel in range(tile.panels):
        chunk = panel * CHUNKS + (THREAD & 7)
        with ir.when((panel + 1) * CHUNKS <= 2 * tile.slices or chunk < 2 * tile.slices):
            yield chunk


def copy(address: Expr, element: Expr, exists: Expr) -> None:
    """Starts copying 16 bytes. If they do not exist, nothing is read and zeros arrive."""
    size = tirx.Select(exists, u32(16), u32(0))
    ptx("cp.async.cg.shared.global", address, tirx.address_of(element), 16, size)


def load(pairs: Sequence[tuple[Tile, Operand]], stage: Expr, threads: int, place: Place) -> None:
    """Starts copying the rows at `place` from each operand into a stage of its tile."""
    with each_row(pairs[0][0].rows, threads) as row:
        indices, exists = place(row)
        for tile, operand in pairs:
            load_row(tile, stage, row, operand, let("start", operand.offset(*indices)), exists)


def load_row(
    tile: Tile, stage: Expr, row: Expr, operand: Operand, start: Expr, exists: Expr
) -> None:
    """Starts copying this thread's chunks of the row that lies at `start` in the operand."""
    for chunk in each_chunk(tile):
        column = chunk * CHUNK
        is_real = exists
        if tile.width % 16:
            is_real = tirx.all(exists, column < tile.width)
            column = tirx.min(column, tile.width - CHUNK)
        copy(tile.address(stage, row, chunk), operand.data[start + column.astype("int64")], is_real)


def finish_loads() -> None:
    ptx("cp.async.commit_group")
    ptx("cp.async.wait_group", 0)


@dataclass(frozen=True)
class Walk:
    """The tiles from `start` to `stop`, without those at whose origin `shows` is false.

    In its place, `hidden_from` may count hidden tiles from an origin on, to pass several at once.
    """

    start: Expr
    stop: Expr
    size: int
    shows: Callable[[Expr], Expr] | None = None
    hidden_from: Callable[[Expr], Expr] | None = None

    def cursor(self) -> Expr:
        """Returns a variable that holds the first tile's origin."""
        origin = ir.variable("origin")
        assign(origin, self.start - self.size)
        self.advance(origin)
        return origin

    def advance(self, origin: Expr) -> None:
        if not (self.shows or self.hidden_from):
            assign(origin, origin + self.size)
            return
        passed = ir.variable("passed", "int32")
        assign(passed, 1)
        with ir.repeat_while(passed != 0):
            assign(origin, origin + (passed * self.size).astype(ir.dtype_of(origin)))
            assign(passed, 0)
            with ir.when(origin < self.stop):
                assign(passed, self._hidden(let("at", origin)).astype("int32"))

    def _hidden(self, origin: Expr) -> Expr:
        if self.hidden_from:
            return self.hidden_from(origin)
        assert self.shows
        return tirx.Not(self.shows(origin))


@contextmanager
def pipeline(
    walk: Walk, stages: int, fetch: Callable[[Expr, Expr], None]
) -> Iterator[tuple[Expr, Expr]]:
    """Gives each tile's origin and stage, once it has landed with all that was started before.

    One barrier serves twice: every thread's part of this tile is there, and none still reads the
    tile before, whose stage is fetched into next.
    """
    ahead = walk.cursor()
    origin = walk.cursor()
    stage = ir.variable("stage", "int32")
    assign(stage, 1 - stages)
    with ir.repeat_while(origin < walk.stop), ir.stage("tile"):
        with ir.when(stage >= 0):
            ptx("cp.async.wait_group", stages - 2)
            synchronize()
        with ir.when(ahead < walk.stop):
            fetch(
                let("ahead", ahead),
                let("free", tirx.Select(stage > 0, stage - 1, stage + stages - 1)),
            )
            walk.advance(ahead)
        ptx("cp.async.commit_group")
        with ir.when(stage >= 0):
            yield let("origin", origin), let("stage", stage)
            walk.advance(origin)
        assign(stage, tirx.Select(stage.equal(stages - 1), 0, stage + 1))
    finish_loads()
