"""Values that break a running softmax. Each runs with few queries and with many."""

import ml_dtypes
import numpy as np
import pytest

import tvm_attn
from tests.support import D, assert_right, assert_same_bits, check, operands
from tvm_attn import reference

pytestmark = pytest.mark.parametrize("L", [2, 70])


def test_rows_whose_first_tiles_are_hidden(dtype, L):
    S = 1100
    behind = np.arange(S - L, S)[:, None] - np.arange(S)
    mask = np.where((behind >= 0) & (behind < 8), 0, -np.inf).astype(np.float32)
    out, _ = check(*operands(dtype, L=L, S=S), mask=mask)
    assert np.isfinite(out).all()


def test_left_padding_under_causal_gives_zero_rows(dtype, L):
    q, k, v = operands(dtype, L=L, S=L)
    q[:, :, 0] = np.nan  # whatever the query
    out, lse = check(q, k, v, mask=np.arange(L) >= L // 2, causal=True)
    assert (out[:, :, : L // 2] == 0).all()
    assert (lse[:, :, : L // 2] == -np.inf).all()


def test_more_queries_than_keys_gives_zero_rows(dtype, L):
    out, lse = check(*operands(dtype, L=L, S=L // 2), causal=True, align="bottom_right")
    assert (out[:, :, : L // 2] == 0).all()
    assert (lse[:, :, : L // 2] == -np.inf).all()


def test_a_row_with_only_a_sink_is_zero(dtype, L):
    sinks = np.array([1.5, -3, 0, -np.inf])
    out, lse = check(*operands(dtype, L=L), mask=np.zeros(150, bool), sinks=sinks)
    assert (out == 0).all()
    np.testing.assert_allclose(lse[0, :, 0], sinks, atol=1e-6)


@pytest.mark.parametrize("mask_dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_row_of_the_lowest_float_gives_the_mean_of_v(dtype, L, mask_dtype):
    q, k, v = operands(dtype, H=2, L=L)
    mask = np.zeros((L, 150), mask_dtype)
    mask[1] = ml_dtypes.finfo(mask_dtype).min
    out, _ = check(q, k, v, mask=mask)
    np.testing.assert_allclose(out[:, :, 1].astype(float), v.astype(float).mean(2), atol=2e-3)


@pytest.mark.parametrize(("level", "scale"), [(256, 1e11 / 256**2 / D), (2, -100 / 2**2 / D)])
def test_equal_logits_far_from_zero_give_the_mean_of_v(dtype, L, level, scale):
    q, k, v = operands(dtype, L=L, S=1003)
    q[...], k[...] = level, level
    out, lse = tvm_attn.attention(q, k, v, scale=scale, return_lse=True)
    assert_right(out, None, reference.attention, q, k, v, scale=0)
    np.testing.assert_allclose(lse, level**2 * D * scale + np.log(1003), rtol=1e-6)


def test_logits_that_keep_rising_or_falling(dtype, L):
    ramp = np.linspace(-8, 8, 700, dtype=np.float32)
    for bias in (ramp, ramp[::-1]):
        check(*operands(dtype, L=L, S=700), mask=bias)


@pytest.mark.parametrize("jump", [3, 6, 100])
def test_a_late_jump_in_one_rows_logits_leaves_the_other_rows_bits(dtype, L, jump):
    """The row's maximum moves after the larger two, and no mask makes the step a careful one."""
    q, k, v = operands(dtype, L=L, S=1200)
    q[..., 0] = k[..., 0] = 0
    k[:, :, 600, 0] = D**0.5
    calm, _ = check(q, k, v)
    q[0, 1, 1, 0] = jump + 3
    out, _ = check(q, k, v)
    out[0, 1, 1] = calm[0, 1, 1]
    assert_same_bits(out, calm)


@pytest.mark.dtypes("float32")
def test_weights_end_far_above_the_subnormal_numbers(dtype, L):
    q, k, _ = operands(dtype, L=L)
    bias = -np.arange(150, dtype=np.float32)
    exact = reference.probabilities(q, k, mask=bias)[0]
    found = tvm_attn.attention_probabilities(q, k, mask=bias)
    np.testing.assert_allclose(found[exact > 2.0**-99], exact[exact > 2.0**-99], rtol=1e-4)
    assert not found[exact < 2.0**-101].any()


def test_a_nan_query_spoils_its_row_alone(dtype, L):
    q, k, v = operands(dtype, L=L)
    q[1, 2, 1, 5] = np.nan
    out, lse = check(q, k, v)
    assert np.isnan(out[1, 2, 1]).all() and np.isnan(lse[1, 2, 1])
    assert np.isnan(out).sum() == D and np.isnan(lse).sum() == 1


def test_a_seen_nan_key_or_value_reaches_the_row(dtype, L):
    q, k, v = operands(dtype, L=L)
    k[0, 0, 3, 1] = v[1, 1, 149, 2] = np.nan
    out, _ = check(q, k, v)
    assert np.isnan(out[0, :2]).all() and np.isnan(out[1, 2:, :, 2]).all()


@pytest.mark.parametrize(
    "hiding",
    [
        {"mask": np.arange(150) != 80},
        {"mask": np.where(np.arange(150) != 80, 0, -np.inf).astype(np.float32)},
        {"causal": True, "align": "top_left"},
        {"window": (None, 10), "align": "top_left"},
    ],
    ids=["bool", "additive", "causal", "window"],
)
def test_a_hidden_nan_key_has_no_effect(dtype, L, hiding):
    q, k, v = operands(dtype, L=L)
    clean, _ = check(q, k, v, **hiding)
    k[:, :, 80] = np.nan
    assert_same_bits(tvm_attn.attention(q, k, v, **hiding), clean)


def test_a_nan_key_reaches_only_the_rows_whose_window_holds_it(dtype, L):
    q, k, v = operands(dtype, L=L)
    k[:, :, 147] = np.nan
    out, _ = check(q, k, v, window=(1, 0), align="bottom_right")
    assert np.isnan(out[:, :, -2]).all() and np.isfinite(out[:, :, -1]).all()
