"""The ways in which exporters write attention, by both routes, against ONNX Runtime."""

import math

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.onnx.support import ROUTES, Graph, assert_close, prepared, stock
from tests.support import D, normal

pytestmark = pytest.mark.xdist_group("onnx")
H, LOWEST, SCALE = 4, float(np.finfo("float32").min), 0.3


def heads(g, name, tokens, count=H):
    flat = g.input(name, ["B", tokens, count * D])
    return g.Transpose(g.Reshape(flat, [0, 0, count, D]), perm=[0, 2, 1, 3])


def repeated(g, x, count):
    if count == H:
        return x
    spread = g.Expand(g.Unsqueeze(x, [2]), [1, 1, H // count, 1, 1])
    return g.Reshape(spread, g.Concat(g.Shape(x, end=1), [H], g.Shape(x, start=2), axis=0))


def tiled(g, x, count):
    """All heads over and over, which is not how head groups repeat them."""
    return g.Tile(x, [1, H // count, 1, 1])


def keep(g):
    return g.input("keep", ["B", 1, "L", "S"], "bool")


def bias(g):
    return g.input("bias", [1, H, "L", "S"])


def guarded(g, weights):
    return g.Where(g.IsNaN(weights), 0.0, weights)


def build(scores=lambda g, x: x, weights=lambda g, x: x, kv_heads=H, repeat=repeated, axis=-1):
    g = Graph()
    q = heads(g, "q", "L")
    k, v = (repeat(g, heads(g, x, "S", kv_heads), kv_heads) for x in "kv")
    logits = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), SCALE)
    shares = weights(g, g.Softmax(scores(g, logits), axis=axis, name="softmax"))
    out = g.Reshape(g.Transpose(g.MatMul(shares, v), perm=[0, 2, 1, 3]), [0, 0, H * D])
    return g, out, shares


def merged_heads():
    """Products over [B*H,L,D], and a mask over four axes."""
    g = Graph()
    q, k, v = (
        g.Reshape(heads(g, x, n), g.Concat([-1], g.Shape(x, start=1, end=2), [D], axis=0))
        for x, n in zip("qkv", "LSS", strict=True)
    )
    logits = g.MatMul(g.Mul(q, SCALE), g.Transpose(k, perm=[0, 2, 1]))
    apart = g.Reshape(logits, g.Concat([-1, H], g.Shape(logits, start=1), axis=0))
    return g, g.MatMul(g.Softmax(g.Reshape(g.Add(apart, bias(g)), g.Shape(logits))), v)


def single_head():
    """Three axes, K that comes transposed, and scales on both operands."""
    g = Graph()
    q, k, v = g.input("q", ["B", "L", D]), g.input("k", ["B", D, "S"]), g.input("v", ["B", "S", D])
    return g, g.MatMul(g.Softmax(g.MatMul(g.Mul(0.5, q), g.Div(k, -3.0))), v)


def einsum():
    g = Graph()
    q, k, v = (g.input(x, ["B", n, H, D]) for x, n in zip("qkv", "LSS", strict=True))
    shares = g.Softmax(g.Div(g.Einsum(q, k, equation="bqhd,bkhd->bhqk"), 4.0))
    return g, g.Einsum(shares, v, equation="bhqk,bkhd->bqhd")


def shape_of_scores():
    g, out, shares = build()
    return g, g.Mul(out, g.Cast(g.Shape(shares, start=3), to=onnx.TensorProto.FLOAT))


def narrow_keys():
    """Values too large for the dtype of q and k."""
    g, half = Graph(), onnx.TensorProto.FLOAT16
    q, k, v = (heads(g, x, n) for x, n in zip("qkv", "LSS", strict=True))
    q, k = (g.Cast(g.Round(x), to=half) for x in (q, k))  # whose products are exact
    logits = g.Cast(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), to=onnx.TensorProto.FLOAT)
    return g, g.MatMul(g.Softmax(logits), g.Mul(v, 1e6))


def old_opset():
    g = Graph(11)
    q, k, v = (heads(g, x, n) for x, n in zip("qkv", "LSS", strict=True))
    logits = g.Div(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 5.0)
    return g, g.MatMul(g.Softmax(g.Where(keep(g), logits, LOWEST), axis=3), v)


FUSED = {
    "plain": build,
    "bias": lambda: build(lambda g, x: g.Add(bias(g), x)),
    "head groups": lambda: build(kv_heads=2),
    "one KV head": lambda: build(kv_heads=1),
    "tiled heads": lambda: build(kv_heads=2, repeat=tiled),
    "guarded -inf": lambda: build(lambda g, x: g.Where(keep(g), x, -math.inf), guarded),
    "masked_fill": lambda: build(lambda g, x: g.Where(g.Not(keep(g)), -1e9, x)),
    "fill and bias": lambda: build(lambda g, x: g.Add(g.Where(keep(g), x, LOWEST), bias(g))),
    "scaled after bias": lambda: build(lambda g, x: g.Div(g.Sub(x, bias(g)), 0.7)),
    "softcap": lambda: build(lambda g, x: g.Mul(g.Tanh(g.Div(x, 2.0)), 2.0)),
    "dropout and gain": lambda: build(weights=lambda g, x: g.Mul(g.Dropout(x), 0.5)),
    "merged heads": merged_heads,
    "single head": single_head,
    "einsum": einsum,
    "narrow keys": narrow_keys,
    "shape of scores": shape_of_scores,
    "opset 11": old_opset,
}
LEFT = {
    "not over the last axis": lambda: build(axis=2),
    "pass through nn.relu": lambda: build(lambda g, x: g.Relu(x)),
    "pass through multiply": lambda: build(lambda g, x: g.Mul(x, bias(g))),
    "become -3": lambda: build(lambda g, x: g.Where(keep(g), x, -3.0)),
    "tanh comes after": lambda: build(lambda g, x: g.Tanh(g.Add(x, bias(g)))),
    "probabilities change": lambda: build(weights=lambda g, x: g.Mul(x, x)),
}


def feeds_for(model, **sizes):
    feeds = {}
    for n, info in enumerate(model.graph.input):
        shape = [sizes.get(x.dim_param, x.dim_value) for x in info.type.tensor_type.shape.dim]
        feeds[info.name] = normal(shape, seed=n)
    if "keep" in feeds:
        feeds["keep"] = feeds["keep"] > 0
        feeds["keep"][:, :, 0] = False
    return feeds


def check(route, model, folder):
    runner, report = prepared(route, model, folder)
    peer = stock(model)

    @settings(max_examples=6)
    @given(B=st.integers(1, 3), L=st.integers(1, 70), S=st.integers(1, 130))
    def agree(**sizes):
        feeds = feeds_for(model, **sizes)
        assert_close(runner.run(None, feeds), peer.run(None, feeds))

    agree()
    return report


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("form", FUSED)
def test_a_form_is_fused_and_keeps_its_values(form, route, tmp_path):
    g, out, *_ = FUSED[form]()
    report = check(route, g.model(out), tmp_path)
    assert (len(report.fused), report.left) == (1, [])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("reason", LEFT)
def test_what_is_no_attention_is_left_with_a_reason(reason, route, tmp_path):
    g, out, _ = LEFT[reason]()
    report = check(route, g.model(out), tmp_path)
    ((name, detail),) = report.left
    assert not report.fused and "'softmax'" in name and reason in detail


@pytest.mark.parametrize("route", ROUTES)
def test_probabilities_that_are_an_output_stay(route, tmp_path):
    g, *outputs = build()
    assert "used elsewhere" in check(route, g.model(*outputs), tmp_path).left[0].detail


@pytest.mark.parametrize("route", ROUTES)
def test_operands_that_do_not_fit_are_an_error(route, tmp_path):
    g = Graph(23)
    inputs = [g.input(x, [f"{x}B", H, f"{x}T", D]) for x in "qkv"]
    out = g.Attention(*inputs, g.input("mask", ["rows", "columns"]), name="layer")
    runner, _ = prepared(route, g.model(out), tmp_path)
    feeds = {x: normal((2, H, 5, D)) for x in "qkv"} | {"mask": normal((5, 5))}
    for name, shape in (("v", (2, H, 4, D)), ("k", (3, H, 5, D)), ("mask", (5, 6))):
        with pytest.raises(Exception, match=r"layer.*(expected|does not broadcast)"):
            runner.run(None, feeds | {name: normal(shape)})
    assert runner.run(None, {x: y[:0] if x != "mask" else y for x, y in feeds.items()})[0].size == 0


def quantized(dtype, rounds_scores=False):
    g, shift = Graph(), 128 * (dtype == "int8")
    pairs = {
        "q": (0.02, 120),
        "k": (0.03, 131),
        "v": (0.025, 127),
        "p": (1 / 255, 0),
        "o": (0.01, 125),
    }
    pairs = {x: (scale, np.array(zero - shift, dtype)) for x, (scale, zero) in pairs.items()}

    def rounded(x, name):
        return g.DequantizeLinear(g.QuantizeLinear(x, *pairs[name]), *pairs[name])

    q, k, v = (
        g.Transpose(g.DequantizeLinear(g.input(x, ["B", n, H, D], dtype), *pairs[x]), perm=order)
        for x, n, order in zip(
            "qkv", "LSS", ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True
        )
    )
    logits = g.Add(g.Mul(g.MatMul(q, k), 0.1), bias(g))
    shares = rounded(g.Softmax(rounded(logits, "k") if rounds_scores else logits), "p")
    return g.model(
        g.QuantizeLinear(g.Transpose(g.MatMul(shares, v), perm=[0, 2, 1, 3]), *pairs["o"])
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("stored", "rounds_scores"), [("uint8", False), ("int8", False), ("uint8", True)]
)
def test_int8_attention(stored, rounds_scores, route, tmp_path):
    model, limits, random = (
        quantized(stored, rounds_scores),
        np.iinfo(stored),
        np.random.default_rng(0),
    )
    runner, report = prepared(route, model, tmp_path)
    assert [x.detail.split(",")[0] for x in report.fused] == ["quantized_attention"] * (
        not rounds_scores
    )
    feeds = feeds_for(model, B=2, L=33, S=50)
    feeds |= {x: random.integers(limits.min, limits.max, feeds[x].shape, stored) for x in "qkv"}
    peer = stock(model, optimized=route == "session" and rounds_scores)
    (got,), (wanted,) = runner.run(None, feeds), peer.run(None, feeds)
    steps = np.abs(got.astype(int) - wanted)
    # A probability next to a tie may round the other way, which moves a result by about a step.
    assert got.dtype == stored and steps.max() <= 2 and steps.mean() < 0.01


def test_a_session_keeps_what_relax_cannot_import(tmp_path):
    g = Graph()
    x = g.input("x", ["B", H, "L", D])
    q = g.TopK(x, [D], outputs=2)[0]
    out = g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(x, perm=[0, 1, 3, 2]))), x)
    model = g.model(g.Hardmax(x), g.Celu(out))
    before = model.SerializeToString()
    assert len(check("session", model, tmp_path).fused) == 1
    assert model.SerializeToString() == before


def test_a_session_keeps_probabilities_that_a_subgraph_reads(tmp_path):
    g, out, shares = build()
    node = onnx.helper.make_node("Identity", [shares], ["inner"])
    branch = onnx.helper.make_graph([node], "branch", [], [onnx.ValueInfoProto(name="inner")])
    chosen = g.If(g.Less(g.ReduceMax("q", keepdims=0), 1e9), then_branch=branch, else_branch=branch)
    assert "used elsewhere" in check("session", g.model(out, chosen), tmp_path).left[0].detail
