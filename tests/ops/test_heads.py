"""`split_qkv`, `apply_rotary` and `write_cache`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tvm_attn
from tests.support import (
    assert_rounded,
    assert_same_bits,
    guarded,
    normal,
    offsets,
    operands,
    paged,
    rotary_tables,
)
from tvm_attn import reference


@given(
    D=st.integers(2, 200),
    share=st.floats(0, 1),
    L=st.integers(0, 40),
    rope=st.sampled_from(["neox", "interleaved"]),
    table_dtype=st.sampled_from(["float16", "float32", "float64"]),
)
def test_each_token_turns_at_its_own_position(dtype, D, share, L, rope, table_dtype):
    tables = rotary_tables(40, max(int(share * (D // 2)), 1), table_dtype)
    x, cos, sin = (guarded(one, "end") for one in (normal((2, 3, L, D), dtype), *tables))
    left_padded = np.maximum(np.arange(L) - np.array([[0], [5]]), 0)
    for positions, exact in ((None, np.arange(L)), (left_padded, left_padded[:, None])):
        out = tvm_attn.apply_rotary(x, cos, sin, rope=rope, positions=positions)
        assert_rounded(out, reference.rotary(x, cos, sin, exact, rope), dtype)


def test_rotary_layouts_packs_and_two_positions(dtype):
    x, (cos, sin) = normal((9, 3, 32), dtype), rotary_tables(6, 8)
    positions = np.array([0, 1, 2, 0, 1, 2, 3, 4, 5])
    packed = tvm_attn.apply_rotary(x, cos, sin, cu_seqlens=offsets([3, 0, 6]))
    assert_rounded(packed, reference.rotary(x, cos, sin, positions[:, None]), dtype)
    out = np.zeros((1, 9, 3, 64), dtype)[..., ::2]
    tvm_attn.apply_rotary(x[None], cos, sin, positions=positions, layout="blhd", out=out)
    assert_same_bits(out[0], packed)
    both = np.stack([positions, positions[::-1]], 1)
    two = tvm_attn.apply_rotary(x, cos, sin, positions=both, cu_seqlens=offsets([9]))
    assert_same_bits(two[..., :16], packed[..., :16])
    assert_rounded(two[..., 16:], reference.rotary(x[..., 16:], cos, sin, both[:, 1:]), dtype)


def turned(x, cos, sin, rope):
    """Each element has its own column of the tables, which broadcast to x."""
    x, half = x.astype(np.float64), x.shape[-1] // 2
    partners = np.concatenate([-x[..., half:], x[..., :half]], -1)
    if rope == "interleaved":
        partners = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return x * cos + partners * sin


@pytest.mark.parametrize("rope", ["neox", "interleaved"])
def test_tables_for_each_sequence_and_of_full_width(dtype, rope):
    x, (cos, sin) = normal((2, 3, 7, 20), dtype), (guarded(t, "end") for t in normal((2, 2, 7, 20)))
    exact = turned(x, cos[:, None], sin[:, None], rope)
    out = tvm_attn.apply_rotary(x, cos, sin, rope=rope)
    assert_rounded(out, exact, dtype)
    for first in (0, slice(1)):
        assert_same_bits(tvm_attn.apply_rotary(x, cos[first], sin[first], rope=rope)[0], out[0])
    packed = x.swapaxes(1, 2).reshape(14, 3, 20)[:11]
    q, _, _ = tvm_attn.split_qkv(packed, 1, cos=cos, sin=sin, rope=rope, cu_seqlens=offsets([7, 4]))
    assert_same_bits(q[7:, 0], out[1, 0, :4])
    narrow = tvm_attn.apply_rotary(x, cos[..., :6], sin[..., :6], rope=rope)
    exact = reference.rotary(x[1], cos[1, :, :6], sin[1, :, :6], np.arange(7), rope)
    assert_rounded(narrow[1], exact, dtype)
    both = np.arange(7)[None, :, None].repeat(2, 2)
    halves = [turned(*(t[..., n : n + 10] for t in (x, cos[0], sin[0])), rope) for n in (0, 10)]
    two = tvm_attn.apply_rotary(x, cos[0], sin[0], rope=rope, positions=both)
    assert_rounded(two, np.concatenate(halves, -1), dtype)
    with pytest.raises(ValueError, match=r"cos: got shape \(2, 7, 20\).*each of 1 sequences"):
        tvm_attn.apply_rotary(x[:1], cos, sin)


@pytest.mark.parametrize("step", [1, 2])
def test_rotation_in_place(dtype, step):
    qkv, (cos, sin) = normal((2, 6, 9, 32 * step), dtype)[..., ::step], rotary_tables(9, 16)
    expected = np.concatenate([tvm_attn.apply_rotary(qkv[:, :4], cos, sin), qkv[:, 4:]], 1)
    tvm_attn.apply_rotary(qkv[:, :3], cos, sin, out=qkv[:, :3])
    last = qkv[:, 3:4]
    assert tvm_attn.apply_rotary(last, cos, sin, out=last) is last
    assert_same_bits(qkv, expected)
    with pytest.raises(ValueError, match="out: got a tensor that overlaps x"):
        tvm_attn.apply_rotary(qkv[:, :3], cos, sin, out=qkv[:, 1:4])


def test_split_qkv(dtype):
    qkv, bias, (cos, sin) = normal((2, 7, 10, 26), dtype), normal((10, 26)), rotary_tables(7, 13)
    exact = qkv.astype(np.float64) + bias
    exact[:, :, :8] = reference.rotary(exact[:, :, :8], cos, sin, np.arange(7)[:, None])
    options = {"qkv_bias": bias, "cos": cos, "sin": sin}
    by_head = tvm_attn.split_qkv(qkv, 2, **options)
    by_token = tvm_attn.split_qkv(qkv, 2, **options, layout="blhd")
    packed = tvm_attn.split_qkv(qkv.reshape(14, 10, 26), 2, **options, cu_seqlens=offsets([7, 7]))
    for n, part in enumerate(np.split(exact, [6, 8], 2)):
        assert_rounded(by_token[n], part, dtype)
        assert_same_bits(by_head[n].swapaxes(1, 2), by_token[n])
        assert_same_bits(packed[n].reshape(part.shape), by_token[n])


def test_split_qkv_from_int32(dtype):
    qkv, scale = (normal((2, 5, 3, 10)) * 1e5).astype(np.int32), 1e-5 + normal((3, 10)) ** 2 / 1e5
    parts = tvm_attn.split_qkv(qkv, 1, qkv_scale=scale, dtype=dtype, layout="blhd")
    assert_rounded(np.concatenate(parts, 2), qkv * scale.astype(np.float64), dtype)


def test_torch_tensors_come_back():
    qkv = torch.randn(1, 5, 4, 8).bfloat16()
    assert torch.equal(torch.cat(tvm_attn.split_qkv(qkv, 1), 1), qkv.transpose(1, 2))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("page_size", [None, 5])
def test_a_prompt_lands_in_its_slots_alone(dtype, is_packed, page_size):
    _, k, v = operands(dtype, B=3, S=20, D=26, Dv=10)
    starts, counts = np.array([0, 9, 4]), np.array([20, 0, 7], np.int32)
    caches = [np.full((3, 2, 20, x.shape[3]), 7, dtype) for x in (k, v)]
    expected, options = [x.copy() for x in caches], {"starts": starts, "counts": counts}
    for b, (start, count) in enumerate(zip(starts, counts, strict=True)):
        for cache, new in zip(expected, (k, v), strict=True):
            cache[b, :, start : start + count] = new[b, :, :count]
    if page_size:
        *caches, options["page_table"] = paged(caches, starts + counts, page_size, filler=7)
        *expected, _ = paged(expected, starts + counts, page_size, filler=7)
    if is_packed:
        k, v = (x.swapaxes(1, 2)[np.arange(20) < counts[:, None]] for x in (k, v))
        options["cu_seqlens"] = offsets(options.pop("counts"))
    caches = [guarded(x, "end") for x in caches]
    tvm_attn.write_cache(k, v, *caches, **options)
    for cache, wanted in zip(caches, expected, strict=True):
        assert_same_bits(cache, wanted)


@pytest.mark.dtypes("float32", "bfloat16", "float16")
def test_a_prompt_into_an_int8_cache_of_any_strides(dtype):
    _, k, v = operands(dtype, S=300)
    caches = [np.zeros(k.shape, np.int8, order) for order in "CF"]
    scales = {"k_scale": np.zeros(k.shape[:3], "f4"), "v_scale": np.zeros(k.shape[:3], "f8", "F")}
    tvm_attn.write_cache(k.swapaxes(1, 2), v.swapaxes(1, 2), *caches, **scales, layout="blhd")
    for cache, scale, new in zip(caches, scales.values(), (k, v), strict=True):
        assert (np.abs(cache).max(-1) == 127).all()
        assert np.abs(cache - new.astype(float) / scale[..., None]).max() <= 0.5001


_, K, V = operands(S=6)
COS, SIN = rotary_tables(6, 16)
PACKED = np.ones((6, 2, 32), "f4")
BAD_WRITES = [
    ({"starts": np.array([0, 3])}, "starts: got 3 for sequence 1"),
    ({"starts": np.array([0, -1])}, "starts: got -1"),
    ({"counts": np.array([6, 7])}, "counts: got 7"),
    ({"page_table": np.array([[0], [2]])}, "page_table: got 2"),
    ({"k": PACKED, "v": PACKED, "cu_seqlens": np.array([0, 7, 6])}, "cu_seqlens: got 7 then 6"),
    ({"k": K[:, :1], "v": V[:, :1]}, "k_cache: got 2 heads"),
    ({"v": V[..., :8]}, "v_cache: got head size 32"),
    ({"k": K[0], "v": V[0]}, "k: got shape"),
]


@pytest.mark.parametrize(("change", "message"), BAD_WRITES, ids=[case[1] for case in BAD_WRITES])
def test_a_bad_write_writes_nothing(change, message):
    caches = np.zeros((2, 2, 2, 8, 32), "f4")
    with pytest.raises(ValueError, match=f"^{message}.*expected"):
        tvm_attn.write_cache(
            **{"k": K, "v": V, "k_cache": caches[0], "v_cache": caches[1]} | change
        )
    assert not caches.any()


def test_a_bad_position_writes_nothing():
    out = np.zeros_like(K)
    with pytest.raises(ValueError, match="cos: got 5 positions"):
        tvm_attn.apply_rotary(K, COS[:5], SIN[:5], out=out)
    with pytest.raises(ValueError, match="positions: got 6"):
        tvm_attn.apply_rotary(K, COS, SIN, positions=np.arange(1, 7), out=out)
    assert not out.any()
