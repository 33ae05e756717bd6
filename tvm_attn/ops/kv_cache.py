"""A KV cache's arguments, checked."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.memory import dense_rows, placed
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.tensors import Ints, View
from tvm_attn.spec import FLOAT_DTYPES, INDICES

CACHE_DTYPES = (*FLOAT_DTYPES, "int8")
CACHE_AXES = "[B or pages, Hkv, slots, D]"
SCALE_AXES = "the cache's first three axes"


def has_slot_scales(scales: View, slots: Ints) -> bool:
    """Whether they have an entry for each slot, though a token's heads may share it."""
    by_page, _, by_slot = checks.broadcast("scale", scales.shape, scales.strides, slots, SCALE_AXES)
    pages, _, page_size = slots
    return bool(scales.shape and (by_page or pages == 1) and (by_slot or page_size == 1))


class KVCache:
    """`inputs` gathers the call's views by name. A write may have no V, and with `slots` among
    its inputs it needs no table."""

    def __init__(
        self,
        inputs: dict[str, View],
        batch: int,
        k_cache: Any,
        v_cache: Any,
        page_table: Any,
        k_scale: Any,
        v_scale: Any,
        has_values: bool = True,
    ) -> None:
        self.inputs, self.batch, self.left = inputs, batch, UNBOUNDED
        k = inputs["k_cache"] = checks.tensor(
            "k_cache", k_cache, CACHE_DTYPES, CACHE_AXES, *[None] * 4
        )
        self.slots = self.pages, self.kv_heads, self.page_size = k.shape[:3]
        self.dtype, self.k, self.v = k.dtype, dense_rows(k), None
        self.dims = checks.head_size("k_cache", k), 0
        if has_values:
            v = checks.tensor("v_cache", v_cache, (k.dtype,), CACHE_AXES, *self.slots, None)
            inputs["v_cache"], self.v = v, dense_rows(v)
            self.dims = self.dims[0], checks.head_size("v_cache", v)
        self.capacity, self.limited_by = self.page_size, ""
        if page_table is not None:
            table = self.add("page_table", page_table, INDICES, "[B, max_pages]", None)
            self.capacity *= table.shape[1]
        elif self.pages != batch and "slots" not in inputs:
            raise ValueError(
                f"k_cache: got a batch of {self.pages}, expected {batch}, or a page_table"
            )
        self._scales = self._scale("k_scale", k_scale)
        if has_values:
            self._scales |= self._scale("v_scale", v_scale)

    def add(
        self, name: str, value: Any, dtypes: Any, axes: str = "[B]", *sizes: int | None
    ) -> View:
        """Check and keep a tensor that has an entry for each sequence."""
        view = self.inputs[name] = checks.tensor(name, value, dtypes, axes, self.batch, *sizes)
        return view

    def add_beams(self, beam_table: Any, appended: int) -> None:
        if beam_table is not None:
            table = self.add("beam_table", beam_table, INDICES, "[B, tokens]", None)
            self.limit(table.shape[1] + appended, "the tokens that beam_table covers")

    def limit(self, keys: int, reason: str) -> None:
        if keys < self.capacity:
            self.capacity, self.limited_by = keys, reason

    def require(self, name: str, dtype: str, dims: Ints) -> None:
        """That tokens of this dtype and these head sizes go with the cache."""
        if (dtype == "float64") != (self.dtype == "float64"):
            expected = "float64" if dtype == "float64" else "any other than float64"
            raise TypeError(
                f"k_cache: got dtype {self.dtype}, expected {expected} for {name}'s {dtype}"
            )
        for cache, own, size in zip(("k_cache", "v_cache"), self.dims, dims, strict=False):
            if own != size:
                raise ValueError(f"{cache}: got head size {own}, expected {size}")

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

    def _scale(self, name: str, scale: Any) -> Arguments:
        if not checks.has_scales(name, scale, self.dtype):
            return {}
        if isinstance(scale, numbers.Number):
            view = placed(
                np.array(scalars.quantization_step(name, scale), np.float32), self.k.device
            )
        else:
            view = checks.tensor(name, scale, FLOAT_DTYPES)
        self.inputs[name] = view
        strides = checks.broadcast(name, view.shape, view.strides, self.slots, SCALE_AXES)
        return {name: operand(view, 3, strides)}
