"""The operator cases: their operands, their work, and how a result is checked."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tvm_attn import reference
from tvm_attn.bench.batch import Batch
from tvm_attn.runtime.tensors import numpy_dtype

Forms = Mapping[str, Callable[[], Any]]  # the ways in which one contender can run one case
INT8_SCALE = 1 / 32
CHECKED_ROWS = 48
_DRAWN = 1_000_003  # This is a prime, so that a million rows of any width all differ.


def normal(
    generator: np.random.Generator, shape: tuple[int, ...], dtype: str, on_levels: bool = False
) -> np.ndarray:
    """Returns unit-normal values. A large tensor repeats them, since drawing would take seconds."""
    values = generator.standard_normal(min(math.prod(shape), _DRAWN), "float32")
    if on_levels:  # Every dtype holds an int8 cache's levels exactly.
        values = (values / INT8_SCALE).round().clip(-127, 127) * INT8_SCALE
    return np.resize(values.astype(numpy_dtype(dtype)), shape)


def lazily(prepare: Callable[[], Callable[[], Any]]) -> Callable[[], Any]:
    """A form that is prepared in its first run, so that a refusal leaves out this form alone."""
    prepared = functools.cache(prepare)
    return lambda: prepared()()


@runtime_checkable
class Counted(Protocol):
    """A case whose work is known, so that its time can be set against the machine's limits."""

    @property
    def group(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def stored(self) -> str: ...
    def flops(self) -> int: ...
    def bytes_read(self) -> int: ...


@dataclass(frozen=True)
class Operands:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    mask: np.ndarray | None  # [B,1,1,S]


@dataclass(frozen=True)
class Attention:
    group: str
    dtype: str
    shape: tuple[int, int, int, int, int, int]  # B, H, Hkv, L, S, D
    causal: bool = False
    padded: bool = False
    page_size: int = 0  # of our cache. The peers get a dense one, or pages in order
    quantized: bool = False  # our cache is int8, and the peers get the same values in `dtype`
    step: bool = False  # the last token is written into the cache, as by `decode_step`

    @property
    def name(self) -> str:
        applies = {
            "causal": self.causal and self.group != "decode",
            "padded": self.padded,
            "paged": self.page_size,
            "step": self.step,
        }
        return " ".join([",".join(map(str, self.shape)), *filter(applies.get, applies)])

    @property
    def stored(self) -> str:
        return "int8" if self.quantized else self.dtype

    def lengths(self) -> np.ndarray:
        batch, *_, keys, _ = self.shape
        return np.linspace(keys, keys // 2 if self.padded else keys, batch).astype(np.int64)

    def operands(self) -> Operands:
        batch, heads, kv_heads, queries, keys, width = self.shape
        generator = np.random.default_rng(0)

        def draw(*axes: int) -> np.ndarray:
            return normal(generator, (batch, *axes, width), self.dtype, self.quantized)

        q, k, v = draw(heads, queries), draw(kv_heads, keys), draw(kv_heads, keys)
        mask = np.arange(keys) < self.lengths()[:, None, None, None] if self.padded else None
        return Operands(q, k, v, mask)

    def folded(self) -> Operands:
        """The operands with each head group as rows of one head, and `causal` as a mask."""
        (batch, heads, kv_heads, queries, keys, width), data = self.shape, self.operands()
        position = np.tile(np.arange(keys - queries, keys), heads // kv_heads)
        mask = np.arange(keys) <= position[:, None] if queries > 1 else None
        return Operands(data.q.reshape(batch, kv_heads, -1, width), data.k, data.v, mask)

    def batch(self) -> Batch:
        (batch, heads, _, queries, _, width), data = self.shape, self.operands()
        q = np.ascontiguousarray(data.q.swapaxes(1, 2)).reshape(-1, heads, width)
        return Batch(q, [queries] * batch, data.k, data.v, writes=self.step)

    def flops(self) -> int:
        """Two products, over the visible pairs."""
        batch, heads, _, queries, _, width = self.shape
        hidden = batch * queries * (queries - 1) // 2 if self.causal else 0
        return 4 * heads * width * (queries * int(self.lengths().sum()) - hidden)

    def bytes_read(self) -> int:
        batch, heads, kv_heads, queries, _, width = self.shape
        row_bytes = width * numpy_dtype(self.dtype).itemsize
        stored_bytes = width + 4 if self.quantized else row_bytes  # with a float32 scale
        keys = kv_heads * int(self.lengths().sum())
        return batch * heads * queries * row_bytes + 2 * keys * stored_bytes

    def sample(self, *results: np.ndarray) -> np.ndarray:
        """The part of a `[B,H,L,D]` result that is checked: some rows of the last sequence.

        A contender with a paged cache gives its result packed, as `[T,H,D]`.
        """
        result = results[0]
        if result.ndim == 3:
            result = result[None, -self.shape[3] :].swapaxes(1, 2)
        return np.array(result[-1:, :, self.sampled_rows()])

    def errors(self, samples: Mapping[Any, np.ndarray]) -> dict[Any, float]:
        """Each sample's error, as a share of what the accuracy rule allows."""
        data, options = self.operands(), self.sample_options()
        q = self.sample(data.q)
        # A head group becomes rows of one head, so that K and V are not repeated.
        _, heads, kv_heads, *_, width = self.shape
        shape = 1, kv_heads, -1, width
        if "mask" in options:
            options["mask"] = np.tile(options["mask"], (heads // kv_heads, 1))
        operands = q.reshape(shape), data.k[-1:], data.v[-1:]
        exact, limit = reference.result_and_limit(reference.attention, *operands, **options)
        exact = exact.reshape(q.shape)
        return {name: reference.distance(one, exact) / limit for name, one in samples.items()}

    def sample_options(self) -> dict[str, Any]:
        """Returns the options with which the reference computes the checked rows alone."""
        *_, queries, keys, _ = self.shape
        rows = self.sampled_rows()[:, None]
        last = rows + keys - queries if self.causal else np.full_like(rows, keys)
        return {"mask": np.arange(keys) <= np.minimum(last, self.lengths()[-1] - 1)}

    def sampled_rows(self) -> np.ndarray:
        queries = self.shape[3]
        return np.unique(np.linspace(0, queries - 1, CHECKED_ROWS).astype(np.int64))


def decode(dtype: str) -> list[Attention]:
    shapes = [
        (1, 32, 8, 1, 32768, 128),
        (32, 32, 8, 1, 2048, 128),
        (1, 12, 12, 1, 1024, 64),
        (1, 8, 1, 1, 16384, 256),
        (4, 32, 8, 4, 8192, 128),
        (1, 9, 3, 1, 512, 64),
        (1, 32, 2, 1, 32768, 128),
    ]
    if dtype == "uint8":
        return []
    computed = dtype.replace("int8", "bfloat16")
    case = functools.partial(Attention, "decode", computed, causal=True, quantized=dtype == "int8")
    return [
        *(case(shape) for shape in shapes),
        *(case(shape, page_size=16) for shape in shapes[:2]),
        *(case(shape, step=True) for shape in ((1, 9, 3, 1, 512, 64), (32, 32, 8, 1, 2048, 128))),
    ]


def prefill(dtype: str) -> list[Attention]:
    if "int8" in dtype:
        return []
    return [
        Attention("prefill", dtype, (8, 12, 12, 128, 128, 64)),
        Attention("prefill", dtype, (4, 12, 12, 512, 512, 64)),
        Attention("prefill", dtype, (4, 12, 12, 512, 512, 64), padded=True),
        Attention("prefill", dtype, (4, 16, 16, 257, 257, 64)),
        Attention("prefill", dtype, (2, 8, 8, 4096, 77, 40)),
        Attention("prefill", dtype, (1, 8, 8, 4096, 4096, 40)),
        Attention("prefill", dtype, (1, 32, 8, 2048, 2048, 128), causal=True),
        Attention("prefill", dtype, (1, 9, 3, 8192, 8192, 64), causal=True),
    ]
