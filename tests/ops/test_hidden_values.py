"""A NaN or infinite value changes no bit of a row that it is hidden from."""

import numpy as np
import pytest

import tvm_attn
from tests.support import assert_same_bits, check, offsets, operands

BAD = {3: np.nan, 80: np.inf, 97: -np.inf, 148: np.nan}  # by key


def spoiled(v):
    v = v.copy()
    for key, value in BAD.items():
        v[..., key, key % 7 :: 9] = value
    return v


def assert_contained(attend, v, seen):
    """`seen` broadcasts to `[B,H,L,S]`."""
    clean, dirty = attend(v), attend(spoiled(v))
    is_reached = np.broadcast_to(seen[..., list(BAD)].any(-1), clean.shape[:-1])
    assert_same_bits(dirty[~is_reached], clean[~is_reached])
    assert not np.isfinite(dirty[is_reached].astype(np.float32)).all(-1).any()
    assert not is_reached.all()


def ahead(L, S=150):
    return np.arange(S) - np.arange(S - L, S)[:, None]


@pytest.mark.parametrize("L", [3, 70])
@pytest.mark.parametrize("kind", ["bool", "float32"])
def test_behind_a_mask(dtype, L, kind):
    q, k, v = operands(dtype, L=L)
    seen = np.random.default_rng(0).random((4, L, 150)) < 0.2
    mask = seen if kind == "bool" else np.where(seen, 0.5, -np.inf).astype(kind)
    assert_contained(lambda v: tvm_attn.attention(q, k, v, mask=mask), v, seen)
    check(q, k, np.where(np.isinf(spoiled(v)), v, spoiled(v)), mask=mask)


@pytest.mark.parametrize("L", [5, 140])
def test_outside_a_band(dtype, L):
    q, k, v = operands(dtype, L=L)
    seen, band = (ahead(L) <= 0) & (ahead(L) >= -20), {"window": (20, 0)}
    lengths, starts = np.array([150, 150]), (offsets([L]), offsets([150]))

    def packed(v):
        tokens = (x[0].swapaxes(0, 1) for x in (q, k, v))
        return tvm_attn.varlen_attention(*tokens, *starts, **band).swapaxes(0, 1)

    assert_contained(lambda v: tvm_attn.attention(q, k, v, **band, align="bottom_right"), v, seen)
    assert_contained(lambda v: tvm_attn.decode(q, k, v, lengths, **band), v, seen)
    assert_contained(packed, v, seen)


@pytest.mark.parametrize("L", [3, 70])
def test_behind_a_mod(L):
    def shows(b, h, q_idx, kv_idx):
        return (q_idx + kv_idx) % 6 == 0

    def hiding(score, *place):
        return np.where(shows(*place), score, -np.inf)

    q, k, v = operands(L=L)
    seen = shows(0, 0, np.arange(L)[:, None], np.arange(150))
    mask = tvm_attn.create_block_mask(shows, None, None, L, 150)
    for options in ({"block_mask": mask}, {"score_mod": hiding}):
        assert_contained(lambda v: tvm_attn.flex_attention(q, k, v, **options), v, seen)  # noqa: B023


@pytest.mark.dtypes("float32", integer=True)
def test_in_eight_bits(dtype):
    q, k, v = operands(dtype, L=150)
    seen = (ahead(150) <= 0) & (ahead(150) >= -20)
    options = {"window": (20, 0), "quantize": "int8"}
    assert_contained(lambda v: tvm_attn.attention(q, k, v, **options), v, seen)
