"""The backward pass has two walks, so that no block adds to another's gradients.

In the first, a block owns some rows and their dq, and walks the keys. In the second it owns some
keys and their dk and dv, and walks the queries, whose records the first has left for it.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.schedules.cuda.kernels.backward.over_keys import OverKeys
from tvm_attn.schedules.cuda.kernels.backward.over_queries import OverQueries
from tvm_attn.schedules.cuda.kernels.backward.walks import Walks
from tvm_attn.schedules.cuda.kernels.tiles import open_context
from tvm_attn.schedules.cuda.space.backward import backward_walks
from tvm_attn.schedules.cuda.space.tiled import TileDecisions
from tvm_attn.spec import KernelSpec


def backward(spec: KernelSpec, decisions: TileDecisions) -> tirx.PrimFunc:
    first, *others = backward_walks(spec, decisions)

    def body(args: ir.Arguments) -> None:
        walks = Walks(open_context(spec, args), query_tile=others[0].tile)
        both = OverKeys(walks, first), OverQueries(walks, others)
        walks.context.status.need_shared(walks.bytes)
        for walk in both:
            walk.launch()

    return ir.kernel(spec.op, body)
