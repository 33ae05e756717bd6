"""Attention on uint8 tensors, whose probabilities are normalised and then quantized.

A task walks the keys twice. The first walk keeps each step's weights, and finds each row's sum. The
second rounds those weights to levels and multiplies them by V. So a thread needs memory for its
task's rows times S, whatever L is.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.softmax import Accumulator
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.int8.products import IntegerProducts, Levels, Zeros
from tvm_attn.kernels.prefill.rows import Rows, each_block
from tvm_attn.kernels.prefill.step import Step
from tvm_attn.kernels.prefill.tiles import Tile, each_tile
from tvm_attn.kernels.prefill.weights import OnlineSoftmax
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.functions import nearest_even
from tvm_attn.kernels.tir.ir import Expr, assign, block, is_nan, let
from tvm_attn.kernels.tir.operands import Operand, Status
from tvm_attn.spec import KernelSpec

_MOST_KEPT_WEIGHTS = 2**20  # A thread keeps at most so many, unless one strip has more.
_HEADER = 16  # A step's header has so many words, which keeps its weights on a cache line.


def quantized(spec: KernelSpec, tiling: Tiling) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        most_strips = ir.quotient(_MOST_KEPT_WEIGHTS // tiling.strip, args.keys + 1)
        context = Context(spec, args)
        status = context.status
        blocks = RowBlocks.for_threads(context, tiling, most_strips)
        kept = _Kept(blocks, tiling)
        status.need_shared(kept.per_thread * args.threads * 4)
        with each_block(blocks, tiling, status.if_clear(blocks.count)) as rows:
            products = _StoredProducts(rows)
            keys = rows.visible_keys()
            # A tile's int32 sums are small. float64 adds them up exactly for any length.
            sums = Accumulator(rows.shape, products.value_columns, context.real, "float64")
            with each_tile(rows, keys) as tile, ir.loop("strip", rows.strips) as s:
                _weigh(products, sums, kept, tile, s)
            with each_tile(rows, keys) as tile, ir.loop("strip", rows.strips) as s:
                with ir.stage("second_step"):
                    _multiply(products, sums, _KeptStep(kept, tile, s), tile, s)
                with ir.when(tile.is_last), ir.stage("finish"):
                    _finish(products, sums, status, s)

    return ir.kernel(spec.op, body)


class _StoredProducts(IntegerProducts):
    def __init__(self, rows: Rows) -> None:
        args = rows.context.args
        self.stored = Zeros(*(x.astype("int32") for x in (args.q_zero, args.k_zero, args.v_zero)))
        super().__init__(rows, self.stored, sums_weights=True)

    def query_levels(self, s: Expr, i: Expr) -> Levels:
        return _levels(self.context.q, self.rows.offset(self.context.q, s, i), self.stored.q)

    def key_levels(self, tile: Tile, j: Expr) -> Levels:
        return _levels(self.context.k, tile.offset(self.context.k, j), self.stored.k)

    def value_levels(self, tile: Tile, j: Expr) -> Levels:
        return _levels(self.context.v, tile.offset(self.context.v, j), self.stored.v)


def _levels(operand: Operand, start: Expr, zero: Expr) -> Levels:
    start = let("start", start)
    return lambda d: operand.data[start + d].astype("int32") - zero


class _Kept:
    """Each thread keeps the steps of its task in shared memory. These sizes count float32s."""

    def __init__(self, blocks: RowBlocks, tiling: Tiling) -> None:
        self.context = blocks.context
        self.tiling = tiling
        self.per_step = _HEADER + (1 + tiling.key_tile) * tiling.strip
        self.per_tile = let("per_tile", ir.quotient(blocks.size, tiling.strip) * self.per_step)
        tiles = ir.quotient(self.context.args.keys, tiling.key_tile) + 1
        self.per_thread = let("per_thread", tiles * self.per_tile)


class _KeptStep:
    """A kept step holds which keys it took, their weights, and the `row_max` they refer to."""

    def __init__(self, kept: _Kept, tile: Tile, s: Expr) -> None:
        tiling = kept.tiling
        shared = kept.context.args.shared
        start = ir.worker() * kept.per_thread + tile.number * kept.per_tile + s * kept.per_step
        start = let("kept", start * 4)
        header = ir.view("header", shared, start, (2,), "int32")
        self.slot = header[ir.index(0)]
        self.keys = header[ir.index(1)]
        self.row_max = ir.view("maxima", shared, start + _HEADER * 4, (tiling.strip,), "float32")
        start = start + (_HEADER + tiling.strip) * 4
        self._weights = ir.view(
            "weights", shared, start, (tiling.key_tile, tiling.strip), "float32"
        )

    def weight(self, i: Expr, j: Expr) -> Expr:
        return self._weights[j, i]


def _weigh(
    products: _StoredProducts, sums: Accumulator, memory: _Kept, tile: Tile, s: Expr
) -> None:
    with ir.when(tile.is_first), ir.stage("begin"):
        products.load_queries(s)
        sums.clear(s)
    with ir.stage("step"):
        step = Step(products, s, tile)
        kept = _KeptStep(memory, tile, s)
        assign(kept.keys, 0)
        with ir.when(step.is_visible):
            with tile.loaded.first_time():
                products.load_keys(tile)
            with ir.stage("visible"):
                OnlineSoftmax(step, sums, kept.weight)
            assign(kept.slot, step.slot.astype("int32"))
            assign(kept.keys, step.padded.astype("int32"))
            with ir.row(step.strip) as i:
                assign(kept.row_max[i], sums.row_max[s, i])


def _multiply(
    products: _StoredProducts, sums: Accumulator, kept: _KeptStep, tile: Tile, s: Expr
) -> None:
    args = products.context.args
    strip = products.rows.strip
    multiple = products.tiling.key_multiple
    slot, keys = (ir.round_up(x.astype("int64"), multiple) for x in (kept.slot, kept.keys))
    products.rows.announce(s)
    with ir.when(keys > 0):
        with tile.loaded.first_time():
            products.load_values(tile)
        factor = ir.allocate("factor", (strip,), "float32", "local")
        with ir.row(strip) as i:
            share = sums.state(s, i).normalizer(softmax.weight(kept.row_max[i], sums.row_max[s, i]))
            levels = share / args.p_scale.astype("float32")
            assign(factor[i], tirx.min(levels, tirx.max_value("float32")))
        # No probability is negative, so its zero point only lowers the ceiling.
        ceiling = let("ceiling", (255 - args.p_zero).astype("float32"))
        with ir.stage("weighting"):
            pv = products.rounded_pv(
                lambda i, j: tirx.min(kept.weight(i, j) * factor[i], ceiling), slot, keys
            )
            with block("merge", strip, sums.width) as (i, d):
                weighted = sums.weighted[s, i, d]
                assign(weighted, weighted + pv[i, d].astype("float64"))


def _finish(products: _StoredProducts, sums: Accumulator, status: Status, s: Expr) -> None:
    rows = products.rows
    context = products.context
    args = products.context.args
    if context.mask:  # A mask's NaN is refused, since uint8 has none to pass on.
        with ir.each("row", rows.strip) as i:
            status.refuse(is_nan(sums.row_sum[s, i]))
    offsets = rows.offsets(context.out, s)
    with block("store", rows.strip, context.out.width) as (i, d):
        total = sums.weighted[s, i, d]
        if products.in_bytes:
            weights_sum = sums.weighted[s, i, context.out.width]
            total = total - weights_sum * products.zeros.v.astype("float64")
        assign(context.out.data[offsets[i] + d], output_level(args, total).astype("uint8"))


def output_level(args: ir.Arguments, total: Expr) -> Expr:
    """Returns the output's level for p.v, which is given in levels and as float64."""
    low, high = ((x - args.out_zero).astype("float64") for x in (0, 255))
    level = tirx.min(tirx.max(total * args.out_factor, low), high)
    return nearest_even(level).astype("int32") + args.out_zero.astype("int32")
