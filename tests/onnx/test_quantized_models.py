"""What ONNX Runtime's quantizers and optimizers make of a model."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tvm_attn.onnx
from tests.onnx.support import ROUTES, Graph, assert_close, prepared, stock
from tests.support import D, normal

pytestmark = pytest.mark.xdist_group("onnx")
H = 2
WIDTH = H * D
MICROSOFT = {"domain": "com.microsoft"}
FEEDS = {"x": normal((2, 9, WIDTH))}


def levels(shape, dtype="uint8", seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def four_bits(g, x, seed):
    weights, scales = levels((WIDTH, WIDTH // 32, 16), seed=seed), np.full(2 * WIDTH, 0.02, "f")
    return g.MatMulNBits(x, weights, scales, K=WIDTH, N=WIDTH, bits=4, block_size=32, **MICROSOFT)


def attend(g, q, k, v):
    q, k, v = (
        g.Transpose(g.Reshape(x, np.array([0, 0, H, D])), perm=order)
        for x, order in ((q, [0, 2, 1, 3]), (k, [0, 2, 3, 1]), (v, [0, 2, 1, 3]))
    )
    out = g.MatMul(g.Softmax(g.Mul(g.MatMul(q, k), D**-0.5)), v)
    return g.Reshape(g.Transpose(out, perm=[0, 2, 1, 3]), np.array([0, 0, WIDTH]))


def agreed(model, feeds=FEEDS):
    session = tvm_attn.onnx.session(model)
    assert_close(session.run(None, feeds), stock(model).run(None, feeds))
    return session.report


@pytest.mark.parametrize("imports", [True, False])
def test_layers_of_four_bits_with_or_without_their_import(imports):
    g = Graph()
    x = g.input("x", ["B", "L", WIDTH])
    for _ in range(2):
        x = g.Softplus(attend(g, *(four_bits(g, x, seed) for seed in range(3))))
        x = g.LpNormalization(g.BiasGelu(x, normal((WIDTH,)), **MICROSOFT))
    model = g.model(x)
    if not imports:
        del model.opset_import[0]
    report = agreed(model)
    assert (len(report.fused), report.left) == (2, [])


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("is_causal", [0, 1])
def test_qattention(by_column, is_causal):
    g = Graph()
    x, x_scale, x_zero = g.DynamicQuantizeLinear(g.input("x", ["B", "L", WIDTH]), outputs=3)
    sizes = (3 * WIDTH,) if by_column else ()
    scale = np.asarray(0.001 + np.abs(normal(sizes or (1,))).reshape(sizes) / 1000, "float32")
    zero = np.asarray(120 + levels(sizes) % 16, "uint8")
    inputs = [x, levels((WIDTH, 3 * WIDTH)), normal((3 * WIDTH,)), x_scale, scale]
    inputs += [g.input("ends", ["B"], "int32"), x_zero, zero]
    feeds = FEEDS | {"ends": np.array([9, 4], "int32")}
    out = g.QAttention(*inputs, num_heads=H, unidirectional=is_causal, **MICROSOFT)
    report = agreed(g.model(out), feeds)
    assert (len(report.fused), report.left) == (1, [])
    assert "QAttention" in report.fused[0].name


def test_packed_projections_are_read_where_they_lie():
    g = Graph()
    packed = g.MatMul(g.input("x", ["B", "L", WIDTH]), normal((WIDTH, 3 * WIDTH)) / 8)
    model = g.model(attend(g, *g.Split(packed, axis=2, num_outputs=3, outputs=3)))
    assert len(agreed(model).fused) == 1
    graph = onnx.ModelProto.FromString(tvm_attn.onnx.session(model)._model_bytes).graph
    assert [x.op_type for x in graph.node] == ["MatMul", "Attention", "Reshape"]


@pytest.mark.parametrize("route", ROUTES)
def test_inputs_with_defaults_and_a_missing_import(route, tmp_path):
    g = Graph()
    x = g.input("x", ["B", "L", WIDTH])
    gain, mask = g._named(np.ones(WIDTH, "float32")), g._named(np.ones((1, 1), "int32"))
    g.input(gain, [WIDTH])
    g.input(mask, ["N", "M"], "int32")
    q = g.Mul(x, gain)
    masked = g.Expand(mask, g.Shape(x, end=2))
    model = g.model(
        attend(g, q, x, x), g.MultiHeadAttention(q, x, x, None, masked, num_heads=H, **MICROSOFT)
    )
    del model.opset_import[[x.domain for x in model.opset_import].index("com.microsoft")]
    (session, report), peer = prepared(route, model, tmp_path), stock(model)
    assert len(report.fused) == 2 and [x.name for x in session.get_inputs()] == ["x"]
    assert [x.name for x in session.get_overridable_initializers()] == [gain, mask]
    for more in ({}, {gain: normal((WIDTH,)), mask: np.tri(2, 9, 3, "int32")}):
        assert_close(session.run(None, FEEDS | more), peer.run(None, FEEDS | more))


def test_a_default_that_gives_an_axis_stays_a_constant_of_a_compiled_model(tmp_path):
    g = Graph()
    axes = g.input(g._named(np.array([1])), [1], "int64")
    model = g.model(g.Unsqueeze(g.input("x", ["B", "L", WIDTH]), axes))
    compiled, _ = prepared("relax", model, tmp_path)
    assert_close(compiled.run(None, FEEDS), [FEEDS["x"][:, None]])
    with pytest.raises(ValueError, match="no inputs of the model"):
        compiled.run(None, FEEDS | {axes: np.array([0])})


def test_attention_behind_quantized_embeddings():
    g = Graph()
    ids = g.input("ids", ["B", "L"], "int32")
    tables = [levels((20, WIDTH)), levels((9, WIDTH), seed=1), None, *levels((2, WIDTH), seed=2)]
    scales, zeros = ([x, x, None, x, x] for x in (0.01, np.uint8(128)))
    mask = g.input("mask", ["B", "L"], "int32")
    x, ends = g.QEmbedLayerNormalization(
        ids, None, *tables, mask, *scales, *zeros, outputs=2, **MICROSOFT
    )
    table, scales = levels((20, WIDTH // 2)), np.full((20, 2), 0.1, "float32")
    v = g.GatherBlockQuantized(table, ids, scales, bits=4, block_size=32, **MICROSOFT)
    out = g.MultiHeadAttention(x, x, v, None, ends, num_heads=H, **MICROSOFT)
    feeds = {"ids": levels((2, 9), "int32") % 20, "mask": np.tri(2, 9, 5, "int32")}
    report = agreed(g.model(out), feeds)
    assert (len(report.fused), report.left) == (1, [])


def quantized_product(g, x):
    scores = g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))
    (p, _, p_zero), (v, _, v_zero) = (
        g.DynamicQuantizeLinear(one, outputs=3) for one in (g.Softmax(scores), x)
    )
    return g.MatMulInteger(p, v, p_zero, v_zero)


def quantized_softmax(g, x):
    pair = 0.05, np.uint8(128)
    x = g.QuantizeLinear(x, *pair)
    scores = g.QLinearMatMul(x, *pair, g.Transpose(x, perm=[0, 2, 1]), *pair, *pair)
    p = g.QLinearSoftmax(scores, *pair, 1 / 256, np.uint8(0), opset=13, axis=-1, **MICROSOFT)
    return g.QLinearMatMul(p, 1 / 256, np.uint8(0), x, *pair, *pair)


def fused_products(g, x):
    scores = g.FusedMatMul(x, x, transB=1, alpha=0.1, **MICROSOFT)
    return g.FusedMatMul(g.Softmax(scores), x, **MICROSOFT)


def nested(g, x):
    def branching(node, name):
        branch = helper.make_graph([node], name, [], [onnx.ValueInfoProto(name=node.output[0])])
        return {"then_branch": branch, "else_branch": branch}

    inner = helper.make_node("MultiHeadAttention", [x] * 3, ["a"], num_heads=H, **MICROSOFT)
    condition = g.Cast(g.Size(x), to=onnx.TensorProto.BOOL)
    middle = helper.make_node("If", [condition], ["b"], **branching(inner, "inner"))
    return g.If(condition, **branching(middle, "outer"))


@pytest.mark.parametrize("build", [quantized_product, quantized_softmax, fused_products, nested])
def test_attention_that_is_left_is_in_the_report(build):
    g = Graph()
    x = g.input("x", ["B", "L", WIDTH])
    report = agreed(g.model(build(g, x), g.Softmax(x)))
    assert not report.fused and len({x.name for x in report.left}) == 1
    assert all(x.detail for x in report.left)
