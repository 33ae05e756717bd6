"""`attention` with `quantize="int8"` on integer tensor cores.

Its scales are those of `kernels.int8.dynamic`. Each integer sum starts at the bits of a float whose
neighbours are 1 apart, and stays within its exponent, so no instruction has to convert it.
"""

from __future__ import annotations

import math

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.softmax import output
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.int8.dynamic import SMALLEST_PEAK, bounded, scale_and_inverse
from tvm_attn.kernels.int8.levels import ROUNDER, nearest
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.schedules.cuda.kernels import arithmetic
from tvm_attn.schedules.cuda.kernels.fragments import QUAD, Fragment
from tvm_attn.schedules.cuda.kernels.int8.means import Means
from tvm_attn.schedules.cuda.kernels.int8.quads import QuadRows
from tvm_attn.schedules.cuda.kernels.int8.tiles import (
    HeldTile,
    Levels,
    PackedKey,
    PackedTiles,
    TileWalk,
    pack_row,
)
from tvm_attn.schedules.cuda.kernels.results import close_row
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Rows, Softmax, each_block
from tvm_attn.schedules.cuda.kernels.survey import Survey
from tvm_attn.schedules.cuda.kernels.weighing import weigh
from tvm_attn.schedules.cuda.space.tiled import TileDecisions
from tvm_attn.schedules.cuda.threads import WARP, across_lanes, registers, unrolled
from tvm_attn.spec import KernelSpec

_K_SCALE, _IS_CENTRED, _V_SCALE = _TERMS = range(3)
_ORIGIN = tirx.const(ROUNDER, "float32")
_ORIGIN_BITS = 0x4B40_0000
_HIGHEST_WEIGHT = 255


def dynamic(spec: KernelSpec, decisions: TileDecisions) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        context = Context(spec, args)
        q, out = (QuadRows(x, spec.dtype) for x in (context.q, context.out))
        shares_mean = context.mask.tensor.strides[0].equal(0) if context.mask else True
        packed = PackedTiles(context, decisions.key_tile, len(_TERMS), shares_mean)
        means = Means(packed)
        taken = packed.bytes + means.bytes
        survey = Survey.take(context, decisions.rows, decisions.key_tile, after=taken)
        means.launch()
        with packed.each_key() as key:
            _pack(key, means)
        blocks = RowBlocks(context, decisions.rows)
        threads = decisions.warps * WARP
        with each_block(blocks, "levels", threads, survey, decisions.resident(spec)) as rows:
            _Block(rows, q, means, TileWalk(packed, rows, decisions)).attend(out)

    return ir.kernel(spec.op, body)


def _levels(row: Buffer, magnitude: Expr) -> tuple[Expr, Levels]:
    """Returns a row's scale and its levels, from the bits of its largest magnitude."""
    scale, inverse = (let("scale", x) for x in scale_and_inverse(let("peak", magnitude), 127))
    return scale, lambda c: nearest(row[c] * inverse)


def _pack(key: PackedKey, means: Means) -> None:
    k, v = key.packed.k, key.packed.v
    mean = means.of(key.head, QUAD * key.packed.size)
    own_peak = k.largest_bits(key.k.__getitem__)
    centred_peak = k.largest_bits(lambda c: key.k[c] - mean(c))
    is_centred = let("is_centred", centred_peak < own_peak)
    with ir.when(is_centred), unrolled(k.count) as c:
        assign(key.k[c], key.k[c] - mean(c))
    k_scale, k_levels = _levels(key.k, tirx.min(own_peak, centred_peak))
    v_scale, v_levels = _levels(key.v, v.largest_bits(key.v.__getitem__))
    # A value that is not finite leaves no levels, and an infinite scale that stands for it.
    is_bad = let("is_bad", ir.is_nonfinite(v_scale))
    v_scale = tirx.Select(is_bad, like(v_scale, math.inf), v_scale)
    key.store_terms(k_scale, is_centred.astype("float32"), v_scale)
    key.store_k(k_levels)
    key.store_v(lambda c: tirx.Select(is_bad, 0, let("level", v_levels(c))))


def _sums_at_origin(rows: int, columns: int) -> Buffer:
    sums = registers("sums", "uint32", rows, columns)
    with unrolled(rows) as r, unrolled(columns) as c:
        assign(sums[r, c], _ORIGIN_BITS)
    return sums


class _Block:
    def __init__(self, rows: Rows, q: QuadRows, means: Means, walk: TileWalk) -> None:
        self.walk = walk
        self.own = own = OwnRows(rows, walk.decisions.row_tiles)
        self.q = registers("q", "uint32", own.count, q.count // 4)
        self.q_scale, self.q_mean = (registers(x, "float32", own.count) for x in ("scale", "mean"))
        mean = means.of(walk.head, walk.decisions.warps * WARP)
        with unrolled(own.count) as r:
            row = q.load(own.offset(q.operand, r))
            scale, levels = _levels(row, q.largest_bits(row.__getitem__))
            pack_row(self.q, r, levels)
            assign(self.q_scale[r], scale)
            assign(self.q_mean[r], bounded(q.combined(lambda c: row[c] * mean(c))))

    def attend(self, out: QuadRows) -> None:
        own = self.own
        sums = Softmax(Fragment("weighted", own.count, out.count))
        with self.walk.each() as (origin, tile):
            weights = self._products(tile)
            weigh(own, sums, weights, origin)
            self._add_values(sums, weights, tile)
        sums.gather()
        with unrolled(own.count) as r, ir.when(own.exists(r)):
            normalizer = close_row(own, sums, r)
            out.store(own.offset(out.operand, r), lambda c: output(sums.weighted[r, c], normalizer))

    def _products(self, tile: HeldTile) -> Fragment:
        x = Fragment("weights", self.own.count, self.walk.packed.size // QUAD)
        sums = _sums_at_origin(x.rows, x.columns)
        tile.add_qk(sums, self.q, "s8.s8")
        k_scale, is_centred = (tile.terms(n, "float32") for n in (_K_SCALE, _IS_CENTRED))
        with x.each() as (r, c):
            levels = tirx.reinterpret("float32", sums[r, c]) - _ORIGIN
            of_mean = self.q_mean[r] * is_centred(c)
            assign(x[r, c], levels * (self.q_scale[r] * k_scale(c)) + of_mean)
        return x

    def _add_values(self, sums: Softmax, weights: Fragment, tile: HeldTile) -> None:
        """Rounds each row's weights, times V's scales, to levels of its own, and adds p.v.

        A bad value's infinite scale makes a hidden weight NaN, which `max` passes over. It makes
        any other weight infinite, and then the row's result is NaN.
        """
        rows = weights.rows
        levels = registers("levels", "uint32", rows, weights.columns // 4)
        scales = registers("scales", "float32", rows)
        peak = ir.variable("peak", "float32")
        v_scale = tile.terms(_V_SCALE, "float32")
        with unrolled(rows) as r:
            assign(peak, SMALLEST_PEAK)
            with unrolled(weights.columns) as c:
                assign(weights[r, c], weights[r, c] * v_scale(c))
                assign(peak, tirx.max(peak, weights[r, c]))
            heaviest = across_lanes(peak, QUAD, tirx.max)
            inverse = let("inverse", arithmetic.inverse(heaviest) * like(peak, _HIGHEST_WEIGHT))
            pack_row(levels, r, lambda c: nearest(weights[r, c] * inverse))
            # Without its last two bits, the scale times the origin is exact.
            scale = let("scale", heaviest * like(peak, 1 / _HIGHEST_WEIGHT))
            assign(scales[r], tirx.reinterpret("float32", tirx.reinterpret("int32", scale) & -4))
        weighted = sums.weighted
        with unrolled(weighted.columns // 4) as n:
            part = _sums_at_origin(rows, 4)
            tile.add_pv(part, n, levels, "u8.s8", into=0)
            with unrolled(rows) as r, unrolled(4) as c:
                total = tirx.reinterpret("float32", part[r, c])
                new = arithmetic.fma(total, scales[r], scales[r] * -_ORIGIN)
                old = weighted[r, 4 * n + c]
                assign(old, old * sums.factor[r] + new)
