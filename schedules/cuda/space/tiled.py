"""The decisions of the forward, backward and 8-bit kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from tvm_attn.parameters import ALIGNMENT
from tvm_attn.schedules.cuda.space.backward import backward_walks
from tvm_attn.schedules.cuda.space.limits import (
    BYTE_TERMS,
    MMA_ROWS,
    MOST_SUMS,
    MOST_TENSOR_COLUMNS,
    PANEL,
    SHARED_BYTES,
    TILE_ALIGNMENT,
    alters_scores,
)
from tvm_attn.schedules.decisions import Candidates, Decisions
from tvm_attn.spec import INTEGER_FAMILIES, ITEM_BYTES, KernelSpec, Program

# An 8-bit walk needs so many registers beside its sums and factors.
_SPARE_REGISTERS = {"quantized": 80, "dynamic": 104}
_MOST_LIGHT_OPERATIONS = 8
# With so many warps, a warpgroup's sums and factors may take these registers.
_MOST_WARPGROUP_REGISTERS = {4: 196, 8: 196, 12: 128}


def uses_tensor_cores(spec: KernelSpec) -> bool:
    sizes = spec.head_dim, spec.value_dim
    return (
        spec.dtype in ("float16", "bfloat16")
        and spec.family in ("forward", "backward")
        and spec.op != "probabilities"
        and all(size % 8 == 0 and size <= MOST_TENSOR_COLUMNS for size in sizes)
    )


def uses_warpgroups(spec: KernelSpec) -> bool:
    return (spec.target, spec.family) == ("cuda-sm90", "forward") and uses_tensor_cores(spec)


def uses_integer_cores(spec: KernelSpec) -> bool:
    width = max(spec.head_dim, spec.value_dim)
    return spec.family in INTEGER_FAMILIES and width <= MOST_TENSOR_COLUMNS


def byte_width(width: int) -> int:
    """Returns the width of a row of levels on integer tensor cores."""
    return -(-width // BYTE_TERMS) * BYTE_TERMS


def stages_mask(spec: KernelSpec) -> bool:
    """Whether a forward kernel reads its mask through shared memory."""
    is_forward = spec.family in ("forward", *INTEGER_FAMILIES)
    return is_forward and spec.mask not in (None, "float64") and not spec.mask_mod


def _is_heavy(score_mod: Program) -> bool:
    """Whether a score mod is more than a short function of the score, such as a softcap."""
    ops = [x.op for x in score_mod]
    return len(ops) > _MOST_LIGHT_OPERATIONS or not {"i", "j", "load"}.isdisjoint(ops)


def _tiles_fit(spec: KernelSpec, key_rows: int, value_rows: int, more: int = 0) -> bool:
    panels = (-(-size // PANEL) for size in (spec.head_dim, spec.value_dim))
    size = sum(rows * n * PANEL * 2 for rows, n in zip((key_rows, value_rows), panels, strict=True))
    return size + more + 3 * TILE_ALIGNMENT <= SHARED_BYTES[spec.target]


@dataclass(frozen=True)
class TileDecisions(Decisions):
    """How the forward and backward kernels are tiled.

    Without tensor cores, all warps share 16 rows for each row tile, and there are no stages.
    """

    warps: int
    row_tiles: int  # of 16 rows, for each warp
    key_tile: int
    stages: int  # tiles that are in shared memory or on their way
    alternates: int = 0  # With 1, the warpgroups take turns at the tensor cores.
    holds_queries: int = 0  # With 1, warpgroups keep q in registers.

    @staticmethod
    def candidates(tier: str) -> Candidates:
        if tier == "cuda-sm90":
            return {
                **TileDecisions.candidates("cuda-sm80"),
                "warps": (4, 8, 12),
                "key_tile": (16, 32, 64, 80, 96, 128, 160, 176, 192),
                "alternates": (0, 1),
                "holds_queries": (0, 1),
            }
        return {
            "warps": (4, 8),
            "row_tiles": (1, 2),
            "key_tile": (16, 32, 64, 128),
            "stages": (2, 3, 4),
            "alternates": (0,),
            "holds_queries": (0,),
        }

    @classmethod
    def default(cls, spec: KernelSpec) -> Self:
        width = max(spec.head_dim, spec.value_dim)
        if uses_integer_cores(spec):
            return cls(warps=4, row_tiles=1, key_tile=64 if width <= 128 else 32, stages=3)
        if not uses_tensor_cores(spec):
            return cls.without_tensor_cores(spec)
        if uses_warpgroups(spec):
            # A narrow head spends most on its softmax, which a third warpgroup helps to hide.
            preferred = (
                cls(warps=12, row_tiles=1, key_tile=128, stages=3, alternates=1),
                cls(warps=8, row_tiles=1, key_tile=128, stages=3, alternates=1, holds_queries=1),
                *(cls(8, 1, key_tile=keys, stages=2, alternates=1) for keys in (128, 96, 80)),
            )
            return next(x for x in preferred if x.fits(spec))
        if (spec.target, spec.family) == ("cuda-sm90", "backward"):
            return cls(warps=8, row_tiles=1, key_tile=128, stages=3)
        if spec.family == "backward":
            if width <= 64:
                return cls(warps=4, row_tiles=2, key_tile=64, stages=2)
            return cls(warps=8 if width <= 128 else 4, row_tiles=1, key_tile=32, stages=2)
        if width <= 64:
            return cls(warps=4, row_tiles=2, key_tile=64, stages=2)
        if width <= 128:
            return cls(warps=8, row_tiles=1, key_tile=64, stages=2)
        return cls(warps=4, row_tiles=1, key_tile=32, stages=2)

    @classmethod
    def without_tensor_cores(cls, spec: KernelSpec) -> Self:
        if max(spec.head_dim, spec.value_dim) <= (64 if spec.family == "backward" else 128):
            return cls(warps=8, row_tiles=2, key_tile=32, stages=2)
        return cls(warps=8, row_tiles=1, key_tile=16, stages=2)

    def resident(self, spec: KernelSpec) -> int:
        """Returns how many blocks of an 8-bit kernel have room in a multiprocessor's registers."""
        width = byte_width(spec.head_dim) // 8 + byte_width(spec.value_dim) // 2
        wanted = self.row_tiles * (width + self.key_tile // 2) + _SPARE_REGISTERS[spec.family]
        return max(2**16 // (32 * self.warps * wanted), 1)

    @property
    def rows(self) -> int:
        return self.warps * self.row_tiles * MMA_ROWS

    def with_options(self, spec: KernelSpec) -> Self:
        """Returns the decisions for a kernel with options, from those of the plain kernel."""
        least = 32 if uses_warpgroups(spec) or uses_integer_cores(spec) else 16
        takes_registers = _is_heavy(spec.score_mod) or spec.dropout or spec.mask == "float64"
        if not (takes_registers or alters_scores(spec)):
            return self
        # The larger sizes of warpgroups leave no registers for an option.
        keys = min(2 ** (self.key_tile.bit_length() - 1), 128)
        keys = max(keys // 2, least) if takes_registers else keys
        own = replace(self, warps=min(self.warps, 8), key_tile=keys, holds_queries=0)
        # A mask and the next task's q take room from the stages, and a mask then from the tile.
        while not own._has_room(spec, 2 if uses_warpgroups(spec) else 1) and own.stages > 2:
            own = replace(own, stages=own.stages - 1)
        while not own._has_room(spec) and own.key_tile // 2 >= least:
            own = replace(own, key_tile=own.key_tile // 2)
        return own if own._has_room(spec) else self.default(spec).with_options(spec)

    def _has_room(self, spec: KernelSpec, query_stages: int = 1) -> bool:
        streamed = self.stages * self.key_tile
        mask_row = self.key_tile * ITEM_BYTES.get(spec.mask or "", 1) + ALIGNMENT
        mask = self.rows * mask_row if stages_mask(spec) else 0
        if uses_integer_cores(spec):
            per_key = byte_width(spec.head_dim) + byte_width(spec.value_dim) + 12  # and its scales
            return _tiles_fit(spec, 0, 0, streamed * per_key + mask)
        return _tiles_fit(spec, query_stages * self.rows + streamed, streamed, mask)

    def query_stages(self, spec: KernelSpec) -> int:
        """Returns 2 if warpgroups need room for the next task's q, and there is some."""
        return 2 if self._has_room(spec, 2) and not self.holds_queries else 1

    def fits(self, spec: KernelSpec) -> bool:
        if not super().fits(spec):
            return False
        if uses_warpgroups(spec):
            return self._fits_warpgroups(spec)
        if not self.is_valid("cuda-sm80"):
            return False
        if uses_integer_cores(spec):
            sums = self.row_tiles * (byte_width(spec.value_dim) + self.key_tile) // 2
            is_possible = self.key_tile >= BYTE_TERMS and sums <= MOST_SUMS + 32
            return is_possible and self._has_room(replace(spec, mask=None))
        if not uses_tensor_cores(spec):
            return self.stages == 2 and self.key_tile <= 64
        streamed = self.stages * self.key_tile
        tile = self.key_tile
        if spec.family == "backward":
            walks = backward_walks(spec, self)
            return bool(walks) and walks[0].row_tiles == self.row_tiles
        sums = self.row_tiles * (spec.value_dim + tile) // 2
        return sums <= MOST_SUMS and _tiles_fit(spec, self.rows + streamed, streamed)

    def _fits_warpgroups(self, spec: KernelSpec) -> bool:
        streamed = self.stages * self.key_tile
        sums = (-(-spec.value_dim // PANEL) * PANEL + self.key_tile) // 2
        factors = (self.key_tile + self.holds_queries * spec.head_dim) // 4
        return (
            self.row_tiles == 1
            and self.key_tile >= 32
            and not (self.alternates and self.warps == 4)
            and sums + factors <= _MOST_WARPGROUP_REGISTERS[self.warps]
            and _tiles_fit(spec, self.rows + streamed, streamed)
        )
