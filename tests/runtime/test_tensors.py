"""Kinds of tensors, and what a call does and does not copy."""

import ml_dtypes
import numpy as np
import pytest
import torch
import tvm

import tvm_attn
from tests.support import assert_same_bits, check, normal, operands, run_python
from tvm_attn.runtime.tensors import describe, numpy_dtype
from tvm_attn.spec import FLOAT_DTYPES


def to_torch(array):
    return torch.from_numpy(array.astype(np.float64)).to(getattr(torch, array.dtype.name))


class Foreign:
    """A tensor that offers DLPack and nothing else."""

    def __init__(self, tensor, device=(1, 0)):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, lambda: device


@pytest.mark.parametrize("name", FLOAT_DTYPES)
def test_results_are_of_the_kind_of_q(name):
    q, k, v = operands(numpy_dtype(name))
    expected, expected_lse = check(q, k, v)
    out, lse = tvm_attn.attention(to_torch(q), k, Foreign(to_torch(v)), return_lse=True)
    assert torch.equal(out, to_torch(expected)) and out.dtype == getattr(torch, name)
    assert torch.equal(lse, torch.from_numpy(expected_lse))
    assert_same_bits(tvm_attn.attention(q, to_torch(k), to_torch(v)), expected)


@pytest.mark.parametrize("kind", [np.float32, ml_dtypes.bfloat16])
def test_another_dlpack_library_gets_its_own_tensor_back(kind):
    q, k, v = operands(kind)
    out = tvm_attn.attention(*map(tvm.runtime.tensor, (q, k, v)))
    assert isinstance(out, tvm.runtime.Tensor)
    assert_same_bits(describe("out", out).numpy(), check(q, k, v)[0])


def test_tensors_on_other_devices_are_refused():
    q, k, v = map(to_torch, operands())
    with pytest.raises(ValueError, match="k: got a tensor on meta"):
        tvm_attn.attention(q, k.to("meta"), v)
    with pytest.raises(ValueError, match="v: got a tensor on DLPack device type 10"):
        tvm_attn.attention(q, k, Foreign(v, device=(10, 0)))
    with pytest.raises(TypeError, match="q: expected a plain strided tensor"):
        tvm_attn.attention(q.to_sparse(), k, v)


def test_autograd_notices_a_write_through_out():
    q, k, v = map(to_torch, operands())
    out, weight = torch.zeros_like(q), torch.ones(1, requires_grad=True)
    loss = (out * weight).sum()
    tvm_attn.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_gradient_is_an_error():
    q, k, _ = map(to_torch, operands())
    out = tvm_attn.attention_probabilities(
        q, k, sinks=torch.from_numpy(normal((4,))).requires_grad_()
    )
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


def test_memory_grows_with_neither_the_scores_nor_a_broadcast():
    """Scores or an expanded mask would take gigabytes here, and a copy of K 128 MB."""
    code = """
        import resource, numpy as np, tvm_attn
        def run(L, S):
            q, k = (np.broadcast_to(np.ones(32, "f4"), (1, 1, n, 32)) for n in (L, S))
            mask = np.broadcast_to(np.ones(1, bool), (L, S))
            assert np.allclose(tvm_attn.attention(q, k, k, mask=mask), 1)
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        before = run(256, 256)
        print(run(512, 2**20) - before)
    """
    assert int(run_python(code)[0]) < 16 * 1024
