"""What both routes tell of a model: the report, and the calls for TVM_ATTN_RECORD."""

import pytest

import tvm_attn.onnx
from tests.onnx.support import ROUTES, Graph, prepared
from tests.support import D, normal
from tvm_attn.runtime import recording

pytestmark = pytest.mark.xdist_group("onnx")


def layer():
    g = Graph(23)
    q, kv = g.input("q", [1, 4, "L", D]), g.input("kv", [1, 2, "L", D])
    return g.model(g.Attention(q, kv, kv, is_causal=1))


def feeds(tokens):
    return {"q": normal((1, 4, tokens, D)), "kv": normal((1, 2, tokens, D))}


def test_the_report_is_the_same_on_both_routes(tmp_path):
    model, returned = prepared("relax", layer(), tmp_path)
    assert isinstance(model.report, tvm_attn.onnx.Report)
    assert model.report == returned == tvm_attn.onnx.session(layer()).report
    assert "causal" in model.report.fused[0].detail


@pytest.mark.parametrize("route", ROUTES)
def test_calls_are_recorded(route, tmp_path, monkeypatch, capfd):
    runner, _ = prepared(route, layer(), tmp_path)
    monkeypatch.setenv("TVM_ATTN_RECORD", str(tmp_path / "run.jsonl"))
    for tokens in (5, 6, 40):  # The first two are alike.
        runner.run(None, feeds(tokens))
    ((spec, shapes),) = recording.read(tmp_path / "run.jsonl").items()
    assert (spec.op, spec.dtype, spec.head_dim, spec.mask) == ("attention", "float32", D, None)
    assert shapes == [(1, 4, 2, 5, 5, True), (1, 4, 2, 40, 40, True)]
    monkeypatch.setenv("TVM_ATTN_RECORD", str(tmp_path / "missing/run.jsonl"))
    for _ in range(2):
        runner.run(None, feeds(5))
    assert capfd.readouterr().err.count("misses calls: No such file") == 1
