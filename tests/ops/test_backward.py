"""The backward functions, against the float64 definition."""

from itertools import pairwise, starmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_attn
from tests.support import (
    assert_same_bits,
    far_apart,
    guarded,
    normal,
    offsets,
    operands,
    run_python,
)
from tvm_attn import reference


def gradients(q, k, v, dlse=None, **options):
    out, lse = tvm_attn.attention(q, k, v, **options, return_lse=True)
    dout = normal(out.shape, q.dtype, 7)
    return dout, tvm_attn.attention_backward(dout, q, k, v, out, lse, dlse=dlse, **options)


def assert_right(found, *inputs, **options):
    exact = reference.results_and_limits(reference.attention_backward, *inputs, **options)
    # A gradient that cancels to 0, as with one key, keeps the rounding of its terms.
    floor = max(limit for _, limit in exact) * (inputs[2].shape[2] < 4 or inputs[1].shape[2] < 4)
    for one, (expected, limit) in zip(found, exact, strict=True):
        assert (one.dtype, one.shape) == (inputs[0].dtype, expected.shape)
        assert reference.distance(one, expected) <= max(limit, floor)


def check(*inputs, **options):
    dout, found = gradients(*inputs, **options)
    assert_right(found, dout, *inputs, **options)
    return found


@pytest.mark.sampled(2)
@given(
    st.sampled_from([(1, 1, 1), (2, 6, 2), (1, 7, 1), (0, 1, 1)]),
    st.tuples(st.integers(0, 230), st.integers(0, 230)),
    st.sampled_from([{}, {"causal": True}, {"window": (40, 3)}]),
    st.sampled_from(["top_left", "bottom_right"]),
    st.sampled_from([None, 0.0, -0.2]),
)
def test_any_shape(dtype, heads, lengths, band, align, scale):
    check(*operands(dtype, *heads, *lengths), **band, align=align, scale=scale)


@pytest.mark.parametrize("shared", ["k", "v", "kv"])
def test_keys_and_values_of_batch_1(dtype, shared):
    q, k, v = operands(dtype, B=3, L=200)
    check(
        q,
        k[:1] if "k" in shared else k,
        v[:1] if "v" in shared else v,
        window=(9, 9),
        align="top_left",
    )


def test_sinks_and_the_gradient_of_the_lse(dtype):
    dlse = normal((2, 70, 4), "float64" if dtype == np.float64 else "float32").swapaxes(1, 2)
    check(*operands(dtype), sinks=normal((4,)), dlse=dlse, causal=True, align="top_left")


def test_mask_and_softcap(dtype):
    q, k, v = operands(dtype, L=150, S=1100)
    mask = np.where(
        abs(np.arange(150)[:, None] + 900 - np.arange(1100)) < 20, normal((150, 1100)), -np.inf
    )
    mask[5] = -np.inf
    dq, dk, dv = check(q, k, v, mask=mask, softcap=2.0)
    assert not (dq[:, :, 5].any() or dk[:, :, :800].any() or dv[:, :, :800].any())


def test_a_row_with_no_key_passes_nothing_on(dtype):
    q, k, v = operands(dtype, L=70, S=50)
    options = {"causal": True, "align": "bottom_right"}
    expected = check(q, k, v, **options)
    q[:, :, :20] = np.nan
    out, lse = tvm_attn.attention(q, k, v, **options, return_lse=True)
    dout = normal(out.shape, dtype, 7)
    dout[:, :, :20] = np.inf
    found = tvm_attn.attention_backward(dout, q, k, v, out, lse, **options)
    for one, other in zip(found, expected, strict=True):
        assert np.array_equal(one, other)


def test_a_pack_keeps_its_neighbours_nan_out(dtype):
    cu_q, cu_k = offsets([70, 10, 20]), offsets([130, 70, 130])
    q, k, v = (x[0].swapaxes(0, 1) for x in operands(dtype, B=1, L=100, S=330))
    dout = normal(q.shape, dtype, 9)

    def of_the_others():
        results = tvm_attn.varlen_attention(q, k, v, cu_q, cu_k, return_lse=True)
        found = tvm_attn.varlen_attention_backward(dout, q, k, v, *results, cu_q, cu_k)
        pairs = zip(found, (cu_q, cu_k, cu_k), strict=True)
        return [np.delete(x, slice(*cu[1:3]), axis=0) for x, cu in pairs]

    expected = of_the_others()
    q[70:80] = dout[70:80] = k[130:200] = v[130:200] = np.nan
    list(map(assert_same_bits, of_the_others(), expected))


def test_one_query_and_one_gradient_for_all_tokens(dtype):
    q, k, v = operands(dtype)
    q, dout = (np.broadcast_to(q[:, :, n : n + 1], q.shape) for n in range(2))
    results = tvm_attn.attention(q, k, v, return_lse=True)
    assert_right(tvm_attn.attention_backward(dout, q, k, v, *results), dout, q, k, v)


@pytest.mark.parametrize("scale", [0.2, 30.3, 3e8])
def test_a_key_that_takes_all_the_weight_gets_all_of_dout(dtype, scale):
    """This fails if a large logit is rounded in one way for the lse, and now in another."""
    q, k, v = operands(dtype, B=1, H=1, Hkv=1, L=128, S=256)
    q[..., 0], k[..., 0], k[:, :, 5, 0] = 16, 0, 16
    dout, (_, _, dv) = gradients(q, k, v, scale=scale)
    exact = dout.astype("float64").sum(2)
    np.testing.assert_allclose(dv[:, :, 5].astype("float64"), exact, rtol=2**-7, atol=1e-3)


@pytest.mark.dtypes("float32", "bfloat16")
@pytest.mark.parametrize("logit", [1e11, -100])
def test_extreme_logits_give_finite_gradients(dtype, logit):
    q, k, v = operands(dtype, S=101)
    q[...], k[...] = 1, logit / 32
    assert all(np.isfinite(x).all() for x in gradients(q, k, v, scale=1.0)[1])


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("D", "Dv"), [(1, 1), (26, 40), (192, 10)])
def test_head_sizes_stay_inside_their_buffers(D, Dv):
    q, k, v = operands(D=D, Dv=Dv, L=101, S=101)
    dout, expected = gradients(q, k, v)
    assert_right(expected, dout, q, k, v)
    for side in ("start", "end"):
        inputs = dout, q, k, v, *tvm_attn.attention(q, k, v, return_lse=True)
        found = tvm_attn.attention_backward(*(guarded(x, side) for x in inputs))
        list(map(assert_same_bits, found, expected))


def test_strides_and_layouts(dtype):
    q, k, v = operands(dtype)
    (dout, expected), (out, lse) = gradients(q, k, v), tvm_attn.attention(q, k, v, return_lse=True)
    odd = np.asfortranarray(dout), far_apart(q, 2), k[:, ::-1].copy()[:, ::-1], v, out
    found = tvm_attn.attention_backward(*(x.swapaxes(1, 2) for x in odd), lse, layout="blhd")
    list(map(assert_same_bits, (x.swapaxes(1, 2) for x in found), expected))


def test_the_same_bits_on_any_threads_and_in_any_batch(dtype, set_threads):
    q, k, v = operands(dtype, H=3, Hkv=1, L=500, S=500)
    (dout, expected), results = gradients(q, k, v), tvm_attn.attention(q, k, v, return_lse=True)
    for threads in (1, 2, 7):
        set_threads(threads)
        found = tvm_attn.attention_backward(*(x[1:] for x in (dout, q, k, v, *results)))
        list(map(assert_same_bits, found, (x[1:] for x in expected)))


@pytest.mark.sampled(1)
@given(st.lists(st.tuples(st.integers(0, 250), st.integers(0, 120)), max_size=5), st.booleans())
def test_a_pack_equals_its_sequences(dtype, lengths, causal):
    cu_q, cu_k = offsets([x for x, _ in lengths]), offsets([x for _, x in lengths])
    q, k, v = (x[0].swapaxes(0, 1) for x in operands(dtype, 1, 4, 2, cu_q[-1], cu_k[-1]))
    dout, options = normal(q.shape, dtype, 9), {"causal": causal, "align": "bottom_right"}
    out, lse = tvm_attn.varlen_attention(q, k, v, cu_q, cu_k, **options, return_lse=True)
    found = tvm_attn.varlen_attention_backward(dout, q, k, v, out, lse, cu_q, cu_k, **options)
    for rows, keys in zip(*(starmap(slice, pairwise(cu)) for cu in (cu_q, cu_k)), strict=True):
        parts = (
            dout[rows],
            q[rows],
            k[keys],
            v[keys],
            found[0][rows],
            found[1][keys],
            found[2][keys],
        )
        parts = [x.swapaxes(0, 1)[None] for x in parts]
        assert_right(parts[4:], *parts[:4], **options)


@pytest.mark.cpu_only
@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("L", "S", "band"),
    [
        (1, 1024, {}),
        (30, 1700, {"window": (600, 0), "align": "bottom_right"}),
        (30, 1700, {"causal": True, "align": "top_left"}),
        (130, 3201, {"causal": True, "align": "bottom_right"}),
    ],
)
def test_split_keys(dtype, L, S, band, set_threads):
    q, k, v = operands(dtype, H=2, Hkv=1, L=L, S=S)
    expected = check(q, k, v, **band)
    check(q, k[:1], v, **band)
    dout, results = normal(q.shape, dtype, 7), tvm_attn.attention(q, k, v, **band, return_lse=True)
    for threads in (1, 7):
        set_threads(threads)
        found = tvm_attn.attention_backward(*(x[1:] for x in (dout, q, k, v, *results)), **band)
        list(map(assert_same_bits, found, (x[1:] for x in expected)))


@pytest.mark.cpu_only
@pytest.mark.sampled(1)
@settings(max_examples=12)
@given(
    st.tuples(st.integers(1, 250), st.integers(1, 400)),
    st.tuples(st.integers(0, 150), st.integers(0, 50)),
    st.sampled_from(["top_left", "bottom_right"]),
    st.sampled_from([1, 2]),
)
def test_a_window_that_moves_along_many_tasks(dtype, set_threads, lengths, window, align, k_batch):
    set_threads(7)
    q, k, v = operands(dtype, 2, 5, 1, *lengths)
    check(q, k[:k_batch], v, window=window, align=align)


@pytest.mark.cpu_only
def test_each_sequence_of_a_pack_has_its_own_splits(dtype):
    cu_q, cu_k = offsets([20, 150, 0, 3, 9]), offsets([1600, 90, 1100, 2500, 0])
    q, k, v = (x[0].swapaxes(0, 1) for x in operands(dtype, 1, 4, 2, cu_q[-1], cu_k[-1]))
    dout = normal(q.shape, dtype, 9)
    out, lse = tvm_attn.varlen_attention(q, k, v, cu_q, cu_k, return_lse=True)
    dq, dk, dv = tvm_attn.varlen_attention_backward(dout, q, k, v, out, lse, cu_q, cu_k)
    for rows, keys in zip(*(starmap(slice, pairwise(cu)) for cu in (cu_q, cu_k)), strict=True):
        inputs, found = (dout[rows], q[rows], k[keys], v[keys]), (dq[rows], dk[keys], dv[keys])
        dense = [x.swapaxes(0, 1)[None] for x in (*found, *inputs)]
        assert_right(dense[:3], *dense[3:])
        cu = (offsets([len(x)]) for x in inputs[1:3])
        alone = tvm_attn.varlen_attention_backward(*inputs, out[rows], lse[:, rows], *cu)
        list(map(assert_same_bits, alone, found))


def test_bad_arguments():
    q, k, v = operands()
    out, lse = tvm_attn.attention(q, k, v, return_lse=True)
    with pytest.raises(ValueError, match=r"dout: got shape \(1, 4, 70, 32\)"):
        tvm_attn.attention_backward(out[:1], q, k, v, out, lse)
    with pytest.raises(TypeError, match="lse: got dtype float64"):
        tvm_attn.attention_backward(out, q, k, v, out, lse.astype("float64"))
    with pytest.raises(ValueError, match="seed: got None with dropout"):
        tvm_attn.attention_backward(out, q, k, v, out, lse, dropout_p=0.1)
    packed = [x[0].swapaxes(0, 1) for x in (out, q, k, v, out)]
    with pytest.raises(ValueError, match="cu_seqlens_k: got a last offset of 149"):
        tvm_attn.varlen_attention_backward(*packed, lse[0], offsets([70]), offsets([149]))


def test_memory_grows_with_the_length_alone():
    code = """
        import resource
        from tests.ops.test_backward import *
        def peak(L):
            gradients(*operands("float32", 1, 2, 2, L, L), causal=True)
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        start = peak(100)
        print(peak(16_000) - start)
    """
    tensor_kilobytes = 2 * 16_000 * 32 * 4 / 1024
    run_python(code.replace("16_000", "100"))  # so that the measured run compiles nothing
    assert int(run_python(code)[0]) < 12 * tensor_kilobytes


def test_probabilities(dtype):
    q, k, _ = operands(dtype)
    options = {"window": (30, 0), "align": "top_left", "sinks": normal((4,))}
    exact = reference.probabilities(q, k, **options)[0]
    found = tvm_attn.attention_probabilities(q, k, **options)
    tolerance = {"bfloat16": 2**-8, "float16": 2**-11, "float64": 0}.get(dtype.name, 0)
    tolerance += 1e-12 if dtype == np.float64 else 1e-5
    np.testing.assert_allclose(
        found.astype(float), exact, rtol=tolerance, atol=1e-7 * (dtype == "float16")
    )
    swapped = tvm_attn.attention_probabilities(
        q.swapaxes(1, 2), k.swapaxes(1, 2), **options, layout="blhd"
    )
    assert_same_bits(swapped, found)


@pytest.mark.parametrize("number", [-1e9, -1e30, np.finfo(np.float32).min])
def test_rows_that_a_large_number_masks(dtype, number):
    q, k, v = operands(dtype)
    mask = np.zeros((2, 1, 70, 150), "float32")
    plain = gradients(q, k, v, mask=mask)[1]
    q[1, :, :30], mask[1, :, :30] = 0, number  # Scores of 0 are not lost beside the number.
    dout, found = gradients(q, k, v, mask=mask)
    assert_right(found, dout, q, k, v)
    for one, other in zip(found, plain, strict=True):
        assert_same_bits(one[0], other[0])
