"""The CPU schedules of the backward kernel, and of the two that share its decisions.

Three products have the forward's form, with query rows along the vector. dk and dv sum over those
rows, so there the head lies along it.
"""

from __future__ import annotations

from tvm import s_tir

from tvm_attn.kernels.backward import backward
from tvm_attn.kernels.call import Tiling
from tvm_attn.kernels.linear import linear
from tvm_attn.kernels.recompute import probabilities
from tvm_attn.schedules.x86 import microkernels
from tvm_attn.schedules.x86.primitives import (
    largest_divisor,
    lay_out,
    loops,
    rows_innermost,
    spread_tasks_and_rows,
    vector_lanes,
    vectorize,
)
from tvm_attn.schedules.x86.products import schedule_logits, schedule_product
from tvm_attn.schedules.x86.space import BackwardDecisions
from tvm_attn.spec import KernelSpec


def schedule_backward(spec: KernelSpec, decisions: BackwardDecisions) -> s_tir.Schedule:
    if spec.op == "linear":
        return _schedule_linear(spec, decisions)
    lanes, group = vector_lanes(spec), decisions.key_rows
    strip = decisions.vectors * lanes
    tiling = Tiling(
        strip=strip,
        strips=max(decisions.query_tile // strip, 1),
        key_tile=decisions.key_tile,
        key_group=group,
        key_multiple=group,  # every key of a group adds to dk and dv, so each needs a weight
        prefetch=bool(decisions.prefetch),
    )
    sch = s_tir.Schedule((probabilities if spec.op == "probabilities" else backward)(spec, tiling))
    spread_tasks_and_rows(sch, lanes)
    schedule_logits(sch, spec, decisions, None)
    vectorize(sch, loops(sch, "load_k")[-1], lanes)
    if spec.op == "probabilities":
        return sch

    vectorize(sch, loops(sch, "load_v")[-1], lanes)
    for name in ("load_dout", "add_dq"):
        lay_out(sch, name, lambda s, i, d: (s, d, i))
    for name in ("ds", *["drop"] * spec.dropout):
        lay_out(sch, name, lambda i, j: (j, i))
    if spec.dropout:
        microkernels.vectorize(sch, loops(sch, "drop")[-1], lanes)
    microkernels.transpose(sch, loops(sch, "load_dout")[-2], lanes)
    microkernels.transpose(sch, rows_innermost(sch, "store")[0], lanes)
    vectorize(sch, rows_innermost(sch, "clear_dq")[-1], lanes)

    unroll = decisions.qk_unroll
    schedule_product(sch, "dp", "ds", group, lanes, largest_divisor(spec.value_dim, unroll))
    for name in ("dv", "dk"):
        schedule_product(sch, name, f"add_{name}", group, lanes, largest_divisor(strip, unroll))
    unroll = largest_divisor(group, decisions.pv_unroll)
    schedule_product(sch, "dq", "add_dq", decisions.value_rows, lanes, unroll)
    return sch


def _schedule_linear(spec: KernelSpec, decisions: BackwardDecisions) -> s_tir.Schedule:
    lanes, group, unroll = vector_lanes(spec), decisions.key_rows, decisions.qk_unroll
    tiling = Tiling(decisions.vectors * lanes, 1, 1, key_group=group, key_multiple=unroll)
    sch = s_tir.Schedule(linear(spec, tiling))
    spread_tasks_and_rows(sch, lanes)
    for name in ("turn_x", "turn_w"):
        microkernels.transpose(sch, loops(sch, name)[-2], lanes)
    schedule_product(sch, "product", "add", group, lanes, unroll)
    return sch
