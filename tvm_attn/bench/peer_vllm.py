"""vLLM's CPU kernels, called as its attention back ends call them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import numpy as np
import torch

from tvm_attn.bench.batch import Batch, Tokens
from tvm_attn.bench.cases import Forms, lazily

_PAGE_SIZES = (128, 32)  # its default, and its smallest
_LATENT_PAGE_SIZE = 16  # the only one that its MLA kernel takes


def forms(batch: Batch, threads: int) -> Forms:
    # By default it logs to standard output, where the report goes.
    os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    torch.set_num_threads(threads)
    if batch.latent:
        return {"MLA": lazily(functools.partial(_latent, batch))}
    return {f"pages of {n}": lazily(functools.partial(_grouped, batch, n)) for n in _PAGE_SIZES}


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def _grouped(batch: Batch, page_size: int) -> Callable[[], torch.Tensor]:
    from vllm import _custom_ops as ops
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    pages = batch.page_table(page_size)
    q, offsets, lengths, table = map(_tensor, (batch.q, batch.offsets, batch.lengths, pages))
    (_, heads, width), kv_heads = q.shape, batch.k.shape[1]
    isa = _get_attn_isa(q.dtype, page_size, width)
    if isa == "amx":
        torch.cpu._init_amx()
    k_cache, v_cache = q.new_zeros(pages.size, kv_heads, 2 * page_size, width).chunk(2, 2)

    def writer(tokens: Tokens) -> Callable[[], None]:
        k, v, slots = map(_tensor, (tokens.k, tokens.v, tokens.slots(pages, page_size)))
        return lambda: ops.cpu_attn_reshape_and_cache(k, v, k_cache, v_cache, slots, isa)

    for sequence in range(len(lengths)):
        writer(batch.cached_tokens(sequence))()
    write_new_tokens, out = writer(batch.new_tokens()), torch.empty_like(q)
    # All of a model's layers share one plan, so making it is not timed.
    plan = ops.cpu_attn_get_scheduler_metadata(
        num_reqs=len(lengths),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=width,
        seq_lens=lengths,
        dtype=q.dtype,
        query_start_loc=offsets,
        causal=True,
        sliding_window_size=-1,
        isa=isa,
        enable_kv_split=True,
    )

    def run() -> torch.Tensor:
        if batch.writes:
            write_new_tokens()
        ops.cpu_attention_with_kv_cache(
            query=q,
            key_cache=k_cache,
            value_cache=v_cache,
            output=out,
            query_start_loc=offsets,
            seq_lens=lengths,
            scale=width**-0.5,
            causal=True,
            alibi_slopes=None,
            sliding_window=-1,
            block_table=table,
            softcap=0.0,
            scheduler_metadata=plan,
            s_aux=None,
        )
        return out

    return run


def _latent(batch: Batch) -> Callable[[], torch.Tensor]:
    """Returns a call of vLLM's MLA kernel, which takes only one query for each sequence."""
    from vllm import _custom_ops as ops

    pages = batch.page_table(_LATENT_PAGE_SIZE)
    q, lengths, table = map(_tensor, (batch.q, batch.lengths, pages))
    tokens, heads, width = q.shape
    cache = q.new_zeros(pages.size, _LATENT_PAGE_SIZE, width)

    def writer(tokens: Tokens) -> Callable[[], object]:
        k, slots = _tensor(tokens.k[:, 0]), _tensor(tokens.slots(pages, _LATENT_PAGE_SIZE))
        return functools.partial(cache.view(-1, width).index_copy_, 0, slots, k)

    for sequence in range(len(lengths)):
        writer(batch.cached_tokens(sequence))()
    write_new_tokens = writer(batch.new_tokens())
    out = q.new_zeros(tokens, heads, batch.v.shape[3])

    def run() -> torch.Tensor:
        write_new_tokens()
        ops.mla_decode_kvcache_cpu(out, q, cache, width**-0.5, table, lengths)
        return out

    return run
