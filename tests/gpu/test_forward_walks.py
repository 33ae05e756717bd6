"""What the forward kernels on tensor cores do only now and then: rescale, and repeat a task."""

import numpy as np
import pytest

import tvm_attn
from tests.gpu.faults import assert_caught
from tests.gpu.machine import moving_arrays
from tests.gpu.test_decoding import MEMSET, launches
from tests.support import assert_same_bits, check, operands
from tvm_attn.runtime.tensors import numpy_dtype

pytestmark = pytest.mark.gpu
DTYPES = {"cuda-sm80": "bfloat16", "cuda-sm90": "float16"}


@pytest.fixture(params=DTYPES)
def sizes(request):
    with moving_arrays(request.param):
        yield {"dtype": numpy_dtype(DTYPES[request.param]), "D": 128}


@pytest.mark.parametrize("scale", [0.0, -0.1, 1e-30, 1e-3, 30.0])
def test_any_scale(sizes, scale):
    check(*operands(**sizes, B=1, H=2, L=140, S=140), causal=True, scale=scale)


def test_a_rows_bits_do_not_depend_on_when_its_neighbours_rescale(sizes):
    q, k, v = operands(**sizes, B=1, H=1, Hkv=1, L=40, S=600)
    k[..., 0] = np.linspace(-8, 8, 600)
    q[..., 0] = 0
    calm, _ = check(q, k, v)
    # These logits rise by less than the headroom for each tile, by more, and to huge values.
    for first, slope in enumerate((8, 60, 9000)):
        q[..., first::4, 0] = slope
    assert_same_bits(check(q, k, v)[0][..., 3::4, :], calm[..., 3::4, :])


@pytest.mark.parametrize(("heads", "expected"), [(1, [1]), (4, [2]), (7, [MEMSET, 2])])
def test_a_multiprocessor_gets_one_block(heads, expected):
    """The emulator has two. Only a third round of tasks needs a queue, which a memset clears."""
    with moving_arrays("cuda-sm90"), launches() as found:
        check(*operands("float16", B=1, H=heads, Hkv=heads, L=100, S=100, D=128))
    assert found == expected


def assert_hidden_values_stay_out(sizes):
    """Of twelve tasks, the first, some in between and the last have to be repeated."""
    q, k, v = operands(**sizes, B=1, H=4, Hkv=4, L=300, S=300)
    expected, _ = check(q, k, v, causal=True)
    for head, key, value in ((0, 70, np.nan), (2, 200, np.nan), (3, 290, np.nan), (3, 9, -np.inf)):
        v[0, head, key, key % 128] = value
        expected[0, head, key:, key % 128] = np.nan
    out = tvm_attn.attention(q, k, v, causal=True)
    is_reached = np.isnan(expected.astype("float32"))
    assert_same_bits(out[~is_reached], expected[~is_reached])
    assert not np.isfinite(out[is_reached].astype("float32")).any()


def test_a_hidden_value_reaches_only_its_column_of_the_rows_that_see_it(sizes):
    assert_hidden_values_stay_out(sizes)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("target", "removed"),
    [
        ("cuda-sm80", r"(?<=\(bool\)1;)\s+\w+_bar_red_\w+\(.*\);"),
        ("cuda-sm80", r"__syncthreads\(\);(?=\s+\})(?!\s+\}\s+if \()"),
        ("cuda-sm90", r"(?<=\(bool\)1;)\s+\w+_bar_red_\w+\(.*\);"),
        ("cuda-sm90", r"\w+_bar_sync_\w+\(\(uint\)1,.*;"),
    ],
    ids=["sm80 read", "sm80 cleared", "sm90 read", "sm90 cleared"],
)
def test_the_emulator_catches_a_missing_barrier_of_a_repeated_task(target, removed, tmp_path):
    sizes = {"dtype": numpy_dtype(DTYPES[target]), "D": 128}
    with moving_arrays(target):
        assert_caught(lambda: assert_hidden_values_stay_out(sizes), removed, tmp_path)
