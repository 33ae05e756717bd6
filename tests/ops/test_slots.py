"""Writes into a cache's slots, copies between them, and the conflicts that both refuse."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tvm_attn
from tests.support import (
    assert_rounded,
    assert_same_bits,
    guarded,
    normal,
    reversed_in_memory,
    with_gaps,
)
from tvm_attn.runtime.tensors import numpy_dtype

PAGES, HKV, SIZE, D = 6, 2, 4, 32


def pools(dtype="float32"):
    return [guarded(normal((PAGES, HKV, SIZE, D), dtype, seed), "end") for seed in (1, 2)]


def by_slot(cache):
    return cache.swapaxes(1, 2).reshape(PAGES * SIZE, *cache.shape[1:2], *cache.shape[3:])


@pytest.mark.dtypes("float32", "bfloat16", "float16")
def test_tokens_go_to_their_slots_in_the_caches_dtype(dtype):
    caches, slots = pools(dtype), np.array([23, -1, 0, 6, -1])
    new = normal((2, 5, HKV, D), numpy_dtype("bfloat16" if dtype == np.float32 else "float32"))
    expected = [by_slot(x).astype(np.float64) for x in caches]
    tvm_attn.write_cache(*new, *caches, slots=slots)
    for cache, exact, tokens in zip(caches, expected, new, strict=True):
        exact[slots[slots >= 0]] = tokens[slots >= 0]
        assert_rounded(by_slot(cache), exact, dtype)


@pytest.mark.parametrize("is_int8", [False, True])
def test_keys_alone_are_written_where_the_values_are_a_slice(is_int8):
    k, cache = normal((2, HKV, D)), np.zeros((PAGES, HKV, SIZE, D), "int8" if is_int8 else "f4")
    scale = np.ones(cache.shape[:3], "f4")
    tvm_attn.write_cache(
        k, None, cache, None, slots=np.array([5, 2]), k_scale=scale if is_int8 else None
    )
    np.testing.assert_allclose(by_slot(cache * scale[..., None])[[5, 2]], k, atol=0.02 * is_int8)


@pytest.mark.parametrize("size", [0, 1e-6, 1e-4, 1, 8e6])
def test_float16_scales_keep_tokens_of_any_size(size):
    k = normal((1, HKV, D))
    k *= size / np.abs(k).max()
    cache, scale = np.zeros((PAGES, HKV, SIZE, D), "int8"), np.ones((PAGES, HKV, SIZE), "f2")
    tvm_attn.write_cache(k, None, cache, None, slots=np.array([0]), k_scale=scale)
    stored = by_slot(cache * scale[..., None].astype("f4"))[:1]
    assert scale.all() and np.abs(stored - k).max() <= (size / 127 + 2**-24) * 0.6


def test_a_token_beyond_a_float16_scale_is_refused():
    k = normal((3, HKV, 2, D))
    k[0, 0, 1], k[2, 1, 1, 5] = np.nan, 1e7
    cache, scale = np.zeros((3, HKV, SIZE, D), "int8"), np.ones((3, HKV, SIZE), "f2")
    with pytest.raises(ValueError, match=r"k: got 1e\+07 in token 1 of sequence 2.*float16"):
        tvm_attn.write_cache(k, None, cache, None, counts=np.array([1, 2, 2]), k_scale=scale)
    assert not cache.any() and (scale == 1).all()


def test_a_skipped_token_may_hold_anything():
    new, caches = normal((2, 2, HKV, D)), np.zeros((2, PAGES, HKV, SIZE, D), "int8")
    new[:, 0] = np.nan
    tvm_attn.write_cache(*new, *caches, slots=np.array([-1, 3]), k_scale=0.1, v_scale=0.1)
    assert by_slot(caches[0])[3].any()
    with pytest.raises(ValueError, match="k: got NaN or infinity in token 0,"):
        tvm_attn.write_cache(*new, *caches, slots=np.array([2, 3]), k_scale=0.1, v_scale=0.1)


@pytest.mark.parametrize("is_step", [False, True])
def test_a_scale_that_the_heads_share_is_computed(is_step):
    new = normal((2, 3, HKV, 1, D)) * np.array([0.01, 0.003], "f4")[:, None, None]
    caches, scales = np.zeros((2, 3, HKV, SIZE, D), "int8"), np.ones((2, 3, 1, SIZE), "f4")
    options = {"k_scale": scales[0], "v_scale": scales[1]}
    if is_step:
        qkv = np.concatenate([new[0], *new], 1)[:, :, 0]
        tvm_attn.decode_step(qkv, *caches, np.zeros(3, int), **options)
    else:
        tvm_attn.write_cache(*new, *caches, **options)
    np.testing.assert_allclose(scales[..., 0, 0], np.abs(new).max((2, 3, 4)) / 127, rtol=1e-6)
    np.testing.assert_allclose((caches * scales[..., None])[:, :, :, :1], new, atol=2e-4)


@pytest.mark.cpu_only
def test_a_scale_may_be_expanded_over_the_heads():
    new, caches = torch.randn(2, 1, HKV, 3, D) / 99, torch.zeros(2, 1, HKV, 3, D, dtype=torch.int8)
    scales = torch.ones(2, 1, 1, 3).expand(2, 1, HKV, 3)
    tvm_attn.write_cache(*new, *caches, k_scale=scales[0], v_scale=scales[1])
    torch.testing.assert_close(caches * scales[..., None], new, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"slots": np.array([3, 24, 1])},
            "slots: got 24 for token 1, expected a slot from 0 to 23",
        ),
        ({"slots": np.array([3, 1, -2])}, "slots: got -2 for token 2"),
        ({"slots": np.array([7, 1, 7])}, "slots: got 7 for both token 0 and token 2"),
        ({"slots": np.array([7, 1])}, "slots: got shape"),
        ({"slots": np.arange(3), "starts": np.array([0])}, "starts: got a value beside slots"),
    ],
)
def test_bad_slots_write_nothing(options, message):
    caches = pools()
    with pytest.raises(ValueError, match=message):
        tvm_attn.write_cache(*normal((2, 3, HKV, D)), *caches, **options)
    assert_same_bits(np.stack(caches), np.stack(pools()))


def conflicts(table, starts, counts, in_use, attends):
    """By the definition: whether two tokens get one slot, or one lands on a token in use."""

    def slots(b, first, stop):
        return [table[b, t // SIZE] * SIZE + t % SIZE for t in range(max(first, 0), stop)]

    written = [(x, b) for b, n in enumerate(counts) for x in slots(b, starts[b], starts[b] + n)]
    used = [(x, b) for b, start in enumerate(starts) for x in slots(b, start - in_use, start)]
    has_twins = len(dict(written)) < len(written)
    return has_twins or any(x == y and (attends or a != b) for x, a in written for y, b in used)


@given(
    st.lists(st.lists(st.integers(0, PAGES - 1), min_size=3, max_size=3), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(0, 7), st.integers(0, 5)), min_size=3, max_size=3),
    st.sampled_from([None, 0, 3]),
    st.booleans(),
)
def test_just_the_conflicts_are_refused(table, extents, left, is_step):
    table, caches = np.array(table), pools()
    starts, counts = np.array(extents[: len(table)]).T
    options = {"page_table": table, "window": None if left is None else (left, 0)}

    def write():
        if is_step:
            return tvm_attn.decode_step(
                normal((len(table), 3 * HKV, D)), *caches, starts, **options
            )
        new = normal((2, len(table), HKV, 5, D))
        return tvm_attn.write_cache(*new, *caches, starts=starts, counts=counts, **options)

    written = np.ones_like(counts) if is_step else counts
    if not conflicts(table, starts, written, 99 if left is None else left, is_step):
        write()
        return
    with pytest.raises(ValueError, match=r"page_table: sequence \d would write to slot"):
        write()
    assert_same_bits(np.stack(caches), np.stack(pools()))


def test_full_pages_are_shared_and_idle_rows_hold_nothing():
    table, lengths = np.array([[0, 1], [0, 2], [0, 0]]), np.array([4, 5, 0])
    qkv, active = normal((3, 3 * HKV, D)), np.array([True, True, False])
    tvm_attn.decode_step(qkv, *pools(), lengths, page_table=table, active=active)
    with pytest.raises(ValueError, match="sequence 2 would write to slot 0 of page 0, which holds"):
        tvm_attn.decode_step(qkv, *pools(), lengths, page_table=table)


def test_a_step_does_not_write_over_another_beams_token():
    qkv, beams = normal((PAGES, 3 * HKV, D)), np.zeros((PAGES, 3), int)
    tvm_attn.decode_step(qkv, *pools(), np.full(PAGES, 3), beam_table=beams)
    with pytest.raises(ValueError, match="beam_table: sequence 0 would write to slot 2 of page 0"):
        tvm_attn.decode_step(qkv, *pools(), np.array([2, 3, 3, 3, 3, 3]), beam_table=beams)


@given(
    st.permutations(range(PAGES * SIZE)), st.lists(st.integers(-3, PAGES * SIZE - 1), max_size=24)
)
def test_all_sources_are_read_before_any_target_is_written(order, sources):
    source = np.array(sources, "int32")
    target = np.where(source < 0, -1, order[: len(source)]).astype("int64")
    caches = [(x * 30).astype("int8") for x in pools()]
    scales = [np.abs(normal((PAGES, heads, SIZE), "float16")) for heads in (HKV, 1)]
    expected = [by_slot(x).copy() for x in (*caches, *scales)]
    tvm_attn.copy_slots(*caches, source, target, k_scale=scales[0], v_scale=scales[1])
    for found, before in zip((*caches, *scales), expected, strict=True):
        before[target[source >= 0]] = before[source[source >= 0]]
        assert_same_bits(by_slot(found), before)


@pytest.mark.parametrize("has_view", [False, True])
def test_a_slice_of_the_keys_moves_with_them(has_view):
    k = pools()[0]
    tvm_attn.copy_slots(k, k[..., :8] if has_view else None, np.array([1, 9]), np.array([9, 1]))
    assert_same_bits(by_slot(k)[[1, 9]], by_slot(pools()[0])[[9, 1]])


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ([0, 1], [5, 5], "target: got 5 for both pair 0 and pair 1"),
        ([0, 1], [5, 24], "target: got 24 for pair 1"),
        ([0, -1], [5, 6], "source: got -1 for pair 1"),
        ([0, 1], [5], "target: got shape"),
    ],
)
def test_a_bad_copy_writes_nothing(source, target, message):
    caches = pools()
    with pytest.raises(ValueError, match=message):
        tvm_attn.copy_slots(*caches, np.array(source), np.array(target))
    assert_same_bits(np.stack(caches), np.stack(pools()))


def test_fixed_scales_have_to_suit_every_slot():
    caches, slots = np.ones((2, PAGES, HKV, SIZE, D), "int8"), np.array([0])
    tvm_attn.copy_slots(*caches, slots, slots + 9, k_scale=0.5, v_scale=np.ones((HKV, 1)))
    with pytest.raises(ValueError, match=r"v_scale: .* would change its value"):
        tvm_attn.copy_slots(*caches, slots, slots + 9, k_scale=0.5, v_scale=np.ones((PAGES, 1, 1)))


@pytest.mark.parametrize("lay_out", [with_gaps, reversed_in_memory, np.asfortranarray])
def test_any_strides_write_and_copy_the_same_slots(lay_out):
    def contents(lay_out):
        caches = [*map(lay_out, pools())]
        new = map(lay_out, normal((2, 3, HKV, D)))
        tvm_attn.write_cache(*new, *caches, slots=lay_out(np.array([23, 0, 6])))
        tvm_attn.copy_slots(*caches, lay_out(np.array([6, 1])), lay_out(np.array([1, 9])))
        return np.stack(caches)

    assert_same_bits(contents(lay_out), contents(np.array))
