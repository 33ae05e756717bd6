"""Which keys each query sees, in the terms that the kernels take."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Visibility:
    """A query sees the keys that pass the band, `shown` and `offsets`.

    Query i stands at key `i + shift`. Its band reaches `left` keys back and `right` keys ahead,
    and None is no bound.
    """

    batch: int
    queries: int
    keys: int
    device: torch.device | str
    shift: int = 0
    left: int | None = None
    right: int | None = None
    # Bools that broadcast to [B,H,L,S]. Padding has the shape [B,1,1,S].
    shown: Tensor | None = None
    # Where each packed sequence starts among all B * L tokens, and then their count.
    offsets: Tensor | None = None

    @property
    def has_band(self) -> bool:
        return self.left is not None or self.right is not None

    def pairs(self) -> Tensor:
        """Whether each query sees each key, as `[B,1 or H,L,S]`."""
        positions = torch.arange(self.queries, device=self.device)[:, None] + self.shift
        keys = torch.arange(self.keys, device=self.device)
        seen = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=self.device)
        if self.left is not None:
            seen = seen & (keys >= positions - self.left)
        if self.right is not None:
            seen = seen & (keys <= positions + self.right)
        if self.shown is not None:
            seen = seen & self.shown
        if self.offsets is not None:
            tokens = torch.arange(self.batch * self.queries, device=self.device)
            sequences = torch.bucketize(tokens, self.offsets, right=True).view(self.batch, 1, -1)
            seen = seen & (sequences[..., None] == sequences[:, :, None])
        return seen.expand(self.batch, -1, self.queries, self.keys)

    def as_pairs(self) -> Visibility:
        """The same visibility, with all of it in `shown`."""
        if not self.has_band and self.offsets is None:
            return self
        return Visibility(self.batch, self.queries, self.keys, self.device, shown=self.pairs())

    def aligned(self) -> Visibility:
        """The same visibility, with a band that the kernels can align or with none."""
        if 0 <= self.shift <= self.keys - self.queries and (
            self.shift in (0, self.keys - self.queries) or self.right == 0
        ):
            return self
        return self.as_pairs()

    def part(self, queries: slice, keys: slice) -> Visibility:
        """What a run of the queries sees of a run of the keys."""
        whole = self if self.offsets is None else self.as_pairs()
        rows, columns = range(self.queries)[queries], range(self.keys)[keys]
        shown = whole.shown
        if shown is not None:
            shown = shown[..., keys] if shown.shape[2] == 1 else shown[:, :, queries, keys]
        shift = whole.shift + rows.start - columns.start
        return replace(whole, queries=len(rows), keys=len(columns), shift=shift, shown=shown)

    def empty_rows(self) -> Tensor | None:
        """Which queries of an aligned visibility see no key, as `[B,1 or H,1 or L,1]`, if any."""
        if self.shown is None:
            return None  # an aligned band holds the query's own key
        if self.has_band:
            empty = self._count_shown_in_band() == 0
        else:
            empty = ~self.shown.any(-1, keepdim=True)
        return empty if torch.compiler.is_compiling() or empty.any() else None

    def _count_shown_in_band(self) -> Tensor:
        assert self.shown is not None
        shown_before = torch.nn.functional.pad(self.shown[:, :, 0].cumsum(-1), (1, 0))
        positions = torch.arange(self.queries, device=self.device) + self.shift
        left = self.keys if self.left is None else self.left
        right = self.keys if self.right is None else self.right
        starts = (positions - left).clamp(min=0)
        ends = (positions + right + 1).clamp(max=self.keys)
        return (shown_before[..., ends] - shown_before[..., starts])[..., None]
