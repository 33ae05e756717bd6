"""The CPU schedule of the split kernel.

Few rows cannot fill a vector, so the head lies along it. K and V are then widened in registers,
straight from memory, and each q.k ends in a horizontal sum.
"""

from __future__ import annotations

from tvm import s_tir

from tvm_attn.kernels.common.splits import Columns, SplitTiling
from tvm_attn.kernels.decode.split_kv import split
from tvm_attn.schedules.x86 import microkernels
from tvm_attn.schedules.x86.primitives import (
    loops,
    spread_tasks_and_rows,
    vector_lanes,
)
from tvm_attn.schedules.x86.space import CACHE_LEVELS, DecodeDecisions
from tvm_attn.spec import TIERS, KernelSpec

_TASK_ROWS = 64
_MOST_KEYS = 8  # in a register tile: each takes an address register


def head_lanes(spec: KernelSpec, width: int) -> int:
    """The widest vector that fits in a head."""
    return min(vector_lanes(spec), 1 << width.bit_length() - 1)


def _columns(spec: KernelSpec, width: int, vectors: int, most_vectors: int) -> Columns:
    """With `vectors` in a pass if they fill the row, and else with the least waste."""
    lanes = head_lanes(spec, width)
    counts = range(1, most_vectors + 1) if width % (lanes * vectors) else [vectors]
    choices = (Columns(width, lanes, count) for count in counts)
    return min(choices, key=lambda one: one.passes * (one.vectors + 1))


def schedule_split(spec: KernelSpec, decisions: DecodeDecisions, strip: int) -> s_tir.Schedule:
    most_sums = TIERS[spec.target].vector_registers * 3 // 4
    tiling = SplitTiling(
        strip=strip,
        task_rows=_TASK_ROWS if strip > 1 else 1,
        partition=decisions.partition,
        key_tile=decisions.key_tile,
        key_group=min(decisions.qk_sums // strip, _MOST_KEYS),
        value_group=decisions.pv_unroll,
        head=_columns(spec, spec.head_dim, decisions.qk_unroll, 2 * decisions.qk_unroll),
        value=_columns(spec, spec.value_dim, decisions.pv_sums // strip, most_sums // strip),
        prefetch=CACHE_LEVELS[decisions.prefetch],
    )
    sch = s_tir.Schedule(split(spec, tiling))

    # Each vector of a key is widened once, and meets every row of the strip.
    key, row, lane, step = loops(sch, "qk")
    sch.reorder(step, row, key, lane)
    for loop in (step, key, row):
        sch.unroll(loop)
    sums, sum_lane = loops(sch, "clear_qk")
    sch.unroll(sums)
    for loop in (lane, sum_lane):
        microkernels.vectorize(sch, loop, tiling.head.lanes)
    microkernels.keep_loads(sch, loops(sch, "logits")[-1])
    if tiling.head.lanes > 1:
        microkernels.fold(sch, loops(sch, "fold")[0])

    # Likewise each vector of a value, against the rows' broadcast weights.
    row, vector, lane, key = loops(sch, "pv")
    sch.reorder(key, row, vector, lane)
    sch.unroll(key)
    for name in ("clear_pv", "pv", "merge"):
        *_, row, vector, lane = loops(sch, name)
        sch.unroll(row)
        sch.unroll(vector)
        microkernels.vectorize(sch, lane, tiling.value.lanes)

    spread_tasks_and_rows(sch, vector_lanes(spec))
    return sch
