"""Describes NumPy arrays, torch tensors and other DLPack tensors as views.

The operators take all that they need of tensors from here.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_attn.runtime import dlpack
from tvm_attn.runtime.cuda_tensors import ForeignView
from tvm_attn.runtime.dlpack import Tensor
from tvm_attn.runtime.strides import Ints, dense_strides, dtype_name, numpy_dtype, overlaps_itself
from tvm_attn.runtime.views import DLPackView, NumpyView, View

__all__ = [
    "DLPackView",
    "Ints",
    "NumpyView",
    "Tensor",
    "View",
    "dense_strides",
    "describe",
    "dtype_name",
    "numpy_dtype",
    "overlap",
    "overlaps_itself",
]

_OVERLAP_EFFORT: Any = 100_000  # This limits NumPy's work to tell interleaved tensors apart.


def describe(name: str, tensor: Tensor) -> View:
    """Returns a view of the argument called `name`."""
    if isinstance(tensor, np.ndarray):
        return NumpyView(tensor)
    if isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _torch_view()(name, tensor)
    if isinstance(tensor, View):
        return tensor
    if hasattr(tensor, "__dlpack__"):
        kind, index = tensor.__dlpack_device__()
        if kind == dlpack.CUDA:
            return ForeignView(name, tensor, int(index))
        return DLPackView(tensor, dlpack.to_numpy(name, tensor))
    raise TypeError(
        f"{name}: got {type(tensor).__name__}, expected a NumPy array, a torch tensor "
        "or another DLPack tensor"
    )


@functools.cache
def _torch_view() -> Callable[[str, Tensor], View]:
    from tvm_attn.runtime.torch_tensors import TorchView

    return TorchView


def overlap(first: View, second: View) -> bool:
    """Whether two tensors share an element, or are too entangled to tell."""
    (start, stop), (other_start, other_stop) = first.span(), second.span()
    if (
        (stop <= other_start or other_stop <= start)
        and first.is_original()
        and second.is_original()
    ):
        return False
    try:
        one, other = (
            x.addresses() if x.device or x.is_original() else x.numpy() for x in (first, second)
        )
        return bool(np.shares_memory(one, other, max_work=_OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True
