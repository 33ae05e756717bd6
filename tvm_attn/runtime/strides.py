"""Arithmetic on shapes, strides and dtypes. Calls repeat these, so each result is kept."""

from __future__ import annotations

import functools
import math

import numpy as np

Ints = tuple[int, ...]


@functools.lru_cache
def in_elements(dtype: np.dtype, strides: tuple[int, ...]) -> tuple[str, tuple[int, ...], bool]:
    """The dtype's name, the strides in elements, and whether those are exact."""
    name, size = dtype.name if dtype.isnative else f"byte-swapped {dtype.name}", dtype.itemsize or 1
    return name, tuple(n // size for n in strides), not any(n % size for n in strides)


@functools.lru_cache
def taken_strides(shape: Ints, strides: Ints) -> Ints:
    """An axis of size 1 gets the stride 0, or 1 if it is the last."""
    axes = enumerate(zip(shape, strides, strict=True), 1)
    return tuple(stride if size != 1 else int(n == len(shape)) for n, (size, stride) in axes)


@functools.lru_cache
def dense_strides(shape: Ints) -> Ints:
    return taken_strides(shape, tuple(math.prod(shape[n + 1 :]) for n in range(len(shape))))


@functools.lru_cache
def reshaped_strides(shape: Ints, strides: Ints, new_shape: Ints) -> Ints | None:
    if 0 in shape:
        return dense_strides(new_shape)
    runs: list[tuple[int, int]] = []  # the size and stride of axes that step as one
    for size, stride in zip(shape, strides, strict=True):
        if size != 1:
            runs.append(
                (size * (runs.pop()[0] if runs and runs[-1][1] == size * stride else 1), stride)
            )
    found = []
    for size in reversed(new_shape):
        left, stride = runs.pop() if size != 1 else (1, 0)
        if left % size:
            return None
        found.append(stride)
        runs += [(left // size, stride * size)] * (left > size)
    return taken_strides(new_shape, tuple(reversed(found)))


@functools.lru_cache
def reach(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> tuple[int, int]:
    size = numpy_dtype(dtype).itemsize
    steps = [(count - 1) * stride * size for count, stride in zip(shape, strides, strict=True)]
    return sum(step for step in steps if step < 0), size + sum(step for step in steps if step > 0)


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        try:
            import ml_dtypes
        except ImportError:
            raise TypeError("this call on bfloat16 tensors needs the package ml_dtypes") from None
        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


@functools.lru_cache
def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether some axis steps into the span of the axes with smaller strides."""
    span = 1
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < span:
            return 0 not in shape
        span += stride * (size - 1)
    return False
