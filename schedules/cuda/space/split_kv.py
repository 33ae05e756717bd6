"""The decisions of split-KV, and the layouts of a block that follow from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from tvm_attn.schedules.cuda.space.limits import (
    MMA_ROWS,
    MOST_SUMS,
    MOST_TENSOR_COLUMNS,
    PANEL,
    SHARED_BYTES,
    TILE_ALIGNMENT,
    alters_scores,
)
from tvm_attn.schedules.decisions import Candidates, Decisions
from tvm_attn.spec import FLOAT8, ITEM_BYTES, KernelSpec, cached_bytes

_MOST_SPLIT_COLUMNS = 576, 512  # of K and of V, which are MLA's


def splits_on_tensor_cores(spec: KernelSpec) -> bool:
    """Whether split-KV multiplies this cache on tensor cores."""
    in_bytes = {spec.dtype, spec.v_dtype} <= {"int8", FLOAT8}
    in_halves = spec.dtype in ("float16", "bfloat16") and not (spec.mixed or spec.value_dtype)
    sizes = zip((spec.head_dim, spec.value_dim), _MOST_SPLIT_COLUMNS, strict=True)
    return (in_bytes or in_halves) and all(
        size * ITEM_BYTES[spec.dtype] % 16 == 0 and size <= most for size, most in sizes
    )


@dataclass(frozen=True)
class SplitLayout:
    """How the warps of a block share a split on tensor cores.

    Each of the `teams` takes `key_tile` keys at a time, and divides their rows and V's columns.
    """

    teams: int
    row_warps: int
    column_warps: int
    key_tile: int
    stages: int
    v_is_in_k: bool = False  # V is K's first columns, as in MLA, and needs no copy.

    @property
    def team(self) -> int:
        return self.row_warps * self.column_warps

    @property
    def threads(self) -> int:
        return self.teams * self.team * 32

    @property
    def rows(self) -> int:
        return self.row_warps * MMA_ROWS

    @staticmethod
    def merged_row(spec: KernelSpec) -> int:
        """Returns the floats of a team's result for one row. An odd count spreads the banks."""
        return spec.value_dim + 3

    def merged_bytes(self, spec: KernelSpec) -> int:
        return self.teams * self.rows * self.merged_row(spec) * 4 if self.teams > 1 else 0

    def resident(self, spec: KernelSpec) -> int:
        """Returns the blocks that share a multiprocessor, whose 12 warps get 168 registers each."""
        is_light = spec.value_dim <= 128 and self.key_tile <= 16 and not alters_scores(spec)
        return max(12 * 32 // self.threads, 1) if is_light else 1

    def fits(self, spec: KernelSpec) -> bool:
        item = ITEM_BYTES[spec.dtype]
        panel = 2 * PANEL
        k, q = (-(-spec.head_dim * n // panel) * panel for n in (item, 2))
        v = -(-spec.value_dim * item // (panel * self.column_warps)) * panel * self.column_warps
        tiles = max(self.teams * self.stages * self.key_tile * (k + v), self.merged_bytes(spec))
        size = tiles + self.rows * q * (2 // item) + 2 * TILE_ALIGNMENT
        # A lane finds one key for its warp, and holds one key's scales.
        most_keys = 32 * (self.team if item > 1 else 1)
        # Its weights are held twice, as sums and as factors, beside the split's own state.
        columns = v // item // self.column_warps if self.column_warps > 1 else spec.value_dim
        held = columns // 2 + self.key_tile
        return size <= SHARED_BYTES[spec.target] and self.key_tile <= most_keys and held < MOST_SUMS


@dataclass(frozen=True)
class SplitDecisions(Decisions):
    """How split-KV runs."""

    partition: int  # the keys in a split of a long sequence
    key_tile: int  # of a warp, on tensor cores
    stages: int  # tiles in flight, or without tensor cores the keys in flight for each thread
    warps: int
    spread: int = 64  # A shorter sequence is cut up for about so many blocks.

    @staticmethod
    def candidates(tier: str) -> Candidates:
        return {
            "partition": (128, 256, 512, 1024, 2048),
            "key_tile": (16, 32, 64),
            "stages": (2, 3, 4),
            "warps": (2, 4, 8),
            "spread": (32, 64, 128),
        }

    @classmethod
    def default(cls, spec: KernelSpec) -> Self:
        if not splits_on_tensor_cores(spec):
            width = max(spec.head_dim, spec.value_dim)
            return cls(partition=256, key_tile=16, stages=4 if width <= 256 else 2, warps=4)
        is_short = cached_bytes(spec.dtype, spec.head_dim + spec.value_dim) <= 256
        choices = (cls(1024, 32 if is_short else 16, stages=2, warps=n) for n in (4, 2))
        return next(x for x in choices if x.fits(spec))

    def few_rows(self, spec: KernelSpec) -> SplitLayout:
        columns = 1
        if max(spec.head_dim, spec.value_dim) > MOST_TENSOR_COLUMNS:
            columns = 2 if spec.target == "cuda-sm90" else 4  # sm80 has room for one team only.
        return SplitLayout(max(self.warps // columns, 1), 1, columns, self.key_tile, self.stages)

    def many_rows(self, spec: KernelSpec) -> SplitLayout:
        """Returns the largest block that fits. With wide heads, that may be the one of few rows."""
        few = self.few_rows(spec)
        sizes = [(4, 32), (4, 16), (2, 16)]
        if not alters_scores(spec):
            sizes.insert(0, (4, 64))
        choices = (SplitLayout(1, warps, few.column_warps, keys, 2) for warps, keys in sizes)
        return next((x for x in choices if x.threads <= 256 and x.fits(spec)), few)

    def fits(self, spec: KernelSpec) -> bool:
        if not splits_on_tensor_cores(spec):
            return super().fits(spec) and self.key_tile == 16
        return super().fits(spec) and self.few_rows(spec).fits(spec)
