"""Valid models that a plain reading gets wrong, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import tvm_attn.onnx
from tests.onnx.support import ROUTES, Graph, assert_close, prepared, stock
from tests.onnx.test_patterns import LOWEST, H, build, feeds_for, keep
from tests.support import D, normal

pytestmark = pytest.mark.xdist_group("onnx")


def agree(route, model, folder, *feeds):
    runner, report = prepared(route, model, folder)
    for one in feeds:
        assert_close(runner.run(None, one), stock(model).run(None, one))
    return report


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("fill", [-1e9, LOWEST])
def test_a_finite_fill_hides_whatever_a_key_holds(route, fill, tmp_path):
    g, out, _ = build(lambda g, x: g.Where(keep(g), x, fill))
    model = g.model(out)
    feeds = feeds_for(model, B=2, L=5, S=9)
    feeds["keep"][..., 0], feeds["keep"][..., 7:] = True, False
    feeds["k"][:, 7], feeds["k"][:, 8] = np.nan, 1e37
    assert agree(route, model, tmp_path, feeds).fused


@pytest.mark.parametrize("kind", ["ArgMax", "ArgMin"])
def test_the_place_of_the_best(kind, tmp_path):
    g, x = Graph(), normal((5, 7)).round()
    x[0], x[1], x[2] = np.inf, -np.inf, np.nan
    given, find = g.input("x", ["B", "N"]), getattr(g, kind)
    first = find(given, axis=-1, keepdims=0)
    agree("relax", g.model(first), tmp_path, {"x": x})
    agree(
        "relax",
        g.model(find(given), find(given, axis=1, select_last_index=1)),
        tmp_path,
        {"x": np.delete(x, 2, 0)},
    )


def test_an_old_softmax_of_a_constant(tmp_path):
    g = Graph(11)
    out = g.Add(g.input("x", [2, 3, 4]), g.Softmax(normal((2, 3, 4), seed=1)))
    agree("relax", g.model(out), tmp_path, {"x": normal((2, 3, 4))})


def test_padding_that_is_not_supported_names_its_node(tmp_path):
    g = Graph()
    out = g.MaxPool(
        g.input("x", [2, 2, 5, 7]), kernel_shape=[2, 2], auto_pad="SAME_LOWER", name="pool"
    )
    with pytest.raises(ValueError, match=r"'pool'.*auto_pad"):
        tvm_attn.onnx.compile(g.model(out), tmp_path / "model.so")


def test_one_name_for_two_lengths_in_a_session(tmp_path):
    g = Graph(23)
    lengths = {"q": 5, "k": 7, "v": 7, "past_k": 3, "past_v": 3}
    q, k, v, *past = (g.input(x, [1, H, "past" if "past" in x else "seq", D]) for x in lengths)
    outputs = g.Attention(q, k, v, None, *past, is_causal=1, outputs=3)
    feeds = {
        name: normal((1, H, size, D), seed=n) for n, (name, size) in enumerate(lengths.items())
    }
    assert agree("session", g.model(*outputs), tmp_path, feeds).fused


@pytest.mark.parametrize("route", ROUTES)
def test_a_mask_that_may_or_may_not_have_starts(route, tmp_path):
    g, width = Graph(), H * D
    x, mask = g.input("x", ["B", "L", width]), g.input("mask", ["M"], "int32")
    weights = normal((width, 3 * width)) / 11, normal((3 * width,))
    out = g.Attention(x, *weights, mask, num_heads=H, domain="com.microsoft")
    feeds = [
        {"x": normal((2, 5, width)), "mask": np.array(x, "int32")} for x in ([5, 3], [5, 4, 1, 2])
    ]
    assert agree(route, g.model(out), tmp_path, *feeds).fused


def test_shapes_recorded_before_the_model_became_dynamic(tmp_path):
    g = Graph()
    x = g.Hardmax(g.input("x", ["B", H, "L", D]))
    out = g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(x, perm=[0, 1, 3, 2]))), x)
    model = g.model(out)
    model.graph.value_info.append(
        onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, H, 5, D])
    )
    assert agree("session", model, tmp_path, {"x": normal((2, H, 6, D))}).fused


def test_the_output_may_not_be_the_weights(tmp_path):
    g, path = Graph(), tmp_path / "model.onnx"
    model = g.model(g.Add(g.input("x", [999]), normal((999,))))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    with pytest.raises(ValueError, match="exists and is no compiled model"):
        tvm_attn.onnx.compile(path, tmp_path / "weights.bin")
    assert (tmp_path / "weights.bin").read_bytes() == normal((999,)).tobytes()
