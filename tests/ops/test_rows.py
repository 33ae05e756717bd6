"""`bias_activation`, the padding functions and `merge_states`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tvm_attn
from tests.support import assert_rounded, assert_same_bits, guarded, normal, offsets, operands
from tvm_attn import reference

DEFINITIONS = {"gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "silu": F.silu}


def activated(x, activation, gated):
    gate, up = np.split(x, 2, -1) if gated else (x, 1)
    return DEFINITIONS[activation](torch.from_numpy(gate)).numpy() * up


@pytest.mark.parametrize("activation", DEFINITIONS)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("shape", [(2,), (0, 6), (3, 5, 74), (40, 2102)])
def test_bias_activation(dtype, activation, gated, shape):
    x, bias = (
        guarded(one, "end") for one in ((normal(shape) * 3).astype(dtype), normal(shape[-1:]))
    )
    out = tvm_attn.bias_activation(x, bias, activation=activation, gated=gated)
    assert_rounded(out, activated(x.astype(np.float64) + bias, activation, gated), dtype)


@pytest.mark.parametrize("activation", DEFINITIONS)
def test_activations_far_from_zero(activation):
    x = np.array([-1e30, -200, -10, 0, 1e-20, 10, 200, 1e30, np.nan] * 4, np.float32)
    out = tvm_attn.bias_activation(x, activation=activation)
    np.testing.assert_allclose(out, activated(x.astype(float), activation, False), 1e-6, 1e-12)


@pytest.mark.dtypes("float32", "bfloat16", "float16")
def test_activation_from_int32_and_to_int8(dtype):
    x, bias = (normal((7, 3, 200)) * 1e4).astype(np.int32).swapaxes(0, 1), normal((200,))
    options = {"activation": "silu", "gated": True, "x_scale": np.linspace(5e-5, 2e-4, 200)}
    exact = activated(x * options["x_scale"] + bias, "silu", True)
    assert_rounded(tvm_attn.bias_activation(x, bias, **options, dtype=dtype), exact, dtype)
    out = np.zeros((7, 3, 100), np.int8).swapaxes(0, 1)
    tvm_attn.bias_activation(x, bias, **options, out_scale=0.02, out=out)
    assert np.abs(out - (exact / 0.02).clip(-127, 127)).max() <= 0.501 and out.min() == -127


def test_bad_activations():
    x = normal((2, 5))
    with pytest.raises(ValueError, match=r"x: got shape \(2, 5\), expected an even"):
        tvm_attn.bias_activation(x, gated=True)
    with pytest.raises(ValueError, match="bias: got shape"):
        tvm_attn.bias_activation(x, x)
    with pytest.raises(ValueError, match="activation: got 'relu'"):
        tvm_attn.bias_activation(x, activation="relu")
    with pytest.raises(TypeError, match="dtype: got 'float16', expected float32"):
        tvm_attn.bias_activation(x, dtype="float16")


@given(
    lengths=st.lists(st.integers(0, 9), max_size=5),
    rest=st.sampled_from([(), (0,), (67,), (3, 5)]),
    side=st.sampled_from(["left", "right"]),
    is_reversed=st.booleans(),
)
def test_padding_comes_off_and_back(dtype, lengths, rest, side, is_reversed):
    x, lengths = guarded(normal((len(lengths), 9, *rest), dtype), "end"), np.array(lengths, "i4")
    x = x[..., ::-1] if is_reversed else x
    kept = np.arange(9)[:: 1 if side == "right" else -1] < lengths[:, None]
    packed, starts = tvm_attn.remove_padding(x, lengths, side=side)
    assert_same_bits(packed, x[kept])
    assert_same_bits(starts, offsets(lengths))
    restored = tvm_attn.restore_padding(packed, starts, 9, side=side)
    assert_same_bits(restored[kept], packed)
    assert not restored[~kept].any()


def test_padding_of_a_field_of_a_record():
    records = np.ones((2, 3, 4), [("value", "f4"), ("tag", "u1")])
    packed, _ = tvm_attn.remove_padding(records["value"], np.array([1, 2]))
    assert_same_bits(packed, np.ones((3, 4), "f4"))


def test_padding_of_torch_token_ids():
    ids = torch.tensor([[5, 6, 0], [7, 0, 0]])
    packed, starts = tvm_attn.remove_padding(ids, torch.tensor([2, 1]))
    assert (packed.tolist(), starts.tolist()) == ([5, 6, 7], [0, 2, 3])
    assert torch.equal(tvm_attn.restore_padding(packed, starts), ids[:, :2])
    with pytest.raises(ValueError, match="lengths: got 4 for sequence 1"):
        tvm_attn.remove_padding(ids, torch.tensor([2, 4]))
    with pytest.raises(ValueError, match="length: got 1, expected 2 or more"):
        tvm_attn.restore_padding(packed, starts, 1)
    with pytest.raises(ValueError, match="cu_seqlens: got a last offset of 2"):
        tvm_attn.restore_padding(packed, starts[:2])


def test_merged_parts_equal_the_whole(dtype):
    q, k, v = operands("float64", Dv=26)
    parts = [np.s_[:, :, a:b] for a, b in ((0, 0), (0, 1), (1, 100), (100, 150))]
    outs, lses = map(
        np.stack, zip(*(reference.attention(q, k[p], v[p]) for p in parts), strict=True)
    )
    outs, exact_lse = outs.astype(dtype), reference.attention(q, k, v)[1]
    exact = (np.exp(lses - exact_lse)[..., None] * outs.astype(np.float64)).sum(0)
    outs[0] = np.nan  # the part that saw no key
    out, lse = tvm_attn.merge_states(outs, lses)
    assert_rounded(out, exact, dtype)
    assert_rounded(lse, exact_lse, lse.dtype)


@pytest.mark.parametrize("parts", [0, 2])
def test_merging_nothing_gives_zero(parts):
    out, lse = tvm_attn.merge_states(torch.ones(parts, 8), torch.full((parts,), -torch.inf))
    assert out.tolist() == [0] * 8 and lse.item() == -torch.inf


def test_merge_keeps_a_nan_and_refuses_other_shapes():
    out, lse = tvm_attn.merge_states(np.ones((2, 2, 4), "f4"), np.array([[0, 0], [0, np.nan]]))
    assert (out[0] == 1).all() and np.isnan(out[1]).all() and np.isnan(lse[1])
    with pytest.raises(ValueError, match=r"lses: got shape \(2, 4\)"):
        tvm_attn.merge_states(np.ones((2, 2, 4)), np.ones((2, 4)))
