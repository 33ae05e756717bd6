"""`quantized_attention` on integer tensor cores.

A block walks its keys twice: first for each row's maximum and sum, and then to round the normalised
weights and multiply them by V. Taking q.k again costs less than keeping its weights would.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.int8.levels import ROUNDER
from tvm_attn.kernels.int8.static import output_level
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.schedules.cuda.kernels.fragments import QUAD, Fragment, exp
from tvm_attn.schedules.cuda.kernels.int8.quads import QuadRows
from tvm_attn.schedules.cuda.kernels.int8.tiles import HeldTile, PackedTiles, TileWalk, pack_row
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Rows, Softmax, each_block
from tvm_attn.schedules.cuda.kernels.survey import Survey
from tvm_attn.schedules.cuda.space.tiled import TileDecisions
from tvm_attn.schedules.cuda.threads import (
    WARP,
    across_lanes,
    ptx,
    registers,
    synchronize,
    u32,
    unrolled,
)
from tvm_attn.spec import KernelSpec

_TYPES = "u8.u8"
_TOP = 255
_MOST_WEIGHT = (2**31 - 1) // _TOP  # in levels, for a whole row


def fits_32_bits(args: ir.Arguments) -> Expr:
    """Whether p.v fits its sums. A row's probabilities add up to 1, or to 2 once rounded."""
    return tirx.any(args.keys * _TOP <= _MOST_WEIGHT, args.p_scale * _MOST_WEIGHT > 4)


def quantized(spec: KernelSpec, decisions: TileDecisions) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        context = Context(spec, args)
        q, out = (QuadRows(x, spec.dtype) for x in (context.q, context.out))
        packed = PackedTiles(context, decisions.key_tile, terms=1)
        survey = Survey.take(context, decisions.rows, decisions.key_tile, after=packed.bytes)
        with packed.each_key() as key:
            key.store_terms(packed.k.combined(key.k.__getitem__) * -args.q_zero.astype("int32"))
            key.store_k(key.k.__getitem__)
            key.store_v(key.v.__getitem__)
        blocks = RowBlocks(context, decisions.rows)
        threads = decisions.warps * WARP
        with each_block(blocks, "levels", threads, survey, decisions.resident(spec)) as rows:
            _Block(rows, q, TileWalk(packed, rows, decisions)).attend(out)

    return ir.kernel(spec.op, body)


class _Block:
    """The products take the levels as they are stored. The zero points come off their sums."""

    def __init__(self, rows: Rows, q: QuadRows, walk: TileWalk) -> None:
        self.rows = rows
        self.args = args = rows.context.args
        self.walk = walk
        self.own = own = OwnRows(rows, walk.decisions.row_tiles)
        self.q = registers("q", "uint32", own.count, q.count // 4)
        self.row_terms = registers("row_terms", "int32", own.count)
        with unrolled(own.count) as r:
            row = q.load(own.offset(q.operand, r))
            pack_row(self.q, r, row.__getitem__)
            missing = args.q_zero.astype("int32") * q.operand.width - q.combined(row.__getitem__)
            assign(self.row_terms[r], missing * args.k_zero.astype("int32"))

    def attend(self, out: QuadRows) -> None:
        own, args = self.own, self.args
        softmax = Softmax(Fragment("unused", own.count, 1))
        with self.walk.each(with_values=False) as (origin, tile):
            softmax.weigh(self._logits(origin, tile))
        softmax.gather()
        synchronize()  # No warp reads the first walk's last tile any more.
        factors = registers("factors", "float32", own.count)
        sums = registers("sums", "uint32", own.count, out.count)
        weight_sums = registers("weight_sums", "int32", own.count)
        with unrolled(own.count) as r:
            if self.rows.context.mask:  # A mask's NaN is refused, since uint8 has none to pass on.
                self.rows.context.status.refuse(ir.is_nan(softmax.row_sum[r]))
            levels = softmax.state(r).normalizer(like(factors[r], 1)) / args.p_scale.astype(
                "float32"
            )
            assign(factors[r], tirx.min(levels, tirx.max_value("float32")))
            assign(weight_sums[r], 0)
            with unrolled(out.count) as c:
                assign(sums[r, c], 0)
        with self.walk.each() as (origin, tile):
            weights = self._rounded(self._logits(origin, tile), softmax.row_max, factors)
            with unrolled(own.count) as r, unrolled(int(weights.shape[1])) as n:
                ptx("dp4a.u32.s32", weight_sums[r], weights[r, n], 0x01010101, weight_sums[r])
            with unrolled(out.count // 4) as n:
                tile.add_pv(sums, n, weights, _TYPES, into=n)
        with unrolled(own.count) as r:
            excess = across_lanes(weight_sums[r], QUAD) * args.v_zero.astype("int32")
            with ir.when(own.exists(r)):
                out.store(
                    own.offset(out.operand, r),
                    lambda c: output_level(
                        args, (sums[r, c].astype("int32") - excess).astype("float64")
                    ),
                )

    def _logits(self, origin: Expr, tile: HeldTile) -> Fragment:
        size = self.walk.packed.size
        x = Fragment("logits", self.own.count, size // QUAD)
        sums = registers("products", "uint32", x.rows, x.columns)
        key_terms = tile.terms(0, "int32")
        with x.each() as (r, c):
            assign(sums[r, c], u32(self.row_terms[r] + key_terms(c)))
        tile.add_qk(sums, self.q, _TYPES)
        with x.each() as place:
            assign(x[place], sums[place].astype("int32").astype("float32"))
        self.rows.pairs.make_logits(x, self.own.at(origin), self.rows.is_cut(origin, size))
        return x

    def _rounded(self, logits: Fragment, row_max: Buffer, factors: Buffer) -> Buffer:
        # No probability is negative, so its zero point only lowers the ceiling.
        rounder = tirx.const(ROUNDER, "float32")
        ceiling = let("ceiling", (_TOP - self.args.p_zero).astype("float32") + rounder)
        weights = registers("weights", "uint32", logits.rows, logits.columns // 4)
        with unrolled(logits.rows) as r:
            pack_row(
                weights,
                r,
                lambda c: tirx.min(exp(logits[r, c] - row_max[r]) * factors[r] + rounder, ceiling),
            )
        return weights
