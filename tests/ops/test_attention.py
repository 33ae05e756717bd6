"""Each option of `attention`, alone and together."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvm_attn
from tests.support import assert_same_bits, check, normal, operands
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.spec import FLOAT_DTYPES

LENGTHS = [(1, 200), (3, 200), (70, 150), (150, 70), (260, 260)]


@pytest.mark.parametrize(("L", "S"), LENGTHS)
def test_plain(dtype, L, S):
    check(*operands(dtype, L=L, S=S))


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("L", "S"), LENGTHS)
def test_causal_and_windows_follow_align(dtype, L, S, align):
    inputs = operands(dtype, L=L, S=S)
    check(*inputs, causal=True, align=align)
    check(*inputs, causal=True, window=(17, 5), align=align)
    for window in [(0, 0), (20, None), (None, 9), (33, 101), (10**30, 10**30)]:
        check(*inputs, window=window, align=align)


@pytest.mark.parametrize("scale", [0, -0.2, 0.05, np.float32(0.25)])
def test_scale(dtype, scale):
    check(*operands(dtype, L=90, S=90), scale=scale, causal=True)


@pytest.mark.parametrize("softcap", [0.5, 30, 1e6])
def test_softcap_comes_before_the_mask(dtype, softcap):
    check(*operands(dtype), softcap=softcap, mask=3 * normal((70, 150)))


def test_sinks(dtype):
    sinks = np.array([-np.inf, -2, 3, 200])
    for sink_dtype in FLOAT_DTYPES:
        check(*operands(dtype), sinks=sinks.astype(numpy_dtype(sink_dtype)))


@pytest.mark.parametrize(
    "shape", [(), (150,), (70, 1), (70, 150), (2, 1, 1, 150), (4, 1, 150), (2, 4, 70, 150)]
)
def test_masks_broadcast(dtype, shape):
    inputs, bias = operands(dtype), normal(shape)
    check(*inputs, mask=bias)
    check(*inputs, mask=np.asarray(bias > -0.5))
    check(*inputs, mask=np.asarray(bias > -0.5), causal=True, align="bottom_right")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mask_dtype", ["bfloat16", "float16", "float64"])
def test_masks_of_any_float_dtype(dtype, mask_dtype):
    bias = normal((70, 150))
    check(*operands(dtype), mask=np.where(bias > 1, -np.inf, bias).astype(numpy_dtype(mask_dtype)))


def test_padding_on_either_side(dtype):
    keys, lengths = np.arange(300), np.array([300, 193, 96, 1, 0])[:, None, None, None]
    for mask in (keys < lengths, keys >= 300 - lengths):
        check(*operands(dtype, B=5, S=300), mask=mask)


def test_layout_swaps_the_middle_axes(dtype):
    inputs = operands(dtype)
    out, lse = check(*inputs)
    swapped = [np.ascontiguousarray(x.swapaxes(1, 2)) for x in inputs]
    by_token, same_lse = tvm_attn.attention(*swapped, layout="blhd", return_lse=True)
    assert by_token.flags.c_contiguous
    assert_same_bits(by_token.swapaxes(1, 2), out)
    assert_same_bits(same_lse, lse)


def test_out_gets_the_result_and_its_neighbours_nothing(dtype):
    inputs = operands(dtype)
    expected, _ = check(*inputs)
    for part in (np.s_[:, :, :70, :32], np.s_[:, ::-1, 1::2, 5:37], np.s_[:, :, :70, ::2]):
        room = np.full((2, 4, 140, 64), 7, dtype)
        out = room[part]
        assert tvm_attn.attention(*inputs, out=out) is out
        assert_same_bits(out, expected)
        out[...] = 7
        assert (room == 7).all()


bounds = st.none() | st.integers(0, 120)


@given(
    sizes=st.fixed_dictionaries(
        {"B": st.integers(1, 3), "L": st.integers(1, 140), "S": st.integers(1, 300)}
    ),
    heads=st.tuples(st.integers(1, 3), st.integers(1, 5)),
    options=st.fixed_dictionaries(
        {
            "causal": st.booleans(),
            "window": st.none() | st.tuples(bounds, bounds),
            "align": st.sampled_from(["top_left", "bottom_right"]),
        }
    ),
    masked_axes=st.none() | st.tuples(*[st.booleans()] * 4),
    with_sinks=st.booleans(),
)
def test_any_mix_of_options(dtype, sizes, heads, options, masked_axes, with_sinks):
    H = heads[0] * heads[1]
    if masked_axes:
        shape = np.where(masked_axes, (sizes["B"], H, sizes["L"], sizes["S"]), 1)
        options["mask"] = normal(tuple(shape)) > -0.5
    if with_sinks:
        options["sinks"] = normal((H,))
    check(*operands(dtype, H=H, Hkv=heads[0], **sizes), **options)
