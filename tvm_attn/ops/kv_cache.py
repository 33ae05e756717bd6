"""Checks a KV cache's tensors, and turns them into a kernel's arguments."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.memory import dense_rows, placed
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.tensors import Ints, View
from tvm_attn.spec import (
    CACHE_DTYPES,
    FLOAT_DTYPES,
    INDICES,
    INT4,
    INT4_GROUPS,
    INT4_MULTIPLE,
    MAX_HEAD_DIM,
)

Scales: TypeAlias = Tensor | float | None
ARRAY_DTYPES = tuple("uint8" if dtype == INT4 else dtype for dtype in CACHE_DTYPES)
CACHE_AXES = "[B or pages, Hkv, slots, D]"
SCALE_AXES = "the cache's first three axes"


def format_of(array_dtype: str) -> str:
    """Returns the dtype of the values in a cache whose array has this dtype."""
    return INT4 if array_dtype == "uint8" else array_dtype


def columns_of(array_dtype: str, last_axis: int) -> int:
    """Returns the head size of a cache, from its array's dtype and last axis."""
    return 2 * last_axis if format_of(array_dtype) == INT4 else last_axis


def group_scales(name: str, scale: Scales, slots: Ints) -> View:
    """Checks the scales of a 4-bit cache."""
    axes = f"[B or pages, Hkv, slots, {INT4_GROUPS}], as a cache of uint8 holds 4 bits"
    return checks.tensor(name, scale, FLOAT_DTYPES, axes, *slots, INT4_GROUPS)


def _head_size(name: str, cache: View) -> int:
    if format_of(cache.dtype) != INT4:
        return checks.head_size(name, cache)
    size = columns_of(cache.dtype, cache.shape[3])
    if size % INT4_MULTIPLE or not 0 < size <= MAX_HEAD_DIM:
        raise ValueError(
            f"{name}: got uint8, which holds 4 bits, and so head size {size}; "
            f"expected a multiple of {INT4_MULTIPLE} up to {MAX_HEAD_DIM}"
        )
    return size


def has_slot_scales(scales: View, slots: Ints) -> bool:
    """Whether the scales have an entry for each slot, which a token's heads may share."""
    if len(scales.shape) > len(slots):
        return True
    by_page, _, by_slot = checks.broadcast("scale", scales.shape, scales.strides, slots, SCALE_AXES)
    pages, _, page_size = slots
    return bool(scales.shape and (by_page or pages == 1) and (by_slot or page_size == 1))


class KVCache:
    """A checked cache with its tables and scales. `inputs` gathers the call's views by name.

    A write may have no V, and needs no page table if `slots` is among its inputs.
    """

    def __init__(
        self,
        inputs: dict[str, View],
        batch: int,
        k_cache: Tensor,
        v_cache: Tensor | None,
        page_table: Tensor | None,
        k_scale: Scales,
        v_scale: Scales,
        has_values: bool = True,
    ) -> None:
        self.inputs = inputs
        self.batch = batch
        self.left = UNBOUNDED  # how many keys before the new tokens are read
        k = inputs["k_cache"] = checks.tensor(
            "k_cache", k_cache, ARRAY_DTYPES, CACHE_AXES, None, None, None, None
        )
        self.slots = self.pages, self.kv_heads, self.page_size = k.shape[:3]
        self.dtype = self.v_dtype = format_of(k.dtype)
        self.k = dense_rows(k)
        self.v = None
        self.dims = _head_size("k_cache", k), 0
        if has_values:
            v = checks.tensor("v_cache", v_cache, ARRAY_DTYPES, CACHE_AXES, *self.slots, None)
            inputs["v_cache"] = v
            self.v = dense_rows(v)
            self.v_dtype = format_of(v.dtype)
            self.dims = self.dims[0], _head_size("v_cache", v)
            is_slice = v.pointer == k.pointer and self.dims[0] != self.dims[1]
            if self.dtype == INT4 and is_slice and 0 not in k.shape:
                raise ValueError(
                    "v_cache: got a slice of a 4-bit k_cache, whose rotation mixes its columns; "
                    "expected a cache of its own"
                )
        self.capacity = self.page_size  # the most keys that a sequence may hold
        self.limited_by = ""  # what has lowered the capacity, for an error to name
        if page_table is not None:
            table = self.add("page_table", page_table, INDICES, "[B, max_pages]", None)
            self.capacity *= table.shape[1]
        elif self.pages < batch and "slots" not in inputs:
            raise ValueError(
                f"k_cache: got a batch of {self.pages}, expected at least {batch}, or a page_table"
            )
        self.dense_scales: dict[str, View] = {}  # as the kernel takes them
        self._scales = self._scale("k_scale", k_scale, self.dtype)
        if has_values:
            self._scales |= self._scale("v_scale", v_scale, self.v_dtype)

    def add(
        self, name: str, value: Tensor, dtypes: Sequence[str], axes: str = "[B]", *sizes: int | None
    ) -> View:
        """Checks and keeps a tensor that has an entry for each sequence."""
        view = self.inputs[name] = checks.tensor(name, value, dtypes, axes, self.batch, *sizes)
        return view

    def add_beams(self, beam_table: Tensor | None, appended: int) -> None:
        if beam_table is not None:
            table = self.add("beam_table", beam_table, INDICES, "[B, tokens]", None)
            self.limit(table.shape[1] + appended, "the tokens that beam_table covers")

    def limit(self, keys: int, reason: str) -> None:
        if keys < self.capacity:
            self.capacity = keys
            self.limited_by = reason

    def require(self, name: str, dtype: str, dims: Ints) -> None:
        """Raises unless tokens of this dtype and these head sizes suit the cache."""
        for cache, own in ("k_cache", self.dtype), ("v_cache", self.v_dtype):
            if (dtype == "float64") != (own == "float64"):
                expected = "float64" if dtype == "float64" else "any other than float64"
                raise TypeError(
                    f"{cache}: got dtype {own}, expected {expected} for {name}'s {dtype}"
                )
        for cache, own_size, size in zip(("k_cache", "v_cache"), self.dims, dims, strict=False):
            if own_size != size:
                holds = ", as uint8 holds 4 bits" if self.inputs[cache].dtype == "uint8" else ""
                raise ValueError(f"{cache}: got head size {own_size}{holds}, expected {size}")

    def arguments(self) -> Arguments:
        get = self.inputs.get
        arguments = {
            "k": operand(self.k, 3),
            "v": operand(self.v, 3),
            "lengths": operand(get("lengths") or get("starts"), 1),
            "batch": self.batch,
            "kv_heads": self.kv_heads,
            "keys": self.capacity,
            "pages": self.pages,
            "page_size": self.page_size,
            "left": self.left,
            **self._scales,
        }
        for name in ("page_table", "beam_table", "active"):
            if view := get(name):
                arguments[name] = operand(view, len(view.shape))
        return arguments

    def _scale(self, name: str, scale: Scales, dtype: str) -> Arguments:
        if not checks.has_scales(name, scale, dtype):
            return {}
        if dtype == INT4:
            self.inputs[name] = group_scales(name, scale, self.slots)
            self.dense_scales[name] = dense_rows(self.inputs[name])
            return {name: operand(self.dense_scales[name], 3)}
        if isinstance(scale, numbers.Number):
            view = placed(
                np.array(scalars.quantization_scale(name, scale), np.float32), self.k.device
            )
        else:
            view = checks.tensor(name, scale, FLOAT_DTYPES)
        self.inputs[name] = self.dense_scales[name] = view
        strides = checks.broadcast(name, view.shape, view.strides, self.slots, SCALE_AXES)
        return {name: operand(view, 3, strides)}
