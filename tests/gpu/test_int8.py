"""What the 8-bit kernels do on integer tensor cores alone. `tests/ops` has the rest."""

import ctypes

import numpy as np
import pytest

import tvm_attn
from tests.gpu.faults import assert_caught
from tests.gpu.machine import emulated_driver, moving_arrays
from tests.ops import test_dynamic, test_hidden_values, test_quantized
from tests.support import assert_same_bits, normal, operands

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_gpu():
    with moving_arrays("cuda-sm80"):
        yield


@pytest.mark.sampled(0)
@pytest.mark.parametrize(("D", "Dv"), [(128, 128), (256, 256), (96, 72)])
def test_head_sizes(D, Dv):
    sizes = {"B": 1, "L": 50, "S": 200, "D": D, "Dv": Dv}
    test_quantized.check(*test_quantized.problem(90, **sizes), causal=True, align="bottom_right")
    test_dynamic.check(*operands("bfloat16", **sizes), causal=True, align="bottom_right")


def test_launches():
    if not emulated_driver():
        pytest.skip("only the emulator counts launches")
    launches = ctypes.c_long.in_dll(emulated_driver(), "emu_launches")
    for options, count in (({}, 3), ({"mask": np.arange(150) < 99}, 4)):
        before = launches.value
        tvm_attn.attention(*operands(), quantize="int8", **options)
        assert launches.value - before == count


def test_a_hidden_value_that_is_not_finite_changes_no_bit():
    test_hidden_values.test_in_eight_bits(np.dtype("float32"))


def test_sequences_that_share_keys_keep_their_own_means():
    q, k, v = operands()
    k, v = k[:1], v[:1]
    k[:, :, 75:] += 30 * normal((1, 2, 1, 32))
    halves = np.stack([np.arange(150) < 75, np.arange(150) >= 75])[:, None, None]
    together = test_dynamic.check(q, k, v, mask=halves)
    assert_same_bits(
        tvm_attn.attention(q[1:], k, v, mask=halves[1:], quantize="int8"), together[1:]
    )


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("is_static", "before"),
    [
        (True, r"#pragma.*\s.*\s+int word"),
        (True, r"#pragma.*\s.*\s+factors"),
        (False, "usual"),
        (False, r"if.*\s.*by_warp"),
        (False, "float value"),
    ],
    ids=["values", "second walk", "samples", "parts", "mean"],
)
def test_the_emulator_catches_a_missing_barrier(is_static, before, tmp_path):
    """Any mean gives a right result, so this compares bits."""
    levels, pairs = test_quantized.problem(B=1, S=250)
    q, k, v = operands(B=1, S=250)
    k[:, :, 3::7] = 1e4  # Only the samples keep these out of the mean.

    def run():
        if is_static:
            return tvm_attn.quantized_attention(*levels, **pairs)
        return tvm_attn.attention(q, k + 5, v, scale=1e-4, quantize="int8")

    expected = run()
    removed = rf"__syncthreads\(\);(?=\s+{before})"
    assert_caught(lambda: assert_same_bits(run(), expected), removed, tmp_path)
