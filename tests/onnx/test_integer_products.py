"""`MatMulInteger` and its dynamic quantization, on the integer micro-kernels."""

import itertools

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_attn.onnx
from tests.onnx.support import Graph, assert_close, prepared, stock
from tests.support import guarded, normal
from tvm_attn.bench.onnx_models import ENCODER
from tvm_attn.runtime.cpu import supported_tiers
from tvm_attn.spec import on_x86

pytestmark = pytest.mark.xdist_group("onnx")
BYTES = ("uint8", "int8")


def levels(shape, dtype, seed=0):
    """Many are at the ends of the range, where an instruction might saturate."""
    limits = np.iinfo(dtype)
    drawn = np.random.default_rng(seed).integers(limits.min - 200, limits.max + 200, shape)
    return np.asarray(drawn.clip(limits.min, limits.max), dtype)


def exact(x, w, x_zero=0, w_zero=0):
    return ((x.astype("int64") - x_zero) @ (w.astype("int64") - w_zero)).astype("int32")


@pytest.mark.dtypes("float32", integer=True)
def test_constant_weights_on_every_tier(dtype, tmp_path):
    """The widths pass one pass of terms and one task of columns, and fill no vector."""
    terms, columns = 403, 389
    w, w_zero = levels((terms, columns), "int8"), levels((columns,), "int8", 1)
    g = Graph()
    x, x_zero = g.input("x", ["B", "L", terms], "uint8"), g.input("zero", [], "uint8")
    runner, _ = prepared("relax", g.model(g.MatMulInteger(x, w, x_zero, w_zero)), tmp_path)

    @settings(max_examples=10)
    @given(st.integers(1, 3), st.integers(0, 70), st.integers(0, 255))
    def agrees(batch, tokens, zero):
        x = levels((batch, tokens, terms), "uint8", tokens)
        feeds = {"x": guarded(x, "end") if x.size else x, "zero": np.array(zero, "uint8")}
        assert_close(runner.run(None, feeds), [exact(x, w, zero, w_zero)], 0)

    agrees()


@pytest.mark.parametrize(("left", "right"), [*itertools.product(BYTES, BYTES)])
def test_two_inputs_with_any_sizes(left, right, request, tmp_path):
    if (left, right) != ("int8", "int8") and not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    g = Graph()
    x_zero, w_zero = np.array(3, left), np.array(100, right)
    x, w = g.input("x", ["B", "M", "K"], left), g.input("w", ["B", "K", "N"], right)
    runner, _ = prepared("relax", g.model(g.MatMulInteger(x, w, x_zero, w_zero)), tmp_path)

    @settings(max_examples=20)
    @given(*[st.sampled_from([0, 1, 2, 9, 47, 400])] * 3)
    def agrees(rows, terms, columns):
        x, w = levels((2, rows, terms), left), levels((2, terms, columns), right, 1)
        assert_close(runner.run(None, {"x": x, "w": w}), [exact(x, w, x_zero, w_zero)], 0)

    agrees()


def test_a_dynamically_quantized_layer(tmp_path):
    g = Graph()
    x, scale, zero = g.DynamicQuantizeLinear(g.input("x", ["B", "L", 40]), outputs=3)
    sums = g.MatMulInteger(x, levels((40, 50), "uint8"), zero, np.array(120, "uint8"))
    model = g.model(g.Mul(g.Cast(sums, to=onnx.TensorProto.FLOAT), g.Mul(scale, normal((50,)))))
    runner, _ = prepared("relax", model, tmp_path)
    for x in (normal((2, 33, 40)), np.abs(normal((1, 1, 40))), np.zeros((1, 2, 40), "float32")):
        assert_close(runner.run(None, {"x": x}), stock(model).run(None, {"x": x}), 1e-6)


@pytest.mark.hub
def test_quantized_minilm_is_as_near_to_float32_as_in_onnx_runtime(request, tmp_path):
    """A last bit can change a level, so two runtimes differ by about the quantization's error."""
    if not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    path = hf_hub_download(ENCODER[0], "onnx/model_quantized.onnx")
    runner, report = prepared("relax", path, tmp_path)
    assert (len(report.fused), report.left) == (6, [])
    ids = np.random.default_rng(0).integers(1000, 20000, (3, 90))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    (real,) = stock(hf_hub_download(*ENCODER), optimized=True).run(None, feeds)
    ours, theirs = (np.linalg.norm(x.run(None, feeds)[0] - real) for x in (runner, stock(path)))
    assert ours < 1.1 * theirs


def test_four_bit_weights_point_to_rewrite(tmp_path):
    g = Graph(21)
    x = g.input("x", ["L", 32])
    blocks = {"domain": "com.microsoft", "K": 32, "N": 8, "bits": 4, "block_size": 32}
    packed = g.MatMulNBits(x, levels((8, 1, 16), "uint8"), normal((8,)), **blocks)
    narrow = np.zeros((32, 8), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
    model = g.model(packed, g.MatMul(x, g.DequantizeLinear(narrow, 0.5)))
    with pytest.raises(ValueError) as raised:
        tvm_attn.onnx.compile(model, tmp_path / "model.so")
    lines = str(raised.value).splitlines()
    assert len(lines) == 2 and all("4 bits" in x and "`tvm-attn rewrite`" in x for x in lines)


@pytest.mark.skipif(not on_x86(), reason="tiers are x86's")
def test_the_tiers_of_one_file_share_the_weights(request, tmp_path, monkeypatch):
    if not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    g, x, w = Graph(), levels((29, 403), "uint8"), levels((403, 101), "int8")
    model = g.model(g.MatMulInteger(g.input("x", ["L", 403], "uint8"), w))
    tvm_attn.onnx.compile(model, tmp_path / "model.so", target="x86")
    for tier in supported_tiers():
        monkeypatch.setenv("TVM_ATTN_TARGET", tier)
        assert_close(
            tvm_attn.onnx.load(tmp_path / "model.so").run(None, {"x": x}), [exact(x, w)], 0
        )
