"""The decisions of the CPU forward schedule: their ranges, and defaults where nothing is tuned.

Nothing here imports TVM, because the decisions are part of a cached kernel's key.
"""

from __future__ import annotations

from dataclasses import dataclass, fields

from tvm_attn.spec import TIERS, KernelSpec

_TASK_BYTES = 320 * 1024  # a task's rows of Q and of the output should stay in L2


@dataclass(frozen=True)
class Decisions:
    query_tile: int  # the most rows that share one load of K and V
    key_tile: int
    vectors: int  # width of both register tiles, in vectors of query rows
    key_rows: int  # height of the register tile of q.k
    value_rows: int  # height of the register tile of p.v
    qk_unroll: int  # of the loop over the head
    pv_unroll: int  # of the loop over keys
    prefetch: int  # 1 to fetch the next rows during q.k


NAMES = tuple(field.name for field in fields(Decisions))


def candidates(tier: str) -> dict[str, tuple[int, ...]]:
    """The values that each decision may take. Removing one would orphan stored records."""
    wide = TIERS[tier].vector_registers >= 32
    rows = (4, 5, 6, 8, 10, 12) if wide else (4, 5, 6)
    return {
        "query_tile": (64, 128, 192, 256, 384, 512),
        "key_tile": (48, 60, 64, 96, 120, 128, 192, 240, 256),
        "vectors": (2, 3, 4) if wide else (2, 3),
        "key_rows": rows,
        "value_rows": rows,
        "qk_unroll": (2, 4, 8),
        "pv_unroll": (1, 2, 4),
        "prefetch": (0, 1),
    }


def is_valid(tier: str, decisions: Decisions) -> bool:
    """In range, with whole groups in a key tile, and with sums and operands in registers."""
    for name, values in candidates(tier).items():
        value = getattr(decisions, name)
        if type(value) is not int or value not in values:
            return False
    rows = max(decisions.key_rows, decisions.value_rows)
    registers = (rows + 1) * decisions.vectors + 1
    return (
        registers <= TIERS[tier].vector_registers and decisions.key_tile % decisions.key_rows == 0
    )


def default_decisions(spec: KernelSpec) -> Decisions:
    row_bytes = (spec.head_dim + spec.value_dim) * (8 if spec.dtype == "float64" else 4)
    query_tiles = [tile for tile in (128, 192, 256, 384) if tile * row_bytes <= _TASK_BYTES]
    # Without a fused multiply-add, `generic` needs registers for the products too.
    rows = {"generic": 4, "avx2": 6}.get(spec.target, 8)
    return Decisions(
        query_tile=max(query_tiles, default=64),
        key_tile=96 if spec.head_dim <= 256 else 48,
        vectors=2,
        key_rows=rows,
        value_rows=rows,
        qk_unroll=4,
        pv_unroll=1,
        prefetch=1,
    )
