"""`scaled_dot_product_attention`, against PyTorch's own in float64."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import tvm_attn
from tests.torch.support import Layer, assert_like_pytorch, inputs, randn
from tvm_attn.torch import scaled_dot_product_attention


@pytest.mark.parametrize(
    "shapes",
    [
        {},
        {"q": (9,), "k": (13,)},
        {"q": (3, 9), "k": (3, 13)},
        {"q": (2, 3, 4, 9), "k": (2, 3, 4, 13)},
        {"q": (2, 1, 4, 9), "k": (3, 4, 13)},
        {"q": (1, 1, 9)},
        {"k": (1, 1, 13)},
        {"k": (13,), "v": (2, 4, 13)},
        {"q": (0, 4, 9), "k": (0, 4, 13)},
    ],
)
def test_ranks_and_broadcasting(shapes):
    tensors = inputs(**shapes)
    assert_like_pytorch(scaled_dot_product_attention, tensors)
    assert_like_pytorch(scaled_dot_product_attention, tensors, is_causal=True, scale=0.3)
    assert_like_pytorch(scaled_dot_product_attention, tensors, randn(9, 13))
    assert_like_pytorch(scaled_dot_product_attention, tensors, randn(9, 13) > 0, 0.0, False)


def test_grouped_heads_need_enable_gqa():
    for shapes in ({"k": (2, 2, 13)}, {"q": (2, 6, 9), "k": (2, 2, 13), "v": (2, 3, 13)}):
        assert_like_pytorch(scaled_dot_product_attention, inputs(**shapes), enable_gqa=True)
        with pytest.raises(ValueError, match="enable_gqa=True"):
            scaled_dot_product_attention(*inputs(**shapes))


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_causal_bias_objects(bias):
    assert_like_pytorch(scaled_dot_product_attention, inputs(), bias(9, 13))


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        out = scaled_dot_product_attention(*inputs())
    assert torch.equal(out, scaled_dot_product_attention(*(x.bfloat16() for x in inputs())))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_without_a_graph_break(backend):
    def layer(q, k, v, **options):
        return scaled_dot_product_attention(q * 1, k, v, **options).clone()

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for length in (9, 40):
        tensors = inputs(q=(2, 4, length), k=(2, 2, length + 4))
        assert_like_pytorch(compiled, tensors, is_causal=True, enable_gqa=True)


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_transforms_see_the_operator():
    def layer(q, k, v):
        return scaled_dot_product_attention(q, k, v)

    others = [x.flip(0) for x in inputs()]
    for traced in (torch.jit.trace(layer, inputs()), make_fx(layer)(*inputs()), torch.vmap(layer)):
        assert_like_pytorch(traced, others)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("example", [(1, 1), (2, 3), (2, 1)])
def test_a_trace_with_five_axes_runs_at_any_batch(example):
    def layer(q, k, v, mask):
        return scaled_dot_product_attention(q, k, v, mask)

    traced = torch.jit.trace(layer, (*inputs((*example, 4, 9), (*example, 4, 13)), randn(9, 13)))
    stored = io.BytesIO()
    torch.jit.save(traced, stored)
    loaded = torch.jit.load(io.BytesIO(stored.getvalue()))
    for q, k in [((3, 2, 4), (3, 2, 4)), ((1, 6, 2), (4, 1, 1)), ((1, 1, 1), (2, 2, 4))]:
        tensors = [x.requires_grad_() for x in inputs((*q, 9), (*k, 13))]
        assert_like_pytorch(loaded, tensors, randn(q[1], 1, 9, 13))
        assert loaded(*tensors, randn(9, 13)).requires_grad


def test_an_export_with_five_axes_runs_at_any_batch():
    dynamic = [{0: torch.export.Dim("batch")}] * 3
    program = torch.export.export(
        Layer(), inputs((2, 3, 4, 9), (2, 3, 4, 13)), {}, dynamic_shapes=dynamic
    )
    assert_like_pytorch(program.module(), inputs((5, 3, 4, 9), (5, 3, 4, 13)))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_pytorchs(compiled):
    function = scaled_dot_product_attention
    if compiled:
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    tensors = [x.requires_grad_() for x in (*inputs(k=(1, 1, 13)), randn(9, 13))]
    ours, theirs = (
        torch.autograd.grad(one(*tensors).square().sum(), tensors)
        for one in (function, F.scaled_dot_product_attention)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_work_says_so():
    def layer(q, k, v):
        return tvm_attn.attention_probabilities(q, k)

    for trace in (make_fx(layer), lambda *tensors: torch.jit.trace(layer, tensors)):
        with pytest.raises(TypeError, match="q: got a tensor that is being traced"):
            trace(*inputs())


def test_meta_tensors_give_the_shape():
    assert scaled_dot_product_attention(*(x.to("meta") for x in inputs())).shape == (2, 4, 9, 32)
