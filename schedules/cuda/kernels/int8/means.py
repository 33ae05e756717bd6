"""The mean that a KV head's keys lose before they are quantized, by `kernels.int8.dynamic`'s rule.

One launch sums a fixed number of parts of the keys. Whoever needs the mean adds those up.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from tvm import tirx

from tvm_attn.kernels.int8 import dynamic
from tvm_attn.kernels.int8.dynamic import SAMPLED_KEYS, UNKNOWN, HeadKeys
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.schedules.cuda.kernels.fragments import QUAD
from tvm_attn.schedules.cuda.kernels.int8.quads import column_in_quad
from tvm_attn.schedules.cuda.kernels.int8.tiles import PackedTiles
from tvm_attn.schedules.cuda.threads import (
    LANE,
    THREAD,
    WARP,
    WARP_INDEX,
    from_lane,
    grid,
    pipelined,
    registers,
    synchronize,
    unrolled,
    wide,
)

_PARTS = 16
_WARPS = 4
_QUADS = _WARPS * WARP // QUAD


class Means:
    """The parts take `bytes` of the call's memory, after the packed tiles."""

    def __init__(self, packed: PackedTiles) -> None:
        self.packed = packed
        self._k = packed.k
        self._width = QUAD * packed.k.count
        self._part = self._width + QUAD  # The count of keys follows their sums.
        self._floats = ir.memory(packed.context.args.shared, "float32")
        self.bytes = packed.heads * (_PARTS * self._part * 4)

    def launch(self) -> None:
        context = self.packed.context
        k = self._k
        with grid("sums", self.packed.heads * _PARTS, _WARPS * WARP) as block:
            head, part = ir.divide(block, ir.index(_PARTS))
            b, kv_head = ir.divide(head, context.args.kv_heads)
            keys = HeadKeys(context, context.sequence(b), kv_head)
            totals = registers("totals", "float32", k.count + 1)
            with unrolled(k.count + 1) as c:
                assign(totals[c], 0)
            with ir.when(keys.count > part * _QUADS):
                usual = self._usual_magnitude(keys)
                steps = ir.ceil_div(keys.count - part * _QUADS, _PARTS * _QUADS)
                with pipelined(steps, 2) as step:
                    wanted = let("wanted", (step * _PARTS + part) * _QUADS + wide(THREAD >> 2))
                    n = let("n", tirx.min(wanted, keys.count - 1))
                    row = k.load(keys.start(n))
                    is_usual = dynamic.is_usual(k.largest_bits(row.__getitem__), usual)
                    with ir.when(tirx.all(wanted < keys.count, keys.is_real(n), is_usual)):
                        assign(totals[k.count], totals[k.count] + 1)
                        with unrolled(k.count) as c:
                            assign(totals[c], totals[c] + dynamic.finite(row[c]))
            self._store(totals, self._start(head, part))

    def of(self, head: Expr, threads: int) -> Callable[[Expr], Expr]:
        """Returns the mean in each of a lane's register columns. This is a barrier."""
        mean = ir.allocate("mean", (self._width,), "float32", "shared")
        first = self._start(head, 0)

        def total(column: Expr) -> Expr:
            parts = (self._floats[first + wide(n * self._part + column)] for n in range(_PARTS))
            return let("total", reduce(tirx.Add, parts))

        for start in range(0, self._width, threads):
            with ir.when(start + THREAD < self._width):
                quotient = let("quotient", total(start + THREAD) / total(self._width))
                assign(mean[start + THREAD], dynamic.finite(quotient))
        synchronize()
        return lambda c: mean[column_in_quad(c)]

    def _start(self, head: Expr, part: Expr) -> Expr:
        return let("part", ir.quotient(self.packed.bytes, 4) + (head * _PARTS + part) * self._part)

    def _usual_magnitude(self, keys: HeadKeys) -> Expr:
        sampled = ir.allocate("sampled", (_QUADS,), "int32", "shared")
        n = keys.sample(wide(THREAD >> 2 & SAMPLED_KEYS - 1))
        bits = self._k.largest_bits(self._k.load(keys.start(n)).__getitem__)
        with ir.when((LANE & 3).equal(0)):
            is_real = tirx.all(True, keys.is_real(n))
            assign(sampled[THREAD >> 2], tirx.Select(is_real, bits, like(bits, UNKNOWN)))
        synchronize()
        return dynamic.most_alike(sampled)

    def _store(self, totals: Buffer, start: Expr) -> None:
        """Adds up the quads of each warp, and then the warps."""
        count = self._k.count
        by_warp = ir.allocate("by_warp", (_WARPS, self._part), "float32", "shared")
        with unrolled(count + 1) as c:
            for distance in (4, 8, 16):
                assign(totals[c], totals[c] + from_lane(totals[c], LANE ^ distance))
            with ir.when(LANE < QUAD):
                place = tirx.Select(c < count, column_in_quad(c), self._width + LANE)
                assign(by_warp[WARP_INDEX, place], totals[c])
        synchronize()
        for first in range(0, self._part, _WARPS * WARP):
            column = first + THREAD
            with ir.when(column < self._part):
                total = reduce(tirx.Add, (by_warp[n, column] for n in range(_WARPS)))
                assign(self._floats[start + wide(column)], total)
