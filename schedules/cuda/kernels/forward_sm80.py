"""The forward kernel on `mma.sync`. Each warp owns some rows, and all share K and V."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign
from tvm_attn.schedules.cuda.kernels import nonfinite, tiles
from tvm_attn.schedules.cuda.kernels.fragments import Fragment
from tvm_attn.schedules.cuda.kernels.lazy_softmax import LazySoftmax
from tvm_attn.schedules.cuda.kernels.results import Results
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Rows, Softmax, each_block
from tvm_attn.schedules.cuda.kernels.survey import Survey
from tvm_attn.schedules.cuda.kernels.tiles import Tile, open_context
from tvm_attn.schedules.cuda.kernels.weighing import weigh
from tvm_attn.schedules.cuda.space.tiled import TileDecisions
from tvm_attn.schedules.cuda.threads import WARP, in_any_thread, synchronize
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
