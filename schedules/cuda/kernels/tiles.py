"""Tiles of 16-bit rows in shared memory, and the pipeline that fills them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.space import PANEL
from tvm_attn.schedules.cuda.threads import (
    THREAD,
    on_host,
    ptx,
    shared_address,
    synchronize,
    u32,
    unrolled,
)

CHUNK, CHUNKS = 8, 8  # the columns in 16 bytes, and the chunks across a panel
ROW_BYTES = 2 * PANEL
Place = Callable[[Expr], tuple[Sequence[Expr], Expr]]  # a row's indices, and whether it exists


def swizzled(row: Expr, chunk: Expr, rows: int) -> Expr:
    """The byte offset of a chunk. Panels of 64 columns follow each other, and within one, the
    chunks of 8 rows lie in different banks. `wgmma` and TMA call this the 128-byte swizzle."""
    return ((chunk >> 3) * rows + row) * ROW_BYTES + ((chunk ^ row) & 7) * 16


def require_aligned(*operands: Operand) -> None:
    """The host refuses rows that do not start on 16 bytes."""
    for operand in operands:
        size = operand.data.ty.dtype.dtype.bits // 8
        bits = tirx.reinterpret("uint64", operand.pointer).astype("int64")
        for stride in operand.strides:
            bits = bits | stride * size
        on_host("require_aligned", bits)


class Tile:
    """`stages` copies of so many rows. Columns are filled up with zeros to a multiple of 16."""

    def __init__(self, name: str, rows: int, width: int, dtype: str, stages: int = 1) -> None:
        self.rows, self.width, self.dtype = rows, width, dtype
        self.steps, self.panels = -(-width // 16), -(-width // PANEL)
        self.bytes = self.panels * rows * ROW_BYTES
        self.start = shared_address(ir.allocate(name, (stages * self.bytes,), "uint8", "shared")[0])

    def address(self, stage: Expr, row: Expr, chunk: Expr) -> Expr:
        return self.start + u32(stage * self.bytes + swizzled(row, chunk, self.rows))


@contextmanager
def each_row(rows: int, threads: int, rank: Expr = THREAD) -> Iterator[Expr]:
    """Eight threads take a row, so that they read 128 bytes in one piece."""
    step = threads // CHUNKS
    with unrolled(-(-rows // step)) as n:
        row = let("row", n * step + (rank >> 3))
        with ir.when(rows % step == 0 or row < rows):
            yield row


def each_chunk(tile: Tile) -> Iterator[Expr]:
    """A thread's chunks of a row."""
    for panel in range(tile.panels):
        chunk = panel * CHUNKS + (THREAD & 7)
        with ir.when((panel + 1) * CHUNKS <= 2 * tile.steps or chunk < 2 * tile.steps):
            yield chunk


def copy(address: Expr, element: Expr, exists: Expr) -> None:
    """Start on 16 bytes. Nothing is read for those that do not exist, which become zeros."""
    size = tirx.Select(exists, u32(16), u32(0))
    ptx("cp.async.cg.shared.global", address, tirx.address_of(element), 16, size)


def load(pairs: Sequence[tuple[Tile, Operand]], stage: Expr, threads: int, place: Place) -> None:
    with each_row(pairs[0][0].rows, threads) as row:
        indices, exists = place(row)
        for tile, operand in pairs:
            start = let("start", operand.offset(*indices))
            for chunk in each_chunk(tile):
                column, is_real = chunk * CHUNK, exists
                if tile.width % 16:
                    column, is_real = (
                        tirx.min(column, tile.width - CHUNK),
                        tirx.all(exists, column < tile.width),
                    )
                copy(
                    tile.address(stage, row, chunk),
                    operand.data[start + column.astype("int64")],
                    is_real,
                )


def finish_loads() -> None:
    ptx("cp.async.commit_group")
    ptx("cp.async.wait_group", 0)


@dataclass(frozen=True)
class Walk:
    """Tiles from `start` to `stop`, less those at whose origin `shows` is false."""

    start: Expr
    stop: Expr
    size: int
    shows: Callable[[Expr], Expr] | None = None

    def cursor(self) -> Expr:
        origin = ir.variable("origin")
        assign(origin, self.start - self.size)
        self.advance(origin)
        return origin

    def advance(self, origin: Expr) -> None:
        if not self.shows:
            assign(origin, origin + self.size)
            return
        searches = ir.variable("searches", "int32")
        assign(searches, 1)
        with ir.repeat_while(searches != 0):
            assign(origin, origin + self.size)
            assign(searches, 0)
            with ir.when(origin < self.stop):
                assign(searches, tirx.Not(self.shows(let("at", origin))).astype("int32"))


@contextmanager
def pipeline(
    walk: Walk, stages: int, fetch: Callable[[Expr, Expr], None]
) -> Iterator[tuple[Expr, Expr]]:
    """Gives each tile's origin and stage, once it has landed with all that was started before.

    One barrier serves twice: every thread's part of this tile is there, and none still reads the
    tile before, whose stage is fetched into next.
    """
    ahead, origin, stage = walk.cursor(), walk.cursor(), ir.variable("stage", "int32")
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
