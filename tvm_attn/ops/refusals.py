"""Says why a kernel refused a cache. Kernels check the values; this runs only after a refusal."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from tvm_attn.ops import checks
from tvm_attn.ops.arguments import Tokens
from tvm_attn.ops.kv_cache import KVCache

_CAPACITY = "the cache's capacity"


def explain_read(cache: KVCache, queries: int, appended: int) -> NoReturn:
    later = cache.inputs.get("later_keys")
    for b in _active(cache):
        length = _checked_length(cache, b, "lengths", appended) + appended
        position = length - queries + (int(later.numpy()[b]) if later else 0)
        _explain_tokens(cache, b, max(position - cache.left, 0), length, length - appended, [])
    raise ValueError("lengths: got values that changed during the call, expected fixed ones")


def _active(cache: KVCache) -> Iterable[int]:
    active = cache.inputs.get("active")
    return np.flatnonzero(active.numpy()).tolist() if active else range(cache.batch)


def _checked_length(cache: KVCache, b: int, name: str, new: int) -> int:
    length = int(cache.inputs[name].numpy()[b]) if name in cache.inputs else 0
    if not 0 <= length <= cache.capacity - new:
        room = f", less the {new} to write" if new else ""
        is_full = new and length == cache.capacity and not cache.limited_by
        state = ", so the cache is full" if is_full else ""
        raise ValueError(
            f"{name}: got {length} for sequence {b}{state}; expected 0 up to "
            f"{cache.limited_by or _CAPACITY}, {cache.capacity}{room}"
        )
    return length


def explain_append(cache: KVCache, tokens: Tokens, computed: list[str]) -> NoReturn:
    tokens.explain()
    counts = np.diff(tokens.offsets.numpy()) if tokens.offsets else [tokens.length] * cache.batch
    for b in _active(cache):
        count = int(cache.inputs["counts"].numpy()[b] if "counts" in cache.inputs else counts[b])
        if not 0 <= count <= counts[b]:
            raise ValueError(f"counts: got {count} for sequence {b}, expected 0 to {counts[b]}")
        start = _checked_length(
            cache, b, "lengths" if "lengths" in cache.inputs else "starts", count
        )
        _explain_tokens(cache, b, max(start - cache.left, 0), start + count, start, computed)
    name = "qkv" if "qkv" in cache.inputs else "k, v"
    raise ValueError(f"{name}: got NaN or infinity, expected finite values for an int8 cache")


def _explain_tokens(
    cache: KVCache, b: int, start: int, stop: int, own: int, computed: list[str]
) -> None:
    """Raise for the first table entry or scale that is wrong for these tokens."""

    def check(name: str, places: tuple[Any, ...], is_good: Any, expected: str) -> np.ndarray:
        table = cache.inputs[name].numpy()
        entries = (table if len(places) == 2 else np.broadcast_to(table, cache.slots))[places]
        for bad in np.argwhere(~is_good(entries))[:1]:
            place = [int(np.broadcast_to(x, entries.shape)[tuple(bad)]) for x in places]
            raise ValueError(f"{name}: got {entries[tuple(bad)]} at {place}, expected {expected}")
        return entries

    def below(count: int) -> Any:
        return lambda entries: (entries >= 0) & (entries < count)

    slot = np.arange(start, max(stop, start))
    page, is_old = np.full_like(slot, b), slot < own
    if "beam_table" in cache.inputs:
        expected = f"a row from 0 to {cache.batch - 1}"
        page[is_old] = check("beam_table", (b, slot[is_old]), below(cache.batch), expected)
    if "page_table" in cache.inputs and len(slot):
        entry, slot = np.divmod(slot, cache.page_size)
        expected = f"a page from 0 to {cache.pages - 1}"
        page = check("page_table", (page, entry), below(cache.pages), expected)
    for name in ("k_scale", "v_scale") * (cache.dtype == "int8"):
        used = is_old if name in computed else slice(None)
        places = page[used, None], np.arange(cache.kv_heads), slot[used, None]
        check(name, places, checks.is_scale, "a finite scale above 0")
