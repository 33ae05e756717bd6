"""`decode` and `decode_shared_prefix`."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tvm_attn
from tests.support import (
    assert_right,
    assert_same_bits,
    far_apart,
    guarded,
    normal,
    operands,
    paged,
)
from tvm_attn import reference

LENGTHS = np.array([1300, 0, 1, 513, 64])
NARROW = ("float32", "bfloat16", "float16")
# With 32 heads, a KV head has rows enough for the forward kernel's steps.
few_and_many_heads = pytest.mark.parametrize("H", [4, 32])


def check(*inputs, partition_size=None, **options):
    out, lse = tvm_attn.decode(*inputs, **options, partition_size=partition_size, return_lse=True)
    assert_right(out, lse, reference.decode, *inputs, **options)
    return out, lse


def ragged(dtype, lengths=LENGTHS, **sizes):
    """Operands with NaN in every slot past a length."""
    q, k, v = operands(dtype, **{"B": len(lengths), "L": 1, "S": max(lengths) + 3, **sizes})
    for b, length in enumerate(lengths):
        k[b, :, length:] = v[b, :, length:] = np.nan
    return q, k, v, np.array(lengths)


def quantized(cache):
    exact = np.nan_to_num(cache.astype(np.float32))
    scale = np.abs(exact).max(-1) / 127
    with np.errstate(all="ignore"):
        return np.nan_to_num(exact / scale[..., None]).round().astype(np.int8), scale


@pytest.mark.parametrize("L", [1, 3, 40])
@pytest.mark.parametrize(("H", "Hkv"), [(2, 2), (6, 2), (5, 1), (7, 1)])
def test_ragged_lengths(dtype, L, H, Hkv):
    out, lse = check(*ragged(dtype, L=L, H=H, Hkv=Hkv))
    assert (out[1] == 0).all() and (lse[1] == -np.inf).all()
    assert (out[2, :, :-1] == 0).all() and (lse[2, :, :-1] == -np.inf).all()


@pytest.mark.parametrize("page_size", [1, 7, 16, 2000])
@pytest.mark.parametrize(
    ("partition_size", "H"), [(None, 4), (1, 4), (100, 4), (None, 32), (100, 32)]
)
def test_pages_give_the_bits_of_a_dense_cache(dtype, page_size, partition_size, H):
    q, k, v, lengths = ragged(dtype, L=2, H=H)
    dense, _ = check(q, k, v, lengths, partition_size=partition_size)
    *pools, table = (guarded(x, "end") for x in paged((k, v), lengths, page_size))
    out, _ = check(q, *pools, lengths, page_table=table, partition_size=partition_size)
    assert_same_bits(out, dense)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("size", "value_size"), [(1, 1), (10, 26), (40, 80), (96, 64), (192, 128), (512, 3)]
)
def test_head_sizes_between_guard_pages(dtype, size, value_size):
    for side, H in itertools.product(("start", "end"), (1, 3, 17)):
        for S in (1, 63, 64, 65, 513):
            inputs = *operands(dtype, H=H, Hkv=1, L=1, S=S, D=size, Dv=value_size), np.full(2, S)
            fenced = [guarded(x, side) for x in inputs]
            out = guarded(np.zeros((2, H, 1, value_size), dtype), side)
            assert_right(tvm_attn.decode(*fenced, out=out), None, reference.decode, *inputs)


@few_and_many_heads
def test_softcap_sinks_and_an_additive_mask(dtype, H):
    bias = normal((5, H, 2, 1300))
    bias[0, :, :, :1100] = -np.inf
    check(*ragged(dtype, L=2, H=H), mask=bias, softcap=2.0, sinks=normal((H,)), scale=-0.3)


@few_and_many_heads
def test_a_window_needs_no_page_behind_it(dtype, H):
    q, k, v, lengths = ragged(dtype, [900, 40], L=3, H=H)
    expected, _ = check(q, k, v, lengths, window=(100, None))
    *pools, table = paged((k, v), lengths, 16)
    table[0, : (900 - 3 - 100) // 16] = -1
    assert_same_bits(
        tvm_attn.decode(q, *pools, lengths, page_table=table, window=(100, 0)), expected
    )


@pytest.mark.parametrize("H", [2, 6, 32])
def test_a_nan_reaches_the_rows_that_see_it_from_any_place(dtype, H):
    q, k, v, lengths = ragged(dtype, [1, 30, 33, 77, 600, 603], H=H)
    q[:, 0, :, 3] = np.nan
    k[range(6), 1, [0, 29, 7, 76, 511, 602], 0] = np.nan
    out, lse = check(q, k, v, lengths)
    assert np.isnan(out[:, [0, -1]]).all() and np.isnan(lse[:, [0, -1]]).all()


def test_equal_huge_logits_survive_the_merge(dtype):
    q, k, v, lengths = ragged(dtype, [1003])
    q[...], k[...] = 256, 256
    out = tvm_attn.decode(q, k, v, lengths, scale=1e11 / 256**2 / 32, partition_size=300)
    assert_right(out, None, reference.decode, q, k, v, lengths, scale=0)


@pytest.mark.dtypes(*NARROW)
@pytest.mark.parametrize("H", [2, 6])
def test_int8_caches(dtype, H):
    q, k, v, lengths = ragged(dtype, H=H)
    (k, k_scale), (v, v_scale) = quantized(k), quantized(v)  # unused scales are 0
    dense, _ = check(q, k, v, lengths, k_scale=k_scale, v_scale=v_scale)
    *pools, table = paged((k, v, k_scale, v_scale), lengths, 16, filler=0)
    out, _ = check(q, *pools[:2], lengths, k_scale=pools[2], v_scale=pools[3], page_table=table)
    assert_same_bits(out, dense)
    check(q, k, v, lengths, k_scale=2**-6, v_scale=np.array([[0.02], [0.03]], np.float16))


@few_and_many_heads
def test_beams_read_the_rows_of_their_ancestors(dtype, H):
    q, k, v = operands(dtype, B=3, H=H, L=1, S=90)
    lengths, beams = np.array([90, 33, 0]), np.random.default_rng(0).integers(0, 3, (3, 90))
    gathered = [x[beams, :, np.arange(90)].swapaxes(1, 2) for x in (k, v)]
    expected, _ = check(q, *gathered, lengths)
    beams[1, 33:] = beams[2] = -1
    *pools, table = paged((k, v), [90] * 3, 8)
    for caches, options in (((k, v), {}), (pools, {"page_table": table})):
        assert_same_bits(
            tvm_attn.decode(q, *caches, lengths, beam_table=beams, **options), expected
        )


@pytest.mark.parametrize(("H", "longest"), [(2, 40000), (35, 3000)])
def test_bits_depend_on_neither_batch_capacity_nor_threads(dtype, set_threads, H, longest):
    q, k, v, lengths = ragged(dtype, [longest, 2100], L=2, H=H, Hkv=1)
    together = check(q, k, v, lengths)
    for threads in (1, 3, 16):
        set_threads(threads)
        for b, length in enumerate(lengths):
            alone = q[b, None], k[b, None, :, :length], v[b, None, :, :length], lengths[b, None]
            for result, both in zip(
                tvm_attn.decode(*alone, return_lse=True), together, strict=True
            ):
                assert_same_bits(result[0], both[b])


def test_views_and_offsets_past_32_bits(dtype):
    q, k, v, lengths = ragged(dtype, [50, 37])
    expected, _ = check(q, k, v, lengths)
    *pools, table = paged((k, v), lengths, 8)
    far = [*(far_apart(x, 0) for x in (q, *pools)), far_apart(lengths.astype(np.int32), 0)]
    assert_same_bits(tvm_attn.decode(*far, page_table=np.asfortranarray(table)), expected)
    backwards = (np.asfortranarray(x)[::-1] for x in (q, k, v, lengths))
    assert_same_bits(tvm_attn.decode(*backwards)[::-1], expected)


@pytest.mark.parametrize("empty", [{"B": 0}, {"L": 0}, {"S": 0}])
def test_empty_axes(dtype, empty):
    q, k, v = operands(dtype, **empty)
    out, lse = check(q, k, v, np.zeros(len(q), np.int32))
    assert (out == 0).all() and (lse == -np.inf).all()


@given(
    lengths=st.lists(st.integers(0, 700), min_size=1, max_size=4),
    sizes=st.fixed_dictionaries({"L": st.integers(1, 20), "H": st.sampled_from([2, 4, 6, 16])}),
    page_size=st.none() | st.integers(1, 40),
    options=st.fixed_dictionaries(
        {
            "window": st.none() | st.tuples(st.integers(0, 300), st.none()),
            "partition_size": st.none() | st.integers(1, 300),
        }
    ),
    masked_axes=st.none() | st.tuples(*[st.booleans()] * 4),
    with_sinks=st.booleans(),
)
def test_any_mix_of_options(dtype, lengths, sizes, page_size, options, masked_axes, with_sinks):
    q, k, v, lengths = ragged(dtype, lengths, **sizes)
    if page_size:
        k, v, options["page_table"] = paged((k, v), lengths, page_size)
    if masked_axes:
        shape = np.where(masked_axes, (*q.shape[:3], max(lengths) + 1), 1)
        options["mask"] = normal(tuple(shape)) > -0.5
    check(q, k, v, lengths, sinks=normal((q.shape[1],)) if with_sinks else None, **options)


@pytest.mark.parametrize(("L", "shared"), [(1, 700), (3, 45), (2, 0)])
def test_a_shared_prefix_equals_a_copy_in_each_cache(dtype, L, shared):
    q, k, v, lengths = ragged(dtype, [30, 0, 600, 3], L=L)
    prefixes = operands(dtype, B=1, S=shared, seed=1)[1:]
    whole = [
        np.concatenate([x.repeat(4, 0), own], 2) for x, own in zip(prefixes, (k, v), strict=True)
    ]
    *pools, table = paged((k, v), lengths, 16)
    options = {"sinks": normal((4,)), "scale": 0.2}
    results = tvm_attn.decode_shared_prefix(
        q, *prefixes, *pools, lengths, page_table=table, **options, return_lse=True
    )
    totals = np.where(lengths, lengths + shared, 0)
    assert_right(*results, reference.decode, q, *whole, totals, **options)


def test_a_shared_prefix_gives_the_same_bits_in_any_batch(dtype):
    q, k, v, lengths = ragged(dtype, [5] * 200, H=2)
    prefixes = operands(dtype, B=1, S=9000, seed=1)[1:]
    together = tvm_attn.decode_shared_prefix(q, *prefixes, k, v, lengths)
    alone = tvm_attn.decode_shared_prefix(q[:1], *prefixes, k[:1], v[:1], lengths[:1])
    assert_same_bits(alone, together[:1])


@pytest.mark.cpu_only
def test_torch_tensors():
    inputs = ragged("float32")
    out = tvm_attn.decode(*map(torch.from_numpy, inputs))
    assert torch.equal(out, torch.from_numpy(check(*inputs)[0]))


q, k, v = operands(L=1, S=8)
TABLE = np.array([[0, 1], [1, -1]])
INT8 = {"k_cache": k.astype(np.int8), "v_cache": v.astype(np.int8), "k_scale": 1.0, "v_scale": 1.0}
BAD = [
    ({"lengths": np.array([9, 1])}, ValueError, "lengths: got 9 for sequence 0"),
    ({"lengths": np.array([1, -1])}, ValueError, "lengths: got -1 for sequence 1"),
    ({"lengths": np.array([1, 2**63 - 1])}, ValueError, "lengths: got 9223372036854775807"),
    ({"lengths": np.array([1.0, 1.0])}, TypeError, "lengths: got dtype float64"),
    ({"lengths": np.array([1])}, ValueError, r"lengths: got shape \(1,\)"),
    (
        {"page_table": TABLE, "lengths": np.array([16, 9])},
        ValueError,
        r"page_table: got -1 at \[1, 1\]",
    ),
    ({"page_table": TABLE + 1}, ValueError, r"page_table: got 2 at \[1, 0\]"),
    ({"page_table": TABLE, "lengths": np.array([17, 1])}, ValueError, "lengths: got 17"),
    ({"page_table": TABLE[:, :0]}, ValueError, "lengths: got 8"),
    ({"beam_table": np.full((2, 8), 2)}, ValueError, r"beam_table: got 2 at \[0, 0\]"),
    ({"beam_table": np.zeros((2, 7), int)}, ValueError, "lengths: got 8.*beam_table"),
    ({"mask": np.ones(7, bool)}, ValueError, "lengths: got 8.*mask"),
    ({"k_cache": k[:1], "v_cache": v[:1]}, ValueError, "k_cache: got a batch of 1"),
    ({"v_cache": v[:, :, :7]}, ValueError, "v_cache: got shape"),
    ({"k_cache": k[..., :8]}, ValueError, "k_cache: got head size 8"),
    ({"q": q[:, :3]}, ValueError, "k_cache: got 2 heads"),
    ({"q": q.astype(np.float64)}, TypeError, "k_cache: got dtype float32"),
    ({"k_scale": 1.0}, ValueError, "k_scale: got a scale"),
    ({**INT8, "v_scale": None}, ValueError, "v_scale: got None"),
    ({**INT8, "k_scale": 0.0}, ValueError, "k_scale: got 0.0"),
    ({**INT8, "k_scale": np.ones(3)}, ValueError, r"k_scale: got shape \(3,\)"),
    (
        {**INT8, "k_scale": np.array([[1], [np.nan]])},
        ValueError,
        r"k_scale: got nan at \[0, 1, 0\]",
    ),
    ({**INT8, "v_scale": 3.0 - np.arange(8)}, ValueError, r"v_scale: got 0.0 at \[0, 0, 3\]"),
    ({"partition_size": 0}, ValueError, "partition_size: got 0"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_argument(change, error, message):
    out = np.full_like(q, 7)
    good = {"q": q, "k_cache": k, "v_cache": v, "lengths": np.array([8, 3]), "out": out}
    with pytest.raises(error, match=f"^{message}") as caught:
        tvm_attn.decode(**good | change)
    assert "expected" in str(caught.value) and (out == 7).all()


@pytest.mark.parametrize("logit", [1e4, 1e11])
def test_a_shared_prefix_keeps_its_share_beside_huge_logits(logit):
    q, k, v = operands(B=2, L=1, S=40)
    q[...], k[...] = 0, 0
    q[..., 0], k[..., 0] = logit, 1
    prefix = k[:1, :, :30], v[:1, :, :30]
    own = k[:, :, 30:], v[:, :, 30:]
    out = tvm_attn.decode_shared_prefix(q, *prefix, *own, np.array([10, 10]), scale=1.0)
    mean = (prefix[1].sum(2) + own[1].sum(2)) / 40
    np.testing.assert_allclose(out[:, ::2, 0], mean, atol=1e-6)


@pytest.mark.parametrize(("L", "window"), [(1, None), (5, (20, 2)), (30, None), (30, (None, 3))])
def test_without_causal_a_query_sees_later_keys(dtype, L, window):
    q, k, v = operands(dtype, B=3, L=L, S=700)
    lengths, sinks = np.array([700, 12, 0]), normal((4,))
    options = {"causal": False, "window": window, "sinks": sinks}
    out, lse = tvm_attn.decode(q, k, v, lengths, **options, return_lse=True)
    assert not out[2].any() and (lse[2] == -np.inf).all()
    for b, length in enumerate(lengths[:2]):
        own = q[b : b + 1], k[b : b + 1, :, :length], v[b : b + 1, :, :length]
        assert_right(
            out[b : b + 1], None, reference.attention, *own, **options, align="bottom_right"
        )
