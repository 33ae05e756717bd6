"""The launches of the backward pass on tensor cores, as they follow from its decisions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_attn.schedules.cuda.space.limits import (
    MMA_ROWS,
    PANEL,
    SHARED_BYTES,
    TILE_ALIGNMENT,
    alters_scores,
)
from tvm_attn.spec import KernelSpec

if TYPE_CHECKING:
    from tvm_attn.schedules.cuda.space.tiled import TileDecisions

_BACKWARD_REGISTERS = {"cuda-sm80": 208, "cuda-sm90": 224}  # Beyond these, a walk spills.
_OPTION_REGISTERS = 32
_BARRIER_BYTES = 128
RECORD_FIELDS = 3  # the float32 that the backward pass keeps of a row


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
    return spec.dropout or alters_scores(spec)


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
