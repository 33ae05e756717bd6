"""Decoding on a GPU: its launches, its wide and 8-bit caches, and its waits."""

import ctypes
from contextlib import contextmanager

import numpy as np
import pytest

import tvm_attn
from tests.gpu.arrays import asarray
from tests.gpu.faults import planted
from tests.gpu.machine import emulated_driver, moving_arrays, using_gpu
from tests.ops import test_decode, test_paged
from tests.ops.test_hidden_values import assert_contained
from tests.support import assert_same_bits, check, normal, operands, paged, rotary_tables
from tvm_attn.ops import decoding, step
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.spec import CUDA_TARGETS, FLOAT8, KernelSpec

pytestmark = pytest.mark.gpu
SM80, SM90 = CUDA_TARGETS
MEMSET = 0


@pytest.fixture
def on_sm90():
    with moving_arrays(SM90):
        yield


@contextmanager
def launches():
    """Gives a list that gets the blocks of each launch, and MEMSET for each memset."""
    library = emulated_driver() or pytest.skip("only the emulator counts launches")
    count = ctypes.c_long.in_dll(library, "emu_queued")
    sizes = (ctypes.c_long * 64).in_dll(library, "emu_grids")
    first, found = count.value, []
    yield found
    found += [sizes[n % len(sizes)] for n in range(first, count.value)]


def test_1024_keys_fill_the_chip(on_sm90):
    inputs = test_decode.ragged("float16", [1024], H=32, Hkv=8, S=1024)
    with launches() as found:
        test_decode.check(*inputs)
    assert found == [1, 64, 32]


def test_attention_splits_many_keys_for_a_few_queries(on_sm90):
    q, k, v = operands("float16", B=2, H=8, Hkv=2, L=5, S=4096)
    options = {"causal": True, "align": "bottom_right"}
    with launches() as found:
        out, _ = check(q[:1], k[:1], v[:1], **options)
    assert found == [16, 40]
    assert_same_bits(tvm_attn.attention(q, k, v, **options)[:1], out)
    with launches() as found:  # These queries see only the first keys.
        check(q, k, v, causal=True, align="top_left")
    assert len([x for x in found if x != MEMSET]) == 1


@pytest.mark.parametrize("is_paged", [False, True])
def test_a_step_is_three_launches(on_sm90, is_paged):
    _, k, v = operands("float16", S=40)
    cos, sin = rotary_tables(40, 16)
    options = {"cos": cos, "sin": sin, "qkv_bias": normal((8, 32))}
    if is_paged:
        k, v, options["page_table"] = paged((k, v), [40, 40], 16, filler=0)
    with launches() as found:
        tvm_attn.decode_step(normal((2, 8, 32), "float16"), k, v, np.array([39, 7]), **options)
    assert len(found) == 3 and MEMSET not in found


def test_a_step_starts_on_half_of_the_gpu(on_sm90):
    """The emulator has room for four blocks. Another stream's kernel may be holding the rest."""
    _, k, v = operands("float16", B=9, S=40)
    with launches() as found:
        tvm_attn.decode_step(normal((9, 8, 32), "float16"), k, v, np.arange(9))
    assert found[0] == 2


def test_a_step_does_without_its_starting_kernel(on_sm90, monkeypatch):
    """An older bundle does not have it."""
    cos, sin = rotary_tables(40, 16)

    def run():
        _, k, v = operands("float16", S=40)
        qkv = normal((2, 8, 32), "float16")
        return tvm_attn.decode_step(qkv, k, v, np.array([39, 7]), cos=cos, sin=sin), k, v

    expected = run()
    monkeypatch.setattr(step, "_starting_kernel", lambda _: None)
    for found, same in zip(run(), expected, strict=True):
        np.testing.assert_allclose(found, same, atol=2e-3)


@pytest.mark.parametrize(
    ("table", "lengths"),
    [
        ([[0, 1], [2, 1]], [20, 20]),  # Both write one slot.
        ([[0, 1], [2, 1]], [20, 25]),  # One writes into the other's last page,
        ([[0, 1], [1, 2]], [20, 25]),  # or into an earlier one.
        ([[0, 1], [4, 2]], [20, 25]),
        ([[0, 1], [3, -1]], [20, 25]),
        ([[0, 1], [3, 2]], [20, 32]),
    ],
)
def test_a_bad_step_changes_nothing_without_a_wait(table, lengths):
    with using_gpu(SM90, waits=False):
        host = operands("float16", B=4, L=1, S=16)
        out, k, v = map(asarray, (host[0][:2, :, 0].copy(), *host[1:]))
        qkv, table = asarray(normal((2, 8, 32), "float16")), asarray(np.array(table))
        with pytest.raises(ValueError, match="an earlier call of the decode_step kernel"):
            tvm_attn.decode_step(qkv, k, v, asarray(np.array(lengths)), page_table=table, out=out)
            tvm_attn.synchronize()
        np.testing.assert_equal([x.get() for x in (out, k, v)], [host[0][:2, :, 0], *host[1:]])


@pytest.mark.parametrize("sequence", [0, 1, 2])
def test_a_prompt_is_not_written_before_all_pages_are_checked(on_sm90, sequence):
    q, k, v, starts, lengths, table = test_paged.batch("float16", (40, 1, 70), (40, 300, 100))
    table[sequence, 2] = -1
    out = np.full_like(q, 7)
    with pytest.raises(ValueError, match="page_table: got -1"):
        tvm_attn.paged_attention(q, k, v, starts, lengths, table, out=out)
    assert (out == 7).all()


def test_a_plan_for_many_sequences(on_sm90):
    generator = np.random.default_rng(0)
    queries = generator.choice([0, 1, 1, 2, 19], 70)
    lengths = queries + generator.integers(0, 40, 70)
    test_paged.check(*test_paged.batch("float16", queries, lengths, H=2, Hkv=1))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("target", "name", "size", "value_size"),
    [(SM80, "bfloat16", 576, 512), (SM90, "float16", 576, 512), (SM90, "float16", 264, 200)],
)
def test_mla(target, name, size, value_size):
    queries, lengths = (1, 3), (300, 40)
    q, k, _, *rest = test_paged.batch(numpy_dtype(name), queries, lengths, H=16, Hkv=1, D=size)
    with moving_arrays(target):
        out = test_paged.check(q, k, k[..., :value_size], *rest, scale=0.07)
        k[rest[2][1, 39 // 16], 0, 39 % 16, 5::50] = np.nan  # Only the last query sees it.
        for v in (k[..., :value_size], k[..., :value_size].copy()):
            spoiled = tvm_attn.paged_attention(q, k, v, *rest, scale=0.07)
            assert_same_bits(spoiled[:-1], out[:-1])
            assert np.isnan(spoiled[-1]).all()


@pytest.mark.parametrize("L", [1, 20])
def test_int8_takes_queries_and_scales_of_any_size(L):
    q, k, v, lengths = test_decode.ragged("float32", [300, 7], L=L)
    (k, k_scale), (v, v_scale) = test_decode.quantized(k), test_decode.quantized(v)
    k[..., 0], v[..., 0] = -128, -128
    scales = {"k_scale": k_scale * 2.0**-60, "v_scale": v_scale * 2.0**70}
    with moving_arrays(SM80):
        test_decode.check(q * 2.0**60, k, v, lengths, **scales)


@pytest.mark.parametrize("H", [1, 40])
def test_every_float8_is_exact_on_tensor_cores(H):
    v = np.arange(256, dtype=np.uint8).view(numpy_dtype(FLOAT8)).reshape(8, 1, 1, 32).repeat(2, 2)
    v[:, :, 1] = np.nan
    with moving_arrays(SM90):
        out = tvm_attn.decode(normal((8, H, 2, 32), "float16"), np.zeros_like(v), v, np.full(8, 2))
    np.testing.assert_equal(out[:, -1, 0], v[:, 0, 0].astype("float16"))
    assert np.isnan(out[:, :, 1]).all()


@pytest.mark.parametrize("L", [3, 30])
@pytest.mark.parametrize("name", ["float16", "float32"])
def test_a_hidden_value_reaches_no_row(on_sm90, name, L):
    q, k, v = operands(name, L=L)
    ahead = np.arange(150) - np.arange(150 - L, 150)[:, None]
    seen, lengths = (ahead <= 0) & (ahead >= -30), np.array([150, 150])
    assert_contained(lambda v: tvm_attn.decode(q, k, v, lengths, window=(30, 0)), v, seen)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "removed",
    [
        r"\w+_wait_group_1\(\);",
        r"(?<=_wait_group_1\(\);)\s+__syncthreads\(\);",
        r"(?<=_wait_group_2\(\);)\s+__syncthreads\(\);",
        r"__syncthreads\(\);(?=\s+if \(\w*ahead)",
        r"__syncthreads\(\);(?=\s+for \(int64_t)",
        r"\w+_griddepcontrol_wait\(\);(?=[^{}]*_ld_relaxed)",
        r"\w+_griddepcontrol_wait\(\);(?=\s+\}\s+(extern|$))",
    ],
    ids=["copy", "tile", "queries", "release", "teams", "merge", "chain"],
)
def test_the_emulator_catches_a_missing_wait(on_sm90, removed, tmp_path, monkeypatch):
    kernel = planted(KernelSpec("decode", "float16", 32, 32, SM90), removed, tmp_path)
    monkeypatch.setattr(decoding, "find_kernel", lambda *_: kernel)
    with pytest.raises((AssertionError, RuntimeError)):
        for L in (1, 20):
            test_decode.check(*test_decode.ragged("float16", [1300, 600], L=L), partition_size=600)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("barrier", ["first", "second"])
def test_the_emulator_catches_a_step_that_does_not_meet(barrier, tmp_path, monkeypatch):
    call = r"\w+_grid_sync\(\);"
    removed = rf"(?s){call}(?{'=' if barrier == 'first' else '!'}.*{call})"
    with using_gpu(SM90):
        kernel = planted(KernelSpec("start_step", "float32", 0, 0, SM90), removed, tmp_path)
    monkeypatch.setattr(step, "_starting_kernel", lambda _: kernel)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        for table in ([[0, 1], [1, 2]], [[3, 2], [0, 3]]):
            test_a_bad_step_changes_nothing_without_a_wait(table, [20, 25])
