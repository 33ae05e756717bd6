"""A ragged batch, as every contender with a paged cache takes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Batch:
    """Each sequence's queries are its last tokens."""

    q: np.ndarray  # [T,H,D]
    counts: Sequence[int]  # the queries of each sequence
    k: np.ndarray  # [B,Hkv,S,D]
    v: np.ndarray  # [B,Hkv,S,Dv]
    writes: bool  # The timed call also puts the queries' own keys and values into the cache.
    shuffled: bool = False  # The pages are in no order, as in a pool that has been in use.
    latent: bool = False  # V is the first columns of K, as in MLA.

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.counts], dtype=np.int32)

    @property
    def lengths(self) -> np.ndarray:
        return np.full(len(self.counts), self.k.shape[2], np.int32)

    def page_table(self, page_size: int) -> np.ndarray:
        batch, _, keys, _ = self.k.shape
        pages = np.arange(batch * -(-keys // page_size), dtype=np.int32)
        if self.shuffled:
            np.random.default_rng(0).shuffle(pages)
        return pages.reshape(batch, -1)

    def new_tokens(self) -> Tokens:
        """The queries' own tokens."""
        keys = self.k.shape[2]
        sequences = np.arange(len(self.counts)).repeat(self.counts)
        positions = np.concatenate([np.arange(keys - count, keys) for count in self.counts])
        return Tokens(self, sequences, positions)

    def cached_tokens(self, sequence: int) -> Tokens:
        """The tokens of one sequence that the cache holds before the timed call."""
        count = self.k.shape[2] - (self.counts[sequence] if self.writes else 0)
        return Tokens(self, np.full(count, sequence), np.arange(count))


class Tokens:
    """Some tokens of a batch, with their keys and values as `[T,Hkv,D]`."""

    def __init__(self, batch: Batch, sequences: np.ndarray, positions: np.ndarray) -> None:
        self.sequences, self.positions = sequences, positions
        self.k = np.ascontiguousarray(batch.k[sequences, :, positions])
        self.v = np.ascontiguousarray(batch.v[sequences, :, positions])

    def slots(self, page_table: np.ndarray, page_size: int) -> np.ndarray:
        entries, offsets = np.divmod(self.positions, page_size)
        return page_table[self.sequences, entries] * page_size + offsets
