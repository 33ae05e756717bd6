"""Says why a kernel refused a cache. Kernels check the values; this runs only after a refusal."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NoReturn

import numpy as np

from tvm_attn.ops import checks
from tvm_attn.ops.arguments import Tokens
from tvm_attn.ops.kv_cache import KVCache
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.tensors import View
from tvm_attn.spec import FLOAT8, HIGHEST_LEVELS, INT4

_Places = tuple[np.ndarray | int, ...]  # an index for each axis of a table
_CAPACITY = "the cache's capacity"
_CHANGED = "got values that changed during the call, expected fixed ones"


def explain_read(cache: KVCache, arguments: Arguments) -> NoReturn:
    """Raises for the first length, table entry or scale that attention could not use."""
    later = cache.inputs.get("later_keys")
    offsets = cache.inputs.get("cu_seqlens_q")
    appended = arguments.get("appended", 0)
    counts = [arguments["queries"]] * cache.batch
    if offsets:
        checks.offset_values("cu_seqlens_q", offsets, arguments["queries"])
        counts = np.diff(offsets.numpy()).tolist()
    for b in _active(cache):
        length = _checked_length(cache, b, "lengths", appended) + appended
        if arguments.get("holds_queries") and length < counts[b]:
            raise ValueError(
                f"lengths: got {length} for sequence {b}, expected at least its {counts[b]} queries"
            )
        if offsets and (tree := cache.inputs.get("tree_mask")):
            _explain_tree(tree.numpy()[offsets.numpy()[b] :][: counts[b]], b, cache.left)
        position = length - counts[b] + (int(later.numpy()[b]) if later else 0)
        if counts[b]:
            _explain_tokens(cache, b, max(position - cache.left, 0), length, length - appended, [])
    raise ValueError(f"lengths: {_CHANGED}")


def _explain_tree(rows: np.ndarray, b: int, left: int) -> None:
    queries, width = rows.shape
    if width < queries:
        raise ValueError(f"tree_mask: got {width} columns, expected the {queries} of sequence {b}")
    if left < UNBOUNDED and not rows[:, :queries].any(1).all():
        raise ValueError(
            f"tree_mask: got a row of False in sequence {b}, which has no position for the window; "
            "expected each query to see itself"
        )


def explain_append(
    cache: KVCache, tokens: Tokens, new: dict[str, View], computed: list[str], in_use: int
) -> NoReturn:
    """Raises for whatever made a write fail. Each sequence needs its last `in_use` tokens.

    `new` holds the tokens' keys as "k", and their values as "v".
    """
    if slots := cache.inputs.get("slots"):
        chosen = _explain_slots("slots", slots, cache.pages * cache.page_size, "token")
        page, slot = np.divmod(chosen[chosen >= 0], cache.page_size)
        _explain_scales(cache, page, slot, np.zeros(len(slot), bool), computed, "")
        written = {int(n): f"token {n}" for n in np.flatnonzero(chosen >= 0)}
    else:
        written = _explain_sequences(cache, tokens, computed, in_use)
    for side, view in new.items():
        dtype = cache.dtype if side == "k" else cache.v_dtype
        is_computed = f"{side}_scale" in computed
        if not (is_computed or dtype == "int8"):
            continue
        # A rotation may gather a row's whole length in one column.
        sizes = np.linalg.norm(view.numpy().astype(np.float64), 2 if dtype == INT4 else np.inf, -1)
        largest = sizes.max(tokens.layout.index("h"), initial=0).ravel()
        scale_dtype = cache.inputs[f"{side}_scale"].dtype if is_computed else ""
        name = "qkv" if "qkv" in cache.inputs else side
        for n, token in written.items():
            _explain_magnitude(name, side, dtype, scale_dtype, float(largest[n]), token)
    raise ValueError(f"k, v: {_CHANGED}")


def _explain_magnitude(
    name: str, side: str, dtype: str, scale_dtype: str, largest: float, token: str
) -> None:
    if not math.isfinite(largest):
        cache = "computed scales" if dtype == FLOAT8 else f"an {dtype} cache"
        raise ValueError(
            f"{name}: got NaN or infinity in {token}, expected finite values for {cache}"
        )
    size = f"a vector of length {largest:g}" if dtype == INT4 else f"{largest:g}"
    reach = HIGHEST_LEVELS[dtype] * float(np.finfo(np.float16).max)
    if scale_dtype == "float16" and largest > reach:
        raise ValueError(
            f"{name}: got {size} in {token}, expected at most {reach:g}, "
            f"since {side}_scale is float16"
        )
    if largest > float(np.finfo(np.float32).max):
        raise ValueError(f"{name}: got {size} in {token}, expected one that float32 can hold")


def explain_copy(source: View, target: View, capacity: int) -> NoReturn:
    is_used = _explain_slots("target", target, capacity, "pair") >= 0
    sources = source.numpy()
    outside = np.flatnonzero(is_used & ((sources < 0) | (sources >= capacity)))
    if len(outside):
        expected = f"a slot from 0 to {capacity - 1}"
        raise ValueError(
            f"source: got {sources[outside[0]]} for pair {outside[0]}, expected {expected}"
        )
    raise ValueError(f"source, target: {_CHANGED}")


def _explain_slots(name: str, view: View, capacity: int, item: str) -> np.ndarray:
    """Raises for a slot that is outside the cache or occurs twice, or else returns the slots."""
    slots = view.numpy()
    seen: dict[int, int] = {}
    for n, slot in enumerate(slots.tolist()):
        if not -1 <= slot < capacity:
            expected = f"a slot from 0 to {capacity - 1}, or -1"
            raise ValueError(f"{name}: got {slot} for {item} {n}, expected {expected}")
        if slot >= 0 and seen.setdefault(slot, n) != n:
            raise ValueError(
                f"{name}: got {slot} for both {item} {seen[slot]} and {item} {n}, expected it once"
            )
    return slots


def _explain_sequences(
    cache: KVCache, tokens: Tokens, computed: list[str], in_use: int
) -> dict[int, str]:
    """Raises for a bad place, or else returns the number and the name of each written token."""
    tokens.explain()
    lengths = np.diff(tokens.offsets.numpy()) if tokens.offsets else [tokens.length] * cache.batch
    is_step = "lengths" in cache.inputs  # The write is part of `decode_step`.
    writers: dict[int, int] = {}  # the sequence that writes each slot
    starts = {}
    firsts = np.cumsum(lengths) - lengths
    written: dict[int, str] = {}
    for b in _active(cache):
        count = int(cache.inputs["counts"].numpy()[b] if "counts" in cache.inputs else lengths[b])
        if not 0 <= count <= lengths[b]:
            raise ValueError(f"counts: got {count} for sequence {b}, expected 0 to {lengths[b]}")
        start = starts[b] = _checked_length(cache, b, "lengths" if is_step else "starts", count)
        _explain_tokens(cache, b, max(start - cache.left, 0), start + count, start, computed)
        for slot in _slots_of(cache, b, start, start + count, start):
            if slot in writers:
                _refuse_slot(cache, slot, b, f"sequence {writers[slot]} writes another token to")
            writers[slot] = b
        written |= {int(firsts[b]) + n: f"token {n} of sequence {b}" for n in range(count)}
    for b, start in starts.items():
        for slot in _slots_of(cache, b, max(start - in_use, 0), start, start):
            if slot in writers and (is_step or writers[slot] != b):
                _refuse_slot(
                    cache, slot, writers[slot], f"holds a token that sequence {b} still uses"
                )
    return written


def _refuse_slot(cache: KVCache, slot: int, b: int, conflict: str) -> NoReturn:
    name = "page_table" if "page_table" in cache.inputs else "beam_table"
    page, offset = divmod(slot, cache.page_size)
    raise ValueError(
        f"{name}: sequence {b} would write to slot {offset} of page {page}, which {conflict}; "
        "expected a slot of its own"
    )


def _slots_of(cache: KVCache, b: int, start: int, stop: int, own: int) -> list[int]:
    """Returns the slots of these tokens of sequence b. Those before `own` may be a beam's.

    A token whose page is outside the cache gets a slot outside it too.
    """
    slot = np.arange(start, stop)
    page = np.full_like(slot, b)
    if beams := cache.inputs.get("beam_table"):
        page[slot < own] = beams.numpy()[b, slot[slot < own]]
    if table := cache.inputs.get("page_table"):
        entry, slot = np.divmod(slot, max(cache.page_size, 1))
        page = table.numpy()[page, entry].astype(np.int64).clip(-1, cache.pages)
    return (page * cache.page_size + slot).tolist()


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


def _explain_tokens(
    cache: KVCache, b: int, start: int, stop: int, own: int, computed: list[str]
) -> None:
    """Raises for the first table entry or scale that is wrong for these tokens."""
    whose = f" for sequence {b}"

    def look_up(name: str, places: _Places, kind: str, count: int) -> np.ndarray:
        table = cache.inputs[name].numpy()
        expected = f"a {kind} from 0 to {count - 1}{whose}"
        return _checked(name, table, places, lambda x: (x >= 0) & (x < count), expected)

    slot = np.arange(start, max(stop, start))
    page = np.full_like(slot, b)
    is_old = slot < own
    if "beam_table" in cache.inputs:
        page[is_old] = look_up("beam_table", (b, slot[is_old]), "row", cache.batch)
    if "page_table" in cache.inputs and len(slot):
        entry, slot = np.divmod(slot, cache.page_size)
        page = look_up("page_table", (page, entry), "page", cache.pages)
    _explain_scales(cache, page, slot, is_old, computed, whose)


def _explain_scales(
    cache: KVCache,
    page: np.ndarray,
    slot: np.ndarray,
    is_old: np.ndarray,
    computed: list[str],
    whose: str,
) -> None:
    for name in ("k_scale", "v_scale"):
        if name in cache.inputs:
            used = is_old if name in computed else slice(None)
            places: tuple[np.ndarray, ...] = (
                page[used, None],
                np.arange(cache.kv_heads),
                slot[used, None],
            )
            scales = cache.inputs[name].numpy()
            if scales.ndim == 4:
                places = (*(x[..., None] for x in places), np.arange(scales.shape[3]))
            else:
                scales = np.broadcast_to(scales, cache.slots)
            _checked(name, scales, places, checks.is_scale, f"a finite scale above 0{whose}")


def _checked(
    name: str,
    table: np.ndarray,
    places: _Places,
    is_good: Callable[[np.ndarray], np.ndarray],
    expected: str,
) -> np.ndarray:
    entries = table[places]
    wrong = np.argwhere(~is_good(entries))
    if len(wrong):
        first = tuple(wrong[0])
        place = [int(np.broadcast_to(x, entries.shape)[first]) for x in places]
        raise ValueError(f"{name}: got {entries[first]} at {place}, expected {expected}")
    return entries
