"""One layer's part of vLLM's KV cache, seen as ours without a copy."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

import tvm_attn


class Scales(NamedTuple):
    """These are a layer's scales, which only a float8 cache has a use for."""

    k_scale: float = 1.0
    v_scale: float = 1.0


class PagedCache:
    """vLLM allocates `[pages,Hkv,page_size,D+Dv]`. A head's page holds its keys, then values."""

    def __init__(self, tensor: torch.Tensor, head_size: int, scales: Scales) -> None:
        self.tensor = tensor
        self.given_scales = scales
        self.scales: dict[str, Any] = {}
        if tensor.dtype == torch.uint8:  # This is how vLLM holds float8.
            tensor = tensor.view(torch.float8_e4m3fn)
            self.scales = {name: x for name, x in scales._asdict().items() if x != 1}
        pages, heads, page_size, width = tensor.shape
        sizes = page_size * head_size, page_size * (width - head_size)
        # `view` refuses a layout in which a head's page is not one block.
        k, v = tensor.view(pages, heads, -1).split(sizes, 2)
        self.k = k.unflatten(2, (page_size, -1))
        self.v = v.unflatten(2, (page_size, -1))

    def write(self, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        """A slot of -1 marks padding. Either the tokens or the slots may be padded beyond that."""
        if k.shape[0] != slots.shape[0]:
            count = min(k.shape[0], slots.shape[0])
            k, v, slots = k[:count], v[:count], slots[:count]
        try:
            tvm_attn.write_cache(k, v, self.k, self.v, slots=slots, **self.scales)
        except ValueError:
            # vLLM sends tokens that nobody will read to page 0, where their slots may repeat. Any
            # other fault is raised again.
            kept = self._without_repeats(slots)
            tvm_attn.write_cache(k, v, self.k, self.v, slots=kept, **self.scales)

    def _without_repeats(self, slots: torch.Tensor) -> np.ndarray:
        """Of the tokens that share a slot of page 0, only the first is kept."""
        values = slots.numpy()
        is_kept = (values < 0) | (values >= self.tensor.shape[2])
        is_kept[np.unique(values, return_index=True)[1]] = True
        return np.where(is_kept, values, -1)
