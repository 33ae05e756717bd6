"""Batched gradients, `torch.func` and jagged tensors, against PyTorch's own in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.torch.support import inputs, randn
from tvm_attn.torch import qscaled_dot_product
from tvm_attn.torch import scaled_dot_product_attention as sdpa

pytestmark = pytest.mark.filterwarnings("ignore")


def exact(*tensors, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*(x.double() for x in tensors), **options).float()


def loss_of(attend):
    return lambda *tensors: attend(*tensors).square().sum()


def rows_of(attend):
    return lambda *tensors: attend(*tensors)[0, 0, :3, :2]


def per_sample(attend):
    return torch.vmap(torch.func.grad(loss_of(attend), (0, 1, 2, 3)), (0, 0, 0, None))


@pytest.mark.parametrize(
    "transform",
    [
        lambda attend: lambda *tensors: jacobian(rows_of(attend), tensors, vectorize=True),
        lambda attend: torch.func.grad(loss_of(attend), (0, 1, 2, 3)),
        lambda attend: torch.func.jacrev(rows_of(attend), (0, 3)),
        lambda attend: torch.func.grad(loss_of(torch.vmap(attend, (0, 0, 0, None)))),
        lambda attend: lambda *tensors: torch.func.vjp(attend, *tensors)[1](tensors[0]),
        per_sample,
    ],
    ids=["jacobian", "grad", "jacrev", "grad of vmap", "vjp", "vmap of grad"],
)
def test_reverse_mode_under_any_transform(transform):
    tensors = *inputs(), randn(9, 13)
    found, expected = (transform(attend)(*tensors) for attend in (sdpa, exact))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


def test_a_compiled_transform():
    torch.compiler.reset()
    ours, theirs = (torch.func.grad(loss_of(attend)) for attend in (sdpa, exact))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs()), theirs(*inputs()), atol=2e-5, rtol=1e-5)


def test_other_derivatives_are_refused_and_never_zero():
    q, k, v = inputs()

    def loss(x):
        return loss_of(sdpa)(q * x, k, v)

    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jacfwd(loss)(torch.tensor(1.0))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(torch.func.grad(loss))(torch.tensor(1.0))


def jagged(values, offsets, lengths=None):
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths).transpose(1, 2)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_jagged_tensors(is_compiled):
    starts_q, starts_k = torch.tensor([0, 3, 3, 20]), torch.tensor([0, 7, 9, 14])
    values = [x.requires_grad_() for x in inputs((20, 4), (14, 2))]
    options = {"is_causal": True, "enable_gqa": True, "scale": 0.3}

    def residual(q, k, v):
        return (q + sdpa(q, k, v, **options)).transpose(1, 2).values()

    torch.compiler.reset()
    run = torch.compile(residual, backend="aot_eager", fullgraph=True) if is_compiled else residual
    found = run(*map(jagged, values, (starts_q, starts_k, starts_k)))
    pieces = (
        x.transpose(0, 1).split(starts.diff().tolist(), 1)
        for x, starts in zip(values, (starts_q, starts_k, starts_k), strict=True)
    )
    each = [exact(*sequence, **options) for sequence in zip(*pieces, strict=True)]
    expected = values[0] + torch.cat(each, 1).transpose(0, 1)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(x.square().sum(), values) for x in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-5)


def test_other_nested_tensors_go_to_pytorch_and_bad_ones_are_refused():
    strided = torch.nested.nested_tensor([randn(4, 3, 32), randn(4, 5, 32)])
    for found, x in zip(sdpa(strided, strided, strided).unbind(), strided.unbind(), strict=True):
        torch.testing.assert_close(found, exact(x, x, x))
    one, other = (jagged(randn(8, 4, 32), torch.tensor([0, n, 8])) for n in (3, 5))
    with pytest.raises(ValueError, match="value: got sequences of other lengths"):
        sdpa(one, one, other)
    with pytest.raises(TypeError, match="query: got a nested tensor"):
        qscaled_dot_product(one, one, one)
