"""The pattern of the kernels' dropout, written out. `kernels/common/dropout.py` explains it."""

from __future__ import annotations

import numpy as np

_PLACE_FACTORS = (0x5851F42D4C957F2D, 0x14057B7EF767814F, 0x2545F4914F6CDD1D)
_WIDE = (0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35)
_NARROW = (0x7FEB352D, 0x846CA68B)


def kept_pairs(seed: int, dropout_p: float, shape: tuple[int, int, int, int]) -> np.ndarray:
    """Returns which pairs of a `[B,H,L,S]` call the kernels keep."""
    key = np.array([seed % 2**64], np.uint64)
    places = np.indices(shape[:3], np.uint64, sparse=True)
    for index, factor in zip(places, _PLACE_FACTORS, strict=True):
        key = key + index * factor
    key = _stir(_stir(key ^ (key >> 32), _WIDE[0]), _WIDE[1])[..., None]
    column = _stir(np.arange(shape[3], dtype=np.uint32), _NARROW[1])
    numbers = _stir(column ^ key.astype(np.uint32), _NARROW[0])
    numbers += (key >> 32).astype(np.uint32)
    numbers *= _NARROW[1]
    return numbers.view(np.int32) >= min(round(dropout_p * 2**32), 2**32 - 1) - 2**31


def _stir(x: np.ndarray, factor: int) -> np.ndarray:
    x = x * factor
    x ^= x >> (4 * x.itemsize - 1)
    return x
