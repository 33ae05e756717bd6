"""Compiled models: their kernels, their files, and what they refuse."""

import json
import math
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tvm_attn.onnx
from tests.onnx.support import ROUTES, Graph, assert_close, prepared, stock
from tests.support import D, guarded, normal, run_python
from tvm_attn.cli.main import main
from tvm_attn.spec import on_x86

pytestmark = pytest.mark.xdist_group("onnx")
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}


def test_a_feed_forward_block_on_every_tier(dtype, tmp_path):
    """Its widths pass one pass of terms and one task of columns, and fill no vector."""
    narrow, wide = 50, 421
    shapes = (narrow, wide), (wide,), (wide, narrow), (narrow,)
    up, bias, down, gain = ((normal(x) / math.sqrt(x[0])).astype(dtype) for x in shapes)
    g = Graph(20)
    x = g.input("x", ["B", "L", narrow], dtype)
    summed = g.Add(x, g.MatMul(g.Gelu(g.Add(g.MatMul(x, up), bias)), down))
    runner, _ = prepared("relax", g.model(g.LayerNormalization(summed, gain)), tmp_path)
    up, bias, down, gain = (one.astype("float64") for one in (up, bias, down, gain))

    @settings(max_examples=10)
    @given(st.integers(0, 3), st.integers(0, 70))
    def agrees(batch, tokens):
        x = normal((batch, tokens, narrow), dtype)
        inner = x.astype("float64") @ up + bias
        y = x + inner * (1 + np.vectorize(math.erf, otypes="d")(inner / 2**0.5)) / 2 @ down
        y = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5) * gain
        results = runner.run(None, {"x": guarded(x, "end") if x.size else x})
        assert_close(results, [y.astype(dtype)], TOLERANCES[dtype.name])

    agrees()


def test_products_of_two_inputs_with_any_sizes(tmp_path, set_threads):
    g = Graph()
    product = g.MatMul(g.input("a", ["B", 1, "M", "K"]), g.input("b", ["H", "K", "N"]))
    runner, _ = prepared("relax", g.model(g.Relu(product)), tmp_path)

    @given(*[st.integers(1, 3)] * 2, *[st.sampled_from([0, 1, 2, 9, 47, 97, 400])] * 3)
    def agrees(batch, heads, rows, terms, columns):
        feeds = {"a": normal((batch, 1, rows, terms)), "b": normal((heads, terms, columns))}
        exact = np.maximum(feeds["a"].astype("float64") @ feeds["b"], 0).astype("float32")
        set_threads(3)
        results = runner.run(None, feeds)
        assert_close(results, [exact])
        set_threads(1)
        assert_close(runner.run(None, feeds), results, 0)

    agrees()


STEPS = {
    "turn": lambda g, x: g.Transpose(x, perm=[2, 0, 1]),
    "swap": lambda g, x: g.Transpose(x, perm=[0, 2, 1]),
    "center": lambda g, x: g.Sub(x, g.ReduceMean(x, [-1])),
    "peak": lambda g, x: g.Add(g.ReduceMax(x, [1]), x),
    "total": lambda g, x: g.ReduceSum(x, [2]),
    "softmax": lambda g, x: g.Softmax(x, axis=0),
    "gate": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "double": lambda g, x: g.Concat(x, g.Neg(x), axis=2),
    "tail": lambda g, x: g.Slice(x, [-3], [2**62], [1]),
    "every other": lambda g, x: g.Slice(x, [0], [100], [2], [2]),
    "reverse": lambda g, x: g.Slice(x, [-1], [-(2**62)], [2], [-1]),
    "merge": lambda g, x: g.Reshape(x, [0, 1, -1]),
    "pick": lambda g, x: g.Gather(x, [0, -1, 0], axis=1),
    "gram": lambda g, x: g.Tanh(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))),
    "overwrite": lambda g, x: g.ScatterND(x, [[-1]], g.Neg(g.Slice(x, [0], [1], [0]))),
    "running sum": lambda g, x: g.CumSum(x, np.array(1)),
}


@settings(max_examples=16)
@example(["tail", "overwrite", "running sum"])
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=3, max_size=6))
def test_any_chain_of_steps_fuses_to_the_same_values(tmp_path_factory, names):
    g = Graph()
    values = [g.input("x", ["B", "L", 37])]
    for name in names:
        values.append(STEPS[name](g, values[-1]))
    model = g.model(values[-1], values[2])
    runner, _ = prepared("relax", model, tmp_path_factory.mktemp("chain"))
    for shape in ((1, 1, 37), (3, 41, 37)):
        feeds = {"x": normal(shape) / 4}
        for got, wanted in zip(runner.run(None, feeds), stock(model).run(None, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)


def layer():
    g = Graph(23)
    x = g.MatMul(g.input("x", ["B", "L", 40]), normal((40, 2 * D)) / 6)
    lengths = g.Cast(g.input("extra", ["B"], "int64"), to=onnx.TensorProto.FLOAT)
    return g.model(g.Attention(x, x, x, q_num_heads=2, kv_num_heads=2, is_causal=1), lengths)


FEEDS = {"x": normal((2, 9, 40)), "extra": np.array([3, 4])}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("compiled") / "layer.so"
    tvm_attn.onnx.compile(layer(), path)
    return path


@pytest.mark.parametrize("route", ROUTES)
def test_external_weights(route, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_close(
        prepared(route, path, tmp_path)[0].run(None, FEEDS), stock(layer()).run(None, FEEDS)
    )
    (tmp_path / "links").mkdir()
    for name in ("model.onnx", "weights"):
        (tmp_path / "links" / name).symlink_to(tmp_path / name)
    linked, _ = prepared(route, tmp_path / "links/model.onnx", tmp_path)
    assert_close(linked.run(None, FEEDS), stock(layer()).run(None, FEEDS))
    (tmp_path / "links/model.onnx").unlink()
    (tmp_path / "links/model.onnx").write_bytes(path.read_bytes())
    with pytest.raises(ValueError, match="outside the model's folder"):
        prepared(route, tmp_path / "links/model.onnx", tmp_path)
    (tmp_path / "weights").write_bytes((tmp_path / "weights").read_bytes()[:100])
    with pytest.raises(ValueError, match="cannot read the weight 't1'"):
        prepared(route, path, tmp_path)
    with pytest.raises(ValueError, match="pass the model's path"):
        prepared(route, onnx.load(path, load_external_data=False), tmp_path)


def test_the_command_and_a_process_that_only_loads(tmp_path, capsys):
    onnx.save(layer(), tmp_path / "model.onnx")
    assert (
        main(["compile", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "a.so"), "--json"]) == 0
    )
    assert len(json.loads(capsys.readouterr().out)["fused"]) == 1
    assert main(["compile", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "a.so")]) == 0
    assert "1 attention layers fused, 0 left" in capsys.readouterr().out
    assert main(["compile", str(tmp_path / "none.onnx"), "-o", str(tmp_path / "b.so")]) == 1
    assert "none.onnx" in capsys.readouterr().err
    np.savez(tmp_path / "feeds.npz", **FEEDS)
    code = f"""
        import os, sys, numpy as np, tvm_attn.onnx
        del os.memfd_create  # as in conda-forge's Python
        os.chdir("{tmp_path}")
        model, feeds = tvm_attn.onnx.load("a.so"), dict(np.load("feeds.npz"))
        big = {{name: np.repeat(x, 200, 0) for name, x in feeds.items()}}
        model.run(None, big)
        if not os.fork():
            np.save("out.npy", model.run(None, big)[0][::200])
            os._exit(0)
        os.wait()
        assert not {{"tvm", "onnx", "torch"}} & set(sys.modules)
    """
    run_python(code, CC="no-compiler", TVM_ATTN_CACHE=tmp_path / "empty")
    assert_close([np.load(tmp_path / "out.npy")], stock(layer()).run(None, FEEDS)[:1])


def test_run_is_as_in_onnx_runtime(compiled):
    model, peer = tvm_attn.onnx.load(compiled), stock(layer())
    names = [x.name for x in model.get_outputs()][::-1]
    assert model.get_inputs() == [(x.name, x.type, x.shape) for x in peer.get_inputs()]
    odd = {"x": np.asfortranarray(FEEDS["x"]), "extra": [3, 4]}
    assert_close(model.run(names, odd), peer.run(names, FEEDS))
    many = [FEEDS | {"x": normal((2, 20 * n + 1, 40))} for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for feeds, results in zip(many, pool.map(lambda x: model.run(None, x), many), strict=True):
            assert_close(results, peer.run(None, feeds))


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"x": FEEDS["x"]}, r"\['extra'\] are missing"),
        (None, FEEDS | {"y": 1}, r"\['y'\] are no inputs"),
        (None, FEEDS | {"x": FEEDS["x"].astype("float64")}, "x: got float64, expected float32"),
        (None, FEEDS | {"x": FEEDS["x"][..., :9]}, r"x: got shape \[2, 9, 9\]"),
        (None, FEEDS | {"extra": np.arange(3)}, "extra: got 3 for 'B', but x has 2"),
        (["y"], FEEDS, "output_names: got"),
    ],
)
def test_bad_feeds(compiled, names, feeds, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tvm_attn.onnx.load(compiled).run(names, feeds)


def test_values_that_would_crash_a_kernel_name_their_node(tmp_path):
    g = Graph()
    x, y = g.input("x", ["N"], "int64"), g.input("y", ["M"], "int64")
    outputs = g.Gather(np.arange(5), x, name="pick"), g.Div(x, y, name="share")
    runner, _ = prepared("relax", g.model(*outputs, g.Reshape(x, [2, -1], name="fold")), tmp_path)
    for x, y, message in [
        ([1, 5], [1, 1], "'pick'.*outside an axis of size 5"),
        ([1, 2], [1, 0], "'share'.*divided by 0"),
        ([1, 2], [1, 2, 3], r"'share'.*\[3\] does not broadcast to \[2\]"),
        ([1, 2, 3], [1], r"'fold'.*cannot reshape \[3\] to \[2, 1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            runner.run(None, {"x": x, "y": y})
    results = runner.run(None, {"x": [-5, 4], "y": [-3]})
    assert [one.tolist() for one in results] == [[0, 4], [1, -1], [[-5], [4]]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda g, x: g.NonZero(x, name="n"),
            r"node 'n' \(NonZero\): this operator is not supported",
        ),
        (lambda g, x: g.Relu(x, name="n", domain="other"), r"node 'n' \(other.Relu\)"),
        (lambda g, x: g.Relu(x, name="n", slope=2), r"node 'n'.*slope"),
        (lambda g, x: g.Gelu(x, name="n", domain="com.microsoft", fast=1), "node 'n'.*fast"),
        (lambda g, x: g.Add(x, "nothing", name="n"), "node 'n'.*gives 'nothing'"),
        (lambda g, x: g.Add(x, np.ones(7, "float32"), name="n"), "node 'n'"),
        (lambda g, x: g.Attention(x, x, x, name="n"), "node 'n'.*q_num_heads is missing"),
        (lambda g, x: g.Attention(x, x, x, name="n", q_num_heads=5, kv_num_heads=5), "5 heads"),
        (lambda g, x: g.Attention(x, x, x, name="n", q_num_heads=1, kv_num_heads=1), "1 to 1024"),
    ],
)
def test_what_is_unsupported_names_its_node(build, message, tmp_path):
    g = Graph(23)
    model = g.model(build(g, g.input("x", ["B", "L", 2048])))
    with pytest.raises(ValueError, match=message):
        tvm_attn.onnx.compile(model, tmp_path / "model.so")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("route", ROUTES)
def test_a_file_that_is_no_whole_onnx_model(route, tmp_path):
    whole = layer().SerializeToString()
    for content in (b"", b"hello", b"version https://git-lfs", whole[:2], whole[:999], whole[:-6]):
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.onnx is not an ONNX model"):
            prepared(route, tmp_path / "model.onnx", tmp_path)


def test_a_file_that_is_no_whole_compiled_model(compiled, tmp_path):
    whole, middle = compiled.read_bytes(), compiled.stat().st_size // 2
    for content, message in [
        (b"", "no library"),
        (layer().SerializeToString(), "no library"),
        (whole[:middle], "cut off"),
        (whole[:-1], "cut off"),
        (whole[:middle] + whole[middle + 1 :], "damaged"),
        (whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], "damaged"),
        (whole[:-24] + struct.pack("<Q", 9) + whole[-16:], "format 9"),
    ]:
        (tmp_path / "model.so").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            tvm_attn.onnx.load(tmp_path / "model.so")


@pytest.mark.skipif(not on_x86(), reason="tiers are x86's")
def test_a_model_for_a_better_cpu(tmp_path, monkeypatch):
    g = Graph()
    tvm_attn.onnx.compile(g.model(g.Relu(g.input("x", [3]))), tmp_path / "a.so", target="avx512")
    monkeypatch.setattr("tvm_attn.runtime.cpu._has", ["generic", "avx2"].__contains__)
    with pytest.raises(ValueError, match=r"it is for x86_64, avx512, and this CPU is x86_64, avx2"):
        tvm_attn.onnx.load(tmp_path / "a.so")


@pytest.mark.skipif(not on_x86(), reason="the file holds x86 code")
def test_a_file_of_format_1_still_runs():
    """It is `layer()`, for the generic tier. It must never be made again."""
    model = tvm_attn.onnx.load(Path(__file__).with_name("format_1") / "layer.model")
    assert_close(model.run(None, FEEDS), stock(layer()).run(None, FEEDS))


def test_a_session_takes_options_twice_and_uses_their_threads():
    import onnxruntime

    options, feeds = onnxruntime.SessionOptions(), FEEDS | {"x": normal((2, 300, 40))}
    options.intra_op_num_threads = 3
    for _ in range(2):
        session = tvm_attn.onnx.session(layer(), options)
        assert isinstance(session, onnxruntime.InferenceSession) and len(session.report.fused) == 1
        assert_close(session.run(None, feeds), stock(layer()).run(None, feeds))


def test_a_rewritten_model_points_to_its_original(tmp_path):
    g = Graph()
    x = g.input("x", [1, 2, "L", 32])
    model = g.model(g.Attention(x, x, x, domain="tvm_attn.0123456789ab"))
    with pytest.raises(ValueError, match="`tvm-attn rewrite`; compile the original model"):
        tvm_attn.onnx.compile(model, tmp_path / "model.so")
