"""The CPU schedules of a model's fused kernels."""

from __future__ import annotations

from tvm import s_tir

from tvm_attn.kernels.model.nodes import TERM_MULTIPLE, Group
from tvm_attn.kernels.model.product import RegisterTile, product
from tvm_attn.kernels.model.rows import rows
from tvm_attn.schedules.x86 import microkernels
from tvm_attn.schedules.x86.dots import dot_for
from tvm_attn.schedules.x86.primitives import (
    largest_divisor,
    loops,
    spread_tasks_and_rows,
    vector_lanes,
)
from tvm_attn.schedules.x86.products import schedule_product
from tvm_attn.schedules.x86.routines import Routine
from tvm_attn.schedules.x86.space import Decisions, ForwardDecisions, RowDecisions
from tvm_attn.spec import KernelSpec
from tvm_attn.tiers import TIERS

_SHARED_PANEL = 48  # On every tier, these columns are whole strips of three vectors.
_OPERAND_REGISTERS = 4  # A product needs them beside its sums.


def register_tile(spec: KernelSpec, decisions: Decisions, is_shared: bool) -> RegisterTile:
    """Returns the register tile that q.k has in the tuned kernel, if the packed weights allow it.

    They are `is_shared` if the kernels of other tiers read them too.
    """
    assert isinstance(decisions, ForwardDecisions)
    lanes = vector_lanes(spec)
    strip = decisions.vectors * lanes
    rows = decisions.key_rows
    panel = _SHARED_PANEL if is_shared else strip
    if panel % strip:
        strip = 3 * lanes
        rows = (TIERS[spec.target].vector_registers - _OPERAND_REGISTERS) // 3
    if dot := dot_for(spec):
        return RegisterTile(strip, rows, panel, dot.depth, (dot.shared, dot.own))
    return RegisterTile(strip, rows, panel)


def schedule_group(
    group: Group, spec: KernelSpec, decisions: Decisions, is_shared: bool
) -> Routine:
    """`spec` is the library's kernel whose decisions this one takes."""
    lanes = vector_lanes(spec)
    if isinstance(decisions, RowDecisions):
        sch = s_tir.Schedule(rows(group, decisions.task_elements))
        spread_tasks_and_rows(sch, lanes * decisions.vectors)
        return Routine(sch)
    assert isinstance(decisions, ForwardDecisions)
    tile = register_tile(spec, decisions, is_shared)
    sch = s_tir.Schedule(product(group, tile))
    spread_tasks_and_rows(sch, lanes)
    if dot := dot_for(spec):
        microkernels.pack(sch, loops(sch, "pack")[-2], lanes)
    unroll = largest_divisor(TERM_MULTIPLE // tile.depth, decisions.qk_unroll)
    for name, height in (("rows", tile.group), ("one_row", 1)):
        schedule_product(sch, name, f"add_{name}", height, lanes, unroll, dot)
    return Routine(sch, shrinks_sums=True)
