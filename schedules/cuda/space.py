"""The decisions of each CUDA schedule.

The defaults follow from the sizes of registers and shared memory, and not from a measurement.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from tvm_attn.parameters import ALIGNMENT
from tvm_attn.schedules.decisions import Candidates, Decisions
from tvm_attn.spec import FLOAT8, INTEGER_FAMILIES, ITEM_BYTES, KernelSpec, Program, cached_bytes

# The shared memory of a block. Every GPU from sm80 on has the first amount.
SHARED_BYTES = {"cuda-sm80": 99 * 1024, "cuda-sm90": 227 * 1024}
TILE_ALIGNMENT = 1024  # a swizzle's period
PANEL = 64  # the columns of one swizzled row
MMA_ROWS = 16
BYTE_TERMS = 32  # One instruction sums so many products of bytes.
# Sums may take so many of a thread's 255 registers. Addresses and operands take the rest.
MOST_SUMS = 160
_SPARE_REGISTERS = 80
_MOST_LIGHT_OPERATIONS = 8
# With so many warps, a warpgroup's sums and factors may take these registers.
_MOST_WARPGROUP_REGISTERS = {4: 196, 8: 196, 12: 128}
_MOST_TENSOR_COLUMNS = 256
_MOST_SPLIT_COLUMNS = 576, 512  # of K and of V, which are MLA's
_BACKWARD_REGISTERS = {"cuda-sm80": 208, "cuda-sm90": 224}  # Beyond these, a walk spills.
_OPTION_REGISTERS = 32
_BARRIER_BYTES = 128
RECORD_FIELDS = 3  # the float32 that the backward pass keeps of a row


def uses_tensor_cores(spec: KernelSpec) -> bool:
    sizes = spec.head_dim, spec.value_dim
    return (
        spec.dtype in ("float16", "bfloat16")
        and spec.family in ("forward", "backward")
        and spec.op != "probabilities"
        and all(size % 8 == 0 and size <= _MOST_TENSOR_COLUMNS for size in sizes)
    )


def uses_warpgroups(spec: KernelSpec) -> bool:
    return (spec.target, spec.family) == ("cuda-sm90", "forward") and uses_tensor_cores(spec)


def uses_integer_cores(spec: KernelSpec) -> bool:
    width = max(spec.head_dim, spec.value_dim)
    return spec.family in INTEGER_FAMILIES and width <= _MOST_TENSOR_COLUMNS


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
        wanted = self.row_tiles * (width + self.key_tile // 2) + _SPARE_REGISTERS
        return max(2**16 // (32 * self.warps * wanted), 1)

    @property
    def rows(self) -> int:
        return self.warps * self.row_tiles * MMA_ROWS

    def with_options(self, spec: KernelSpec) -> Self:
        """Returns the decisions for a kernel with options, from those of the plain kernel."""
        least = 32 if uses_warpgroups(spec) or uses_integer_cores(spec) else 16
        takes_registers = _is_heavy(spec.score_mod) or spec.dropout or spec.mask == "float64"
        if not (takes_registers or spec.score_mod or spec.mask_mod or spec.mask or spec.softcap):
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


def splits_on_tensor_cores(spec: KernelSpec) -> bool:
    """Whether split-KV multiplies this cache on tensor cores."""
    in_bytes = {spec.dtype, spec.v_dtype} <= {"int8", FLOAT8}
    in_halves = spec.dtype in ("float16", "bfloat16") and not (spec.mixed or spec.value_dtype)
    sizes = zip((spec.head_dim, spec.value_dim), _MOST_SPLIT_COLUMNS, strict=True)
    return (in_bytes or in_halves) and all(
        size * ITEM_BYTES[spec.dtype] % 16 == 0 and size <= most for size, most in sizes
    )


def _alters_scores(spec: KernelSpec) -> bool:
    """That takes registers too."""
    return bool(spec.mask or spec.softcap or spec.score_mod or spec.mask_mod)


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
        is_light = spec.value_dim <= 128 and self.key_tile <= 16 and not _alters_scores(spec)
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
class BackwardWalk:
    """A launch of the backward pass. It streams K and V for dq, and else q and dout."""

    gradients: tuple[str, ...]
    warps: int
    row_tiles: int
    tile: int  # of the streamed tokens
    stages: tuple[int, int]  # for each of the two streams

    @property
    def rows(self) -> int:
        return self.warps * self.row_tiles * MMA_ROWS

    @property
    def products(self) -> int:
        """All gradients need q.k, and all but dv need dout.v too."""
        return 1 if self.gradients == ("dv",) else 2

    @property
    def kept(self) -> list[int]:
        """The streams whose tiles are weighted and added to a gradient."""
        return [int(name == "dv") for name in self.gradients]

    def registers(self, spec: KernelSpec) -> int:
        """Returns how many a thread needs for gradients, products, and weights in 16 bits."""
        unit = PANEL if spec.target == "cuda-sm90" else MMA_ROWS
        columns = sum(-(-(spec.head_dim, spec.value_dim)[n] // unit) * unit for n in self.kept)
        keeps_more = bool(spec.softcap or spec.score_mod or spec.dropout)  # scores, or hashes
        columns += self.tile * (self.products + keeps_more)
        return self.row_tiles * (2 * columns + self.tile * len(self.kept)) // 4

    def fits(self, spec: KernelSpec) -> bool:
        is_hopper = spec.target == "cuda-sm90"
        padded = [-(-width // PANEL) * PANEL for width in (spec.head_dim, spec.value_dim)]
        most = _BACKWARD_REGISTERS[spec.target] - _OPTION_REGISTERS * _has_options(spec)
        size = 2 * self.rows * sum(padded[: self.products])
        size += 2 * self.tile * sum(x * n for x, n in zip(padded, self.stages, strict=True))
        if "dq" not in self.gradients:
            size += 4 * RECORD_FIELDS * self.tile * self.stages[0]
        if is_hopper:  # A stream that is not kept is released early, and needs a stage less.
            can_run = self.row_tiles == 1 and all(self.stages[n] > 1 for n in (0, *self.kept))
        else:
            can_run = self.stages[0] == self.stages[1] > 1
        return (
            can_run
            and self.registers(spec) <= most
            and size + TILE_ALIGNMENT + _BARRIER_BYTES <= SHARED_BYTES[spec.target]
        )


def _has_options(spec: KernelSpec) -> bool:
    return bool(spec.mask or spec.dropout or spec.softcap or spec.score_mod or spec.mask_mod)


def backward_walks(spec: KernelSpec, decisions: TileDecisions) -> list[BackwardWalk]:
    """Returns the launches, each as large as fits and the decisions allow, or none at all."""
    most = min(decisions.key_tile, 64) if _has_options(spec) else decisions.key_tile
    tiles = [x for x in (128, 96, 64, 32, 16) if x <= most]
    shapes = [(n, tile) for n in range(decisions.row_tiles, 0, -1) for tile in tiles]
    shapes.sort(key=lambda shape: -shape[0] * shape[1])

    def deepest(gradients: tuple[str, ...], shape: tuple[int, int]) -> list[BackwardWalk]:
        walks = (
            BackwardWalk(gradients, decisions.warps, *shape, (stages, stages - fewer))
            for stages in range(decisions.stages, 1, -1)
            for fewer in (0, 1)
        )
        return [walk for walk in walks if walk.fits(spec)][:1]

    def largest(*launches: tuple[str, ...], least: int = 0) -> list[BackwardWalk]:
        """These launches get the same tiles."""
        found = ([x for one in launches for x in deepest(one, shape)] for shape in shapes)
        return next((x for x in found if len(x) == len(launches) and x[0].tile >= least), [])

    first = largest(("dq",))
    # Where dk and dv leave room for only 16 columns, `wgmma` is slow and a score mod spills.
    least = min(most, 32) if spec.target == "cuda-sm90" or spec.score_mod else 0
    others = largest(("dk", "dv"), least=least) or largest(("dk",), ("dv",))
    return first + others if first and others else []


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
        if max(spec.head_dim, spec.value_dim) > _MOST_TENSOR_COLUMNS:
            columns = 2 if spec.target == "cuda-sm90" else 4  # sm80 has room for one team only.
        return SplitLayout(max(self.warps // columns, 1), 1, columns, self.key_tile, self.stages)

    def many_rows(self, spec: KernelSpec) -> SplitLayout:
        """Returns the largest block that fits. With wide heads, that may be the one of few rows."""
        few = self.few_rows(spec)
        sizes = [(4, 64)] * (not _alters_scores(spec)) + [(4, 32), (4, 16), (2, 16)]
        choices = (SplitLayout(1, warps, few.column_warps, keys, 2) for warps, keys in sizes)
        return next((x for x in choices if x.threads <= 256 and x.fits(spec)), few)

    def fits(self, spec: KernelSpec) -> bool:
        if not splits_on_tensor_cores(spec):
            return super().fits(spec) and self.key_tile == 16
        return super().fits(spec) and self.few_rows(spec).fits(spec)


@dataclass(frozen=True)
class RowDecisions(Decisions):
    task_elements: int
    warps: int

    @staticmethod
    def candidates(tier: str) -> Candidates:
        return {"task_elements": (64, 256, 1024, 4096), "warps": (1, 2, 4, 8)}

    @classmethod
    def default(cls, spec: KernelSpec) -> Self:
        return cls(task_elements=64, warps=4)


SPACES: dict[str, type[Decisions]] = {
    **dict.fromkeys(("forward", "backward", "quantized", "dynamic"), TileDecisions),
    "decode": SplitDecisions,
    "rows": RowDecisions,
}
