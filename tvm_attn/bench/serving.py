"""The serving group: one layer's step for a mixed batch, which writes the cache and attends."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import tvm_attn
from tvm_attn import reference
from tvm_attn.bench.batch import Batch, Tokens
from tvm_attn.bench.cases import CHECKED_ROWS, Forms, normal
from tvm_attn.bench.contenders import OURS, PAGED_PEERS, Contender
from tvm_attn.runtime.tensors import numpy_dtype

_PAGE_SIZE = 32  # of our cache. It is the smaller of the peers' defaults.
_MOST_PADDING = 4  # A split that pads the queries to more times their number is not tried.


@dataclass(frozen=True)
class Serving:
    about: str
    dtype: str
    counts: tuple[int, ...]  # the queries of each sequence
    keys: int  # of each sequence, its queries' own included
    heads: tuple[int, int, int]  # H, Hkv, D
    latent_width: int = 0  # With MLA, V is so many of K's first columns.

    group = "serving"

    @property
    def name(self) -> str:
        return f"{self.about} at {self.keys}, {','.join(map(str, self.heads))}"

    @property
    def stored(self) -> str:
        return self.dtype

    def batch(self) -> Batch:
        heads, kv_heads, width = self.heads
        generator = np.random.default_rng(0)

        def draw(*axes: int) -> np.ndarray:
            return normal(generator, (*axes, width), self.dtype)

        q = draw(sum(self.counts), heads)
        k = draw(len(self.counts), kv_heads, self.keys)
        v = k[..., : self.latent_width] if self.latent_width else draw(*k.shape[:3])
        latent = bool(self.latent_width)
        return Batch(q, self.counts, k, v, writes=True, shuffled=True, latent=latent)

    def flops(self) -> int:
        """Two products, over the visible pairs."""
        heads, _, width = self.heads
        pairs = sum(count * self.keys - count * (count - 1) // 2 for count in self.counts)
        return 2 * heads * pairs * (width + (self.latent_width or width))

    def bytes_read(self) -> int:
        heads, kv_heads, width = self.heads
        cached_rows = len(self.counts) * kv_heads * self.keys * (1 if self.latent_width else 2)
        return (sum(self.counts) * heads + cached_rows) * width * numpy_dtype(self.dtype).itemsize

    def sample(self, *results: np.ndarray) -> np.ndarray:
        """The part of a `[T,H,Dv]` result that is checked."""
        return results[0][self._sampled_rows()]

    def errors(self, samples: Mapping[Any, np.ndarray]) -> dict[Any, float]:
        """Each sample's error, as a share of what the accuracy rule allows."""
        batch, rows = self.batch(), self._sampled_rows()
        new = batch.new_tokens()
        sequences, positions = new.sequences[rows], new.positions[rows]
        heads, kv_heads, width = self.heads

        def definition(q: np.ndarray, **options: Any) -> tuple[np.ndarray]:
            out = []
            for b in np.unique(sequences):
                # A head group becomes rows of one head, so that K and V are not repeated.
                folded = q[sequences == b].swapaxes(0, 1).reshape(1, kv_heads, -1, width)
                last = np.tile(positions[sequences == b], heads // kv_heads)
                seen = np.arange(self.keys) <= last[:, None]
                k, v = batch.k[b : b + 1], batch.v[b : b + 1]
                result, _ = reference.attention(folded, k, v, mask=seen, **options)
                out.append(result.reshape(heads, -1, v.shape[3]).swapaxes(0, 1))
            return (np.concatenate(out),)

        exact, limit = reference.result_and_limit(definition, batch.q[rows])
        return {name: reference.distance(one, exact) / limit for name, one in samples.items()}

    def _sampled_rows(self) -> np.ndarray:
        return np.unique(np.linspace(0, sum(self.counts) - 1, CHECKED_ROWS).astype(np.int64))


def cases(dtype: str) -> list[Serving]:
    if "int8" in dtype:
        return []
    drafts = tuple(np.random.default_rng(0).integers(2, 6, 32).tolist())
    batches = [
        ("15 decodes + 256", (1,) * 15 + (256,), 2048),
        ("32 drafts", drafts, 512),
        ("chunk of 512", (512,), 4096),
    ]
    grouped = [
        Serving(about, dtype, counts, keys, heads)
        for about, counts, keys in batches
        for heads in ((9, 3, 64), (32, 8, 128))
    ]
    latent = [Serving("4 MLA", dtype, (1,) * 4, 8192, (h, 1, 576), 512) for h in (16, 128)]
    return grouped + latent


class _Cache:
    """Our paged cache, which holds all of a batch's tokens but the new ones."""

    def __init__(self, batch: Batch) -> None:
        self.table = batch.page_table(_PAGE_SIZE)
        slots = self.table.size, batch.k.shape[1], _PAGE_SIZE
        self.k = np.zeros((*slots, batch.k.shape[3]), batch.k.dtype)
        self.v = self.k[..., : batch.v.shape[3]] if batch.latent else np.zeros_like(self.k)

        def writer(tokens: Tokens) -> Callable[[], None]:
            v, v_cache = (None, None) if batch.latent else (tokens.v, self.v)
            where = tokens.slots(self.table, _PAGE_SIZE)
            return lambda: tvm_attn.write_cache(tokens.k, v, self.k, v_cache, slots=where)

        for sequence in range(len(batch.counts)):
            writer(batch.cached_tokens(sequence))()
        self.write_new_tokens = writer(batch.new_tokens())


def _ours(case: Serving, threads: int) -> Forms:
    tvm_attn.set_num_threads(threads)
    batch = case.batch()
    cache = _Cache(batch)
    arguments = batch.q, cache.k, cache.v, batch.offsets, batch.lengths, cache.table
    out = np.empty((*batch.q.shape[:2], batch.v.shape[3]), batch.q.dtype)

    def run() -> np.ndarray:
        cache.write_new_tokens()
        return tvm_attn.paged_attention(*arguments, out=out)

    return {"paged_attention": run}


def _decode_calls(case: Serving, threads: int) -> Forms:
    """The ways to serve the batch with `decode`, which takes one count of queries to a call."""
    tvm_attn.set_num_threads(threads)
    batch, counts = case.batch(), np.array(case.counts)
    cache = _Cache(batch)
    out = np.empty((*batch.q.shape[:2], batch.v.shape[3]), batch.q.dtype)
    splits = {"by count": [np.flatnonzero(counts == count) for count in np.unique(counts)]}
    if len(splits["by count"]) < len(counts):
        splits["by sequence"] = list(np.arange(len(counts))[:, None])
    if counts.sum() < counts.max() * len(counts) <= _MOST_PADDING * counts.sum():
        splits["padded"] = [np.arange(len(counts))]

    def run(calls: list[Callable[[], None]]) -> np.ndarray:
        cache.write_new_tokens()
        for call in calls:
            call()
        return out

    return {
        name: functools.partial(run, [_decode_call(batch, cache, part, out) for part in parts])
        for name, parts in splits.items()
    }


def _decode_call(
    batch: Batch, cache: _Cache, sequences: np.ndarray, out: np.ndarray
) -> Callable[[], None]:
    """One call for these sequences. The shorter ones are padded in front of their queries."""
    starts, stops = batch.offsets[sequences, None], batch.offsets[sequences + 1, None]
    rows = stops + np.arange(-(stops - starts).max(), 0)
    is_real = rows >= starts
    decode = functools.partial(
        tvm_attn.decode,
        k_cache=cache.k,
        v_cache=cache.v,
        lengths=batch.lengths[sequences],
        page_table=cache.table[sequences],
    )
    if is_real.all() and (np.diff(rows.ravel()) == 1).all():  # Adjacent rows need no copy.
        q, result = (
            x[rows.min() : rows.max() + 1].reshape(*rows.shape, *x.shape[1:]).swapaxes(1, 2)
            for x in (batch.q, out)
        )
        return functools.partial(decode, q, out=result)
    real_rows = rows[is_real]

    def gather_and_scatter() -> None:
        out[real_rows] = decode(batch.q[rows].swapaxes(1, 2)).swapaxes(1, 2)[is_real]

    return gather_and_scatter


CONTENDERS = (
    Contender(OURS, ("tvm_attn",), _ours),
    Contender("decode calls", ("tvm_attn",), _decode_calls),
    *PAGED_PEERS,
)
