"""`attention` with `quantize="int8"`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvm_attn
from tests.support import assert_same_bits, guarded, normal, operands
from tvm_attn import reference

pytestmark = pytest.mark.dtypes("float32", "bfloat16", "float16", integer=True)


def check(*inputs, **options):
    out, lse = tvm_attn.attention(*inputs, **options, quantize="int8", return_lse=True)
    exact, exact_lse = reference.attention(*inputs, **options)
    assert (out.dtype, out.shape) == (inputs[0].dtype, exact.shape)
    assert reference.distance(out, exact) <= reference.dynamic_limit(exact)
    assert reference.distance(lse, exact_lse) <= 0.06
    return out


@given(
    st.sampled_from([(1, 1, 1), (2, 6, 2)]),
    st.tuples(st.integers(0, 140), st.integers(0, 300)),
    st.sampled_from([{}, {"causal": True}, {"window": (40, 3)}]),
    st.sampled_from(["top_left", "bottom_right"]),
)
def test_any_shape(dtype, heads, lengths, band, align):
    check(*operands(dtype, *heads, *lengths), **band, align=align)


def test_an_odd_head_size_stays_inside_its_buffers(dtype):
    for side in ("start", "end"):
        check(*(guarded(x, side) for x in operands(dtype, D=27, Dv=10, S=101)))


def test_what_the_keys_share_costs_no_precision(dtype):
    q, k, v = operands(dtype)
    k = (k + 30 * normal((2, 2, 1, 32))).astype(dtype)
    check(q, k, v, sinks=normal((4,)))


def test_softcap_and_hidden_keys(dtype):
    q, k, v = operands(dtype)
    k[:, :, 100:], k[:, :, 120] = 6e4, np.nan
    check(q, k, v, mask=np.arange(150) < 100, softcap=3.0)


def test_the_mean_is_removed_when_the_last_queries_are_padding(dtype):
    (q, k, v), real = operands(dtype, L=150), np.arange(150) < 100
    k = (k + 30 * normal((2, 2, 1, 32))).astype(dtype)
    check(q, k, v, mask=real[:, None] & real, softcap=300.0)


def test_zero_rows_and_nan(dtype):
    q, k, v = operands(dtype)
    q[0, 0], k[0, 1], v[1, 0], v[0, :, :96] = 0, 0, 0, 0
    q[1, 3, 5, 7] = np.nan
    out = check(q, k, v)
    assert (out[1, :2] == 0).all() and np.isnan(out).any(-1).sum() == 1
    k[0, 0, 3, 3] = v[0, 1, 3, 3] = np.nan
    assert np.isnan(tvm_attn.attention(q, k, v, quantize="int8")[0, :, :, 3]).all()


def test_the_same_bits_in_any_batch(dtype, set_threads):
    q, k, v = operands(dtype, L=150)
    expected = check(q, k, v, causal=True)
    for threads in (1, 5):
        set_threads(threads)
        alone = tvm_attn.attention(q[1:], k[1:], v[1:], causal=True, quantize="int8")
        assert_same_bits(alone, expected[1:])


def test_long_rows_keep_their_weight():
    """One key takes a third of each row, so the others are each below a static step."""
    q, k, v = operands(B=1, H=1, Hkv=1, L=32, S=16384)
    q, v = q / 4, v + 1
    q[..., 0], k[..., 0], k[:, :, 0] = 8, 0, 0
    k[:, :, 0, 0] = 9 * 32**0.5 / 8  # a logit of 9
    exact = reference.attention(q, k, v)[0]
    with pytest.raises(ValueError, match="static scales get wrong"):
        tvm_attn.calibrate(q, k, v)
    assert np.abs(tvm_attn.attention(q, k, v, quantize="int8") - exact).mean() < 0.02


def test_bad_modes():
    with pytest.raises(ValueError, match="quantize: got 'int4'"):
        tvm_attn.attention(*operands(), quantize="int4")
    with pytest.raises(TypeError, match="None with float64"):
        tvm_attn.attention(*operands("float64"), quantize="int8")


@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize(("size", "first"), [(1e3, 149), (1e30, 149), (1e4, 100), (0, 30)])
def test_odd_keys_do_not_spoil_the_rows_that_do_not_see_them(dtype, size, first, offset):
    q, k, v = operands(dtype, L=150)
    k[..., :4] += offset
    k[:, :, first:] = min(size, 6e4) if dtype == np.float16 else size
    out = tvm_attn.attention(q, k, v, causal=True, quantize="int8")[:, :, :first]
    exact = reference.attention(q, k, v, causal=True)[0][:, :, :first]
    assert reference.distance(out, exact) <= reference.dynamic_limit(exact)
