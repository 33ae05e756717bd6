"""The drop-in's result lies in memory as PyTorch's does."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.torch.support import Layer, assert_like_pytorch, inputs, randn
from tvm_attn.torch import scaled_dot_product_attention as sdpa


def in_order(tensor, order):
    inverse = [order.index(axis) for axis in range(4)]
    return tensor.permute(order).contiguous().permute(inverse)


def tokens_first(tensor):
    return in_order(tensor, (0, 2, 1, 3))


def assert_same_order(function, *tensors, **options):
    ours = function(*tensors, **options)
    theirs = F.scaled_dot_product_attention(*tensors, **options)
    taken = [axis for axis in range(ours.dim()) if ours.shape[axis] > 1]
    assert [ours.stride(axis) for axis in taken] == [theirs.stride(axis) for axis in taken]
    if not options.get("dropout_p"):
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("sizes", [(2, 4, 9), (1, 4, 9), (2, 1, 9), (2, 4, 1)])
def test_every_order_of_q(sizes, needs_gradient):
    q, k, v = inputs(sizes, (*sizes[:2], 13))
    k.requires_grad_(needs_gradient)
    for order in itertools.permutations(range(4)):
        laid_out = in_order(q, order)
        assert_same_order(sdpa, laid_out, k, v, is_causal=True)
        assert_same_order(sdpa, laid_out[:1].expand_as(q), k, v)
        assert_same_order(sdpa, in_order(q.repeat(1, 3, 1, 1), order)[:, : sizes[1]], k, v)


def test_calls_for_which_pytorch_has_other_rules():
    q, k, v = map(tokens_first, inputs())
    for mask in (randn(9, 13), randn(4, 9, 13), randn(2, 1, 1, 13), randn(9, 13).requires_grad_()):
        assert_same_order(sdpa, q, k, v, mask)
    assert_same_order(sdpa, q, k, v, dropout_p=0.5)
    assert_same_order(sdpa, q, k[:, :2], v[:, :2], enable_gqa=True)
    assert_same_order(sdpa, q, k[:1], v[:1])
    assert_same_order(sdpa, q, k[:, :, :0], v[:, :, :0])
    assert_same_order(sdpa, q, k.mT.contiguous().mT, v)
    assert_same_order(sdpa, q[0], k[0], v[0])
    assert_same_order(sdpa, q[None], k[None], v[None])


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3)])
def test_gradients_and_a_compiled_graph(order):
    torch.compiler.reset()
    compiled = torch.compile(Layer(), backend="aot_eager", fullgraph=True, dynamic=True)
    tensors = [in_order(x, order).requires_grad_() for x in inputs()]
    expected = torch.autograd.grad(F.scaled_dot_product_attention(*tensors).square().sum(), tensors)
    for function in (sdpa, compiled):
        assert_same_order(function, *tensors)
        found = torch.autograd.grad(function(*tensors).square().sum(), tensors)
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_keeps_the_order_at_other_sizes():
    traced = torch.jit.trace(Layer(), [tokens_first(x) for x in inputs()])
    others = [tokens_first(x) for x in inputs((3, 2, 20), (3, 2, 7))]
    assert_same_order(traced, *others)
    assert_like_pytorch(traced, inputs())
