"""Arithmetic on shapes, strides and dtypes. Calls repeat these, so each result is kept."""

from __future__ import annotations

import functools
import math

import numpy as np

Ints = tuple[int, ...]
BEYOND_NUMPY = ("bfloat16", "float8_e4m3fn")


def dtype_name(dtype: object) -> str:
    """Returns the name of a dtype of torch or NumPy, or of a scalar type such as `np.float32`."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


@functools.lru_cache
def in_elements(dtype: np.dtype, strides: tuple[int, ...]) -> tuple[str, tuple[int, ...], bool]:
    """Returns the dtype's name, the strides in elements, and whether those are exact."""
    name = dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"
    size = dtype.itemsize or 1
    return name, tuple(n // size for n in strides), not any(n % size for n in strides)


@functools.lru_cache
def taken_strides(shape: Ints, strides: Ints) -> Ints:
    """Normalises the strides that no index uses: an axis of size 1 gets 0, or 1 if it is last."""
    axes = enumerate(zip(shape, strides, strict=True), 1)
    return tuple(stride if size != 1 else int(n == len(shape)) for n, (size, stride) in axes)


@functools.lru_cache
def dense_strides(shape: Ints) -> Ints:
    return taken_strides(shape, tuple(math.prod(shape[n + 1 :]) for n in range(len(shape))))


@functools.lru_cache
def reshaped_strides(shape: Ints, strides: Ints, new_shape: Ints) -> Ints | None:
    """Returns the strides of the same memory in a new shape, or None if that needs a copy."""
    if 0 in shape:
        return dense_strides(new_shape)
    # A run is the size and stride of neighbouring axes that can be indexed as one.
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if runs and runs[-1][1] == size * stride:
            size *= runs.pop()[0]
        runs.append((size, stride))
    found = []
    for size in reversed(new_shape):
        left, stride = runs.pop() if size != 1 else (1, 0)
        if left % size:
            return None
        found.append(stride)
        if left > size:
            runs.append((left // size, stride * size))
    return taken_strides(new_shape, tuple(reversed(found)))


@functools.lru_cache
def reach(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> tuple[int, int]:
    """Returns the first and the end of a tensor's bytes, relative to its pointer."""
    size = numpy_dtype(dtype).itemsize
    ends = [(count - 1) * stride * size for count, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), size + sum(end for end in ends if end > 0)


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    if name in BEYOND_NUMPY:
        try:
            import ml_dtypes
        except ImportError:
            raise TypeError(f"this call on {name} tensors needs the package ml_dtypes") from None
        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


@functools.lru_cache
def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether some axis has a stride within the span of the axes with smaller strides."""
    span = 1
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < span:
            return 0 not in shape
        span += stride * (size - 1)
    return False
