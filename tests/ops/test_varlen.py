"""`varlen_attention`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvm_attn
from tests.support import D, assert_same_bits, check, far_apart, guarded, normal, offsets


def pack(dtype, q_lengths, k_lengths, H=6, Hkv=2, D=D, Dv=D, index="int32"):
    shapes = (sum(q_lengths), H, D), (sum(k_lengths), Hkv, D), (sum(k_lengths), Hkv, Dv)
    tensors = [normal(shape, dtype, n) for n, shape in enumerate(shapes)]
    return [*tensors, offsets(q_lengths, index), offsets(k_lengths, index)]


def check_packed(*inputs, **options):
    return check(*inputs, op="varlen_attention", **options)


@given(
    lengths=st.lists(st.tuples(st.integers(0, 140), st.integers(0, 260)), max_size=6),
    options=st.fixed_dictionaries(
        {
            "causal": st.booleans(),
            "window": st.none() | st.tuples(st.integers(0, 99), st.none() | st.integers(0, 99)),
            "align": st.sampled_from(["top_left", "bottom_right"]),
            "sinks": st.sampled_from([None, normal((6,))]),
        }
    ),
    index=st.sampled_from(["int32", "int64"]),
)
def test_any_pack(dtype, lengths, options, index):
    q_lengths, k_lengths = [pair[0] for pair in lengths], [pair[1] for pair in lengths]
    check_packed(*pack(dtype, q_lengths, k_lengths, index=index), **options)


def test_softcap_scale_and_another_value_size(dtype):
    check_packed(*pack(dtype, [40, 3], [50, 99], D=24, Dv=10), causal=True, softcap=2.0, scale=-0.3)


@pytest.mark.parametrize("side", ["start", "end"])
def test_empty_sequences_and_guard_pages(dtype, side):
    inputs = pack(dtype, [0, 33, 0, 5, 1, 70, 0], [4, 97, 0, 0, 1, 20, 0])
    out, lse = check_packed(*(guarded(x, side) for x in inputs), causal=True)
    assert (out[33:38] == 0).all() and (lse[:, 33:38] == -np.inf).all()


def test_a_nan_stays_in_its_sequence(dtype):
    q, k, v, *starts = pack(dtype, [9, 9, 9], [11, 11, 11])
    q[9:18] = k[11:22] = v[11:22] = np.nan
    out, _ = check_packed(q, k, v, *starts)
    assert np.isfinite(out[:9]).all() and np.isfinite(out[18:]).all()


def test_a_sequence_has_the_same_bits_alone(dtype, set_threads):
    q, k, v, *starts = pack(dtype, [37, 300, 1], [50, 410, 700])
    packed, _ = check_packed(q, k, v, *starts, causal=True)
    set_threads(3)
    for rows, keys in ((np.s_[37:337], np.s_[50:460]), (np.s_[337:], np.s_[460:])):
        alone = q[rows], k[keys], v[keys], offsets([len(q[rows])]), offsets([len(k[keys])])
        assert_same_bits(tvm_attn.varlen_attention(*alone, causal=True), packed[rows])


def test_views_and_offsets_past_32_bits(dtype):
    q, k, v, q_starts, k_starts = pack(dtype, [20, 7], [9, 30])
    expected, _ = check_packed(q, k, v, q_starts, k_starts)
    far = [far_apart(x, 0) for x in (q, k, v, np.zeros_like(expected))]
    strided = q_starts.repeat(2)[::2], k_starts.astype(np.int64)
    assert_same_bits(tvm_attn.varlen_attention(*far[:3], *strided, out=far[3]), expected)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([1, 4, 8, 12], "first offset of 1"),
        ([0, 9, 8, 12], "9 then 8"),
        ([0, -5, 8, 12], "0 then -5"),
        ([0, 2**40, 8, 12], "never fall"),
        ([0, 4, 8, 11], "last offset of 11"),
        ([0, 4, 8, 13], "last offset of 13"),
    ],
)
def test_bad_offsets_are_refused_before_any_write(dtype, name, bad, cause):
    q, k, v, good, _ = pack(dtype, [4, 4, 4], [4, 4, 4])
    starts = {"cu_seqlens_q": good, "cu_seqlens_k": good, name: np.array(bad)}
    out = np.full_like(q, 7)
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        tvm_attn.varlen_attention(q, k, v, **starts, out=out)
    assert (out == 7).all()


def test_offsets_of_the_wrong_form():
    q, k, v, starts, _ = pack("float32", [4, 4], [4, 4])
    with pytest.raises(TypeError, match="cu_seqlens_q: got dtype float32"):
        tvm_attn.varlen_attention(q, k, v, starts.astype("float32"), starts)
    with pytest.raises(ValueError, match="cu_seqlens_k: got 2 offsets, expected 3"):
        tvm_attn.varlen_attention(q, k, v, starts, starts[::2])
    with pytest.raises(ValueError, match="cu_seqlens_q: got shape"):
        tvm_attn.varlen_attention(q, k, v, starts[:0], starts[:0])
    with pytest.raises(ValueError, match="align: got None"):
        tvm_attn.varlen_attention(q, k, v, starts, offsets([3, 5]), causal=True, align=None)
