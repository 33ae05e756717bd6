"""The backward pass on tensor cores: its launches, its parts of head groups, and its waits."""

import numpy as np
import pytest

import tvm_attn
from tests.gpu.faults import assert_caught
from tests.gpu.machine import moving_arrays
from tests.gpu.test_decoding import launches
from tests.gpu.test_forward_walks import DTYPES, sizes  # noqa: F401
from tests.ops.test_backward import assert_right, check, gradients
from tests.support import assert_same_bits, normal, operands
from tvm_attn.runtime.tensors import numpy_dtype

pytestmark = pytest.mark.gpu


def test_a_block_for_128_rows_and_one_for_128_keys(sizes):  # noqa: F811
    with launches() as found:
        check(*operands(**sizes, B=3, H=6, Hkv=3, L=70, S=270), window=(30, 30), align="top_left")
    assert found[-2:] == [3 * 3 * 2, 3 * 3 * 3]


@pytest.mark.sampled(1)
def test_few_kv_heads_are_taken_in_parts(sizes):  # noqa: F811
    """Two groups of five heads become parts of two, two and one."""
    q, k, v = operands(**sizes, B=2, H=10, Hkv=2, L=20, S=1030)
    dout = normal(q.shape, q.dtype, 7)
    inputs = dout, q, k, v, *tvm_attn.attention(q, k, v, return_lse=True)
    both = tvm_attn.attention_backward(*inputs)
    assert_right(both, dout, q, k, v)
    with launches() as found:
        alone = tvm_attn.attention_backward(*(x[1:] for x in inputs))
    assert found[-3:] == [2, 2 * 3 * 9, 2 * 9]
    list(map(assert_same_bits, alone, (x[1:] for x in both)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("target", DTYPES)
def test_hidden_untouched_and_altered_tiles_of_a_mask(target):
    """Each sequence and head has its own. A value that all of them hide may be NaN."""
    kinds = np.random.default_rng(0).integers(0, 3, (2, 4, 3, 3))
    kinds[:, 1] = kinds[:, 0]
    kinds = kinds.repeat(128, 2).repeat(128, 3)[..., :300, :340]
    kinds[..., 330:] = 0
    mask = np.choose(kinds, [-np.inf, 0, normal(kinds.shape)]).astype("float32")
    q, k, v = operands("float16", L=300, S=340)
    with moving_arrays(target):
        expected = check(q, k, v, mask=mask)
        v[:, :, 330:335], v[:, :, 335:] = np.nan, np.inf
        for one, other in zip(gradients(q, k, v, mask=mask)[1], expected, strict=True):
            assert np.array_equal(one, other)


def assert_shared_keys_ignore_rows_that_see_none():
    q, k, v = operands(numpy_dtype(DTYPES["cuda-sm90"]), H=2, Hkv=2, L=330, S=300, D=128)
    options = {"causal": True, "align": "bottom_right"}
    dout = normal(q.shape, q.dtype, 7)
    clean = dout, q.copy(), k[:1], v
    q[:, :, :30] = np.nan
    results = tvm_attn.attention(q, k[:1], v, **options, return_lse=True)
    assert_right(
        tvm_attn.attention_backward(dout, q, k[:1], v, *results, **options), *clean, **options
    )


FENCED_BARRIER = r"\s+\w+_fence_proxy_\w+\(\);\s+\w+_bar_sync_\w+\(.*;"
FAULTS = {
    "own rows": r"(?<=wait_group_0\(\);)" + FENCED_BARRIER,
    "cleared rows": r"(?<=\})" + FENCED_BARRIER + r"(?=\s+\}\s+\w)",
    "next sequence": r"(?<=\})" + FENCED_BARRIER + r"(?=\s+\}\s+\})",
    "full": r"while \(1\) \{[^}]*\}\s+\w+_try_wait_\w+\(\S+ \(\w+ \+ \(\(uint\)\(stage.*\s+\}",
    "free": r"while \(1\) \{[^}]*\}\s+\w+_try_wait_\w+\(\S+ \(\w+ \+ \(\(uint\)\(\(stage.*\s+\}",
    "tile before": r"\w+_wait_group_sync_aligned_1\(\);(?=(?:\s+(?:#|for ).*)+\s+pin\(weights)",
    "products": r"\w+_wait_group_sync_aligned_1\(\);",
    "last products": r"\w+_wait_group_sync_aligned_0\(\);",
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_emulator_catches_a_missing_wait_of_warpgroups(fault, tmp_path):
    test = assert_shared_keys_ignore_rows_that_see_none
    with moving_arrays("cuda-sm90"):
        assert_caught(test, FAULTS[fault], tmp_path, only="attention_backward")
