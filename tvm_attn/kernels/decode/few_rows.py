"""The few-row loop: attention for rows that are too few to fill a vector.

K and V are read where they lie, since a copy would cost as much as the products. Only float8 is
copied, to float16, which a load widens at no cost.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.key_table import KeyTable
from tvm_attn.kernels.common.softmax import Accumulator
from tvm_attn.kernels.decode.operands import HeadTile, Strips, Walk
from tvm_attn.kernels.decode.partials import Partials
from tvm_attn.kernels.decode.plan import FewRowTiling, PlannedTask
from tvm_attn.kernels.decode.step import FewRowProducts, FewRowStep
from tvm_attn.kernels.tir import ir


def attend_few_rows(
    task: PlannedTask, tiling: FewRowTiling, products: FewRowProducts, partials: Partials
) -> None:
    context = task.context
    sequence = task.sequence
    strips = Strips(task, tiling)
    accumulator = Accumulator(strips.shape, products.value_places, context.real)
    with ir.loop("strip", strips.count) as s:
        accumulator.clear(s)
        with ir.loop("row", strips.height[s]) as i:
            token = sequence.first_query + strips.query[s, i]
            products.load_query(s, i, context.q.offset(sequence.batch, strips.head[s, i], token))

    _, last_query = context.head_and_query(task.kv_head, task.first_row + task.rows - 1)
    stop = ir.opaque("stop", tirx.min(task.keys.stop, sequence.band.stop(last_query)))
    table = KeyTable(task, tiling.key_tile, products.spare_keys, stop, tiling.strips)
    walk = Walk(task, table)
    with ir.loop("tile", walk.tiles) as t:
        here, after = walk.visit(t), walk.visit(t + 1)
        table.advance(t, here.origin, after.origin)
        walk.prepare_prefetches(after)
        with ir.when(t.equal(0)):
            _prefetch_first_tile(task, table, products)
        with ir.loop("kv_head", walk.heads) as h, ir.stage("tile"):
            tile = HeadTile(walk, here, after, h)
            for tensor in context.k, context.v:
                table.touch_scales(tensor, tile.next_head, tile.next_half, products.prefetch)
            with ir.loop("strip", strips.of_a_head) as n, ir.stage("step"):
                FewRowStep(strips, here.first_head + h, n, tile, products, accumulator).run()

    with ir.loop("strip", strips.count) as s, ir.loop("row", strips.height[s]) as i:
        weighted = products.in_order(accumulator.weighted, s, i)
        partials.store(
            task,
            task.kv_head + ir.quotient(s, strips.of_a_head),
            strips.first_row[s] + i,
            accumulator.state(s, i),
            lambda d: weighted[d],
        )


def _prefetch_first_tile(task: PlannedTask, table: KeyTable, products: FewRowProducts) -> None:
    """Prefetch the first tile in the order of memory, since no earlier step can do that."""
    for tensor in task.context.k, task.context.v:
        heads = tirx.Select(tensor.is_token_major, task.kv_heads, ir.index(1))
        with ir.loop("key", table.key_tile) as j, ir.loop("kv_head", heads) as h:
            products.prefetch_row(tensor, table.offset(tensor, task.kv_head + h, j))
