"""The decisions of each CUDA schedule. Nothing here imports TVM.

The defaults follow from the sizes of registers and shared memory, and not from a measurement.
"""

from __future__ import annotations

from tvm_attn.schedules.cuda.space.rows import RowDecisions
from tvm_attn.schedules.cuda.space.split_kv import SplitDecisions
from tvm_attn.schedules.cuda.space.tiled import TileDecisions
from tvm_attn.schedules.decisions import Decisions

SPACES: dict[str, type[Decisions]] = {
    **dict.fromkeys(("forward", "backward", "quantized", "dynamic"), TileDecisions),
    "decode": SplitDecisions,
    "rows": RowDecisions,
}
