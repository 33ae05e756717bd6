"""The projected layer, against the same layer in PyTorch's float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tvm_attn
from tests.support import D, assert_rounded, assert_same_bits, guarded, normal
from tvm_attn import Projections
from tvm_attn.ops import call, linear
from tvm_attn.runtime.tensors import NumpyView

HEADS, WIDTH = 4, 50


def weights(context_width=WIDTH, dtype="float32"):
    shapes = (HEADS * D, WIDTH), (2 * D, context_width), (2 * D, context_width), (WIDTH, HEADS * D)
    shapes += tuple(shape[:1] for shape in shapes)
    return Projections(*((normal(x, seed=n) / 8).astype(dtype) for n, x in enumerate(shapes)))


def definition(dout, x, context, w, causal):
    """The output, then the gradients of x, of any context, and of the weights."""
    tensors = [torch.tensor(t.astype(float), requires_grad=True) for t in (x, *context, *w)]
    x, source, w = tensors[0], tensors[len(context)], Projections(*tensors[-8:])
    projected = F.linear(x, w.wq, w.bq), F.linear(source, w.wk, w.bk), F.linear(source, w.wv, w.bv)
    heads = (t.unflatten(-1, (-1, D)).transpose(-2, -3) for t in projected)
    mixed = F.scaled_dot_product_attention(*heads, is_causal=causal, enable_gqa=True)
    out = F.linear(mixed.transpose(-2, -3).flatten(-2), w.wo, w.bo)
    return [
        t.detach().numpy()
        for t in (out, *torch.autograd.grad(out, tensors, torch.tensor(dout.astype(float))))
    ]


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("is_cross", [False, True])
def test_forward_and_backward(dtype, batch, is_cross):
    x, dout = normal((2, *batch, 70, WIDTH), dtype)
    context, w = (
        [normal((*batch, 33, 21), dtype)] * is_cross,
        weights(21 if is_cross else WIDTH, dtype),
    )
    options = {"context": context[0]} if is_cross else {"causal": True}
    out = tvm_attn.projected_attention(x, w, HEADS, **options)
    dx, dcontext, dw = tvm_attn.projected_attention_backward(dout, x, w, HEADS, **options)
    exact = definition(dout, x, context, w, not is_cross)
    # Each of the layer's tensors is rounded to the dtype on the way. K's bias has no gradient.
    share = {"bfloat16": 6 * 2**-8, "float16": 6 * 2**-11, "float32": 1e-5}.get(dtype.name, 1e-12)
    for found, expected in zip((out, dx, *[dcontext] * is_cross, *dw), exact, strict=True):
        scale = np.abs(exact[-4] if found is dw.bk else expected).max()
        assert (
            found.dtype == dtype and np.abs(found.astype(float) - expected).max() <= share * scale
        )


@given(
    st.tuples(*[st.integers(0, 9) | st.integers(120, 400)] * 3),
    st.tuples(st.booleans(), st.booleans()),
)
def test_the_product(dtype, sizes, turned):
    arrays = [
        normal((rows, sizes[2]), dtype, n) / dtype.type(4) for n, rows in enumerate(sizes[:2])
    ]
    x, w = (
        guarded(a.T, "end").T if t else guarded(a, "end")
        for a, t in zip(arrays, turned, strict=True)
    )
    bias = normal(sizes[1:2])
    found = linear.project(*map(NumpyView, (x, w, bias, x))).tensor
    assert_rounded(found, x.astype(float) @ w.astype(float).T + bias, dtype)


def test_gradients_accumulate():
    (x, dout), w = normal((2, 40, WIDTH)), weights()
    *_, once = tvm_attn.projected_attention_backward(dout, x, w, HEADS)
    buffers = Projections(*(np.ones_like(one, order="F") for one in w))._replace(wv=None)
    assert tvm_attn.projected_attention_backward(dout, x, w, HEADS, gradients=buffers)[2] is buffers
    for found, expected in zip(buffers, once, strict=True):
        assert found is None or np.allclose(found, expected + 1, atol=1e-6)
    before = buffers.wq.copy()
    with pytest.raises(ValueError, match=r"gradients.wo: got a tensor that overlaps wo"):
        tvm_attn.projected_attention_backward(
            dout, x, w, HEADS, gradients=buffers._replace(wo=w.wo)
        )
    assert_same_bits(buffers.wq, before)


def test_keys_and_values_are_projected_once():
    x, context, w = normal((5, WIDTH)), normal((40, 21)), weights(21)._replace(bk=None, bo=None)
    out = tvm_attn.projected_attention(x, w, HEADS, kv=tvm_attn.project_kv(context, w))
    assert_same_bits(out, tvm_attn.projected_attention(x, w, HEADS, context=context))


@pytest.mark.cpu_only
def test_flat_heads_are_not_copied(monkeypatch):
    fused, seen, run = normal((40, 3 * HEADS * D)), [], call.Call.run
    monkeypatch.setattr(call.Call, "run", lambda self, *x: seen.append(self) or run(self, *x))
    parts = np.split(fused, 3, 1)
    out, lse = tvm_attn.multi_head_attention(*parts, HEADS, return_lse=True)
    assert [seen[0].inputs[x].pointer for x in "qkv"] == [x.ctypes.data for x in parts]
    expected = tvm_attn.attention(*(x.reshape(1, 40, HEADS, D) for x in parts), layout="blhd")
    assert_same_bits(out, expected.reshape(40, -1))
    assert lse.shape == (HEADS, 40)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_backward_pass_of_merged_heads(batch):
    shapes = (9, HEADS * D), (13, 2 * D), (13, 2 * D), (9, HEADS * D)
    *inputs, dout = (normal((*batch, *shape), seed=n) for n, shape in enumerate(shapes))
    valid = np.arange(13) % 4 > 0
    tensors = [torch.tensor(x.astype(float), requires_grad=True) for x in inputs]
    heads = (t.unflatten(-1, (-1, D)).transpose(-2, -3) for t in tensors)
    mixed = F.scaled_dot_product_attention(*heads, torch.tensor(valid[None]), enable_gqa=True)
    exact = torch.autograd.grad(mixed.transpose(-2, -3).flatten(-2), tensors, torch.tensor(dout))
    out, lse = tvm_attn.multi_head_attention(*inputs, HEADS, mask=valid, return_lse=True)
    for kept in ({}, {"out": out, "lse": lse}):
        found = tvm_attn.multi_head_attention_backward(dout, *inputs, HEADS, mask=valid, **kept)
        for one, expected in zip(found, exact, strict=True):
            np.testing.assert_allclose(one, expected, atol=1e-5, strict=False)
    with pytest.raises(ValueError, match="dout: got shape"):
        tvm_attn.multi_head_attention_backward(dout[..., :D], *inputs, HEADS)


def test_autograd():
    (x, dout), w = normal((2, 2, 30, WIDTH)), weights()
    tensors = [torch.tensor(t, requires_grad=True) for t in (x, *w)]
    out = tvm_attn.projected_attention(tensors[0], Projections(*tensors[1:]), HEADS, causal=True)
    found = out.detach(), *torch.autograd.grad(out, tensors, torch.tensor(dout))
    for one, expected in zip(found, definition(dout, x, [], w, True), strict=True):
        np.testing.assert_allclose(one, expected, atol=2e-5, rtol=1e-5)


def test_autocast_and_second_derivatives():
    x, *w = (torch.tensor(t, requires_grad=True) for t in (normal((30, WIDTH)), *weights()))
    with torch.autocast("cpu", torch.bfloat16):
        out = tvm_attn.projected_attention(x.bfloat16(), Projections(*w), HEADS)
    dx, dbo = torch.autograd.grad(
        out, (x, w[-1]), torch.full_like(out, 1 + 2**-7), create_graph=True
    )
    assert out.dtype == torch.bfloat16 and (dbo == 30 * (1 + 2**-7)).all()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(dx.square().sum(), x)


def test_bad_arguments():
    x, w = normal((5, WIDTH)), weights()
    with pytest.raises(ValueError, match="q: got a width of 128, expected a multiple of 3 heads"):
        tvm_attn.projected_attention(x, w, 3)
    with pytest.raises(ValueError, match=r"wk: got shape \(64, 50\)"):
        tvm_attn.projected_attention(x, w, HEADS, context=normal((5, 7)))
    with pytest.raises(ValueError, match="dout: got shape"):
        tvm_attn.projected_attention_backward(x[:4], x, w, HEADS)
    with pytest.raises(TypeError, match="expected Projections"):
        tvm_attn.projected_attention(x, tuple(w), HEADS)
