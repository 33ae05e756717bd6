"""`InPlaceCache`."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from tvm_attn.transformers.formats import Format, check_format, narrowed, widened

_SPARE_TOKENS = 256
# A room's memory is shared by `slots`, `writable`, the layer's view and the storage object.
_OWN_REFERENCES = 4
# Shallow copies of a layer share their rooms, and may be used on several threads.
_appending = threading.Lock()


class InPlaceCache(DynamicCache):
    """A `DynamicCache` that keeps spare room, so that a new token does not copy all the others.

    With the model's `config`, sliding-window layers stay short. With a `dtype`, keys and values are
    stored in that, whatever the model computes in: a float dtype, `torch.float8_e4m3fn`,
    `torch.int8` or "int4". `value_dtype` gives the values another one.
    """

    def __init__(
        self,
        config: PreTrainedConfig | None = None,
        *,
        dtype: Format | None = None,
        value_dtype: Format | None = None,
    ) -> None:
        check_format("dtype", dtype)
        check_format("value_dtype", value_dtype)
        super().__init__(config=config)
        self.formats = dtype, value_dtype or dtype
        self.layers: list[Any] = [
            _InPlaceLayer() if type(layer) is DynamicLayer else layer for layer in self.layers
        ]
        if not self.layers:
            self.layer_class_to_replicate = _InPlaceLayer

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **options: Any
    ) -> Any:
        # Layers of other kinds keep more than keys and values, and compute with what they keep.
        kind = type(self.layers[layer_idx]) if layer_idx < len(self.layers) else _InPlaceLayer
        if kind not in (_InPlaceLayer, DynamicSlidingWindowLayer):
            return super().update(key_states, value_states, layer_idx, *args, **options)
        of_keys, of_values = self.formats
        new = narrowed(key_states, of_keys), narrowed(value_states, of_values)
        keys, values = super().update(*new, layer_idx, *args, **options)
        return widened(keys, of_keys, key_states), widened(values, of_values, value_states)


class _Room:
    """A `[B,H,capacity,D]` tensor whose first `filled` tokens have been handed out as views.

    As in the stock cache, a tensor that was handed out never changes. Its holder may be a copy of
    the layer, the caller, or a graph that waits for its backward pass.
    """

    def __init__(self, held: Tensor, new: Tensor) -> None:
        batch, heads, count, width = new.shape
        self.filled = _length(held)
        capacity = (self.filled + count) * 5 // 4 + _SPARE_TOKENS
        self.slots = new.new_empty((batch, heads, capacity, width))
        # Autograd does not take a write through this alias for a change to the views it has saved.
        self.writable = self.slots.data
        if self.filled:
            self.slots[:, :, : self.filled] = held

    def append(self, held: Tensor, new: Tensor) -> Tensor | None:
        """`held` and `new`, if `held` is the start of this room and the slots after it are free."""
        slots, length = self.slots, _length(held)
        batch, heads, capacity, width = slots.shape
        # Beam search and the like replace `held` by a tensor of their own.
        if held.data_ptr() != slots.data_ptr() or held.stride() != slots.stride():
            return None
        if held.shape != (batch, heads, length, width) or length + new.shape[2] > capacity:
            return None
        if slots.is_inference() and not torch.is_inference_mode_enabled():
            return None
        with _appending:
            if length != self.filled and self._has_other_views():
                return None
            return self.write(length, new)

    def write(self, start: int, new: Tensor) -> Tensor:
        count = new.shape[2]
        self.writable.narrow(2, start, count).copy_(new)
        self.filled = start + count
        return self.slots.narrow(2, 0, self.filled)

    def _has_other_views(self) -> bool:
        """After a `crop`, a view from before it may still show the slots that would be reused."""
        storage = self.slots.untyped_storage()
        return torch._C._storage_Use_Count(storage._cdata) > _OWN_REFERENCES


class _InPlaceLayer(DynamicLayer):
    """`keys` and `values` are the first tokens of longer tensors."""

    keys: Tensor
    values: Tensor
    _key_room: _Room | None = None
    _value_room: _Room | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **options: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        _check_extends(self.keys, key_states)
        _check_extends(self.values, value_states)
        self._key_room, self.keys = _append(self._key_room, self.keys, key_states)
        self._value_room, self.values = _append(self._value_room, self.values, value_states)
        return self.keys, self.values

    def reset(self) -> None:
        self._key_room = self._value_room = None
        super().reset()


def _length(held: Tensor) -> int:
    return held.shape[-2] if held.ndim > 1 else 0  # a new layer holds a tensor of shape [0]


def _check_extends(held: Tensor, new: Tensor) -> None:
    old, added = held.shape, new.shape
    if len(old) > 1 and (old[:-2] != added[:-2] or old[-1] != added[-1]):
        shapes = f"got states of shape {tuple(added)}, expected ones that extend"
        raise ValueError(f"cache: {shapes} {tuple(old)}")


def _append(room: _Room | None, held: Tensor, new: Tensor) -> tuple[_Room | None, Tensor]:
    needs_graph = torch.is_grad_enabled() and (held.requires_grad or new.requires_grad)
    is_alike = new.ndim == 4 and held.dtype == new.dtype and held.device == new.device
    if needs_graph or torch.compiler.is_compiling() or not is_alike:
        return None, torch.cat([held, new], dim=-2)
    if room is not None and (extended := room.append(held, new)) is not None:
        return room, extended
    room = _Room(held, new)
    return room, room.write(room.filled, new)
