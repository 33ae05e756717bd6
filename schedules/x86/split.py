"""The CPU schedule of the split kernel.

Few rows cannot fill a vector, so the head lies along it. K and V are then widened in registers,
straight from memory, and each q.k ends in a horizontal sum.
"""

from __future__ import annotations

import math

from tvm import s_tir

from tvm_attn.kernels.partitions import SplitTiling
from tvm_attn.kernels.split import split
from tvm_attn.schedules.x86 import microkernels
from tvm_attn.schedules.x86.primitives import (
    largest_divisor,
    loops,
    spread_tasks_and_rows,
    vector_lanes,
)
from tvm_attn.schedules.x86.space import CACHE_LEVELS, DecodeDecisions
from tvm_attn.spec import KernelSpec

_TASK_ROWS = 64
_MOST_KEYS = 8  # in a register tile: each takes an address register


def head_lanes(spec: KernelSpec, width: int) -> int:
    """The widest vector that divides a head, so that no load passes its end."""
    return math.gcd(vector_lanes(spec), width)


def schedule_split(spec: KernelSpec, decisions: DecodeDecisions, strip: int) -> s_tir.Schedule:
    k_lanes, v_lanes = head_lanes(spec, spec.head_dim), head_lanes(spec, spec.value_dim)
    k_vectors = spec.head_dim // k_lanes
    v_vectors = largest_divisor(spec.value_dim // v_lanes, decisions.pv_sums // strip)
    tiling = SplitTiling(
        strip=strip,
        task_rows=_TASK_ROWS if strip > 1 else 1,
        partition=decisions.partition,
        key_tile=decisions.key_tile,
        key_group=min(decisions.qk_sums // strip, _MOST_KEYS),
        value_group=decisions.pv_unroll,
        lanes=k_lanes,
        columns=v_vectors * v_lanes,
        head_parts=k_vectors // largest_divisor(k_vectors, decisions.qk_unroll),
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
        microkernels.vectorize(sch, loop, k_lanes)
    microkernels.keep_loads(sch, loops(sch, "logits")[-1])
    if k_lanes > 1:
        microkernels.fold(sch, loops(sch, "fold")[0])

    # Likewise each vector of a value, against the rows' broadcast weights.
    row, column, key = loops(sch, "pv")
    sch.reorder(key, row, column)
    sch.unroll(key)
    for name in ("clear_pv", "pv", "merge"):
        *_, row, column = loops(sch, name)
        vector, lane = sch.split(column, [None, v_lanes])
        sch.unroll(row)
        sch.unroll(vector)
        microkernels.vectorize(sch, lane, v_lanes)

    spread_tasks_and_rows(sch, vector_lanes(spec))
    return sch
