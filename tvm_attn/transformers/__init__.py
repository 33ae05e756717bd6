"""An attention implementation for Hugging Face transformers."""

from __future__ import annotations

import functools
import math
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.masking_utils import sdpa_mask

from tvm_attn.ops.probabilities import attention_probabilities
from tvm_attn.torch import attend, autocast

__all__ = ["InPlaceCache", "register"]
NAME, INT8_NAME = "tvm_attn", "tvm_attn_int8"
_SPARE_TOKENS = 256


def register() -> None:
    """Make `from_pretrained(..., attn_implementation="tvm_attn")` available, and
    "tvm_attn_int8", which runs both products in 8 bits."""
    for name, quantize in ((NAME, None), (INT8_NAME, "int8")):
        AttentionInterface.register(name, functools.partial(_attention, quantize))
        # Without a mask function of the same name, transformers drops padding silently.
        AttentionMaskInterface.register(name, _mask)


def _model_code(config_type: type) -> ModuleType | None:
    name = config_type.__module__.replace("configuration_", "modeling_")
    return sys.modules.get(name) if ".modeling_" in name else None


@torch.compiler.assume_constant_result
def _knows_causality(config_type: type) -> bool:
    """Only models that support `sdpa` keep `is_causal` true. For the others, the mask says all."""
    return _supports_sdpa(config_type)


@functools.cache
def _supports_sdpa(config_type: type) -> bool:
    code = _model_code(config_type)
    members = vars(code).values() if code else ()
    models: list[Any] = [
        member
        for member in members
        if isinstance(member, type)
        and issubclass(member, PreTrainedModel)
        and member is not PreTrainedModel
    ]
    return bool(models) and all(model._supports_sdpa for model in models)


def _mask(*args: Any, config: Any = None, **options: Any) -> Tensor | None:
    """`sdpa`'s mask: bool, with sliding windows in it, or None where causal says all."""
    code = _model_code(type(config))
    # Such a model would add this mask to its own scores, and be silently wrong.
    if code and not hasattr(code, "ALL_ATTENTION_FUNCTIONS"):
        raise ValueError(
            f"attn_implementation: got {NAME!r}, but {config.model_type} models compute "
            "attention themselves; expected 'eager' or 'sdpa' for them"
        )
    if not _knows_causality(type(config)):
        options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(*args, config=config, **options)


def _attention(
    quantize: str | None,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if is_causal is None:
        config = getattr(module, "config", None)
        is_trusted = config is None or _knows_causality(type(config))
        is_causal = is_trusted and getattr(module, "is_causal", True)
    # No mask on a causal layer means top-left, except that one new token sees the whole cache.
    causal = False
    if is_causal and attention_mask is None and query.shape[2] > 1:
        causal = True

    mask = _add_bias(attention_mask, position_bias)
    if mask is not None:
        mask = mask[..., : key.shape[2]]
    if query.shape[0] == 1:  # learned queries are shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    # As [B,L,H,D] views, the result comes out in the layout that the model wants next.
    q, k, v = (x.transpose(1, 2) for x in autocast(query, key, value))
    sinks = None if s_aux is None else s_aux.reshape(-1)
    out = attend(q, k, v, mask, causal, scaling, softcap or None, sinks, "blhd", quantize, dropout)
    if not options.get("output_attentions") and not _is_collecting_attentions():
        return out, None
    scores: dict[str, Any] = {"scale": scaling, "softcap": softcap or None, "sinks": sinks}
    seen: dict[str, Any] = {"mask": mask, "causal": causal, "align": "top_left"}
    return out, attention_probabilities(q, k, **seen, **scores, layout="blhd")


def _is_collecting_attentions() -> bool:
    """Some models, such as GPT-2, do not pass `output_attentions` on."""
    collector = getattr(
        sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None
    )
    if collector is None or torch.compiler.is_compiling():
        return False
    return any("attentions" in name for name in collector.get() or ())


def _add_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias


class InPlaceCache(DynamicCache):
    """A `DynamicCache` that keeps spare room, so that a new token does not copy all the others.

    With the model's `config`, sliding-window layers stay short.
    """

    def __init__(self, config: Any = None) -> None:
        super().__init__(config=config)
        self.layers: list[Any] = [
            _InPlaceLayer() if type(layer) is DynamicLayer else layer for layer in self.layers
        ]
        if not self.layers:
            self.layer_class_to_replicate = _InPlaceLayer


class _InPlaceLayer(DynamicLayer):
    """`keys` and `values` are the first tokens of longer tensors."""

    keys: Tensor
    values: Tensor
    _rooms: tuple[Tensor | None, Tensor | None] = (None, None)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **options: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        length = self.get_seq_length()
        key_room, self.keys = _append(self._rooms[0], self.keys, length, keys)
        value_room, self.values = _append(self._rooms[1], self.values, length, values)
        self._rooms = key_room, value_room
        return self.keys, self.values


def _append(room: Tensor | None, held: Tensor, length: int, new: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, count, width = new.shape
    if length and (held.shape[:2], held.shape[3]) != ((batch, heads), width):
        shapes = f"got states of shape {tuple(new.shape)}, expected ones that extend"
        raise ValueError(f"cache: {shapes} {tuple(held.shape)}")
    # Beam search and the like replace `held` by a tensor of their own.
    if (
        room is None
        or held.data_ptr() != room.data_ptr()
        or (held.shape[:2], held.stride()) != (room.shape[:2], room.stride())
        or length + count > room.shape[2]
        or room.is_inference() > torch.is_inference_mode_enabled()
    ):
        room = new.new_empty((batch, heads, (length + count) * 5 // 4 + _SPARE_TOKENS, width))
        if length:
            room[:, :, :length] = held
    room[:, :, length : length + count] = new
    return room, room[:, :, : length + count]
