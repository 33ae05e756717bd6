"""The products of the few-row loop on the CPU.

Few rows cannot fill a vector, so the head lies along it. K and V go straight from memory into
registers, and each q.k ends in a horizontal sum. Each height of a strip has register tiles of its
own, which sum a pair's terms in the same order. Meanwhile the next tile's keys and values are
prefetched side by side, since the hardware follows two streams faster than one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.decode.operands import Stream
from tvm_attn.kernels.decode.plan import FewRowTiling
from tvm_attn.kernels.decode.step import Combine, FewRowStep
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.x86 import integer_columns
from tvm_attn.schedules.x86.columns import Keys, Load, Values
from tvm_attn.schedules.x86.prefetch import Share, prefetcher
from tvm_attn.schedules.x86.primitives import largest_divisor, vector_lanes
from tvm_attn.schedules.x86.real_columns import RealKeys, RealValues
from tvm_attn.schedules.x86.space import DecodeDecisions
from tvm_attn.schedules.x86.vectors import (
    RegisterTile,
    fold,
    fold_into,
    keep_order,
    splat,
    unrolled,
)
from tvm_attn.tiers import TIERS

_LINE_BYTES = 64
_MOST_COLUMNS = 8  # of a register tile
_MOST_KEYS = 6  # Each key of a register tile takes an address register, and more would spill.


class _Pass(NamedTuple):
    """p.v makes `passes` over a tile's keys. Each takes some `vectors` of some `loads`."""

    number: Expr
    passes: int
    first_load: Expr
    loads: int
    vectors: range


def _takes_words(tensor: KVTensor) -> bool:
    return tensor.element.is_integer and tensor.width >= integer_columns.FEWEST_COLUMNS


def _keys(context: Context, lanes: int, rows: tuple[int, int]) -> Keys:
    if context.k.is_four_bits:
        return integer_columns.NibbleKeys(context.spec, context.k, lanes, rows)
    if _takes_words(context.k):
        return integer_columns.ByteKeys(context.spec, context.k, lanes, rows)
    return RealKeys(context.k, lanes, rows)


def _values(context: Context, lanes: int) -> Values:
    if context.v.is_four_bits:
        return integer_columns.NibbleValues(context.spec, context.v, lanes)
    if _takes_words(context.v):
        return integer_columns.ByteValues(context.spec, context.v, lanes)
    return RealValues(context.v, lanes)


class VectorProducts:
    spare_keys = _MOST_COLUMNS

    def __init__(self, context: Context, tiling: FewRowTiling, decisions: DecodeDecisions) -> None:
        self.context = context
        self.tiling = tiling
        self.decisions = decisions
        self.lanes = vector_lanes(context.spec)
        self.keys = _keys(context, self.lanes, (tiling.strips, tiling.strip))
        self.values = _values(context, self.lanes)
        self.value_places = self.values.columns.places
        self.prefetcher = prefetcher(decisions.prefetch)

    def place_of(self, column: Expr) -> Expr:
        return self.values.columns.place_of(column)

    def in_order(self, weighted: Buffer, s: Expr, i: Expr) -> Buffer:
        return self.values.columns.gather(weighted, s, i)

    def load_query(self, s: Expr, i: Expr, start: Expr) -> None:
        self.keys.take_query(s, i, self.context.query_row(start))

    def prefetch(self, element: Expr) -> None:
        if self.prefetcher:
            self.prefetcher.element(element)

    def prefetch_row(self, tensor: Operand, start: Expr) -> None:
        if self.prefetcher:
            self.prefetcher.row(tensor, start)

    def across_lanes(self, rows: Buffer, result: Buffer, combine: Combine) -> None:
        vectors = [rows[i, ir.span(0, self.lanes)] for i in range(self.tiling.strip)]
        fold_into(result, [0], vectors, combine)

    def multiply_keys(self, step: FewRowStep) -> None:
        lanes = self.keys.columns.lanes
        room = self.tiling.key_tile + self.spare_keys
        by_lane = ir.allocate("qk", (self.tiling.strip, room * lanes), self.keys.lane_dtype)
        for height in self._heights(step):
            self._qk(step, height, by_lane)
        with ir.loop("row", step.height) as i, ir.loop("vector", step.vectors) as n:
            keys = [n * self.lanes + lane for lane in range(self.lanes)]
            vectors = [by_lane[i, ir.span(j * lanes, lanes)] for j in keys]
            for m, totals in enumerate(fold(vectors, tirx.Add)):
                place = ir.span(keys[m * lanes], lanes)
                assign(step.logits[i, place], self.keys.real(step.s, i, totals))

    def multiply_values(self, step: FewRowStep, values: Stream, factor: Buffer) -> None:
        self.values.prepare(step)
        keep_order()
        for height in self._heights(step):
            for own in self._passes(height):
                self._pv(step, values, factor, height, own)
        keep_order()

    def _heights(self, step: FewRowStep) -> Iterator[int]:
        """Yields each height. What the loop's body emits runs only if the strip has that one."""
        for height in range(1, self.tiling.strip + 1):
            with ir.when(step.height.equal(height)), ir.stage("product"):
                yield height

    def _fitting(self, sums: int, height: int, spare: int) -> int:
        """Returns how many columns fit a register tile of at most `sums`, beside its operands."""
        registers = TIERS[self.context.spec.target].vector_registers
        count = min(sums // height, _MOST_COLUMNS)
        while count * height + min(count, height) + spare > registers:
            count -= 1
        return count

    def _passes(self, height: int) -> Iterator[_Pass]:
        """Yields the passes of p.v. What the loop's body emits runs once for each of them."""
        loads = self.values.columns.loads
        vectors = self.values.vectors
        spare = min(vectors, 2) * self.values.terms
        fitting = self._fitting(self.decisions.pv_sums, height, spare)
        if fitting < vectors:
            part = largest_divisor(vectors, fitting)
            parts = vectors // part
            with ir.loop("load", loads) as n:
                for m in range(parts):
                    with ir.stage("pass"):
                        own = range(m * part, (m + 1) * part)
                        yield _Pass(n * parts + m, loads * parts, n, 1, own)
            return
        passes = -(-loads // (fitting // vectors))
        # The passes are nearly equal: the first ones take one load more than the others.
        fewest, wider = divmod(loads, passes)
        if wider:
            with ir.loop("pass", wider) as n, ir.stage("pass"):
                yield _Pass(n, passes, n * (fewest + 1), fewest + 1, range(vectors))
        with ir.loop("pass", passes - wider) as n, ir.stage("pass"):
            first_load = wider * (fewest + 1) + n * fewest
            yield _Pass(wider + n, passes, first_load, fewest, range(vectors))

    def _prefetch(self, share: Share, first: int, passes: int, visit: Expr, keys: int) -> None:
        """A product fetches half of the next tile, from key `first` on. It makes `passes` over its
        own tile, with so many `keys` in each visit."""
        if not self.prefetcher:
            return
        tile = share.step.tile
        with share.if_due(visit) as number:
            for stream, tensor in (tile.next_k, self.context.k), (tile.next_v, self.context.v):
                width = tensor.stored_width
                self.prefetcher.sweep(stream.skip(first), width, 2 * passes, number, keys)

    def _least_unroll(self, read_bytes: int) -> int:
        """Returns how often a loop must repeat such a read to prefetch whole cache lines."""
        visits = math.ceil(2 * _LINE_BYTES / read_bytes)
        return 1 << (visits - 1).bit_length() if self.prefetcher else 1

    def _qk(self, step: FewRowStep, height: int, by_lane: Buffer) -> None:
        head = self.keys.columns
        k = step.tile.k
        most = self.decisions.qk_sums // self.keys.sum_registers
        keys = self._fitting(most, height, self.keys.vectors)
        keys = keys if keys <= _MOST_KEYS else _MOST_COLUMNS // 2
        whole = head.width // head.size
        asked = self.decisions.qk_unroll * head.lanes * self.keys.sum_registers // head.size
        unroll = largest_divisor(whole, max(asked, self._least_unroll(keys * head.load_bytes)))
        passes = whole // unroll
        groups = let("groups", ir.ceil_div(step.vectors * self.lanes, keys))
        share = Share(step, groups * passes)
        with ir.loop("key_group", groups) as g, ir.stage("qk"):
            keep_order()
            own = k.skip(g * keys)
            sums = RegisterTile(height, keys, head.lanes, self.keys.sum_dtype)
            with ir.loop("pass", passes) as n:
                self._prefetch(share, 0, passes, g * passes + n, keys)
                self.keys.add(step.s, own, [Load(n * unroll, m) for m in range(unroll)], sums)
            if head.loads > whole:
                self.keys.add(step.s, own, [Load(whole)], sums)
            with unrolled(height) as i, unrolled(keys) as n:
                j = g * keys + n
                place = ir.span(j * head.lanes, head.lanes)
                assign(by_lane[i, place], self.keys.by_lane(step, i, j, sums[i, n]))

    def _pv(
        self, step: FewRowStep, stream: Stream, factor: Buffer, height: int, own: _Pass
    ) -> None:
        """Make one pass over the keys, and add its sums to the strip's weighted values."""
        values = self.values
        lanes = values.columns.lanes
        taken = [(own.first_load + n, m) for n in range(own.loads) for m in own.vectors]
        least = self._least_unroll(len(taken) * values.columns.load_bytes // values.vectors or 1)
        keys = min(max(self.decisions.pv_unroll, least, values.keys), self.lanes)
        sums = RegisterTile(height, len(taken), lanes, values.sum_dtype)
        groups = let("groups", ir.ceil_div(step.tile.count, keys))
        share = Share(step, groups, own.number, own.passes)
        with ir.loop("keys", groups) as g:
            half = self.tiling.key_tile // 2
            self._prefetch(share, half, own.passes, g, keys)
            with unrolled(keys // values.keys) as m:
                first = g * keys + m * values.keys
                for product in range(values.keys // values.terms):
                    loads = (Load(own.first_load, n) for n in range(own.loads))
                    loaded = [values.load(stream, first, product, load) for load in loads]
                    vectors = [x[n] for x in loaded for n in own.vectors]
                    for i in range(height):
                        weight = let("weight", values.weight(step, i, first, product))
                        for n, value in enumerate(vectors):
                            assign(sums[i, n], values.added(sums[i, n], value, weight))
        for i in range(height):
            for n, (load, vector) in enumerate(taken):
                place = ir.span((load * values.vectors + vector) * lanes, lanes)
                weighted = step.accumulator.weighted[step.s, i, place]
                new = values.real(i, vector, sums[i, n])
                assign(weighted, softmax.merge(weighted, splat(factor[i], lanes), new))
