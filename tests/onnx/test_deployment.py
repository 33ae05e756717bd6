"""What a deployment needs of `compile`: all obstacles, all tiers, and little memory."""

import numpy as np
import onnx
import pytest

import tvm_attn.onnx
from tests.onnx.support import Graph, assert_close, stock
from tests.support import normal, run_python
from tvm_attn.spec import on_x86

pytestmark = pytest.mark.xdist_group("onnx")
MEMORY = """
    def megabytes(name):
        lines = open("/proc/self/status").read().splitlines()
        return next(int(x.split()[1]) for x in lines if x.startswith(name)) / 1024
"""


def test_every_obstacle_is_listed_at_once(tmp_path):
    g = Graph()
    x = g.input("x", ["B", 3, 8, 8])
    for n in range(3):
        x = g.LRN(x, size=3, name=f"norm{n}")
    x = g.Pad(x, [0] * 8, mode="reflect", name="pad")
    x = g.Relu(g.Mystery(x, name="own", domain="other"))
    outputs = g.NonZero(x, name="list"), g.Identity(g.input("text", [1], "O"))
    with pytest.raises(ValueError) as raised:
        tvm_attn.onnx.compile(g.model(*outputs), tmp_path / "model.so")
    assert str(raised.value).splitlines() == [
        "the input 'text': the type STRING is not supported",
        "node 'norm0' (LRN) and 2 more like it: this operator is not supported",
        "node 'pad' (Pad): the attribute mode='reflect' is not supported, only 'constant'",
        "node 'own' (other.Mystery): this operator is not supported",
        "node 'list' (NonZero): this operator is not supported",
    ]


@pytest.mark.parametrize("keep_cache", [False, True])
def test_the_back_ends_obstacles_come_with_the_front_ends(keep_cache, tmp_path):
    g = Graph(23)
    x = g.input("x", ["B", 1, "L", 2048])
    x = g.LRN(g.Attention(x, x, x, name="wide"), size=3, name="norm")
    x = g.Add(g.Attention(x, x, x), g.ConstantOfShape(g.Shape(x)))
    with pytest.raises(ValueError) as raised:
        tvm_attn.onnx.compile(g.model(x), tmp_path / "model.so", keep_cache=keep_cache)
    front, back = str(raised.value).splitlines()
    assert front == "node 'norm' (LRN): this operator is not supported"
    assert back.startswith("node 'wide' (Attention) and 1 more like it: ") and "2048" in back
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not on_x86(), reason="tiers are x86's")
def test_one_file_for_every_tier_holds_the_weights_once(tmp_path, monkeypatch):
    g = Graph()
    weights = normal((500, 1000))
    model = g.model(g.MatMul(g.input("x", ["L", 500]), weights))
    tvm_attn.onnx.compile(model, tmp_path / "model.so", target="x86")
    assert (tmp_path / "model.so").stat().st_size < 1.2 * weights.nbytes
    feeds = {"x": normal((31, 500))}
    best = tvm_attn.onnx.load(tmp_path / "model.so").run(None, feeds)
    assert_close(best, stock(model).run(None, feeds))
    monkeypatch.setenv("TVM_ATTN_TARGET", "generic")
    monkeypatch.setattr("tvm_attn.runtime.cpu._has", ["generic"].__contains__)
    generic = tvm_attn.onnx.load(tmp_path / "model.so").run(None, feeds)
    assert_close(generic, best)
    monkeypatch.undo()
    # Only the generic tier rounds between a product and its sum.
    assert np.array_equal(generic, best) != tvm_attn.runtime.cpu.runs("avx2")


def test_a_large_run_gives_its_memory_back(tmp_path):
    g = Graph()
    x = g.Neg(g.input("x", ["N"]))
    square = g.Concat(*[g.Add(g.Unsqueeze(x, [1]), x)] * 2, axis=0)
    model = g.model(g.Gather(square, g.input("row", [1], "int64")))
    tvm_attn.onnx.compile(model, tmp_path / "model.so")
    code = f"""{MEMORY}
    import contextlib, numpy as np, tvm_attn.onnx
    model = tvm_attn.onnx.load({str(tmp_path / "model.so")!r})
    before = megabytes("VmRSS")
    for row in (0, 99999):
        with contextlib.suppress(ValueError):
            model.run(None, {{"x": np.ones(5000, "float32"), "row": [row]}})
        assert megabytes("VmHWM") > before + 150 and megabytes("VmRSS") < before + 70
    """
    run_python(code)


@pytest.mark.parametrize("is_external", [False, True])
def test_compiling_holds_the_weights_once(is_external, request, tmp_path):
    if is_external and not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    for name, layers in (("small", 1), ("large", 40)):
        g = Graph()
        x = g.input("x", ["L", 1000])
        for n in range(layers):
            x = g.Gemm(x, np.full((1000, 1000), n, "float32"), transB=n % 2)
        onnx.save(g.model(x), tmp_path / name, save_as_external_data=is_external)
    code = f"""{MEMORY}
    import os, tvm_attn.onnx
    os.chdir({str(tmp_path)!r})
    tvm_attn.onnx.compile("small", "small.so")
    before = megabytes("VmHWM")
    tvm_attn.onnx.compile("large", "large.so")
    assert megabytes("VmHWM") - before < 1.2 * os.path.getsize("large.so") / 2**20
    """
    run_python(code)


@pytest.mark.parametrize("kind", ["raw", "listed", "constant", "external"])
def test_a_large_weight_however_it_is_stored(kind, tmp_path):
    g, weights = Graph(), normal((70, 70))
    listed = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, weights.shape, weights.flat)
    if kind == "listed":
        g.weights.append(listed)
    stored = {"listed": "w", "constant": g.Constant(value=listed)}.get(kind, weights)
    model = g.model(g.Add(g.input("x", [1]), stored))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=kind == "external", location="weights")
    tvm_attn.onnx.compile(path, tmp_path / "model.so")
    results = tvm_attn.onnx.load(tmp_path / "model.so").run(None, {"x": [1.0]})
    assert_close(results, [weights + 1], 0)
    if kind == "external":
        (tmp_path / "weights").write_bytes(bytes(70 * 69 * 4))
        with pytest.raises(ValueError, match="cannot read the weight"):
            tvm_attn.onnx.compile(path, tmp_path / "model.so")
