"""Attention for few queries: partitions of the keys run as separate tasks, and are then merged.

A task's rows all read K and V where they lie, once. While one product runs, the operand of the next
one is fetched at an even pace.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx

from tvm_attn.kernels.common.merge import Merged
from tvm_attn.kernels.common.splits import Partitions, SplitCall, SplitTiling
from tvm_attn.kernels.common.visibility import Band
from tvm_attn.kernels.decode.few_rows import Step
from tvm_attn.kernels.decode.grouped import attend_grouped
from tvm_attn.kernels.decode.streams import KeyPlaces, TaskRows
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Expr, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.spec import KernelSpec


def split(spec: KernelSpec, tiling: Any) -> tirx.PrimFunc:
    """`tiling` is a `SplitTiling` or a `GroupedTiling`."""
    attend = _attend if isinstance(tiling, SplitTiling) else attend_grouped

    def body(args: Arguments) -> None:
        call = SplitCall(spec, tiling, args)
        partitions = Partitions(call)
        for count, work in ((partitions.count, attend), (args.batch, _merge)):
            with ir.tasks(call.status.if_clear(count * args.kv_heads * call.row_blocks)) as task:
                head = let("head", ir.quotient(task, call.row_blocks))
                first = let("first_row", ir.remainder(task, call.row_blocks) * tiling.task_rows)
                rows = let("count", tirx.min(call.rows - first, ir.index(tiling.task_rows)))
                n = let("n", ir.quotient(head, args.kv_heads))
                work(partitions, n, let("kv_head", head - n * args.kv_heads), first, rows)

    return ir.kernel(spec.op, body)


def _attend(
    partitions: Partitions, partition: Expr, kv_head: Expr, first: Expr, count: Expr
) -> None:
    call, size = partitions.call, partitions.call.tiling.key_tile
    b = partitions.sequence_of(partition)
    band = call.keys.band(b)
    rows = TaskRows(call, b, kv_head, first, count)
    edge, end = partitions.keys_of(partition, b, band)
    start = ir.opaque("start", tirx.max(edge, band.start(rows.query[0])))
    stop = ir.opaque("stop", tirx.min(end, band.stop(rows.query[count - 1])))
    places = KeyPlaces(call, b, kv_head, band, stop)
    # Each tile is located a turn before it is used, so that it can be prefetched.
    with ir.when(start < stop), ir.loop("tile", ir.ceil_div(stop - start, size) + 1) as t:
        places.locate(t, start + t * size)
        with ir.when(t > 0):
            tile = places.tile(t - 1, start + (t - 1) * size, rows.strips)
            with ir.loop("strip", rows.strips) as s, ir.stage("step"):
                Step(rows, s, tile, band).run()
    with ir.loop("row", count) as i:
        result = partitions.result(partition, kv_head, first + i)
        place_of = call.tiling.value.place_of
        partitions.store(result, rows.state(i), lambda d: rows.weighted[i, place_of(d)])


def _merge(partitions: Partitions, b: Expr, kv_head: Expr, first: Expr, count: Expr) -> None:
    call, results = partitions.call, partitions.results
    width, band = call.v.width, call.keys.band(b)
    parts = let("parts", call.count_partitions(band))
    with ir.loop("row", count) as i:
        head, query = call.head_and_query(kv_head, first + i)
        merged = Merged(call.real, width, width)
        with ir.loop("part", parts) as p:
            result = partitions.result(partitions.first(b) + p, kv_head, first + i)
            with merged.adding(results[result + width], results[result + width + 1]) as add:
                with ir.row(width) as d:
                    add(d, results[result + d])
        finish_row(call, merged, band, b, head, query)


def finish_row(
    call: SplitCall, merged: Merged, band: Band, b: Expr, head: Expr, query: Expr
) -> None:
    """Add any earlier result and sink to the merged partitions, and store the row."""
    args, real = call.args, call.real
    with ir.when(tirx.Not(call.keys.is_idle(query, band))):
        if call.is_cached:
            earlier, lse = (Operand(args, name, [real]) for name in ("earlier", "earlier_lse"))
            peak, at = Operand(args, "earlier_peak", [real]), lse.offset(b, head, query)
            row = earlier.offset(b, head, query)
            with ir.when(peak.given):
                merged.add_parts(earlier, row, peak.data[at], lse.data[at])
            with ir.when(tirx.all(earlier.given, tirx.Not(peak.given))):
                merged.add_result(earlier, row, lse.data[at])
        with ir.when(call.sinks.given):
            merged.add_sink(call.sinks.read(head, dtype=real))
    with ir.when(call.lse.given):
        merged.state.store_lse(args, call.lse.offset(b, head, query))
    scale = args.out_scale.astype(real) if call.is_cached else None
    merged.store(call.out, call.out.offset(b, head, query), scale)
