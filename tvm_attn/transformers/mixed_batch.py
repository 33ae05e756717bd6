"""One step of continuous batching: the queries of many sequences, end to end, and their keys."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops import forward, paged
from tvm_attn.transformers.lazy import Contents, unwritten, written
from tvm_attn.transformers.lazy_mask import as_floats


class MixedBatch(Contents):
    """The step for the layers of one kind, full or sliding. Its values are their mask.

    A compiled step is padded, so there may be more queries and keys than the offsets cover.
    """

    def __init__(self, allocator: Any, inputs: dict[str, Any]) -> None:
        self.allocator = allocator
        self.window: int | None = getattr(allocator, "sliding_window", None)
        self.query_offsets: Tensor = inputs["cu_seq_lens_q"]
        self.key_offsets: Tensor = inputs["cu_seq_lens_k"][allocator.layer_type]
        # The slot of every key, or nothing if no sequence has older keys than this step's.
        self.read_index: Tensor = inputs["read_index"][allocator.index]
        self.new_slots: Tensor = inputs["write_index"][allocator.index]
        self.queries: int = inputs["input_ids"].shape[1]
        self.keys = len(self.read_index) or self.queries

    @functools.cached_property
    def lengths(self) -> Tensor:
        return self.key_offsets.diff()

    @functools.cached_property
    def slots(self) -> Tensor:
        """A sliding layer's `read_index` has a sentinel in place of each new token's slot."""
        is_new = self.read_index == self.allocator.sentinel_index
        return self.read_index.masked_scatter(is_new, self.new_slots)

    @functools.cached_property
    def page_table(self) -> Tensor | None:
        """Each sequence's pages, if the kernels can read all of its keys there."""
        page_size = self.allocator.tokens_per_page
        # MLA caches latents, which the model has to expand into keys.
        if not len(self.read_index) or not hasattr(self.allocator, "_kv_page_views"):
            return None
        longest = int(self.lengths.max())
        if self.window is not None:
            # These pages are a ring. A lone query may take them in any order, but a chunk that
            # wraps writes over keys that it needs, and only the last page may be partly filled.
            has_short_page = self.window > page_size and self.window % page_size != 0
            if longest > self.window or (longest == self.window and has_short_page):
                return None
        slots = self.slots[: int(self.key_offsets[-1])]
        counts = (self.lengths + page_size - 1) // page_size
        is_used = torch.arange(-(-longest // page_size), device=slots.device) < counts[:, None]
        pages = slots[slots % page_size == 0] // page_size
        return slots.new_zeros(is_used.shape).masked_scatter_(is_used, pages)

    def compute(self) -> Tensor:
        device = self.query_offsets.device
        shown = torch.zeros((1, 1, self.queries, self.keys), dtype=torch.bool, device=device)
        rows, columns = self.query_offsets.tolist(), self.key_offsets.tolist()
        for n in range(len(rows) - 1):
            block = shown[0, 0, rows[n] : rows[n + 1], columns[n] : columns[n + 1]]
            older = block.shape[1] - block.shape[0]
            block.fill_(True).tril_(older)
            if self.window is not None:
                block.triu_(older - self.window + 1)
        return as_floats(shown, self.allocator.cache_dtype)

    @torch.compiler.disable
    def attend(self, query: Tensor, key: Tensor, value: Tensor, **scores: Any) -> Tensor:
        """Takes `[1,H,T,D]` and returns `[1,T,H,Dv]`."""
        tokens = int(self.query_offsets[-1])
        q = query[0].transpose(0, 1)[:tokens]
        keys, values = unwritten(key), unwritten(value)
        if isinstance(keys, PagedStates) and isinstance(values, PagedStates):
            caches = keys.pages.transpose(1, 2), values.pages.transpose(1, 2)
            out = paged.paged_attention(
                q, *caches, self.query_offsets, self.lengths, self.page_table, **scores
            )
        else:
            count = int(self.key_offsets[-1])
            k, v = (written(x)[0].transpose(0, 1)[:count] for x in (key, value))
            window = None if self.window is None else (self.window - 1, None)
            out = forward.varlen_attention(
                q, k, v, self.query_offsets, self.key_offsets, causal=True, window=window, **scores
            )
        if tokens < self.queries:
            out = torch.nn.functional.pad(out, (0, 0, 0, 0, 0, self.queries - tokens))
        result: Tensor = out[None]
        return result


class PagedStates(Contents):
    """A layer's keys or values for a step, still in their `[pages,page_size,Hkv,D]` pool."""

    def __init__(self, pages: Tensor, batch: MixedBatch) -> None:
        self.pages = pages
        self.batch = batch

    def compute(self) -> Tensor:
        return self.pages.flatten(0, 1).index_select(0, self.batch.slots).transpose(0, 1)[None]
