"""The CPU schedules of a model's fused kernels."""

from __future__ import annotations

from tvm import s_tir

from tvm_attn.kernels.model.nodes import Group
from tvm_attn.kernels.model.product import RegisterTile, product
from tvm_attn.kernels.model.rows import rows
from tvm_attn.schedules.x86.primitives import spread_tasks_and_rows, vector_lanes
from tvm_attn.schedules.x86.products import schedule_product
from tvm_attn.schedules.x86.routines import Routine
from tvm_attn.schedules.x86.space import Decisions, ForwardDecisions, RowDecisions
from tvm_attn.spec import KernelSpec


def register_tile(spec: KernelSpec, decisions: Decisions) -> RegisterTile:
    """Returns the register tile that q.k has in the tuned kernel."""
    assert isinstance(decisions, ForwardDecisions)
    return RegisterTile(decisions.vectors * vector_lanes(spec), decisions.key_rows)


def schedule_group(group: Group, spec: KernelSpec, decisions: Decisions) -> Routine:
    """`spec` is the library's kernel whose decisions this one takes."""
    lanes = vector_lanes(spec)
    if isinstance(decisions, RowDecisions):
        sch = s_tir.Schedule(rows(group, decisions.task_elements))
        spread_tasks_and_rows(sch, lanes * decisions.vectors)
        return Routine(sch)
    assert isinstance(decisions, ForwardDecisions)
    tile = register_tile(spec, decisions)
    sch = s_tir.Schedule(product(group, tile))
    spread_tasks_and_rows(sch, lanes)
    for name, height in (("rows", tile.group), ("one_row", 1)):
        schedule_product(sch, name, f"add_{name}", height, lanes, decisions.qk_unroll)
    return Routine(sch, shrinks_sums=True)
