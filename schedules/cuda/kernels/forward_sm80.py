"""The forward kernel on `mma.sync`. Each warp owns some rows, and all share K and V."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.schedules.cuda.kernels import nonfinite, tiles
from tvm_attn.schedules.cuda.kernels.fragments import Fragment
from tvm_attn.schedules.cuda.kernels.lazy_softmax import LazySoftmax
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Rows, Softmax, each_block
from tvm_attn.schedules.cuda.kernels.survey import Survey
from tvm_attn.schedules.cuda.kernels.tiles import Tile
from tvm_attn.schedules.cuda.space import TileDecisions
from tvm_attn.schedules.cuda.threads import LANE, WARP, in_any_thread, synchronize, unrolled
from tvm_attn.spec import KernelSpec

_PLAIN, _CAREFUL, _DONE = range(3)  # A walk that comes out spoiled is repeated with care.


def forward(spec: KernelSpec, decisions: TileDecisions) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        context = open_context(spec, args)
        threads = decisions.warps * WARP
        survey = Survey.take(context, decisions.rows, decisions.key_tile)
        with each_block(RowBlocks(context, decisions.rows), "forward", threads, survey) as rows:
            q = Tile("q", decisions.rows, spec.head_dim, spec.dtype)
            tiles.load([(q, context.q)], 0, threads, rows.place)
            Results(*attend(rows, q, decisions)).store()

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
    threads = decisions.warps * WARP
    sums = LazySoftmax(context, Fragment.of("weighted", decisions.row_tiles, v.width))

    def fetch(origin: Expr, stage: Expr) -> None:
        tiles.load([(k, context.k), (v, context.v)], stage, threads, rows.place_keys(origin, size))

    def take_care() -> None:
        with ir.when(attempt.equal(_CAREFUL)):
            nonfinite.set_aside(weights, sums.weighted, v, stage, threads)
            synchronize()

    attempt = ir.variable("attempt", "int32")
    assign(attempt, _PLAIN)
    with ir.repeat_while(attempt != _DONE):
        sums.clear()
        with tiles.pipeline(rows.walk(size), stages, fetch) as (origin, stage):
            weights = Fragment.of("weights", decisions.row_tiles, size)
            weights.multiply(q, k, stage)
            weigh(own, sums, weights, origin, take_care)
            sums.rescale()
            sums.weighted.add_weighted(weights, v, stage)
        is_spoiled = in_any_thread(nonfinite.is_spoiled(sums.weighted))
        assign(attempt, tirx.Select(is_spoiled, attempt + 1, _DONE))
    sums.gather()
    return own, sums


def weigh(
    own: OwnRows,
    sums: Softmax,
    x: Fragment,
    origin: Expr,
    with_logits: Callable[[], None] = lambda: None,
) -> None:
    """Turns the products of one tile into its weights, in place.

    `with_logits` runs in between, while a hidden pair can be told by its -inf.
    """
    pairs = own.rows.pairs
    at = own.at(origin)
    is_cut = own.rows.is_cut(origin, 4 * x.columns)
    if isinstance(sums, LazySoftmax) and sums.takes_products:
        sums.scale_if_odd(x)
        pairs.modify(x, at, is_cut)
    else:
        pairs.make_logits(x, at, is_cut)
    with_logits()
    sums.weigh(x)
    # Dropout comes after the row's sum, which counts the dropped keys too.
    if pairs.context.spec.dropout:
        with x.each() as place:
            assign(x[place], x[place] * pairs.kept(at.pair(*place)))


class Results:
    """Closes a thread's rows. Only `store` reads the weighted values."""

    def __init__(self, own: OwnRows, sums: Softmax) -> None:
        self.own = own
        self.weighted = sums.weighted
        self._starts = [own.offset(own.rows.context.out, r) for r in range(own.count)]
        self._normalizers = [close_row(own, sums, r) for r in range(own.count)]

    def store(self) -> None:
        context = self.own.rows.context
        for r, (start, normalizer) in enumerate(zip(self._starts, self._normalizers, strict=True)):
            with unrolled(self.weighted.columns) as c:
                assign(self.weighted[r, c], self.weighted[r, c] * normalizer)
            self.weighted.store_wide(r, context.out, start, context.spec.dtype, self.own.exists(r))


def close_row(own: OwnRows, sums: Softmax, r: Expr) -> Expr:
    """Adds any sink and stores the lse. It returns the factor for the row's weighted values."""
    context = own.rows.context
    state = sums.state(r)
    factor = sums.factor[r]
    assign(factor, 1)
    with ir.when(context.sinks.given):
        sink = let("sink", context.sinks.read(own.head[r], dtype=context.real))
        state.absorb_sink(sink, factor)
    with ir.when(tirx.all(context.lse.given, own.exists(r), (LANE & 3).equal(0))):
        state.store_lse(context.args, own.offset(context.lse, r))
    return let("normalizer", state.normalizer(factor))
