"""The head sizes that tensor cores are for, on both targets. Other tests mostly take 32."""

import numpy as np
import pytest

import tvm_attn
from tests.gpu.machine import moving_arrays
from tests.ops import test_backward, test_decode
from tests.support import check, normal, offsets, operands, paged
from tvm_attn.runtime.tensors import numpy_dtype

pytestmark = pytest.mark.gpu


@pytest.fixture(
    params=[(target, size) for target in ("cuda-sm80", "cuda-sm90") for size in (64, 128, 256)],
    ids=lambda x: f"{x[0]}-{x[1]}",
)
def sizes(request):
    target, size = request.param
    name = "float16" if (size == 128) == (target == "cuda-sm90") else "bfloat16"
    with moving_arrays(target):
        yield {"dtype": numpy_dtype(name), "D": size}


def test_forward_and_backward(sizes):
    inputs = operands(**sizes, B=1, L=150, S=400)
    for options in ({}, {"window": (200, 3), "align": "bottom_right"}):
        check(*inputs, **options)
    test_backward.check(*inputs, causal=True, align="bottom_right")


def test_a_pack_keeps_its_neighbours_nan_out(sizes):
    q, k, v = (x[0].swapaxes(0, 1) for x in operands(**sizes, B=1, L=100, S=330))
    k[130:200] = v[130:200] = np.nan
    out, _ = check(q, k, v, offsets([70, 10, 20]), offsets([130, 70, 130]), op="varlen_attention")
    assert np.isfinite(out[:70]).all() and np.isfinite(out[80:]).all()


def test_pages(sizes):
    for L in (1, 40):
        q, k, v, lengths = test_decode.ragged(**sizes, lengths=[700, 45], L=L)
        *pools, table = paged((k, v), lengths, 16)
        test_decode.check(q, *pools, lengths, page_table=table)


def test_one_key_for_all_tokens():
    q, k, v = operands("float16")
    with moving_arrays("cuda-sm90"):
        check(q, k, np.broadcast_to(v[:, :, :1], v.shape))
        assert tvm_attn.attention(q, k, v, mask=normal((150,)) > 9).max() == 0
