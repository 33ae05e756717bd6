"""A split's K and V in shared memory, and how they become factors of `mma.sync`.

Bytes stay bytes there. They are widened in registers to bfloat16, which holds each one exactly.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common.cache import is_bad_scale
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.fragments import Fragment, column_of, load_matrices
from tvm_attn.schedules.cuda.kernels.split_kv.split import Split
from tvm_attn.schedules.cuda.kernels.tiles import CHUNKS, ROW_BYTES, Walk
from tvm_attn.schedules.cuda.space.split_kv import SplitLayout
from tvm_attn.schedules.cuda.threads import (
    LANE,
    THREAD,
    WARP,
    WARP_INDEX,
    across_lanes,
    forget_thread,
    from_lane,
    in_any_thread,
    ptx,
    result_of,
    shared_address,
    synchronize,
    u32,
    unrolled,
    wide,
)
from tvm_attn.spec import FLOAT8, ITEM_BYTES

_AND_THEN_OR = 0xEA  # `lop3` takes the truth table of `a & b | c`.
_ROWS_AT_ONCE = WARP // CHUNKS


class Side:
    """K or V. In a tile, its rows take the `chunks` of 16 bytes from `first` on."""

    def __init__(self, tensor: KVTensor, dtype: str, first: int, parts: int = 1) -> None:
        self.tensor = tensor
        self.dtype = dtype
        self.first = first
        self.item_bytes = ITEM_BYTES[dtype]
        self.in_bytes = self.item_bytes == 1
        self.multiplied = "bfloat16" if self.in_bytes else dtype
        self.per_chunk = 16 // self.item_bytes
        self.stored_chunks = tensor.width // self.per_chunk
        # One `ldmatrix` takes two chunks of 16 keys, and each part of a row takes so many.
        self.loads = -(-self.stored_chunks // (2 * parts))
        if parts > 1:  # Each part starts a panel.
            self.loads += -self.loads % (CHUNKS // 2)
        self.chunks = 2 * parts * self.loads
        self.stop = first + -(-self.chunks // CHUNKS) * CHUNKS

    def column(self, c: Expr) -> Expr:
        """Returns the column of a lane's sum c. A product takes every other one of 16 bytes."""
        if not self.in_bytes:
            return column_of(LANE, c)
        return (c >> 2) * 16 + (LANE & 3) * 4 + (c & 1) * 2 + (c >> 1 & 1)

    def widen(self, word: Expr) -> list[Expr]:
        """Returns a word's even bytes and its odd ones, each as a pair of bfloat16."""
        convert = _from_float8 if self.dtype == FLOAT8 else _from_int8
        return [convert(let("bytes", x)) for x in (word, word >> u32(8))]

    def nonfinite(self, word: Expr) -> Expr:
        """Sets the top bit of each element that is NaN or infinite, by a carry into it."""
        exponent, lowest, top = {
            "float16": (0x7C007C00, 0x04000400, 0x80008000),
            "bfloat16": (0x7F807F80, 0x00800080, 0x80008000),
            FLOAT8: (0x7F7F7F7F, 0x01010101, 0x80808080),
        }[self.dtype]
        return (word & u32(exponent)) + u32(lowest) & u32(top)


def _with_bits(word: Expr, kept: int, added: Expr) -> Expr:
    return result_of("lop3.b32", "uint32", word, u32(kept), u32(added), _AND_THEN_OR)


def _from_int8(word: Expr) -> Expr:
    """The low seven bits add to 128, and the sign bit makes that 128 or 256, to be taken away."""
    low, sign = (_with_bits(word, kept, 0x43004300) for kept in (0x007F007F, 0x00800080))
    return result_of("fma.rn.bf16x2", "uint32", sign, u32(0xBF80BF80), low)


def _from_float8(word: Expr) -> Expr:
    """The bits are moved into place, and a factor of 2^120 mends the exponent's bias."""
    moved = let("moved", word << u32(4) & u32(0x07F007F0))
    # Only NaN carries out of its seven bits, and then fills the exponent.
    with_nan = (moved + u32(0x00100010) & u32(0x08000800)) * u32(15) + moved
    signed = _with_bits(word << u32(8), 0x80008000, with_nan)
    return result_of("fma.rn.bf16x2", "uint32", signed, u32(0x7B807B80), u32(0))


class Tiles:
    """The stages of K and V. Each team of warps has stages of its own, for its own keys."""

    def __init__(self, split: Split, layout: SplitLayout, least_bytes: int) -> None:
        context = split.context
        spec = context.spec
        self.split = split
        self.layout = layout
        self.k = Side(context.k, spec.dtype, 0)
        first = 0 if layout.v_is_in_k else self.k.stop
        self.v = Side(context.v, spec.v_dtype, first, layout.column_warps)
        self._copied = [self.k] if layout.v_is_in_k else [self.k, self.v]
        self._stage_bytes = max(self.k.stop, self.v.stop) // CHUNKS * layout.key_tile * ROW_BYTES
        size = max(layout.teams * layout.stages * self._stage_bytes, least_bytes)
        self._memory = ir.allocate("kv", (size,), "uint8", "shared")
        self._start = shared_address(self._memory[0])
        self.team = let("team", tirx.truncdiv(WARP_INDEX, layout.team))
        self.member = let("member", tirx.truncmod(WARP_INDEX, layout.team))
        self.first_key = wide(self.team * layout.key_tile)
        self._ahead = ir.variable("ahead")
        self._starts = [ir.variable("row_start") for _ in self._copied]

    def view(self, dtype: str) -> Buffer:
        count = int(self._memory.shape[0])
        return ir.view("viewed", tirx.address_of(self._memory[0]), 0, (count,), dtype)

    def offset(self, stage: Expr, row: Expr, panels: Expr, chunk: Expr) -> Expr:
        """Returns the first byte of a chunk, which is counted after so many panels.

        With the panels apart, all chunks of a row share a few registers for their addresses.
        """
        rows = self.layout.key_tile
        before = (self.team * self.layout.stages + stage) * self._stage_bytes
        return before + tiles.swizzled(row, chunk, rows) + panels * (rows * ROW_BYTES)

    def load(self, stage: Expr, row: Expr, panels: Expr, chunk: Expr, form: str = "") -> list[Expr]:
        """Returns a lane's four words of the 32 chunks that the lanes name."""
        return load_matrices(self._start + u32(self.offset(stage, row, panels, chunk)), form)

    def meet(self) -> None:
        """This is a barrier for all that share a tile."""
        synchronize(self.layout.team * WARP)

    def any_has(self, bits: Expr) -> Expr:
        if self.layout.team == 1:
            return across_lanes(bits, WARP, tirx.bitwise_or) != u32(0)
        return in_any_thread(bits != u32(0))

    @contextmanager
    def each_stage(self, walk: Walk) -> Iterator[tuple[Expr, Expr]]:
        """Gives each tile's origin and stage, once it has landed. `fill` has to come first."""
        stages = self.layout.stages
        origin = walk.cursor()
        stage = ir.variable("stage", "int32")
        assign(stage, 0)
        with ir.repeat_while(origin < walk.stop), ir.stage("tile"):
            ptx("cp.async.wait_group", stages - 1)
            self.meet()
            here = let("stage", stage)
            yield let("origin", origin), here
            self.meet()
            self._fetch(walk, here)
            walk.advance(origin)
            assign(stage, tirx.Select(stage.equal(stages - 1), 0, stage + 1))

    def fill(self, walk: Walk) -> None:
        """Starts copying into all stages."""
        assign(self._ahead, walk.cursor())
        self._locate(walk)
        with ir.loop("stage", self.layout.stages) as stage:
            self._fetch(walk, let("stage", stage.astype("int32")))

    def _locate(self, walk: Walk) -> None:
        """Each lane reads the tables for one of the keys that its warp is to copy next."""
        layout = self.layout
        turn, row = LANE >> 2, LANE & (_ROWS_AT_ONCE - 1)
        row = tirx.min(
            (turn * layout.team + self.member) * _ROWS_AT_ONCE + row, layout.key_tile - 1
        )
        with ir.when(self._ahead < walk.stop):
            place = self.split.locate(self.split.key(self._ahead + self.first_key, row)[0])
            for start, side in zip(self._starts, self._copied, strict=True):
                assign(start, side.tensor.offset(*place))

    def _fetch(self, walk: Walk, stage: Expr) -> None:
        layout = self.layout
        rows = layout.team * _ROWS_AT_ONCE
        with ir.when(self._ahead < walk.stop):
            origin = let("ahead", self._ahead + self.first_key)
            with unrolled(-(-layout.key_tile // rows)) as n:
                row = let("row", n * rows + self.member * _ROWS_AT_ONCE + (LANE >> 3))
                exists = let("exists", self.split.key(origin, row)[1])
                for start, side in zip(self._starts, self._copied, strict=True):
                    start = from_lane(let("start", start), n * _ROWS_AT_ONCE + (LANE >> 3))
                    with ir.when(layout.key_tile % rows == 0 or row < layout.key_tile):
                        self._copy_row(side, stage, row, start, exists)
            walk.advance(self._ahead)
        ptx("cp.async.commit_group")
        self._locate(walk)

    def _copy_row(self, side: Side, stage: Expr, row: Expr, start: Expr, exists: Expr) -> None:
        own = THREAD & (CHUNKS - 1)
        for first in range(0, side.chunks, CHUNKS):
            chunk = first + own
            stored, is_real = chunk, exists
            if first + CHUNKS > side.stored_chunks:
                stored = tirx.min(chunk, side.stored_chunks - 1)
                is_real = tirx.all(exists, chunk < side.stored_chunks)
            panels = (side.first + first) // CHUNKS
            address = self._start + u32(self.offset(stage, row, panels, own))
            tiles.copy(address, side.tensor.data[start + wide(stored * side.per_chunk)], is_real)


class Scales:
    """The scales of a warp's keys, one in each lane. They are loaded a tile before their use."""

    def __init__(self, kv: Tiles, walk: Walk) -> None:
        self.kv = kv
        self.walk = walk
        self._sources = [x.tensor.scales for x in (kv.k, kv.v) if x.tensor.scales]
        # Widening a scale would wait for its load, so it stays as it is stored until its use.
        self._stored = [ir.variable("stored", "uint32") for _ in self._sources]
        self._load(walk.start)

    def take(self, origin: Expr) -> list[Expr]:
        """Returns this tile's scales of K and of V, and starts loading the next."""
        found = []
        for source, stored in zip(self._sources, self._stored, strict=True):
            scale = tirx.reinterpret("float32", let("bits", stored))
            for dtype in ("float16", "bfloat16"):
                element = ELEMENTS[dtype]
                own = element.widen(tirx.reinterpret(element.storage, stored.astype("uint16")))
                scale = tirx.Select(source.has_dtype(dtype), own, scale)
            scale = tirx.Select(source.given, scale, like(scale, 1))
            found.append(let("scale", scale))
        if found:
            self.kv.split.context.status.refuse(tirx.any(*map(is_bad_scale, found)))
        self._load(origin + self.walk.size)
        return found

    @staticmethod
    def apply(scale: Expr, x: Fragment) -> None:
        with unrolled(x.columns) as c:
            own = from_lane(scale, column_of(LANE, c))
            with unrolled(x.rows) as r:
                assign(x[r, c], x[r, c] * own)

    def _load(self, origin: Expr) -> None:
        if not self._sources:
            return
        split = self.kv.split
        with ir.when(origin < self.walk.stop):
            forget_thread()
            key, _ = split.key(origin + self.kv.first_key, LANE & (self.kv.layout.key_tile - 1))
            place = split.locate(key)
            for source, stored in zip(self._sources, self._stored, strict=True):
                offset = let("offset", source.offset(*place))
                with ir.when(source.given):
                    for element, data in source.cases():
                        own = data[offset]
                        own = own.astype("float32") if element.storage == "float64" else own
                        bits = tirx.reinterpret(f"uint{own.ty.dtype.bits}", let("own", own))
                        assign(stored, u32(bits))
