"""K and V in 8 bits. One launch packs each tile of them as `mma.sync` reads it, once for all rows.

A packed tile has some words for each key, its *terms*, and then the levels of K and of V. Levels
lie in groups of 32 words, one for each lane, in the order in which the instructions take them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.parameters import ALIGNMENT
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.fragments import QUAD, sum_registers, weight_registers
from tvm_attn.schedules.cuda.kernels.int8.quads import QuadRows, low_bytes
from tvm_attn.schedules.cuda.kernels.rows import Rows
from tvm_attn.schedules.cuda.space.limits import BYTE_TERMS
from tvm_attn.schedules.cuda.space.tiled import TileDecisions, byte_width
from tvm_attn.schedules.cuda.threads import (
    LANE,
    THREAD,
    WARP,
    WARP_INDEX,
    grid,
    ptx,
    registers,
    shared_address,
    synchronize,
    u32,
    unrolled,
    wide,
)

Levels = Callable[[Expr], Expr]  # It gives a lane's register c, with the level in its low byte.


def _first_word(columns: int, part: Expr, n: Expr) -> Expr:
    """Returns where a right factor's two registers for 32 terms and its n-th 8 columns start."""
    return (part * (columns // 8) + n) * 2 * WARP


def _place_of(key: Expr) -> Expr:
    """Of every 16 keys, this puts side by side the four whose weights one lane holds."""
    return (key & -16) + (key & 6) * 2 + (key >> 2 & 2) + (key & 1)


class PackedTiles:
    """The packed tiles of a call. They take `bytes` of its memory, and come first there.

    Sequences that share K, V and all else in `shared_by` share their tiles too.
    """

    def __init__(self, context: Context, size: int, terms: int, shared_by: Expr = True) -> None:
        args = context.args
        self.context = context
        self.size = size
        self.k, self.v = (QuadRows(x, context.spec.dtype) for x in (context.k, context.v))
        # These count words within a tile.
        self.k_start = terms * size
        self.v_start = self.k_start + size * self.k.count
        self.words = self.v_start + size * self.v.count
        is_shared = tirx.all(*(x.strides[0].equal(0) for x in (context.k, context.v)), shared_by)
        self._sequences = let(
            "sequences", tirx.Select(is_shared, tirx.min(args.batch, ir.index(1)), args.batch)
        )
        self.heads = let("heads", self._sequences * args.kv_heads)
        self._per_head = let("per_head", ir.ceil_div(args.keys, size))
        self.bytes = let("packed_bytes", self.heads * self._per_head * (4 * self.words))
        self.memory = ir.memory(args.shared, "uint32")

    def head(self, b: Expr, kv_head: Expr) -> Expr:
        """Returns the number, below `heads`, of a sequence's KV head."""
        return let("head", tirx.min(b, self._sequences - 1) * self.context.args.kv_heads + kv_head)

    def start(self, head: Expr, origin: Expr) -> Expr:
        return let("tile", (head * self._per_head + ir.quotient(origin, self.size)) * self.words)

    @contextmanager
    def each_key(self) -> Iterator[PackedKey]:
        """Opens the launch that packs the tiles in any query's band, with four lanes for a key."""
        args = self.context.args
        with grid("pack", self.heads * self._per_head, QUAD * self.size) as block:
            head, number = ir.divide(block, self._per_head)
            b, kv_head = ir.divide(head, args.kv_heads)
            band = self.context.sequence(b).band
            origin = let("origin", number * self.size)
            is_seen = tirx.all(
                origin + self.size > band.start(0), origin < band.stop(args.queries - 1)
            )
            with ir.when(is_seen), ir.stage("key"):
                yield PackedKey(self, (b, kv_head), origin)


class PackedKey:
    """One key of a tile that is being packed. A key past the end repeats the last one."""

    def __init__(self, packed: PackedTiles, head: tuple[Expr, Expr], origin: Expr) -> None:
        context = packed.context
        self.packed = packed
        self.head = packed.head(*head)
        self._start = packed.start(self.head, origin)
        self._place = let("place", _place_of(THREAD >> 2))
        key = let("key", tirx.min(origin + wide(THREAD >> 2), context.args.keys - 1))
        self.k, self.v = (x.load(x.operand.offset(*head, key)) for x in (packed.k, packed.v))

    def store_terms(self, *terms: Expr) -> None:
        with ir.when((LANE & 3).equal(0)):
            for n, term in enumerate(terms):
                word = tirx.reinterpret("uint32", let("term", term))
                self._store(n * self.packed.size + self._place, word)

    def store_k(self, levels: Levels) -> None:
        packed = self.packed
        with unrolled(packed.k.count // 4) as n:
            place = _first_word(packed.size, n >> 1, WARP_INDEX) + (n & 1) * WARP + LANE
            self._store(packed.k_start + place, low_bytes(levels, n))

    def store_v(self, levels: Levels) -> None:
        """A word of V holds four keys, so its bytes meet in shared memory."""
        packed = self.packed
        count = packed.v.count
        staged = ir.allocate("staged", (packed.size * count,), "uint32", "shared")
        key = self._place
        with unrolled(count) as c:
            lane = (2 * (LANE & 3) + (c & 1)) * QUAD + (key >> 2 & 3)
            word = _first_word(QUAD * count, key >> 5, c >> 1) + (key >> 4 & 1) * WARP + lane
            address = shared_address(staged[word]) + u32(key & 3)
            ptx("st.shared.b8", address, tirx.reinterpret("uint32", let("level", levels(c))))
        synchronize()
        with unrolled(count // QUAD) as n:
            word = let("word", n * (QUAD * packed.size) + THREAD)
            self._store(packed.v_start + word, staged[word])

    def _store(self, word: Expr, value: Expr) -> None:
        assign(self.packed.memory[self._start + wide(word)], value)


class TileWalk:
    """Brings the packed tiles that a block's rows see into shared memory."""

    def __init__(self, packed: PackedTiles, rows: Rows, decisions: TileDecisions) -> None:
        self.packed = packed
        self.rows = rows
        self.decisions = decisions
        self.head = packed.head(rows.pairs.batch, rows.pairs.kv_head)
        stages = ir.allocate("tiles", (decisions.stages * packed.words,), "uint32", "shared")
        self._stages = shared_address(stages[0])

    @contextmanager
    def each(self, with_values: bool = True) -> Iterator[tuple[Expr, HeldTile]]:
        """Gives each tile, and its origin."""
        packed = self.packed
        threads = self.decisions.warps * WARP
        chunks = (packed.words if with_values else packed.v_start) // 4

        def address(stage: Expr) -> Expr:
            return let("held", self._stages + u32(stage * (4 * packed.words)))

        def fetch(origin: Expr, stage: Expr) -> None:
            source = let("source", packed.start(self.head, origin) + wide(4 * THREAD))
            target = address(stage) + u32(ALIGNMENT * THREAD)
            for first in range(0, chunks, threads):
                with ir.when(first + threads <= chunks or chunks - first > THREAD):
                    word = packed.memory[source + 4 * first]
                    tiles.copy(target + u32(ALIGNMENT * first), word, tirx.const(True, "bool"))

        walk = self.rows.walk(packed.size)
        with tiles.pipeline(walk, self.decisions.stages, fetch) as (origin, stage):
            yield origin, HeldTile(packed, address(stage))


class HeldTile:
    """A packed tile in shared memory. A left factor is a buffer of words, by row and word."""

    def __init__(self, packed: PackedTiles, address: Expr) -> None:
        self.packed = packed
        self._address = address

    def terms(self, n: int, dtype: str) -> Callable[[Expr], Expr]:
        """Returns the n-th term of the key in each of a lane's register columns."""
        size = self.packed.size
        words = registers("terms", "uint32", size // QUAD)
        with unrolled(size // 16) as m:
            address = self._address + u32(4 * (n * size + 16 * m + 4 * (LANE & 3)))
            ptx("ld.shared.v4.b32", *(words[4 * m + x] for x in range(4)), address)
        return lambda c: tirx.reinterpret(dtype, words[c])

    def add_qk(self, sums: Buffer, q: Buffer, types: str) -> None:
        packed = self.packed
        with unrolled(int(q.shape[1]) // 2) as part, unrolled(packed.size // 16) as n:
            right = packed.k_start + _first_word(packed.size, part, 2 * n)
            self._add(sums, n, q, part, right, types)

    def add_pv(self, sums: Buffer, n: Expr, weights: Buffer, types: str, into: Expr) -> None:
        """Multiplies the n-th 16 columns of V, and adds them to the 16 columns `into`."""
        packed = self.packed
        with unrolled(packed.size // BYTE_TERMS) as part:
            right = packed.v_start + _first_word(byte_width(packed.context.v.width), part, 2 * n)
            self._add(sums, into, weights, part, right, types)

    def _add(
        self, sums: Buffer, n: Expr, left: Buffer, part: Expr, right: Expr, types: str
    ) -> None:
        b = registers("b", "uint32", 4)
        address = self._address + u32(4 * right + ALIGNMENT * LANE)
        ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *(b[x] for x in range(4)), address)
        with unrolled(int(sums.shape[0]) // 2) as m, unrolled(2) as half:
            own = [sums[x] for x in sum_registers(m, 2 * n + half)]
            a = [left[x] for x in weight_registers(m, part)]
            instruction = f"mma.sync.aligned.m16n8k32.row.col.s32.{types}.s32"
            ptx(instruction, *own, *a, b[2 * half], b[2 * half + 1], *own)


def pack_row(words: Buffer, r: Expr, levels: Levels) -> None:
    """Sets row r of a left factor."""
    with unrolled(int(words.shape[1])) as n:
        assign(words[r, n], low_bytes(levels, n))
