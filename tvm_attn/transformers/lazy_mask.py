"""`eager`'s mask as a tensor that is written out only if a model reads it.

Models slice their masks, add to them and concatenate them, and under a name other than `sdpa` they
expect `eager`'s floats. Most only pass the mask on, and then the kernels get its `Visibility`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tvm_attn.transformers.lazy import Contents, LazyTensor
from tvm_attn.transformers.visibility import Visibility

_ALL = slice(None)


class MaskContents(Contents):
    """What a `LazyMask` holds. A slice has the `whole` that it was cut from, and its `index`."""

    def __init__(
        self,
        visibility: Visibility,
        dtype: torch.dtype,
        whole: MaskContents | None = None,
        index: tuple[slice, ...] = (),
    ) -> None:
        self.visibility = visibility.aligned()
        self.empty_rows = self.visibility.empty_rows()
        self.dtype = dtype
        self.whole = whole
        self.index = index

    @property
    def is_written(self) -> bool:
        return self.values is not None if self.whole is None else self.whole.is_written

    def compute(self) -> Tensor:
        if self.whole is not None:
            return self.whole.write()[self.index]
        return as_floats(self.visibility.pairs(), self.dtype)


class LazyMask(LazyTensor):
    """`[B,1,L,S]` floats that are 0 where a query sees a key, and the lowest float elsewhere."""

    contents: MaskContents

    def lazy_part(self, index: object) -> LazyMask | None:
        """`mask[:, :, queries, keys]`, if the index is of that kind."""
        if not isinstance(index, tuple) or len(index) != 4:
            return None
        # A slice would fix the sizes that `torch.compile` keeps symbolic.
        if torch.compiler.is_compiling() or not all(isinstance(x, slice) for x in index):
            return None
        if index[:2] != (_ALL, _ALL) or index[2].step is not None or index[3].step is not None:
            return None
        whole = self.contents
        return lazy_mask(MaskContents(whole.visibility.part(*index[2:]), whole.dtype, whole, index))


def lazy_mask(contents: MaskContents) -> LazyMask:
    seen = contents.visibility
    shape = (seen.batch, 1, seen.queries, seen.keys)
    return LazyMask.of(contents, shape, contents.dtype, seen.device)


def as_floats(shown: Tensor, dtype: torch.dtype) -> Tensor:
    zero = torch.zeros((), dtype=dtype, device=shown.device)
    return torch.where(shown, zero, torch.finfo(dtype).min)
