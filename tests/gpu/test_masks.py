"""Masks on tensor cores: the survey of tiles, and rows that are read in aligned chunks."""

import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_attn
from tests.gpu import arrays
from tests.gpu.faults import assert_caught
from tests.gpu.machine import emulated_driver, moving_arrays, using_gpu
from tests.ops import test_backward
from tests.support import assert_same_bits, check, guarded, normal, operands
from tvm_attn import reference
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.spec import CUDA_TARGETS

pytestmark = pytest.mark.gpu


@pytest.fixture(
    params=[
        (target, kind)
        for target in CUDA_TARGETS
        for kind in ("bool", "float16", "bfloat16", "float32", "float64")
    ],
    ids="-".join,
)
def kind(request):
    target, name = request.param
    with moving_arrays(target):
        yield name


def as_mask(bias, kind):
    return bias > -np.inf if kind == "bool" else bias.astype(numpy_dtype(kind))


def patchwork(shape, generator):
    """Runs of keys that are hidden, left alone or biased, and a few single entries that differ."""
    bias = np.zeros(shape, np.float32)
    edges = np.sort(generator.integers(0, shape[-1] + 1, 4))
    for part in np.split(bias, edges, axis=-1):
        part[...] = [0, -0.0, -np.inf, -np.inf, normal(part.shape)][generator.integers(5)]
    for value in generator.choice([-np.inf, 0, 4], 3):
        bias[tuple(generator.integers(shape))] = value
    return bias


def check_any_layout(kind, seed):
    generator = np.random.default_rng(seed)
    H, L, S = generator.choice([2, 6]), generator.integers(20, 70), generator.integers(1, 420)
    shape = np.where(generator.random(4) < [0.5, 0.5, 0.7, 0.9], [2, H, L, S], 1)
    mask = as_mask(patchwork(shape, generator), kind)
    # The entries beside a row would show keys that it hides, and hide keys that it shows.
    before, after = generator.integers(0, 17, 2)
    wider = as_mask(generator.choice([0, -np.inf], (*shape[:3], before + shape[3] + after)), kind)
    view = wider[..., before : before + shape[3]]
    view[...] = mask
    band = [{}, {"causal": True}, {"window": (140, 9)}][generator.integers(3)]
    inputs = operands("float16", H=H, L=L, S=S)
    options = {**band, "align": "bottom_right"}
    expected, _ = check(*inputs, mask=mask, **options)
    for other in (view, np.asfortranarray(mask)):
        assert_same_bits(tvm_attn.attention(*inputs, mask=other, **options), expected)


@pytest.mark.sampled(1)
@settings(max_examples=10, phases=["generate"])
@given(st.integers(0, 2**32))
def test_any_layout_of_a_mask(kind, seed):
    check_any_layout(kind, seed)


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.sampled(0)
def test_blocks_of_rows_share_the_survey_of_padding(target):
    inputs = operands("float16", L=150, S=400)
    mask = (np.arange(400) >= np.array([[0], [270]]))[:, None, None]
    with moving_arrays(target):
        for band in ({}, {"window": (60, 0), "align": "bottom_right"}):
            check(*inputs, mask=mask, **band)
            test_backward.check(*inputs, mask=mask, **band)


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.sampled(1)
def test_hidden_tiles_are_not_read(target):
    """Their keys lie on pages that cannot be read."""
    if not emulated_driver():
        pytest.skip("only the emulator reads the host's memory")
    q, k, v = operands("float16", B=1, Hkv=1, L=40, S=1700)
    mask = np.arange(1700) % 1600 < 100
    exact, limit = reference.result_and_limit(reference.attention, q, k, v, mask=mask)
    k = guarded(k, "start")
    hidden = k[:, :, 256:1536]
    start, size = ctypes.c_void_p(hidden.ctypes.data), ctypes.c_size_t(hidden.nbytes)
    assert ctypes.CDLL(None).mprotect(start, size, 0) == 0
    with using_gpu(target):
        q, v, mask = map(arrays.asarray, (q, v, mask))
        out = tvm_attn.attention(q, arrays.in_place(k), v, mask=mask).get()
    assert reference.distance(out, exact) <= limit


@pytest.mark.parametrize(
    "removed",
    [
        r"(?<=\{)\s+\w+_wait_group_\d\(\);(?=\s+\} else)",
        r"__syncwarp\(\);(?=\s+#pragma)",
        r"__syncwarp\(\);(?=\s+int64_t following)",
        r"__syncthreads_or",
    ],
    ids=["copy", "before reading", "after reading", "vote"],
)
@pytest.mark.sampled(1)
def test_the_emulator_catches_a_missing_wait(removed, tmp_path):
    """With two stages on sm80, the wait for K and V would cover the mask's copy too."""
    inputs, mask = operands("float16", B=1, L=40, S=400), normal((40, 400)) > 0
    mask[:, :128] = np.arange(128) != 99  # Few threads of the survey see that one.
    with moving_arrays("cuda-sm90"):
        assert_caught(lambda: check(*inputs, mask=mask), removed, tmp_path)
