"""The sizes that a schedule chooses for a tiled walk."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_attn.kernels.tir.ir import Expr

if TYPE_CHECKING:
    from tvm_attn.kernels.prefill.step import Step


@dataclass(frozen=True)
class Tiling:
    strip: int  # So many rows take a step together.
    strips: int  # A task has at most so many strips.
    key_tile: int  # A tile has so many keys.
    key_group: int = 1  # q.k is computed for so many keys at a time.
    key_multiple: int = 1  # A step starts and ends on a multiple of this, which divides the tile.
    value_multiple: int = 1  # p.v's columns are rounded up to this, and the excess is dropped.
    head_multiple: int = 1  # The rows of an integer q are filled up with zeros to this.
    depth: int = 1  # A dot instruction sums so many terms. Above 1, tiles hold narrow entries.
    depths: int = 1  # A matrix instruction takes so many dots, so rows are filled up with zeros.
    # A last strip with no more rows than this multiplies only these. It divides `strip`.
    narrow_strip: int = 0
    weighs_early: bool = False  # q.k's epilogue computes the weights, where it can.
    # This runs once in a step, and what it returns runs before each group of keys.
    prefetch: Callable[[Step], Callable[[Expr], None]] | None = None

    @property
    def terms(self) -> int:
        """Every product sums a multiple of this many terms."""
        return self.depth * self.depths

    @property
    def spare_keys(self) -> int:
        """A step's last group of keys may pass the tile's end, unless steps take whole tiles."""
        return self.key_group if self.key_multiple < self.key_tile else 0

    def keys_to_load(self, count: Expr) -> Expr:
        return count + self.spare_keys if self.spare_keys else self.key_tile
