"""The forward kernel on `mma.sync`. Each warp owns some rows, and all share K and V."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.fragments import Fragment
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Rows, Softmax, each_block
from tvm_attn.schedules.cuda.kernels.survey import Survey
from tvm_attn.schedules.cuda.kernels.tiles import Tile
from tvm_attn.schedules.cuda.space import TileDecisions
from tvm_attn.schedules.cuda.threads import LANE, WARP, unrolled
from tvm_attn.spec import KernelSpec


def forward(spec: KernelSpec, decisions: TileDecisions) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        context = open_context(spec, args)
        threads = decisions.warps * WARP
        survey = Survey.take(context, decisions.rows, decisions.key_tile)
        with each_block(RowBlocks(context, decisions.rows), "forward", threads, survey) as rows:
            q = Tile("q", decisions.rows, spec.head_dim, spec.dtype)
            tiles.load([(q, context.q)], 0, threads, rows.place)
            finish(context, *attend(rows, q, decisions))

    return ir.kernel(spec.op, body)


def open_context(spec: KernelSpec, args: ir.Arguments) -> Context:
    context = Context(spec, args)
    tiles.require_aligned(context.q, context.k, context.v, context.out)
    return context


def attend(rows: Rows, q: Tile, decisions: TileDecisions) -> tuple[OwnRows, Softmax]:
    """Walks the rows' keys with an online softmax, and returns a thread's rows and their state."""
    context = rows.context
    size = decisions.key_tile
    stages = decisions.stages
    k, v = (Tile("kv", size, x.width, q.dtype, stages) for x in (context.k, context.v))
    own = OwnRows(rows, decisions.row_tiles)
    sums = Softmax(Fragment.of("weighted", decisions.row_tiles, v.width))

    def fetch(origin: Expr, stage: Expr) -> None:
        place = rows.place_keys(origin, size)
        tiles.load([(k, context.k), (v, context.v)], stage, decisions.warps * WARP, place)

    with tiles.pipeline(rows.walk(size), stages, fetch) as (origin, stage):
        weights = Fragment.of("weights", decisions.row_tiles, size)
        weights.multiply(q, k, stage)
        weigh(own, sums, weights, origin)
        sums.rescale()
        sums.weighted.add_weighted(weights, v, stage)
    sums.gather()
    return own, sums


def weigh(own: OwnRows, sums: Softmax, x: Fragment, origin: Expr) -> None:
    """Turns the products of one tile into its weights, in place."""
    pairs = own.rows.pairs
    at = own.at(origin)
    pairs.make_logits(x, at, own.rows.is_cut(origin, 4 * x.columns))
    sums.weigh(x)
    # Dropout comes after the row's sum, which counts the dropped keys too.
    if pairs.context.spec.dropout:
        with x.each() as place:
            assign(x[place], x[place] * pairs.kept(at.pair(*place)))


def finish(context: Context, own: OwnRows, sums: Softmax) -> None:
    """Stores each row's output and lse."""
    with each_finished_row(context, own, sums) as (r, normalized):
        start = own.offset(context.out, r)
        sums.weighted.store_row(r, context.out, start, context.spec.dtype, normalized)


@contextmanager
def each_finished_row(
    context: Context, own: OwnRows, sums: Softmax
) -> Iterator[tuple[Expr, Callable[[Expr], Expr]]]:
    """Adds any sink and stores the lse. It gives each row, and what normalises its values."""
    sinks = Operand(context.args, "sinks", ["float64"])
    lse = Operand(context.args, "lse", [context.real])
    with unrolled(own.count) as r, ir.when(own.exists(r)):
        state = sums.state(r)
        factor = sums.factor[r]
        assign(factor, 1)
        with ir.when(sinks.given):
            state.absorb_sink(let("sink", sinks.read(own.head[r], dtype=context.real)), factor)
        with ir.when(tirx.all(lse.given, (LANE & 3).equal(0))):
            state.store_lse(context.args, own.offset(lse, r))
        normalizer = let("normalizer", state.normalizer(factor))
        yield r, lambda x: softmax.output(x, normalizer)
