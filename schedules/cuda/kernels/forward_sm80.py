"""The forward kernel on `mma.sync`. Each warp owns some rows, and all share K and V."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.context import Call, Tiling
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.fragments import Fragment
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Rows, Softmax, each_block
from tvm_attn.schedules.cuda.kernels.tiles import Tile
from tvm_attn.schedules.cuda.space import TileDecisions
from tvm_attn.schedules.cuda.threads import LANE, WARP, unrolled
from tvm_attn.spec import KernelSpec


def forward(spec: KernelSpec, decisions: TileDecisions) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        call, threads = open_call(spec, decisions, args), decisions.warps * WARP
        with each_block(call, "forward", threads) as rows:
            q = Tile("q", decisions.rows, spec.head_dim, spec.dtype)
            tiles.load([(q, call.q)], 0, threads, rows.place)
            finish(call, *attend(rows, q, decisions))

    return ir.kernel(spec.op, body)


def open_call(spec: KernelSpec, decisions: TileDecisions, args: ir.Arguments) -> Call:
    call = Call(spec, Tiling(decisions.rows, 1, decisions.key_tile), args)
    tiles.require_aligned(call.q, call.k, call.v, call.out)
    return call


def attend(rows: Rows, q: Tile, decisions: TileDecisions) -> tuple[OwnRows, Softmax]:
    call, size, stages = rows.call, decisions.key_tile, decisions.stages
    k, v = (Tile("kv", size, x.width, q.dtype, stages) for x in (call.k, call.v))
    own = OwnRows(rows, decisions.row_tiles)
    sums = Softmax(Fragment.of("weighted", decisions.row_tiles, v.width))

    def fetch(origin: Expr, stage: Expr) -> None:
        place = rows.place_keys(origin, size)
        tiles.load([(k, call.k), (v, call.v)], stage, decisions.warps * WARP, place)

    with tiles.pipeline(rows.walk(size), stages, fetch) as (origin, stage):
        weights = Fragment.of("weights", decisions.row_tiles, size)
        weights.multiply(q, k, stage)
        weigh(own, sums, weights, origin)
        sums.rescale()
        sums.weighted.add_weighted(weights, v, stage)
    sums.gather()
    return own, sums


def weigh(own: OwnRows, sums: Softmax, x: Fragment, origin: Expr) -> None:
    """From the products of a tile to its weights."""
    pairs, at = own.rows.pairs, own.at(origin)
    pairs.make_logits(x, at, own.rows.is_cut(origin, 4 * x.columns))
    sums.weigh(x)
    if pairs.call.spec.dropout:  # after the sum, which counts the dropped keys too
        with x.each() as place:
            assign(x[place], x[place] * pairs.kept(at.pair(*place)))


def finish(call: Call, own: OwnRows, sums: Softmax) -> None:
    sinks, lse = Operand(call.args, "sinks", ["float64"]), Operand(call.args, "lse", [call.real])
    with unrolled(own.count) as r, ir.when(own.exists(r)):
        state, factor = sums.state(r), sums.factor[r]
        assign(factor, 1)
        with ir.when(sinks.given):
            state.absorb_sink(let("sink", sinks.read(own.head[r], dtype=call.real)), factor)
        with ir.when(tirx.all(lse.given, (LANE & 3).equal(0))):
            state.store_lse(call.args, own.offset(lse, r))
        normalizer, start = let("normalizer", state.normalizer(factor)), own.offset(call.out, r)
        sums.weighted.store_row(
            r, call.out, start, call.spec.dtype, lambda x: softmax.output(x, normalizer)
        )
