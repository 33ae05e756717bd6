"""The few-row loop: attention for rows that are too few to fill a vector.

K and V are read where they lie, since a copy would cost as much as the products. A task may take
several KV heads. It then visits all of them for each tile, and so reads a page in one go.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.key_table import KeyTable
from tvm_attn.kernels.common.softmax import Accumulator
from tvm_attn.kernels.decode.operands import HeadTile, Strips
from tvm_attn.kernels.decode.partials import Partials
from tvm_attn.kernels.decode.plan import FewRowTiling, PlannedTask
from tvm_attn.kernels.decode.step import FewRowProducts, FewRowStep
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let

_SCALES_IN_A_LINE = 16


def attend_few_rows(
    task: PlannedTask, tiling: FewRowTiling, products: FewRowProducts, partials: Partials
) -> None:
    context, sequence, size = task.context, task.sequence, tiling.key_tile
    strips = Strips(task, tiling)
    accumulator = Accumulator(strips.shape, products.value_places, context.real)
    with ir.loop("strip", strips.count) as s:
        accumulator.clear(s)
        with ir.loop("row", strips.height[s]) as i:
            token = sequence.first_query + strips.query[s, i]
            products.load_query(s, i, context.q.offset(sequence.batch, strips.head[s, i], token))

    start = task.keys.start
    _, last_query = context.head_and_query(task.kv_head, task.first_row + task.rows - 1)
    stop = ir.opaque("stop", tirx.min(task.keys.stop, sequence.band.stop(last_query)))
    table = KeyTable(task, size, products.spare_keys, stop)
    with ir.when(start < stop), ir.loop("tile", ir.ceil_div(stop - start, size)) as t:
        origin = let("origin", start + t * size)
        table.advance(t, origin)
        with ir.when(t.equal(0)):
            _prefetch_first_tile(task, table, products)
        with ir.loop("kv_head", task.kv_heads) as h, ir.stage("tile"):
            tile = HeadTile(task, table, t, origin, h)
            _prefetch_scales(tile, table.half(t + 1), products)
            with ir.loop("strip", strips.of_a_head) as n, ir.stage("step"):
                FewRowStep(strips, h, n, tile, products, accumulator).run()

    with ir.loop("strip", strips.count) as s, ir.loop("row", strips.height[s]) as i:
        partials.store(
            task,
            task.kv_head + ir.quotient(s, strips.of_a_head),
            strips.first_row[s] + i,
            accumulator.state(s, i),
            lambda d: accumulator.weighted[s, i, products.place_of(d)],
        )


def _prefetch_first_tile(task: PlannedTask, table: KeyTable, products: FewRowProducts) -> None:
    """Fetch the rows that no step comes before, in the order of memory."""
    for tensor in task.context.k, task.context.v:
        heads = tirx.Select(tensor.is_token_major, task.kv_heads, ir.index(1))
        with ir.loop("key", table.key_tile) as j, ir.loop("kv_head", heads) as h:
            products.prefetch_row(tensor, table.offset(tensor, task.kv_head + h, j))


def _prefetch_scales(tile: HeadTile, half: Expr, products: FewRowProducts) -> None:
    """Fetch this head's scales in the tile whose entries start at `half`."""
    table, context = tile.table, tile.task.context
    for scales in filter(None, (context.k.scales, context.v.scales)):
        for j in (*range(0, table.key_tile, _SCALES_IN_A_LINE), table.key_tile - 1):
            products.prefetch_row(scales, table.offset(scales, tile.kv_head, half + j))
