"""vLLM's CPU attention back end, with these kernels in place of its own.

vLLM still allocates the cache and describes each batch. Its kernels store a page's keys in another
order than ours, so whichever writes a cache also has to read it. That is settled for each layer
when it is made, and never for a single call.
"""

from __future__ import annotations

import copy
import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import AttentionLayer, AttentionType
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.kv_cache_interface import AttentionSpec

import tvm_attn
from tvm_attn.tracing.trace import ModFunction
from tvm_attn.vllm import logger
from tvm_attn.vllm.cache import PagedCache, Scales

_ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
_FLOAT8 = ("fp8", "fp8_e4m3")
_CACHE_DTYPES = ("auto", "float16", "bfloat16", *_FLOAT8)
_NO_WINDOW = -1


class Backend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder


class MetadataBuilder(cpu_attn.CPUAttentionMetadataBuilder):
    """vLLM's builder refuses a float8 cache where vLLM's kernels cannot read one, as on AVX2."""

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        layers = vllm_config.compilation_config.static_forward_context
        kernels = [getattr(layers[name], "impl", None) for name in layer_names]
        are_ours = all(isinstance(x, Attention) and not x.left_to_vllm for x in kernels)
        if are_ours and vllm_config.cache_config.cache_dtype in _FLOAT8:
            # The dtype steers only the plan for vLLM's kernels, which nothing will read.
            vllm_config = copy.copy(vllm_config)
            vllm_config.cache_config = copy.copy(vllm_config.cache_config)
            vllm_config.cache_config.cache_dtype = "auto"
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)


class Attention(cpu_attn.CPUAttentionBackendImpl):
    """The attention of one layer. With `left_to_vllm`, every call goes to the base class."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._cache: PagedCache | None = None
        self._options: dict[str, Any] = {
            "scale": self.scale,
            "softcap": self.logits_soft_cap or None,
        }
        if self.sliding_window != _NO_WINDOW:
            # vLLM counts the query's own token. Without `causal`, the window has two sides.
            self._options["window"] = (self.sliding_window - 1, self.sliding_window - 1)
        if self.alibi_slopes is not None:
            self._options["score_mod"] = _alibi(self.alibi_slopes)
        reason = self._reason_to_leave()
        self.left_to_vllm = reason is not None
        kind = str(getattr(self.attn_type, "value", self.attn_type))
        if reason:
            _log_once(logging.WARNING, f"tvm-attn leaves {kind} attention to vLLM: {reason}.")
        else:
            _log_once(logging.INFO, f"tvm-attn runs {kind} attention.")

    def _reason_to_leave(self) -> str | None:
        """Layers that share a cache are decoders with one cache dtype, so they get one answer."""
        if self.attn_type != AttentionType.DECODER and self.alibi_slopes is not None:
            return "vLLM's kernels do not agree on ALiBi outside a decoder"
        if self.attn_type in _ENCODERS:
            return None
        if self.kv_cache_dtype not in _CACHE_DTYPES:
            return f"the plugin has no {self.kv_cache_dtype} cache"
        if get_current_vllm_config().kv_transfer_config is not None:
            return "a KV connector exchanges pages in the order of vLLM's kernels"
        if self.attn_type == AttentionType.ENCODER_DECODER and self.sliding_window != _NO_WINDOW:
            return "a window has no defined place in cross attention"
        return None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Attend to one token, so that the kernels compile now and not in the first request."""
        super().process_weights_after_loading(act_dtype)
        if self.left_to_vllm:
            return
        q = torch.zeros(1, self.num_heads, self.head_size, dtype=act_dtype)
        k = torch.zeros(1, self.num_kv_heads, self.head_size, dtype=act_dtype)
        zero = torch.zeros(1, dtype=torch.int32)
        batch = _Batch(slice(1), torch.arange(2), zero + 1, zero[None], causal=True)
        cache = None
        if self.attn_type not in _ENCODERS:
            dtype = getattr(torch, self.kv_cache_dtype, act_dtype)  # "auto" is the model's.
            dtype = torch.uint8 if self.kv_cache_dtype in _FLOAT8 else dtype
            page = torch.zeros(1, self.num_kv_heads, 1, 2 * self.head_size, dtype=dtype)
            cache = PagedCache(page, self.head_size, Scales())
            cache.write(k, k, zero)
        with torch.no_grad():
            self._attend(q, k, k, cache, batch, torch.empty_like(q))

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.left_to_vllm:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        elif cache := self._open(layer, kv_cache):
            cache.write(key, value, slot_mapping)

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: cpu_attn.CPUAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        scales = output_scale, output_block_scale
        is_quantized = output_scale is not None or output_block_scale is not None
        # The base class also passes over a warm-up, which has no batch, and refuses output scales.
        if self.left_to_vllm or attn_metadata is None or is_quantized:
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, *scales
            )
        for batch in _batches(attn_metadata):
            self._attend(query, key, value, self._open(layer, kv_cache), batch, output)
        return output

    def _open(self, layer: AttentionLayer, kv_cache: torch.Tensor) -> PagedCache | None:
        """An encoder has no cache."""
        if self.attn_type in _ENCODERS:
            return None
        scales = Scales(layer._k_scale_float, layer._v_scale_float)
        cache = self._cache
        if cache is None or cache.tensor is not kv_cache or cache.given_scales != scales:
            self._cache = PagedCache(kv_cache, self.head_size, scales)
        return self._cache

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: PagedCache | None,
        batch: _Batch,
        output: torch.Tensor,
    ) -> None:
        rows, offsets = batch.rows, batch.offsets
        if rows != slice(query.shape[0]):
            query, output = query[rows], output[rows]
        options = {"causal": batch.causal, "sinks": self.sinks, "out": output, **self._options}
        if cache:
            tables = offsets, batch.lengths, batch.page_table
            tvm_attn.paged_attention(query, cache.k, cache.v, *tables, **options | cache.scales)
        else:
            tvm_attn.varlen_attention(query, key[rows], value[rows], offsets, offsets, **options)


class _Batch(NamedTuple):
    """The sequences of one call. `rows` are their tokens, without the padding that may follow."""

    rows: slice
    offsets: torch.Tensor
    lengths: torch.Tensor
    page_table: torch.Tensor
    causal: bool


def _batches(step: cpu_attn.CPUAttentionMetadata) -> Iterator[_Batch]:
    """A step is one call, unless only some of its sequences are causal, as in diffusion models."""
    offsets = step.query_start_loc
    lengths = step.seq_lens
    table = step.block_table
    if step.dynamic_causal is None:
        yield _Batch(slice(step.num_actual_tokens), offsets, lengths, table, step.causal)
        return
    first = 0
    for causal, run in itertools.groupby(step.dynamic_causal[: len(lengths)].tolist()):
        last = first + len(list(run))
        own = offsets[first : last + 1]
        rows = slice(int(own[0]), int(own[-1]))
        yield _Batch(rows, own - own[0], lengths[first:last], table[first:last], bool(causal))
        first = last


def _alibi(slopes: torch.Tensor) -> ModFunction:
    table = tvm_attn.capture(slopes)
    return lambda score, b, h, i, j: score + table[h] * (j - i)


@functools.cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)
