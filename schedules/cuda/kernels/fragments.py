"""Sums in the registers of a warp, as `mma.sync` and `wgmma` both hold them, and `mma.sync` itself.

Four neighbouring lanes share a row, each with two of every eight columns. Its rows are 8 apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels.tiles import Tile
from tvm_attn.schedules.cuda.threads import (
    LANE,
    WARP_INDEX,
    from_other_lane,
    ptx,
    registers,
    result_of,
    unrolled,
    wide,
)

QUAD = 4  # the lanes that share a row
LOG2_E = 1.4426950408889634
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}


def row_of(lane: Expr, r: Expr) -> Expr:
    """Returns the row, within its warp, of a lane's register row r."""
    return r * 8 + (lane >> 2)


def row_in_block(rows: int, r: Expr) -> Expr:
    """Returns the block's row in this thread's register row r, if each thread has so many."""
    return WARP_INDEX * (rows * 8) + row_of(LANE, r)


def column_of(lane: Expr, c: Expr) -> Expr:
    """Returns the column of a lane's register column c."""
    return (c >> 1) * 8 + (lane & 3) * 2 + (c & 1)


def sum_registers(m: Expr, n: Expr) -> list[tuple[Expr, Expr]]:
    """Returns the (r, c) of a lane's four sums in an instruction's 16 rows by 8 columns."""
    return [(2 * m + half, 2 * n + odd) for half in (0, 1) for odd in (0, 1)]


def weight_registers(m: Expr, k: Expr) -> list[tuple[Expr, Expr]]:
    """Returns the (r, c / 2) of a lane's four pairs in a left factor's 16 rows by 16 terms."""
    return [(2 * m + half, 2 * k + upper) for upper in (0, 1) for half in (0, 1)]


def along_rows(lane: Expr) -> tuple[Expr, Expr]:
    """Returns the row and chunk that a lane gives `ldmatrix`, for a left factor or for values."""
    return lane & 15, lane >> 4


def along_terms(lane: Expr) -> tuple[Expr, Expr]:
    """Returns the same for keys, of which two registers go to each of two instructions."""
    return (lane >> 4) * 8 + (lane & 7), (lane >> 3) & 1


class Fragment:
    """One thread's part of a matrix of float32 sums, as `rows` by `columns` registers."""

    def __init__(self, name: str, rows: int, columns: int) -> None:
        self.rows = rows
        self.columns = columns
        self.values = registers(name, "float32", rows, columns)

    @classmethod
    def of(cls, name: str, row_tiles: int, width: int) -> Fragment:
        """Returns the fragment of a warp's matrix that has `row_tiles` times 16 rows, and this
        width.
        """
        return cls(name, 2 * row_tiles, -(-width // 16) * 4)

    def __getitem__(self, place: tuple[Expr, Expr]) -> Expr:
        return self.values[place]

    def row(self, r: Expr) -> Expr:
        return row_in_block(self.rows, r)

    @contextmanager
    def each(self) -> Iterator[tuple[Expr, Expr]]:
        with unrolled(self.rows) as r, unrolled(self.columns) as c:
            yield r, c

    def clear(self) -> None:
        with self.each() as place:
            assign(self[place], 0)

    def round_into(self, pairs: Buffer, dtype: str) -> None:
        with unrolled(self.rows) as r, unrolled(self.columns // 2) as c:
            assign(pairs[r, c], packed(dtype, self[r, 2 * c], self[r, 2 * c + 1]))

    def store_wide(self, r: Expr, out: Operand, start: Expr, dtype: str, exists: Expr) -> None:
        """Stores a row in pieces of 16 bytes, if it exists. The whole warp calls this."""
        chunks = out.width // 8
        words = [packed(dtype, self[r, 2 * n], self[r, 2 * n + 1]) for n in range(chunks)]
        words += words[-1:] * (-chunks % QUAD)
        pieces = {n: _transposed(words[n : n + QUAD]) for n in range(0, chunks, QUAD)}
        own = let("own", start + wide((LANE & 3) * 8))
        with ir.when(exists):
            for first, piece in pieces.items():
                with ir.when(first + QUAD <= chunks or chunks - first > (LANE & 3)):
                    ptx("st.global.v4.b32", tirx.address_of(out.data[own + first * 8]), *piece)

    def multiply(self, left: Tile, right: Tile, stage: Expr) -> None:
        """Sets the fragment to the warp's rows of `left` times the transpose of `right`."""
        row_tiles = self.rows // 2
        a, b = registers("a", "uint32", row_tiles, 4), registers("b", "uint32", 1, 4)
        self.clear()
        with unrolled(left.slices) as k:
            with unrolled(row_tiles) as m:
                row, chunk = along_rows(LANE)
                _load(a, m, left.address(0, (WARP_INDEX * row_tiles + m) * 16 + row, 2 * k + chunk))
            with unrolled(self.columns // 4) as n:
                row, chunk = along_terms(LANE)
                _load(b, 0, right.address(stage, n * 16 + row, 2 * k + chunk))
                self._add(right.dtype, n, lambda m: [a[m, x] for x in range(4)], b)

    def add_weighted(self, weights: Fragment, values: Tile, stage: Expr) -> None:
        """Adds `weights`, rounded to the tile's dtype, times the tile's rows."""
        a = registers("a", "uint32", self.rows, weights.columns // 2)
        b = registers("b", "uint32", 1, 4)
        weights.round_into(a, values.dtype)
        with unrolled(weights.columns // 4) as k, unrolled(values.slices) as n:
            row, chunk = along_rows(LANE)
            _load(b, 0, values.address(stage, k * 16 + row, 2 * n + chunk), ".trans")
            self._add(values.dtype, n, lambda m: [a[x] for x in weight_registers(m, k)], b)

    def add_product(
        self, dtype: str, m: Expr, n: Expr, a: Sequence[Expr], b: Sequence[Expr]
    ) -> None:
        """Adds one `mma.sync` of 16 terms to the m-th 16 rows and the n-th 8 columns."""
        kind = PTX_TYPES[dtype]
        sums = [self[x] for x in sum_registers(m, n)]
        ptx(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32", *sums, *a, *b, *sums)

    def _add(self, dtype: str, n: Expr, a: Callable[[Expr], list[Expr]], b: Buffer) -> None:
        with unrolled(self.rows // 2) as m, unrolled(2) as half:
            self.add_product(dtype, m, 2 * n + half, a(m), [b[0, 2 * half], b[0, 2 * half + 1]])


def packed(dtype: str, low: Expr, high: Expr) -> Expr:
    """Rounds two floats to 16 bits each, in one register."""
    return result_of(f"cvt.rn.{PTX_TYPES[dtype]}x2.f32", "uint32", high, low)


def exp(x: Expr) -> Expr:
    return exp2(x * tirx.const(LOG2_E, "float32"))


def exp2(x: Expr) -> Expr:
    return result_of("ex2.approx.ftz.f32", "float32", x)


def load_matrices(address: Expr, form: str = "") -> list[Expr]:
    """Returns a lane's four words of an `ldmatrix`, for which each lane names one chunk."""
    words = registers("loaded", "uint32", 1, 4)
    _load(words, 0, address, form)
    return [words[0, n] for n in range(4)]


def left_factor(tile: Tile, stage: Expr) -> Buffer:
    """Returns the warp's 16 rows of a tile, in four registers for each slice."""
    held = registers("held", "uint32", tile.slices, 4)
    with unrolled(tile.slices) as k:
        row, chunk = along_rows(LANE)
        _load(held, k, tile.address(stage, WARP_INDEX * 16 + row, 2 * k + chunk))
    return held


def _transposed(words: list[Expr]) -> list[Expr]:
    """Gives lane n of a quad the n-th of each lane's four words."""
    words = list(words)
    for bit in (1, 2):
        is_upper = (LANE & bit) != 0
        for low in (n for n in range(QUAD) if not n & bit):
            a, b = words[low], words[low + bit]
            other = from_other_lane(tirx.Select(is_upper, a, b), bit)
            words[low] = let("word", tirx.Select(is_upper, other, a))
            words[low + bit] = let("word", tirx.Select(is_upper, b, other))
    return words


def _load(into: Buffer, m: Expr, address: Expr, form: str = "") -> None:
    ptx(f"ldmatrix.sync.aligned.m8n8.x4{form}.shared.b16", *(into[m, x] for x in range(4)), address)
