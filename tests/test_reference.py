"""The definition that all other tests trust, against loops and against PyTorch."""

import math

import numpy as np
import torch

from tests.support import normal, operands
from tvm_attn import reference


def test_equals_a_loop_over_pairs():
    q, k, v = operands("float64", B=1, H=2, Hkv=1, L=4, S=7, D=3)
    bias, sinks = normal((4, 7), "float64"), np.array([0.5, -1.0])
    options = {"window": (2, 1), "align": "bottom_right", "scale": 0.7, "softcap": 1.5}
    out, lse = reference.attention(q, k, v, mask=bias, sinks=sinks, **options)
    for h, i in np.ndindex(2, 4):
        weights = {
            j: math.exp(1.5 * math.tanh(0.7 * (q[0, h, i] @ k[0, 0, j]) / 1.5) + bias[i, j])
            for j in range(7)
            if i + 3 - 2 <= j <= i + 3 + 1
        }
        total = sum(weights.values()) + math.exp(sinks[h])
        mixed = sum(weight * v[0, 0, j] for j, weight in weights.items()) / total
        np.testing.assert_allclose(out[0, h, i], mixed, rtol=1e-12)
        assert math.isclose(lse[0, h, i], math.log(total))


def test_equals_pytorch():
    q, k, v = operands("float64")
    expected = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.from_numpy, (q, k, v)), is_causal=True, enable_gqa=True
    )
    out, _ = reference.attention(q, k, v, causal=True, align="top_left")
    np.testing.assert_allclose(out, expected, atol=1e-13)


def test_a_misplaced_nan_meets_no_limit():
    exact = np.array([1.0, np.nan])
    assert reference.distance(exact, exact) == 0
    assert math.isnan(reference.distance(np.array([1.0, 1.0]), exact))
    assert math.isnan(reference.distance(np.array([np.nan, np.nan]), exact))
