"""Lets `generate_batch` and the other ways into continuous batching run on the kernels.

transformers admits a fixed list of names there and has no hook, so two of its methods are wrapped.
A model then gets the masks and keys that it would get under `sdpa`, but as lazy tensors.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs

from tvm_attn.transformers.lazy import LazyTensor
from tvm_attn.transformers.mixed_batch import MixedBatch, PagedStates
from tvm_attn.transformers.names import NAMES


@functools.cache
def install() -> None:
    """Wraps the two methods, once. They do nothing more for another implementation."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    model_inputs = ContinuousBatchingIOs.get_model_kwargs

    @functools.wraps(switch)
    def keep_or_switch(self: Any, model: Any, *args: Any, **options: Any) -> None:
        if model.config._attn_implementation not in NAMES:
            switch(self, model, *args, **options)

    @functools.wraps(model_inputs)
    def lazy_model_inputs(self: Any, use_padding: bool = False) -> Any:
        inputs = model_inputs(self, use_padding)
        if self.config._attn_implementation not in NAMES:
            return inputs
        if use_padding and self.device.type != "cpu":
            # A replayed graph would keep the page table of the step that it was captured in.
            raise ValueError(
                "continuous_batching_config: got CUDA graphs or compiling on a GPU, expected "
                "neither with tvm_attn; pass use_cuda_graph=False and default_compile_level=0"
            )
        return inputs | _masks_and_cache(inputs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_or_switch
    ContinuousBatchingIOs.get_model_kwargs = lazy_model_inputs


def _masks_and_cache(inputs: dict[str, Any]) -> dict[str, Any]:
    cache = inputs["cache"]
    batches = {
        kind: MixedBatch(allocator, inputs) for kind, allocator in cache.cache_allocators.items()
    }
    masks = {
        kind: LazyTensor.of(batch, (1, 1, batch.queries, batch.keys), cache.dtype, cache.device)
        for kind, batch in batches.items()
    }
    return {
        "attention_mask": masks if len(masks) > 1 else masks.popitem()[1],
        "is_causal": False,  # the masks say it
        "cache": _StepCache(cache, batches),
    }


class _StepCache(PagedAttentionCache):
    """The cache as one step sees it. An update writes the new tokens, and copies no old ones."""

    def __init__(self, cache: PagedAttentionCache, batches: dict[str, MixedBatch]) -> None:
        self.__dict__.update(vars(cache))
        self.batches = batches

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        allocator = self.layer_to_allocator[layer_idx]
        batch = self.batches[allocator.layer_type]
        if batch.page_table is None:
            return super().update(key_states, value_states, layer_idx, kwargs)
        states = []
        for new, pages in zip(
            (key_states, value_states), allocator._kv_page_views[layer_idx], strict=True
        ):
            pages.flatten(0, 1).index_copy_(0, batch.new_slots, new[0].transpose(0, 1))
            shape = (1, new.shape[1], batch.keys, new.shape[3])
            states.append(LazyTensor.of(PagedStates(pages, batch), shape, new.dtype, new.device))
        return tuple(states)
