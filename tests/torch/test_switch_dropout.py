"""Dropout with the switch on has every derivative that it has in PyTorch."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tvm_attn
from tests.torch.support import inputs, only_in_the_full_grid, randn
from tvm_attn.torch import enable
from tvm_attn.torch.switch.pattern import kept_pairs

pytestmark = pytest.mark.filterwarnings("ignore")
P = 0.25


def dropped(q, k, v):
    torch.manual_seed(3)
    return F.scaled_dot_product_attention(q, k, v, dropout_p=P, is_causal=True, enable_gqa=True)


def operands():
    return inputs((2, 4, 9), (2, 2, 32))


def identity():
    """With this as V, the output is the probabilities after dropout."""
    return torch.eye(32).expand(2, 2, 32, 32)


def definition():
    """Returns `dropped` in float64, with the pattern that the kernels show."""
    with enable():
        kept = dropped(*operands()[:2], identity()) != 0
    shown = torch.ones(9, 32, dtype=torch.bool).tril()
    assert 0.6 < kept.sum() / (8 * shown.sum()) < 0.9

    def attend(q, k, v):
        k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
        scores = (q.double() @ k.mT / 32**0.5).where(shown, -torch.inf)
        return (scores.softmax(-1) * kept / (1 - P) @ v).float()

    return attend


def gradients(attend, *tensors, create_graph=False):
    leaves = [x.requires_grad_() for x in tensors]
    return torch.autograd.grad(attend(*leaves).square().sum(), leaves, create_graph=create_graph)


def second(attend, *tensors):
    first = gradients(attend, *tensors, create_graph=True)
    return torch.autograd.grad(sum(x.sin().sum() for x in first), tensors)


def tangent(attend, q, k, v):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(attend(forward_ad.make_dual(q, q.flip(0)), k, v)))


def written_after_use(attend, q, k, v):
    def run(q, k, v):
        q = q.clone()
        out = attend(q, k, v)
        q.zero_()
        return out.mul_(2)

    return gradients(run, q, k, v)


def checkpointed(attend, *tensors, use_reentrant):
    leaves = [x.requires_grad_() for x in tensors]
    checkpoint(attend, *leaves, use_reentrant=use_reentrant).square().sum().backward()
    return [x.grad for x in leaves]


DERIVATIVES = {
    "first": (gradients, 2, 0),
    "second": (second, 2, 1),
    "forward mode": (tangent, 0, 1),
    "func.jvp": (lambda f, *x: torch.func.jvp(f, x, x), 0, 1),
    "func.grad": (lambda f, *x: torch.func.grad(lambda *y: f(*y).square().sum())(*x), 0, 1),
    "batched": (
        lambda f, *x: torch.autograd.functional.jacobian(
            lambda *y: f(*y)[0, 0, 5, :3], x, vectorize=True
        ),
        2,
        0,
    ),
    "written": (written_after_use, 2, 0),
    "reentrant": (lambda *x: checkpointed(*x, use_reentrant=True), 3, 0),
    "checkpoint": (lambda *x: checkpointed(*x, use_reentrant=False), 2, 0),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_every_derivative_has_the_same_pattern(name):
    derivative, calls, left = DERIVATIVES[name]
    expected = derivative(definition(), *operands())
    with enable() as switch:
        found = derivative(dropped, *operands())
    torch.testing.assert_close(found, expected, atol=2e-3 if name == "second" else 1e-4, rtol=1e-3)
    assert switch.calls >= calls and switch.left == left


CONTEXTS = {
    "math": lambda: sdpa_kernel(SDPBackend.MATH),
    "mode": lambda: FlopCounterMode(display=False),
    "another thread compiles": lambda: mock.patch("torch.compiler._is_compiling_flag", True),
}


@pytest.mark.parametrize("name", CONTEXTS)
@pytest.mark.parametrize("width", [32, 1030])  # The kernels refuse the second.
def test_a_checkpoint_finds_its_pattern_outside_the_context_of_its_forward_pass(name, width):
    q, k, v = randn(3, 1, 2, 9, width)
    with enable():
        with CONTEXTS[name]():
            out = checkpoint(dropped, q, k, v.requires_grad_(), use_reentrant=True)
        out.sum().backward()
    # The output is linear in V, so this holds only for the gradient of the same pattern.
    torch.testing.assert_close((v.grad * v).sum((0, 1, 2)), out.sum((0, 1, 2)), atol=1e-4, rtol=0)


def test_a_dispatch_mode_counts_the_same_operations():
    def count():
        with FlopCounterMode(display=False) as counter:
            dropped(*(x.requires_grad_() for x in operands())).sum().backward()
        return counter.get_total_flops()

    expected = count()
    with enable():
        assert count() == expected > 0


class Dropped(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=P)


def test_export_gets_no_guard_on_the_length():
    shapes = ({2: torch.export.Dim("tokens", max=512)},)
    with enable():
        program = torch.export.export(Dropped(), (randn(2, 4, 9, 32),), dynamic_shapes=shapes)
    assert program.module()(randn(2, 4, 3, 32)).shape == (2, 4, 3, 32)


def test_another_thread_compiles_dropout_for_every_length(request):
    only_in_the_full_grid(request)
    torch.compiler.reset()
    compiled, x = torch.compile(Dropped(), backend="aot_eager", fullgraph=True), randn(2, 4, 9, 32)
    torch._dynamo.mark_dynamic(x, 2, min=2, max=512)
    with enable() as switch, ThreadPoolExecutor(1) as other:
        other.submit(compiled, x).result()
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(randn(2, 4, 3, 32))
    assert switch.calls == 2


def test_vmap_keeps_pytorchs_dropout():
    tensors = [x.expand(2, -1, -1, -1, -1) for x in operands()]
    run = torch.vmap(dropped, randomness="different")
    expected = run(*tensors)
    with enable():
        assert torch.equal(run(*tensors), expected)


@pytest.mark.parametrize(("seed", "p"), [(0, 0.5), (2**62 - 1, 0.1), (77, 1.0)])
def test_the_written_pattern_is_the_kernels(seed, p):
    q, k, _ = operands()
    kept = tvm_attn.attention(q, k, identity(), dropout_p=p, seed=seed) != 0
    assert (kept_pairs(seed, p, (2, 4, 9, 32)) == kept.numpy()).all()


def test_a_bias_has_its_gradient_where_pytorch_does_not_fuse():
    tensors = [*inputs(), randn(9, 13)]
    attend = F.scaled_dot_product_attention
    expected = [f(attend, *(x.double() for x in tensors)) for f in (gradients, second)]
    with enable() as switch:
        found = [f(attend, *tensors) for f in (gradients, second)]
    torch.testing.assert_close(found, expected, check_dtype=False, atol=2e-3, rtol=1e-3)
    assert switch.calls == 4


def test_compiled_dropout_runs_on_the_kernels_until_disable():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=P, enable_gqa=True)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    (q, k, _), v = operands(), identity().clone().requires_grad_()
    with enable() as switch:
        out, later = compiled(q, k, v), compiled(q, k, v)
        out.sum().backward()
    assert switch.calls == 2 and not torch.equal(out, later)
    expected = out.detach().sum(2).unflatten(1, (2, 2)).sum(2)[..., None].expand_as(v)
    torch.testing.assert_close(v.grad, expected)
    results = []
    for function in (attend, compiled):
        torch.manual_seed(0)
        results.append(function(q, k, v))
    torch.testing.assert_close(*results)
