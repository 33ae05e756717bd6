"""The last launch of split-KV, which merges each row's splits in the order of their keys."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common import tokens
from tvm_attn.kernels.common.merge import Merged
from tvm_attn.kernels.decode.partials import finish_row
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.schedules.cuda import chain
from tvm_attn.schedules.cuda.kernels.fragments import exp
from tvm_attn.schedules.cuda.kernels.split_kv.partials import Partials
from tvm_attn.schedules.cuda.threads import (
    LANE,
    WARP,
    across_lanes,
    forget_thread,
    from_lane,
    registers,
    unrolled,
    wide,
)
from tvm_attn.spec import KernelSpec

_MOST_MERGING_THREADS = 512


def merging_threads(spec: KernelSpec) -> int:
    return min(_padded(spec.value_dim), _MOST_MERGING_THREADS)


def merge_row(partials: Partials, sequence: tokens.Sequence, number: Expr) -> None:
    """Merges the splits of one of a sequence's rows, and finishes it.

    A warp loads 32 splits at once. Each lane weighs one of them, and sums a column of all.
    """
    forget_thread()
    context = partials.context
    data = partials.data
    width = context.v.width
    kv_head, row = ir.divide(number, sequence.rows)
    first = partials.start(sequence, kv_head, row, 0)
    parts = partials.rule.splits(sequence).count()
    place = context.head_and_query(kv_head, row)
    merged = Merged(context.real, width, width)
    state = ir.allocate("state", (2,), context.real)
    row_max, row_sum, total = (ir.variable(x, context.real) for x in ("most", "sum", "total"))
    values = registers("values", context.real, WARP)
    lowest = tirx.min_value(context.real)
    zero = like(lowest, 0)
    with chain.unless_refused(context):
        with ir.row(_padded(width)) as d:
            assign(row_max, lowest)
            assign(row_sum, 0)
            assign(total, 0)
            with ir.loop("parts", ir.ceil_div(parts, WARP)) as n:
                start = let("start", first + n * WARP * partials.row_size)
                left = let("left", tirx.min(parts - n * WARP, ir.index(WARP)).astype("int32"))

                def read(p: Expr, column: Expr, absent: Expr = zero) -> Expr:
                    element = data[start + column + wide(p * partials.row_size)]
                    return tirx.if_then_else(p < left, element, absent)

                own_max = let("own_max", read(LANE, width, lowest))
                own_sum = let("own_sum", read(LANE, width + 1))
                column = let("column", tirx.min(d, ir.index(width - 1)))
                with unrolled(WARP) as p:
                    assign(values[p], read(p, column))
                new_max = across_lanes(tirx.max(own_max, row_max), WARP, tirx.max)
                factor, share = exp(row_max - new_max), exp(own_max - new_max)
                assign(row_max, new_max)
                assign(row_sum, row_sum * factor + across_lanes(own_sum * share, WARP))
                assign(total, total * factor)
                with unrolled(WARP) as p:
                    assign(total, total + values[p] * from_lane(share, p))
            with ir.when(d < width):
                assign(merged.weighted[d], total)
            with ir.when(d.equal(0)):
                assign(state[0], row_max)
                assign(state[1], row_sum)
        assign(merged.state.row_max, state[0])
        assign(merged.state.row_sum, state[1])
        finish_row(context, merged, sequence, *place)


def _padded(width: int) -> int:
    return -(-width // WARP) * WARP
