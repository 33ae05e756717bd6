"""Decoding for many rows to a KV head: the forward kernel's steps, over one partition of keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvm_attn.kernels.common.context import Tiling
from tvm_attn.kernels.common.sequences import Sequence
from tvm_attn.kernels.common.splits import Partitions
from tvm_attn.kernels.common.visibility import Band
from tvm_attn.kernels.decode.streams import KeyPlaces
from tvm_attn.kernels.prefill.forward import Sums, take_step
from tvm_attn.kernels.prefill.products import RealProducts
from tvm_attn.kernels.prefill.tiles import Rows, Tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr
from tvm_attn.kernels.tir.operands import Operand


@dataclass(frozen=True)
class GroupedTiling(Tiling):
    partition: int = 1  # the fewest keys in one

    @property
    def task_rows(self) -> int:
        return self.strip * self.strips


class _CachedTile(Tile):
    def __init__(self, rows: Rows, places: KeyPlaces, t: Expr, start: Expr, count: Expr) -> None:
        super().__init__(rows, t, start, count, places.stop)
        self._places = places

    def offset(self, operand: Operand, j: Expr) -> Expr:
        return self._places.offset(operand, self.number, j)


def attend_grouped(
    partitions: Partitions, partition: Expr, kv_head: Expr, first: Expr, count: Expr
) -> None:
    call: Any = partitions.call  # it has all that a step takes from a `Call`
    b, size, zero = partitions.sequence_of(partition), call.tiling.key_tile, ir.index(0)
    whole = call.keys.band(b)
    edge, end = partitions.keys_of(partition, b, whole)
    band = Band(tirx.min(end, whole.keys), whole.first_position, call.args.left, call.args.right)
    sequence = Sequence(b, kv_head, zero, call.args.queries, band.keys, zero, zero)
    rows = Rows(call, sequence, first, count, band)
    products, sums = RealProducts(rows), Sums(rows, call.v.width, call.real)
    start, stop = rows.keys()
    start = ir.opaque("start", tirx.max(start, edge))
    tiles, places = ir.ceil_div(stop - start, size), KeyPlaces(call, b, kv_head, whole, stop)
    with ir.loop("strip", rows.strips) as s, ir.stage("begin"):
        products.load_queries(s)
        sums.clear(s)
    # Each tile is located a turn before it is used, so that it can be prefetched.
    with ir.when(start < stop), ir.loop("tile", tiles + 1) as t:
        places.locate(t, start + t * size)
        with ir.when(t > 0), ir.stage("tile"):
            tile = _CachedTile(rows, places, t - 1, start, tiles)
            with ir.loop("strip", rows.strips) as s:
                take_step(products, sums, tile, s)
    with ir.loop("row", count) as n:
        s, i = ir.divide(n, rows.strip)
        result = partitions.result(partition, kv_head, first + n)
        partitions.store(result, sums.state(s, i), lambda d: sums.weighted[s, i, d])
