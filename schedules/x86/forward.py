"""The CPU schedule of the tiled walk, in floats and in 8 bits.

Query rows lie along the vector. Keys and values are then broadcast one element at a time, so any
head size fills the lanes, and the softmax has no horizontal step.
"""

from __future__ import annotations

from tvm import s_tir, tirx

from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.schedules.x86 import microkernels
from tvm_attn.schedules.x86.dots import dot_for
from tvm_attn.schedules.x86.narrow import narrow_vectors
from tvm_attn.schedules.x86.prefetch import prefetcher
from tvm_attn.schedules.x86.primitives import (
    allow_in_place,
    lay_out,
    loops,
    rows_innermost,
    spread_tasks_and_rows,
    vector_lanes,
    vectorize,
)
from tvm_attn.schedules.x86.products import arrange_across_keys, schedule_logits, schedule_product
from tvm_attn.schedules.x86.space import ForwardDecisions
from tvm_attn.spec import INTEGER_FAMILIES, KernelSpec


def tiling_for(spec: KernelSpec, decisions: ForwardDecisions) -> Tiling:
    lanes = vector_lanes(spec)
    strip = decisions.vectors * lanes
    dot = dot_for(spec)
    depth = dot.depth if dot else 1
    depths = dot.depths if dot else 1
    return Tiling(
        strip=strip,
        strips=max(decisions.query_tile // strip, 1),
        key_tile=decisions.key_tile,
        key_group=decisions.key_rows,
        key_multiple=max(decisions.pv_unroll, depth * depths),
        value_multiple=decisions.value_rows if dot else 1,  # `tensorize` takes whole tiles
        head_multiple=lanes * depth,
        depth=depth,
        depths=depths,
        narrow_strip=narrow_vectors(decisions.vectors) * lanes,
        # Only AMX has a unit of its own for the products. On Zen 3 this gains nothing.
        weighs_early=depths > 1,
        prefetch=prefetcher(decisions.prefetch),
    )


def schedule_tiled(
    function: tirx.PrimFunc, spec: KernelSpec, decisions: ForwardDecisions
) -> s_tir.Schedule:
    sch = s_tir.Schedule(function)
    tiling = tiling_for(spec, decisions)
    depth = tiling.depth
    lanes = vector_lanes(spec)
    dot = dot_for(spec)
    spread_tasks_and_rows(sch, lanes)
    schedule_logits(sch, spec, decisions, dot)

    is_integer = spec.family in INTEGER_FAMILIES or spec.has_integer_cache
    if not is_integer:
        vectorize(sch, loops(sch, "load_k")[-1], lanes)
    if dot:
        arrange_across_keys(sch, "load_v", dot)
        lay_out(sch, "round", lambda i, j: (j // depth, i, j % depth))
        microkernels.pack(sch, sch.split(rows_innermost(sch, "round")[0], [None, depth])[1], lanes)
    else:
        vectorize(sch, loops(sch, "load_v")[-1], lanes)

    # The sum takes each weight while it is still in a register.
    if spec.family != "quantized":  # whose weights go to memory that it lays out itself
        lay_out(sch, "exp", lambda i, j: (j, i))
    keys, _ = rows_innermost(sch, "exp")
    sch.reverse_compute_at(sch.get_sblock("sum"), keys)
    rows_innermost(sch, "max")
    for name in ("max", "exp", "sum"):
        vectorize(sch, loops(sch, name)[-1], lanes)
    for name in ("max", "sum"):
        sch.decompose_reduction(sch.get_sblock(name), loops(sch, name)[0])

    lay_out(sch, "merge", lambda s, i, d: (s, d, i))
    unroll = tiling.key_multiple // depth
    schedule_product(sch, "pv", "merge", decisions.value_rows, lanes, unroll, dot)
    vectorize(sch, rows_innermost(sch, "clear_weighted")[-1], lanes)
    for name in ("clear_state", "absorb"):
        allow_in_place(sch, name)
        vectorize(sch, loops(sch, name)[0], lanes)
    microkernels.transpose(sch, rows_innermost(sch, "store")[0], lanes)
    return sch
