"""A tensor whose values are written out only if a model reads them.

Most models pass masks and cached keys straight to the attention function, which can then take them
in a cheaper form. The few that compute with them get ordinary values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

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


class Contents:
    """What a `LazyTensor` holds. Each kind says how to compute its values."""

    values: Tensor | None = None

    @property
    def is_written(self) -> bool:
        """Once a model has had the values it may have changed them, so only they count."""
        return self.values is not None

    def write(self) -> Tensor:
        if self.values is None:
            self.values = self.compute()
        return self.values

    def compute(self) -> Tensor:
        raise NotImplementedError


class LazyTensor(Tensor):
    """Any function of it, other than a question about its shape or the like, writes it out."""

    contents: Contents

    @classmethod
    def of(
        cls,
        contents: Contents,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> Self:
        # Code that goes around `__torch_function__` finds NaN, and so cannot go wrong silently.
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        tensor = nan.expand(shape).as_subclass(cls)
        tensor.contents = contents
        return tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is Tensor.to and _is_already(*args, **kwargs):
            return args[0]
        if func is Tensor.__getitem__ and isinstance(args[0], LazyTensor):
            part = args[0].lazy_part(args[1])
            if part is not None:
                return part
        args, kwargs = tree_map_only(LazyTensor, written, (args, kwargs))
        return func(*args, **kwargs)

    def lazy_part(self, index: object) -> LazyTensor | None:
        """`self[index]`, if that needs no values."""
        return None


def written(tensor: Tensor) -> Tensor:
    return tensor.contents.write() if isinstance(tensor, LazyTensor) else tensor


def unwritten(tensor: Tensor | None) -> Contents | None:
    """The contents of a lazy tensor that nothing has read."""
    if isinstance(tensor, LazyTensor) and not tensor.contents.is_written:
        return tensor.contents
    return None


def _is_already(tensor: Tensor, *targets: Any, **options: Any) -> bool:
    """Whether `tensor.to(...)` has nothing to do, as in most hooks of a `device_map`."""
    options.pop("non_blocking", None)
    return all(
        isinstance(target, (torch.device, torch.dtype)) and target in (tensor.device, tensor.dtype)
        for target in (*targets, *options.values())
    )
