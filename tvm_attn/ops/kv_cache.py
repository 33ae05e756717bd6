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

_STORED = (*FLOAT_DTYPES, "int8")
_AXES = "[B or pages, Hkv, slots, D]"
_SCALE_AXES = "the cache's first three axes"


class KVCache:
    """`inputs` gathers the call's views by name."""

    def __init__(
        self,
        inputs: dict[str, View],
        batch: int,
        k_cache: Any,
        v_cache: Any,
        page_table: Any,
        k_scale: Any,
        v_scale: Any,
    ) -> None:
        self.inputs, self.batch, self.left = inputs, batch, UNBOUNDED
        k = inputs["k_cache"] = checks.tensor("k_cache", k_cache, _STORED, _AXES, *[None] * 4)
        self.slots = self.pages, self.kv_heads, self.page_size = k.shape[:3]
        v = checks.tensor("v_cache", v_cache, (k.dtype,), _AXES, *self.slots, None)
        inputs["v_cache"], self.dtype = v, k.dtype
        self.dims = checks.head_size("k_cache", k), checks.head_size("v_cache", v)
        self.k, self.v = dense_rows(k), dense_rows(v)
        self.capacity, self.limited_by = self.page_size, ""
        if page_table is not None:
            table = self.add("page_table", page_table, INDICES, "[B, max_pages]", None)
            self.capacity *= table.shape[1]
        elif self.pages != batch:
            raise ValueError(
                f"k_cache: got a batch of {self.pages}, expected {batch}, or a page_table"
            )
        self._scales = self._scale("k_scale", k_scale) | self._scale("v_scale", v_scale)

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
        if dtype != self.dtype and (self.dtype != "int8" or dtype == "float64"):
            also = "" if dtype == "float64" else " or int8"
            raise TypeError(f"k_cache: got dtype {self.dtype}, expected {name}'s {dtype}{also}")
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
        if self.dtype != "int8":
            if scale is not None:
                raise ValueError(f"{name}: got a scale, expected None with a {self.dtype} cache")
            return {}
        if scale is None:
            raise ValueError(f"{name}: got None, expected a scale with an int8 cache")
        if isinstance(scale, numbers.Number):
            view = placed(
                np.array(scalars.quantization_step(name, scale), np.float32), self.k.device
            )
        else:
            view = checks.tensor(name, scale, FLOAT_DTYPES)
        self.inputs[name] = view
        strides = checks.broadcast(name, view.shape, view.strides, self.slots, _SCALE_AXES)
        return {name: operand(view, 3, strides)}
