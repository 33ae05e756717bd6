"""`eager`'s mask as a tensor that is written out only if a model reads it.

Models slice their masks, add to them and concatenate them, and under a name other than `sdpa` they
expect `eager`'s floats. Most only pass the mask on, and then the kernels get its `Visibility`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tvm_attn.transformers.visibility import Visibility

_PROPERTIES = (
    "shape dtype device ndim layout requires_grad grad grad_fn is_leaf is_cpu is_cuda is_meta "
    "is_nested is_sparse is_quantized is_mkldnn _base _version"
)
_METHODS = (
    "size dim numel __len__ element_size is_floating_point is_complex get_device stride "
    "storage_offset is_contiguous is_conj is_neg is_inference _is_view untyped_storage"
)
# These read no values. Models ask for the first few of each kind, and `torch.compile` for the rest.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
}
_ALL = slice(None)


class LazyMask(Tensor):
    """`[B,1,L,S]` floats that are 0 where a query sees a key, and the lowest float elsewhere."""

    contents: Contents

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is Tensor.to and _is_already(*args, **kwargs):
            return args[0]
        if func is Tensor.__getitem__ and (part := _part(*args)) is not None:
            return part
        args, kwargs = tree_map_only(LazyMask, lambda x: x.contents.write(), (args, kwargs))
        return func(*args, **kwargs)


class Contents:
    """What a `LazyMask` holds. A slice has the `whole` that it was cut from, and its `index`."""

    def __init__(
        self,
        visibility: Visibility,
        dtype: torch.dtype,
        whole: Contents | None = None,
        index: tuple[slice, ...] = (),
    ) -> None:
        self.visibility = visibility.aligned()
        self.empty_rows = self.visibility.empty_rows()
        self.dtype = dtype
        self.whole = whole
        self.index = index
        self.floats: Tensor | None = None

    @property
    def is_written(self) -> bool:
        """Once a model has had the floats it may have changed them, so only they count."""
        return self.floats is not None if self.whole is None else self.whole.is_written

    def write(self) -> Tensor:
        if self.whole is not None:
            return self.whole.write()[self.index]
        if self.floats is None:
            zero = torch.zeros((), dtype=self.dtype, device=self.visibility.device)
            self.floats = torch.where(self.visibility.pairs(), zero, torch.finfo(self.dtype).min)
        return self.floats


def lazy_mask(contents: Contents) -> LazyMask:
    seen = contents.visibility
    # Code that goes around `__torch_function__` finds NaN, and so cannot go wrong silently.
    nan = torch.full((), torch.nan, dtype=contents.dtype, device=seen.device)
    mask: LazyMask = nan.expand(seen.batch, 1, seen.queries, seen.keys).as_subclass(LazyMask)
    mask.contents = contents
    return mask


def _is_already(mask: Tensor, *targets: Any, **options: Any) -> bool:
    """Whether `mask.to(...)` has nothing to do, as in most hooks of a `device_map`."""
    options.pop("non_blocking", None)
    return all(
        isinstance(target, (torch.device, torch.dtype)) and target in (mask.device, mask.dtype)
        for target in (*targets, *options.values())
    )


def _part(mask: Tensor, index: Any) -> LazyMask | None:
    """`mask[:, :, queries, keys]`, if the index is of that kind."""
    if not isinstance(mask, LazyMask) or not isinstance(index, tuple) or len(index) != 4:
        return None
    # A slice would fix the sizes that `torch.compile` keeps symbolic.
    if torch.compiler.is_compiling() or not all(isinstance(x, slice) for x in index):
        return None
    if index[:2] != (_ALL, _ALL) or index[2].step is not None or index[3].step is not None:
        return None
    whole = mask.contents
    return lazy_mask(Contents(whole.visibility.part(*index[2:]), whole.dtype, whole, index))
