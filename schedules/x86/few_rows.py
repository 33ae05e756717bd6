"""The products of the few-row loop on the CPU.

Few rows cannot fill a vector, so the head lies along it. K and V are widened in registers, straight
from memory, and each q.k ends in a horizontal sum. Each height of a strip has register tiles of its
own, which sum a pair's terms in the same order. Meanwhile the next tile's keys and values are
prefetched side by side, since the hardware follows two streams faster than one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.decode.operands import HeadTile, Stream
from tvm_attn.kernels.decode.plan import FewRowTiling
from tvm_attn.kernels.decode.step import Combine, FewRowStep
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.x86.columns import Columns
from tvm_attn.schedules.x86.prefetch import prefetcher
from tvm_attn.schedules.x86.primitives import largest_divisor, vector_lanes
from tvm_attn.schedules.x86.space import DecodeDecisions
from tvm_attn.schedules.x86.vectors import (
    RegisterTile,
    fold_into,
    keep_order,
    lanes_from,
    splat,
    unrolled,
)
from tvm_attn.tiers import TIERS

_LINE_BYTES = 64
_MOST_KEYS = 8  # A register tile has at most so many keys, since each takes an address register.


class _Pass(NamedTuple):
    """p.v makes `passes` over a tile's keys, each of which takes some `loads` of every row."""

    number: Expr
    passes: int
    first_load: Expr
    loads: int


class FloatProducts:
    spare_keys = _MOST_KEYS

    def __init__(self, context: Context, tiling: FewRowTiling, decisions: DecodeDecisions) -> None:
        self.context = context
        self.tiling = tiling
        self.decisions = decisions
        self.lanes = vector_lanes(context.spec)
        self.head = Columns(context.k, self.lanes)
        self.value = Columns(context.v, self.lanes)
        self.value_places = self.value.places
        self.prefetcher = prefetcher(decisions.prefetch)
        self.q = ir.allocate(
            "q_rows", (tiling.strips, tiling.strip, self.head.places), context.real
        )

    def place_of(self, column: Expr) -> Expr:
        return self.value.place_of(column)

    def load_query(self, s: Expr, i: Expr, start: Expr) -> None:
        head = self.head
        q = self.context.q
        row = ir.allocate("q_row", (q.width,), self.context.real)
        q.each_in_row(start, q.width, lambda d, value: assign(row[d], value))
        with ir.row(head.places) as n:
            assign(self.q[s, i, n], 0)
        with ir.loop("column", q.width) as d:
            assign(self.q[s, i, head.place_of(d)], row[d])

    def prefetch_row(self, tensor: Operand, start: Expr) -> None:
        if self.prefetcher:
            self.prefetcher.row(tensor, start)

    def across_lanes(self, rows: Buffer, result: Buffer, combine: Combine) -> None:
        vectors = [rows[i, lanes_from(0, self.lanes)] for i in range(self.tiling.strip)]
        fold_into(result, [0], vectors, combine)

    def multiply_keys(self, step: FewRowStep) -> None:
        lanes = self.head.lanes
        room = self.tiling.key_tile + self.spare_keys
        by_lane = ir.allocate("qk", (self.tiling.strip, room * lanes), self.context.real)
        for height in self._heights(step):
            self._qk(step, height, by_lane)
        with ir.loop("row", step.height) as i, ir.loop("vector", step.vectors) as n:
            keys = [n * self.lanes + lane for lane in range(self.lanes)]
            vectors = [by_lane[i, lanes_from(j * lanes, lanes)] for j in keys]
            fold_into(step.logits, [i, keys[0]], vectors, tirx.Add)

    def multiply_values(self, step: FewRowStep, values: Stream, factor: Buffer) -> None:
        keep_order()
        for height in self._heights(step):
            most = self._fitting(self.decisions.pv_sums, height, self.value) // self.value.vectors
            passes = -(-self.value.loads // max(most, 1))
            # The passes are nearly equal: the first ones take one load more than the others.
            fewest, wider = divmod(self.value.loads, passes)
            if wider:
                with ir.loop("pass", wider) as n, ir.stage("pass"):
                    own = _Pass(n, passes, first_load=n * (fewest + 1), loads=fewest + 1)
                    self._pv(step, values, factor, height, own)
            with ir.loop("pass", passes - wider) as n, ir.stage("pass"):
                first_load = wider * (fewest + 1) + n * fewest
                self._pv(step, values, factor, height, _Pass(wider + n, passes, first_load, fewest))
        keep_order()

    def _heights(self, step: FewRowStep) -> Iterator[int]:
        """Yields each height. What the loop's body emits runs only if the strip has that one."""
        for height in range(1, self.tiling.strip + 1):
            with ir.when(step.height.equal(height)), ir.stage("product"):
                yield height

    def _fitting(self, sums: int, height: int, columns: Columns) -> int:
        """Returns how many columns fit a register tile of at most `sums`, beside its operands."""
        registers = TIERS[self.context.spec.target].vector_registers
        count = min(sums // height, _MOST_KEYS)
        while count * height + min(count, height) + columns.vectors > registers:
            count -= 1
        return count

    def _prefetch(self, tile: HeadTile, first: int, passes: int, visit: Expr, keys: int) -> None:
        """A product fetches half of the next tile, from key `first` on. It makes `passes` over its
        own tile, with so many `keys` in each visit."""
        if self.prefetcher:
            for stream, columns in (tile.next_k, self.head), (tile.next_v, self.value):
                self.prefetcher.sweep(stream.skip(first), columns.width, 2 * passes, visit, keys)

    def _least_unroll(self, columns: Columns, loads: int) -> int:
        """Returns how often a loop must repeat so many loads to prefetch whole cache lines."""
        visits = math.ceil(2 * _LINE_BYTES / (loads * columns.load_bytes))
        return 1 << (visits - 1).bit_length() if self.prefetcher else 1

    def _qk(self, step: FewRowStep, height: int, by_lane: Buffer) -> None:
        head = self.head
        tile = step.tile
        k = step.tile.k
        keys = self._fitting(self.decisions.qk_sums, height, head)
        whole = head.width // head.size
        loads = max(self.decisions.qk_unroll // head.vectors, self._least_unroll(head, keys))
        unroll = largest_divisor(whole, loads)
        passes = whole // unroll
        with (
            ir.loop("key_group", ir.ceil_div(step.vectors * self.lanes, keys)) as g,
            ir.stage("qk"),
        ):
            keep_order()
            starts = [let("start", k.start(g * keys + j)) for j in range(keys)]
            sums = RegisterTile(height, keys, head.lanes, self.context.real)

            def add(n: Expr, is_moved_back: bool = False) -> None:
                loaded = [head.load(k.data, start, n) for start in starts]
                for m in range(head.vectors):
                    place = lanes_from((n * head.vectors + m) * head.lanes, head.lanes)
                    for i in range(height):
                        q = let("q", self.q[step.s, i, place])
                        for j, vectors in enumerate(loaded):
                            key = head.only_fresh(vectors[m]) if is_moved_back else vectors[m]
                            assign(sums[i, j], sums[i, j] + key * q)

            with ir.loop("pass", passes) as n:
                self._prefetch(tile, 0, passes, g * passes + n, keys)
                with unrolled(unroll) as m:
                    add(n * unroll + m)
            if head.loads > whole:
                add(whole, is_moved_back=True)
            with unrolled(height) as i, unrolled(keys) as j:
                assign(by_lane[i, lanes_from((g * keys + j) * head.lanes, head.lanes)], sums[i, j])

    def _pv(
        self, step: FewRowStep, values: Stream, factor: Buffer, height: int, own: _Pass
    ) -> None:
        """Make one pass over the keys, and add its sums to the strip's weighted values."""
        columns = self.value
        lanes = self.value.lanes
        number, passes, first, count = own
        unroll = min(max(self.decisions.pv_unroll, self._least_unroll(columns, count)), self.lanes)
        sums = RegisterTile(height, count * columns.vectors, lanes, self.context.real)
        groups = let("groups", ir.ceil_div(step.tile.count, unroll))
        with ir.loop("keys", groups) as g:
            self._prefetch(
                step.tile, self.tiling.key_tile // 2, passes, number * groups + g, unroll
            )
            with unrolled(unroll) as m:
                j = g * unroll + m
                start = let("start", values.start(j))
                loaded = [columns.load(values.data, start, first + n) for n in range(count)]
                for i in range(height):
                    weight = let("weight", splat(step.weights[i, j], lanes))
                    for n, value in enumerate(itertools.chain(*loaded)):
                        assign(sums[i, n], sums[i, n] + value * weight)
        with unrolled(height) as i, unrolled(sums.columns) as n:
            place = lanes_from((first * columns.vectors + n) * lanes, lanes)
            weighted = step.accumulator.weighted[step.s, i, place]
            assign(weighted, softmax.merge(weighted, splat(factor[i], lanes), sums[i, n]))
