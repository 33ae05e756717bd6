"""The CPU schedules of the backward kernel, and of the two that share its decisions.

Three products have the forward's form, with query rows along the vector. dk and dv sum over those
rows, so there the head lies along it.
"""

from __future__ import annotations

import math

from tvm import s_tir

from tvm_attn.kernels.backward.gradients import backward
from tvm_attn.kernels.backward.probabilities import probabilities
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.model.linear import linear
from tvm_attn.schedules.x86 import microkernels
from tvm_attn.schedules.x86.dots import dot_for
from tvm_attn.schedules.x86.prefetch import prefetcher
from tvm_attn.schedules.x86.primitives import (
    largest_divisor,
    lay_out,
    loops,
    rows_innermost,
    spread_tasks_and_rows,
    vector_lanes,
    vectorize,
)
from tvm_attn.schedules.x86.products import arrange_across_keys, schedule_logits, schedule_product
from tvm_attn.schedules.x86.space import BackwardDecisions
from tvm_attn.spec import KernelSpec


def schedule_backward(spec: KernelSpec, decisions: BackwardDecisions) -> s_tir.Schedule:
    if spec.op == "linear":
        return _schedule_linear(spec, decisions)
    lanes = vector_lanes(spec)
    group = decisions.key_rows
    dot = dot_for(spec) if spec.op != "probabilities" else None
    strip = decisions.vectors * lanes
    depth = dot.depth if dot else 1
    depths = dot.depths if dot else 1
    tiling = Tiling(
        strip=strip,
        strips=max(decisions.query_tile // strip, 1),
        key_tile=decisions.key_tile,
        key_group=group,
        # Every key of a group adds to dk and dv, so each needs a weight.
        key_multiple=math.lcm(group, depth * depths),
        value_multiple=decisions.value_rows if dot else 1,  # `tensorize` takes only whole tiles.
        depth=depth,
        depths=depths,
        weighs_early=depths > 1,
        prefetch=prefetcher(decisions.prefetch),
    )
    kernel = probabilities if spec.op == "probabilities" else backward
    sch = s_tir.Schedule(kernel(spec, tiling))
    spread_tasks_and_rows(sch, lanes)
    schedule_logits(sch, spec, decisions, dot)
    vectorize(sch, loops(sch, "load_k")[-1], lanes)
    if spec.op == "probabilities":
        return sch

    vectorize(sch, loops(sch, "load_v")[-1], lanes)
    lay_out(sch, "load_dout", lambda s, i, d: (s, d // depth, i, d % depth))
    lay_out(sch, "add_dq", lambda s, i, d: (s, d, i))
    lay_out(sch, "ds", lambda i, j: (j, i))
    if spec.dropout:
        lay_out(sch, "drop", lambda i, j: (j, i))
        microkernels.vectorize(sch, loops(sch, "drop")[-1], lanes)
    microkernels.transpose(sch, loops(sch, "load_dout")[-2], lanes, depth)
    microkernels.transpose(sch, rows_innermost(sch, "store")[0], lanes)
    vectorize(sch, rows_innermost(sch, "clear_dq")[-1], lanes)
    if dot:
        arrange_across_keys(sch, "load_across", dot)
        _pair_terms(sch, lanes, depth)

    for name, epilogue, stage, terms in (
        ("dp", "ds", "gradients", spec.value_dim),
        ("dv", "add_dv", "dv_part", strip),
        ("dk", "add_dk", "dk_part", strip),
    ):
        unroll = largest_divisor(-(-terms // depth), decisions.qk_unroll)
        schedule_product(sch, name, epilogue, group, lanes, unroll, dot, stage)
    unroll = largest_divisor(tiling.key_multiple // depth, decisions.pv_unroll)
    schedule_product(sch, "dq", "add_dq", decisions.value_rows, lanes, unroll, dot)
    return sch


def _pair_terms(sch: s_tir.Schedule, lanes: int, depth: int) -> None:
    """The terms that a dot sums lie side by side: keys for dq, and rows for dk and dv."""
    lay_out(sch, "round", lambda i, j: (j // depth, i, j % depth))
    summed = [rows_innermost(sch, "round")[0]]
    for name in ("dk", "dv"):
        lay_out(sch, f"narrow_{name}", lambda s, i, d: (s, i // depth, d, i % depth))
        summed.append(loops(sch, f"narrow_{name}")[-2])
        lay_out(sch, f"round_{name}", lambda i, j: (j, i))
        vectorize(sch, rows_innermost(sch, f"round_{name}")[-1], lanes * depth)
    for loop in summed:
        microkernels.pack(sch, sch.split(loop, [None, depth])[1], lanes)


def _schedule_linear(spec: KernelSpec, decisions: BackwardDecisions) -> s_tir.Schedule:
    lanes = vector_lanes(spec)
    group = decisions.key_rows
    unroll = decisions.qk_unroll
    strip = decisions.vectors * lanes
    tiling = Tiling(strip=strip, strips=1, key_tile=1, key_group=group, key_multiple=unroll)
    sch = s_tir.Schedule(linear(spec, tiling))
    spread_tasks_and_rows(sch, lanes)
    for name in ("turn_x", "turn_w"):
        microkernels.transpose(sch, loops(sch, name)[-2], lanes)
    schedule_product(sch, "product", "add", group, lanes, unroll)
    return sch
