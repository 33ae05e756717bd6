"""An attention implementation for Hugging Face transformers."""

from __future__ import annotations

import functools

from transformers import AttentionInterface, AttentionMaskInterface

from tvm_attn.transformers import batching, guards
from tvm_attn.transformers.attention import attention_forward
from tvm_attn.transformers.cache import InPlaceCache
from tvm_attn.transformers.masks import make_mask
from tvm_attn.transformers.names import INT8_NAME, NAME

__all__ = ["InPlaceCache", "register"]


def register() -> None:
    """Make `from_pretrained(..., attn_implementation="tvm_attn")` available, and
    "tvm_attn_int8", which runs both products in 8 bits."""
    for name, quantize in ((NAME, None), (INT8_NAME, "int8")):
        function = functools.partial(attention_forward, quantize)
        AttentionInterface.register(name, function)
        # KOSMOS-2.5's vision layers look for an attribute, and would fall back to `eager`.
        setattr(AttentionInterface, name, staticmethod(function))
        # Without a mask function of the same name, transformers drops padding silently.
        AttentionMaskInterface.register(name, make_mask)
    guards.install()
    batching.install()
