"""`paged_attention`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_attn
from tests.support import (
    assert_right,
    assert_same_bits,
    guarded,
    normal,
    offsets,
    paged,
    reversed_in_memory,
    with_gaps,
)
from tvm_attn import reference
from tvm_attn.runtime.tensors import numpy_dtype

NARROW = ("float32", "bfloat16", "float16")
# A decode, no query, drafts, a chunk of a long prompt, a whole prompt, and a long decode.
QUERIES, LENGTHS = (1, 0, 3, 40, 70, 1), (300, 9, 64, 1400, 70, 1300)


def batch(dtype, queries=QUERIES, lengths=LENGTHS, H=4, Hkv=2, page_size=16, D=32):
    """The positional arguments. Unused slots hold NaN, and unused table entries -1."""
    caches = [normal((len(lengths), Hkv, max(lengths), D), dtype, seed) for seed in (1, 2)]
    k, v, table = paged(caches, lengths, page_size)
    return normal((sum(queries), H, D), dtype), k, v, offsets(queries), np.array(lengths), table


def check(*inputs, **options):
    out, lse = tvm_attn.paged_attention(*inputs, **options, return_lse=True)
    assert_right(out, lse, reference.paged_attention, *inputs, **options)
    return out


def trees(queries, seed=0):
    """A random forest for each sequence, in which a token sees itself and its ancestors."""
    generator, mask = np.random.default_rng(seed), np.zeros((sum(queries), max(queries)), bool)
    for start, count in zip(offsets(queries), queries, strict=False):
        for n in range(count):
            if (parent := generator.integers(-1, n)) >= 0:
                mask[start + n] = mask[start + parent]
            mask[start + n, n] = True
    return mask


@pytest.mark.parametrize(
    "options",
    [{}, {"window": (100, 0), "sinks": normal((4,))}, {"causal": False, "window": (20, 5)}],
    ids=["plain", "window and sinks", "not causal"],
)
def test_a_mixed_batch(dtype, options):
    q, k, v, *rest = batch(dtype)
    check(*(guarded(x, "end") for x in (q, k, v)), *rest, **options)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 700)), min_size=1, max_size=5),
    st.sampled_from([(1, 1), (6, 2), (5, 1), (7, 1), (12, 1), (8, 8)]),
    st.sampled_from([1, 5, 16, 128]),
    st.booleans(),
)
def test_any_batch(dtype, sequences, heads, page_size, causal):
    queries = [count for count, _ in sequences]
    lengths = [older + count * causal for count, older in sequences]
    check(*batch(dtype, queries, [*lengths], *heads, page_size), causal=causal)


def test_queries_that_have_no_key_get_their_sink_as_the_lse(dtype):
    sinks = normal((4,))
    inputs = batch(dtype, queries=(1, 40, 2), lengths=(0, 0, 9))
    out, lse = tvm_attn.paged_attention(*inputs, causal=False, sinks=sinks, return_lse=True)
    assert not out[:41].any()
    np.testing.assert_allclose(lse[:, :41], np.broadcast_to(sinks[:, None], (4, 41)), rtol=1e-6)


def test_a_sequence_has_the_same_bits_alone_and_on_any_threads(dtype, set_threads):
    q, k, v, starts, lengths, table = batch(dtype)
    set_threads(1)
    together = tvm_attn.paged_attention(q, k, v, starts, lengths, table)
    set_threads(5)
    assert_same_bits(tvm_attn.paged_attention(q, k, v, starts, lengths, table), together)
    for b, count in enumerate(QUERIES):
        own, one = slice(starts[b], starts[b + 1]), slice(b, b + 1)
        alone = tvm_attn.paged_attention(q[own], k, v, offsets([count]), lengths[one], table[one])
        assert_same_bits(alone, together[own])


def test_token_major_caches_give_the_same_bits(dtype):
    q, k, v, *rest = batch(dtype)
    by_token = [np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2) for x in (k, v)]
    assert_same_bits(*(tvm_attn.paged_attention(q, *x, *rest) for x in ((k, v), by_token)))


@pytest.mark.parametrize("lay_out", [with_gaps, reversed_in_memory, np.asfortranarray])
def test_any_strides_give_the_same_bits(dtype, lay_out):
    inputs, options = batch(dtype), {"tree_mask": trees(QUERIES), "sinks": normal((4,))}
    expected = tvm_attn.paged_attention(*inputs, **options)
    options = {name: lay_out(x) for name, x in options.items()}
    out = lay_out(np.zeros_like(expected))
    tvm_attn.paged_attention(*map(lay_out, inputs), **options, out=out)
    assert_same_bits(out, expected)


@pytest.mark.parametrize("window", [None, (2, 0), (50, None)])
def test_a_tree_of_drafts(dtype, window):
    check(*batch(dtype), tree_mask=trees(QUERIES), window=window)


def test_a_chain_is_causal():
    inputs, chain = batch("float32"), np.zeros((sum(QUERIES), 80), bool)
    for start, count in zip(offsets(QUERIES), QUERIES, strict=False):
        chain[start : start + count, :count] = np.tri(count, dtype=bool)
    found = tvm_attn.paged_attention(*inputs, tree_mask=chain, window=(30, 0))
    np.testing.assert_allclose(found, tvm_attn.paged_attention(*inputs, window=(30, 0)), atol=1e-6)


@pytest.mark.parametrize("has_tree", [False, True])
def test_mods_get_positions(has_tree):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score - abs(q_idx - kv_idx) * (b + h + 1) / 64

    def mask_mod(b, h, q_idx, kv_idx):
        return (kv_idx < 200) | (q_idx - kv_idx < 3)

    options = {"tree_mask": trees(QUERIES)} if has_tree else {"causal": False}
    lengths = LENGTHS if has_tree else (300, 9, 2, 1400, 50, 1300)
    check(*batch("float32", lengths=lengths), score_mod=score_mod, mask_mod=mask_mod, **options)


@pytest.mark.dtypes("bfloat16", "float16")
def test_a_cache_has_its_own_dtype(dtype):
    q, k, v, *rest = batch(dtype)
    for name in NARROW:
        check(normal(q.shape, numpy_dtype(name)), k, v, *rest)


def test_an_int8_cache():
    q, k, v, *rest = batch("float32")
    scales = {
        f"{x}_scale": 0.02 + np.abs(normal(k.shape[:3], seed=n)) / 99 for n, x in enumerate("kv")
    }
    stored = [(np.nan_to_num(x) * 30).clip(-127, 127).astype(np.int8) for x in (k, v)]
    check(q, *stored, *rest, **scales)
    out = np.zeros_like(q)
    scales["v_scale"][rest[2][5, 70], 1, 3] = 0
    with pytest.raises(ValueError, match=r"v_scale: got 0.* for sequence 5"):
        tvm_attn.paged_attention(q, *stored, *rest, **scales, out=out)
    assert not out.any()


def test_values_as_a_slice_of_the_keys():
    q, k, _, *rest = batch("float32", (1, 2, 9), (700, 30, 40), H=8, Hkv=1, D=48)
    check(q, k, k[..., :32], *rest)


def test_nothing_to_do():
    q, k, v, starts, lengths, table = batch("float32", (0, 0), (5, 0))
    assert tvm_attn.paged_attention(q, k, v, starts, lengths, table).shape == (0, 4, 32)
    assert tvm_attn.paged_attention(q, k, v, starts[:1], lengths[:0], table[:0]).shape == q.shape


def changed(position, index, value):
    def change(inputs, options):
        inputs[position][index] = value

    return change


def with_tree(columns, window=None):
    def change(inputs, options):
        options |= {"tree_mask": np.zeros((sum(QUERIES), columns), bool), "window": window}

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (changed(3, 3, 0), "cu_seqlens_q: got 1 then 0.*sequence 2"),
        (changed(3, 6, 114), "cu_seqlens_q: got a last offset of 114.*sequence 5"),
        (changed(4, 5, 10**6), "lengths: got 1000000 for sequence 5"),
        (changed(4, 2, -1), "lengths: got -1 for sequence 2"),
        (changed(4, 4, 69), "lengths: got 69 for sequence 4, expected at least its 70 queries"),
        (changed(5, (5, 80), -1), r"page_table: got -1 at \[5, 80\].*sequence 5"),
        (changed(5, (3, 0), 9999), r"page_table: got 9999 at \[3, 0\].*sequence 3"),
        (with_tree(50), "tree_mask: got 50 columns, expected the 70 of sequence 4"),
        (with_tree(70, (5, 0)), "tree_mask: got a row of False in sequence 0"),
    ],
)
def test_a_bad_value_is_refused_before_any_write(change, message):
    inputs, options = list(batch("float32")), {}
    change(inputs, options)
    out = np.zeros_like(inputs[0])
    with pytest.raises(ValueError, match=message):
        tvm_attn.paged_attention(*inputs, **options, out=out)
    assert not out.any()
