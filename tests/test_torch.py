"""`scaled_dot_product_attention`, against PyTorch's own in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import tvm_attn
from tvm_attn.torch import attention_op, scaled_dot_product_attention


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def inputs(q=(2, 4, 9), k=(2, 4, 13), v=None):
    return randn(*q, 32), randn(*k, 32).flip(-1), randn(*(v or k), 32)


def assert_like_pytorch(function, tensors, *more, **options):
    def wide(x):
        return x.double() if type(x) is torch.Tensor and x.is_floating_point() else x

    expected = F.scaled_dot_product_attention(*map(wide, (*tensors, *more)), **options)
    torch.testing.assert_close(function(*tensors, *more, **options), expected.float())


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


def test_the_operator_keeps_torch_librarys_rules():
    torch.library.opcheck(attention_op, (*inputs(), randn(9, 13) > 0, True, 0.2))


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


def test_function_transforms_get_no_derivative():
    q, k, v = inputs()
    for transform in (torch.func.grad, torch.func.jacfwd):
        with pytest.raises(NotImplementedError, match="use backward"):
            transform(lambda s: scaled_dot_product_attention(q * s, k, v).sum())(torch.tensor(1.0))


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_work_says_so():
    def layer(q, k, v):
        return tvm_attn.attention_probabilities(q, k)

    for trace in (make_fx(layer), lambda *tensors: torch.jit.trace(layer, tensors)):
        with pytest.raises(TypeError, match="q: got a tensor that is being traced"):
            trace(*inputs())
    nested = torch.nested.nested_tensor([randn(3, 4, 32), randn(5, 4, 32)], layout=torch.jagged)
    with pytest.raises(TypeError, match="query: got a nested tensor"):
        scaled_dot_product_attention(nested, nested, nested)


def test_meta_tensors_give_the_shape():
    assert scaled_dot_product_attention(*(x.to("meta") for x in inputs())).shape == (2, 4, 9, 32)
