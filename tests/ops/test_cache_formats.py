"""Caches in float8, int8 and 4 bits, and caches whose K and V differ."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import tvm_attn
from tests.support import D, assert_right, assert_same_bits, guarded, normal, operands, paged
from tvm_attn import reference
from tvm_attn.bench.cache_formats import new_cache
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.spec import FLOAT8

F8 = numpy_dtype(FLOAT8)
LENGTHS = np.array([700, 0, 1, 65])
# Each pair compiles its own kernels, so only the full grid has them all.
FORMATS = [("int4", "int4", D), (FLOAT8, "int8", D)]
MORE_FORMATS = [
    (FLOAT8, FLOAT8, 10),
    ("int8", "int8", 44),
    ("int8", "int4", 96),
    ("int4", "bfloat16", 160),
]
on_all_tiers = pytest.mark.dtypes("float32", integer=True)


def pytest_generate_tests(metafunc):
    if "formats" in metafunc.fixturenames:
        chosen = FORMATS + MORE_FORMATS if metafunc.config.getoption("full_grid") else FORMATS
        metafunc.parametrize("formats", chosen, ids=lambda x: "-".join(map(str, x)))


def written(formats, k, v, counts=None):
    """Caches that hold these tokens, and their scales. The other scales are 0."""
    (k_cache, k_scale), (v_cache, v_scale) = map(new_cache, formats[:2], (k.shape, v.shape))
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    tvm_attn.write_cache(k, v, k_cache, v_cache, counts=counts, **scales)
    return k_cache, v_cache, scales


def check(q, *cache, op="decode", **options):
    out, lse = getattr(tvm_attn, op)(q, *cache, **options, return_lse=True)
    assert_right(out, lse, getattr(reference, op), q, *cache, **options)
    return out


@on_all_tiers
def test_both_loops_dense_and_paged(dtype, formats):
    for H, L in (2, 1), (4, 1), (6, 1), (14, 1), (8, 21):
        q, k, v = operands(B=len(LENGTHS), H=H, L=L, S=703, D=formats[2])
        unrounded = reference.decode(q, k, v, LENGTHS)
        k, v, scales = written(formats, k, v, LENGTHS)
        dense, lse = tvm_attn.decode(q, k, v, LENGTHS, **scales, return_lse=True)
        stored = reference.decode(q, k, v, LENGTHS, **scales)
        for ours, exact, ideal in zip((dense, lse), stored, unrounded, strict=True):
            is_idle = np.isinf(exact)
            assert (ours[is_idle] == exact[is_idle]).all()
            added, rounding = (np.linalg.norm(x[~is_idle] - exact[~is_idle]) for x in (ours, ideal))
            assert added <= rounding / (10 if {"int8", "int4"} & {*formats} else 1e4)
        given = {name: x for name, x in scales.items() if x is not None}
        *pools, table = (guarded(x, "end") for x in paged((k, v, *given.values()), LENGTHS, 7, 0))
        own = dict(zip(given, pools[2:], strict=True))
        assert_same_bits(tvm_attn.decode(q, *pools[:2], LENGTHS, page_table=table, **own), dense)
    check(q.astype("bfloat16"), k, v, LENGTHS, window=(40, 0), sinks=normal((8,)), **scales)


@on_all_tiers
def test_a_hidden_token_and_a_bad_query_change_no_other_row(dtype, formats):
    for H, L in (2, 3), (8, 21):
        q, k, v = operands(H=H, L=L, S=90, D=formats[2])
        lengths = np.array([90, 90])
        *caches, scales = written(formats, k, v)
        expected = tvm_attn.decode(q, *caches, lengths, **scales)
        k[:, :, -1] *= 1e4
        v[:, :, -1] *= 1e4
        q[0, 0, 0, 5], q[1, 0, 0, 5] = np.nan, np.inf
        *caches, scales = written(formats, k, v)
        out = tvm_attn.decode(q, *caches, lengths, **scales)
        assert np.isnan(out[:, 0, 0]).all()
        assert_same_bits(out[:, 1:, :-1], expected[:, 1:, :-1])


@on_all_tiers
def test_steps_write_what_write_cache_does(dtype, formats):
    qkv = normal((2, 8, 3, formats[2]))
    q, new_k, new_v = np.split(qkv, [4, 6], 1)
    expected_k, expected_v, expected_scales = written(formats, new_k, new_v)
    k, v, scales = written(formats, new_k, new_v, np.zeros(2, int))
    for t in range(3):
        out = tvm_attn.decode_step(qkv[:, :, t], k, v, np.full(2, t), **scales)
    assert_same_bits(k, expected_k)
    assert_same_bits(v, expected_v)
    np.testing.assert_equal(scales, expected_scales)
    assert_same_bits(out, check(q[:, :, 2:], k, v, np.full(2, 3), **scales)[:, :, 0])


def test_a_mixed_batch_over_int8_keys_and_4_bit_values():
    _, k, v = operands(B=6, S=16)
    k, v, scales = written(("int8", "int4"), k, v)
    batch = np.array([0, 1, 21]), np.array([40, 33]), np.array([[5, 0, 3], [1, 4, 2]])
    check(normal((21, 4, D)), k, v, *batch, op="paged_attention", **scales)


@pytest.mark.dtypes("float32")
def test_float8_rounds_to_nearest_even_and_saturates(dtype):
    exact = np.arange(256, dtype=np.uint8).view(F8).astype(np.float32)
    levels = np.unique(exact[np.isfinite(exact)])
    ties = (levels[1:] + levels[:-1]) / 2
    beyond = np.array([449, 464, 480, 1e30, np.inf, 1e-40], np.float32)
    values = np.concatenate([exact, ties, np.nextafter(ties, 1e3), np.nextafter(ties, -1e3)])
    values = np.resize(np.concatenate([values, beyond, -beyond]), (1, 1, 33, D))
    k, v = np.zeros((2, *values.shape), F8)
    tvm_attn.write_cache(values, values * 4, k, v, v_scale=4.0)
    for cache in k, v:
        np.testing.assert_equal(cache.astype("f4"), values.clip(-448, 448).astype(F8).astype("f4"))


@pytest.mark.cpu_only
@pytest.mark.parametrize("H", [1, 40])
def test_every_float8_is_read_exactly_and_its_nan_only_where_it_is_seen(H):
    v = np.arange(256, dtype=np.uint8).view(F8).reshape(8, 1, 1, D).repeat(2, 2)
    v[:, :, 1] = np.nan
    out = tvm_attn.decode(normal((8, H, 2, D)), np.zeros_like(v), v, np.full(8, 2))
    np.testing.assert_equal(out[:, -1, 0], v[:, 0, 0].astype("f4"))
    assert np.isnan(out[:, :, 1]).all()


@pytest.mark.cpu_only
def test_float8_computes_scales_for_slots_and_comes_from_any_library():
    q, k, v = (torch.from_numpy(x) for x in operands(L=1, S=9))
    caches = torch.zeros((2, *k.shape), dtype=torch.float8_e4m3fn)
    scale = torch.zeros(k.shape[:3])
    tvm_attn.write_cache(k * 1e4, v, *caches, k_scale=scale)
    torch.testing.assert_close(scale, k.abs().amax(-1) * 1e4 / 448)
    assert torch.equal(caches[1].float(), v.to(torch.float8_e4m3fn).float())

    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    q, lengths, options = q.numpy(), np.array([9, 4]), {"k_scale": scale.numpy(), "scale": 1e-5}
    expected = check(q, *caches.view(torch.uint8).numpy().view(F8), lengths, **options)
    assert_same_bits(tvm_attn.decode(q, *map(Foreign, caches), lengths, **options), expected)


@pytest.mark.cpu_only
@given(
    st.sampled_from([32, 96, 128, 576, 1024]),
    st.sampled_from(["float16", "bfloat16", "float32"]),
    st.floats(-9, 9),
    st.integers(0, 99),
)
def test_4_bits_are_within_half_a_step_of_the_rotated_row(width, scale_dtype, exponent, seed):
    rows = normal((1, 1, 4, width), seed=seed) * np.float32(2**exponent)
    rows[0, 0, 0] = 0
    rows[0, 0, 1, seed % width] *= 30
    cache, scales = np.zeros((1, 1, 4, width // 2), np.uint8), np.zeros((1, 1, 4, 4), scale_dtype)
    tvm_attn.write_cache(rows, None, cache, None, k_scale=scales)
    rotation = reference.rotation(width)
    error = (reference.cached_values(cache, scales) - rows) @ rotation
    error, size = (np.abs(x).reshape(4, -1, 4, 8).max((1, 3)) for x in (error, rows @ rotation))
    assert (error <= size / 15 + 1e-7).all() and (scales > 0).all()


@pytest.mark.parametrize("width", [32, 96, 128])
def test_the_rotation_keeps_lengths_and_leaves_no_outlier(width):
    rotation = reference.rotation(width)
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(width), atol=1e-12)
    assert np.abs(rotation).max() < 32**-0.5 + 1e-12 and np.abs(rotation.sum(0)).max() < 1.5


@pytest.mark.cpu_only
def test_a_4_bit_cache_is_written_and_read_in_a_compiled_graph():
    q, new_k, new_v = operands(L=1, S=5)
    *expected, scales = written(("int4", "int4"), new_k, new_v)
    lengths = np.array([5, 3])

    @torch.compile(backend="aot_eager", fullgraph=True)
    def layer(q, new_k, new_v, lengths, k, v, k_scale, v_scale):
        tvm_attn.write_cache(new_k, new_v, k, v, k_scale=k_scale, v_scale=v_scale)
        return tvm_attn.decode(q, k, v, lengths, k_scale=k_scale, v_scale=v_scale)[..., -1]

    empty = map(np.zeros_like, (*expected, *scales.values()))
    out = layer(*map(torch.from_numpy, (q, new_k, new_v, lengths, *empty)))
    assert_same_bits(out.numpy(), tvm_attn.decode(q, *expected, lengths, **scales)[..., -1])


def test_copied_slots_take_their_scales_along():
    _, k, v = operands(S=4)
    k, v, scales = written(("int4", FLOAT8), k, v)
    scales["k_scale"] = np.asfortranarray(scales["k_scale"])
    before = reference.cached_values(k, scales["k_scale"]), reference.cached_values(v)
    tvm_attn.copy_slots(k, v, np.array([1]), np.array([6]), **scales)
    after = reference.cached_values(k, scales["k_scale"]), reference.cached_values(v)
    for old, new in zip(before, after, strict=True):
        old[1, :, 2] = old[0, :, 1]
        np.testing.assert_equal(new, old)


def test_a_step_finds_a_bad_old_scale_as_it_reads_it():
    _, k, v = operands(S=9)
    k, v, scales = written(("int4", "int4"), k, v)
    out = np.full((2, 4, D), 7, "f4")
    for bad, name in itertools.product([0, -1, np.inf, np.nan], scales):
        own = scales | {name: scales[name].copy()}
        own[name][1, 0, 2, 3] = bad
        with pytest.raises(ValueError, match=rf"^{name}: got .* at \[1, 0, 2, 3\]"):
            tvm_attn.decode_step(normal((2, 8, D)), k, v, np.array([8, 5]), out=out, **own)
    assert (out == 7).all()


NEW = normal((1, 2, 3, D))
BAD = [
    ({"k_scale": None}, "k_scale: got None, expected a scale with an int4"),
    ({"k_scale": 1.0}, "k_scale: got float"),
    ({"v_scale": np.ones((1, 2, 3), "f2")}, "v_scale: got shape.*4 bits"),
    ({"k_scale": as_strided(np.ones(8, "f2"), (1, 2, 3, 4), (0, 8, 0, 2))}, "k_scale: .*overlap"),
    ({"k_cache": np.zeros((1, 2, 3, D), "u1")}, "k_cache: got head size 64, as uint8 holds 4 bits"),
    ({"v_cache": np.zeros((1, 2, 3, 20), "u1")}, "v_cache: got uint8.*head size 40"),
    ({"v_cache": np.zeros((1, 2, 3, D)), "v_scale": None}, "v_cache: got dtype float64"),
    ({"v": NEW * np.float32(np.inf)}, "v: got NaN or infinity in token 0.*int4"),
    ({"k": NEW * np.float32(1e6)}, "k: got a vector of length.*k_scale is float16"),
    (
        {"v": NEW * np.float32(np.nan), "v_cache": NEW.astype(F8), "v_scale": NEW[..., 0].copy()},
        "v: got NaN or infinity.*computed scales",
    ),
]


@pytest.mark.parametrize(("change", "message"), BAD, ids=[case[1] for case in BAD])
def test_a_bad_write_writes_nothing(change, message):
    k, v, scales = written(("int4", "int4"), -NEW, -NEW)
    arguments = {"k": NEW, "v": NEW, "k_cache": k, "v_cache": v, **scales} | change
    before = {name: np.copy(value) for name, value in arguments.items()}
    with pytest.raises((ValueError, TypeError), match=f"^{message}"):
        tvm_attn.write_cache(**arguments)
    np.testing.assert_equal(arguments, before)


def test_values_cannot_be_a_slice_of_4_bit_keys():
    q, k, _ = operands(L=1, S=3, D=64)
    k, _, scales = written(("int4", "int4"), k, k)
    with pytest.raises(ValueError, match=r"^v_cache: got a slice of a 4-bit"):
        tvm_attn.decode(q, k, k[..., :16], np.array([3, 3]), **scales)
