"""Dropout. With equal scores and V as unit rows, the output shows the pattern."""

import numpy as np
import pytest

import tvm_attn
from tests.ops.test_backward import assert_right, gradients
from tests.support import D, assert_same_bits, offsets, operands
from tvm_attn import reference


def pattern(B, H, L, S, p, seed, dtype="float32"):
    q, k, parts = np.zeros((B, H, L, D), dtype), np.zeros((1, 1, S, D), dtype), []
    for first in range(0, S, D):
        v = np.eye(S, D, -first, dtype)[None, None]
        parts.append(tvm_attn.attention(q, k, v, dropout_p=p, seed=seed) != 0)
    return np.concatenate(parts, 3)[..., :S]


def test_forward_and_backward_drop_the_same_pairs(dtype):
    (q, k, v), options = operands(dtype), {"causal": True, "align": "bottom_right"}
    kept = pattern(2, 4, 70, 150, 0.3, 11) / 0.7

    def definition(q, k, v, **options):
        return [reference.probabilities(q, k, **options)[0] * kept @ v.astype(float).repeat(2, 1)]

    exact, limit = reference.result_and_limit(definition, q, k, v, **options)
    out = tvm_attn.attention(q, k, v, **options, dropout_p=0.3, seed=11)
    assert reference.distance(out, exact) <= limit
    dout, found = gradients(q, k, v, **options, dropout_p=0.3, seed=11)
    assert_right(found, dout, q, k, v, **options, kept=kept)


def test_the_pattern_depends_on_the_seed_and_the_place_alone(set_threads):
    large = pattern(3, 4, 300, 200, 0.5, -5)
    set_threads(1)
    assert (pattern(2, 3, 1, 70, 0.5, -5) == large[:2, :3, :1, :70]).all()
    assert (pattern(1, 1, 9, 9, 0.5, 2**64 - 5) == large[:1, :1, :9, :9]).all()


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_the_pattern_looks_independent(p):
    kept = np.stack([pattern(3, 4, 128, 256, p, seed) for seed in range(3)])
    z = (kept - (1 - p)) / (p * (1 - p)) ** 0.5
    assert abs(z.mean()) * z.size**0.5 < 4
    for axis in range(5):
        for step in (1, 2):
            assert abs((z * np.roll(z, step, axis)).mean()) * z.size**0.5 < 4.5
    for axis in (3, 4):
        assert z.sum(axis).var() / z.shape[axis] == pytest.approx(1, 0.1)


def test_the_ends_and_no_seed():
    inputs = operands()
    assert not tvm_attn.attention(*inputs, dropout_p=1).any()
    assert_same_bits(tvm_attn.attention(*inputs, dropout_p=0, seed=3), tvm_attn.attention(*inputs))
    assert (
        tvm_attn.attention(*inputs, dropout_p=0.5) != tvm_attn.attention(*inputs, dropout_p=0.5)
    ).any()


def test_a_pack_drops_as_a_batch_does():
    inputs, options = operands(), {"dropout_p": 0.4, "seed": 1}
    packed = (x.swapaxes(1, 2).reshape(-1, x.shape[1], D) for x in inputs)
    out = tvm_attn.varlen_attention(*packed, offsets([70, 70]), offsets([150, 150]), **options)
    assert_same_bits(
        out.reshape(2, 70, 4, D).swapaxes(1, 2), tvm_attn.attention(*inputs, **options)
    )
