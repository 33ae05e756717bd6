"""Derivatives of compiled and recorded graphs are right, or refused."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import tvm_attn
from tests.torch.support import Layer, inputs, randn

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


def test_forward_mode_is_refused_in_any_graph():
    q, k, v = inputs()

    def layer(x):
        return Layer()(x, k, v)

    warm, recorded = compiled(layer), make_fx(layer)(q)
    warm(q)
    for attempt in (
        compiled(lambda: torch.func.jvp(layer, (q,), (q,))),
        compiled(lambda: torch.func.jvp(recorded, (q,), (q,))),
        compiled(lambda: tangent(layer, q)),
        lambda: tangent(warm, q),
        lambda: tangent(recorded, q),
        lambda: tangent(torch.jit.trace(layer, q), q),
    ):
        with pytest.raises(RuntimeError, match="no forward-mode"):
            attempt()


def test_forward_mode_is_refused_by_compiled_calls_that_are_no_operators():
    q, k, v = inputs()
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        tangent(compiled(tvm_attn.bias_activation), q)
    with pytest.raises((NotImplementedError, ValueError), match=r"no forward-mode|requires grad"):
        tangent(compiled(lambda x: tvm_attn.attention(x, k, v, out=torch.empty(q.shape))), q)


def dropout_inputs():
    """With V the identity, the output is the probabilities after dropout."""
    q, k, _ = inputs((1, 1, 32), (1, 1, 32))
    return q, k, torch.eye(32)[None, None].requires_grad_()


def assert_keeps_its_pattern(function, budget):
    (q, k, v), dout = dropout_inputs(), randn(1, 1, 32, 32)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        out, later = function(q, k, v), function(q, k, v)
        out.backward(dout)
    torch.testing.assert_close(v.grad, out.detach().mT @ dout)
    assert not torch.equal(out, later)
    return out.detach()


@pytest.mark.parametrize(
    ("backend", "budget"),
    [("aot_eager", 0.0), ("aot_eager", 0.5), ("aot_eager", 1.0), ("inductor", 0.0)],
)
def test_recomputed_dropout_keeps_its_pattern(backend, budget):
    layer = Layer(dropout_p=0.5)

    def three_calls(*tensors):
        recomputed = checkpoint(layer, *tensors, use_reentrant=False)
        return layer(*tensors) + 2 * layer(*tensors) + 4 * recomputed

    out = assert_keeps_its_pattern(
        torch.compile(three_calls, backend=backend, fullgraph=True), budget
    )
    assert len((out / Layer()(*dropout_inputs())).round().unique()) == 8  # three patterns


def test_an_exported_program_keeps_its_pattern():
    program = torch.export.export(Layer(dropout_p=0.5), dropout_inputs())
    assert_keeps_its_pattern(compiled(program.module(), fullgraph=True), 0.0)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_dropout_with_no_backward_pass(backend):
    layer = Layer(dropout_p=0.5)
    twice = torch.compile(lambda *x: (layer(*x).detach(), layer(*x).detach()), backend=backend)
    assert not torch.equal(*twice(*dropout_inputs()))


def test_compiled_dropout_follows_torchs_seed():
    layer, results = Layer(dropout_p=0.5), []
    for function in (layer, compiled(layer, fullgraph=True)):
        torch.manual_seed(0)
        function(*dropout_inputs()).sum().backward()
        results.append(function(*dropout_inputs()))
    assert torch.equal(*results)


def test_compiled_dropout_follows_vmaps_randomness():
    tensors = [x.detach().expand(2, -1, -1, -1, -1) for x in dropout_inputs()]
    for randomness in ("same", "different"):
        out = compiled(torch.vmap(Layer(dropout_p=0.5), randomness=randomness))(*tensors)
        assert torch.equal(*out) == (randomness == "same")
