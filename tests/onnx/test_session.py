"""What a session leaves in its options, and the graph that it saves."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tvm_attn.onnx
from tests.onnx.support import Graph, assert_close, stock
from tests.support import D, normal, run_python

pytestmark = pytest.mark.xdist_group("onnx")
FOLDER = "session.model_external_initializers_file_folder_path"
FEEDS = {"x": normal((1, 2, 8, D))}


def layer(gain=1.0, **attributes):
    g = Graph(23)
    x = g.input("x", [1, 2, "L", D])
    weights = gain * np.eye(D, 5 * D, dtype="float32")
    return g.model(g.MatMul(g.Attention(x, x, x, **attributes), weights))


def saved(model, folder):
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx"


def test_options_that_are_used_again_give_each_model_its_own_weights(tmp_path, capfd):
    paths = [saved(layer(gain), tmp_path / str(gain)) for gain in (1, 2)]
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("L", 8)
    first = tvm_attn.onnx.session(paths[0], options)
    assert first.get_inputs()[0].shape == [1, 2, 8, D]
    with pytest.raises(RuntimeError):
        options.get_session_config_entry(FOLDER)
    for start in (onnxruntime.InferenceSession, tvm_attn.onnx.session):
        for again in (options, first.get_session_options()):
            assert_close(start(paths[1], again).run(None, FEEDS), stock(layer(2)).run(None, FEEDS))
    first.set_providers(["CPUExecutionProvider"])  # which makes the session anew
    assert_close(first.run(None, FEEDS), stock(layer(1)).run(None, FEEDS))
    assert "onnxruntime" not in capfd.readouterr().err


def test_the_folder_that_the_caller_names_is_the_one_that_counts(tmp_path):
    paths = [saved(layer(gain), tmp_path / str(gain)) for gain in (1, 2)]
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(FOLDER, str(paths[1].parent))
    for model in (paths[0], paths[0].read_bytes()):
        results = tvm_attn.onnx.session(model, options).run(None, FEEDS)
        assert_close(results, stock(layer(2)).run(None, FEEDS))
    assert options.get_session_config_entry(FOLDER) == str(paths[1].parent)


def test_a_profile_is_one_file(tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    name = tvm_attn.onnx.session(saved(layer(), tmp_path / "model"), options).end_profiling()
    assert options.enable_profiling and [*map(str, tmp_path.glob("profile*"))] == [name]


def rewritten(model, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    assert tvm_attn.onnx.session(model, options).report.fused
    return onnx.load(path)


def test_a_saved_graph_runs_its_own_attention_in_another_process(tmp_path):
    model = layer(is_causal=1, scale=0.7)
    rewritten(model, tmp_path / "saved.onnx")
    onnx.save(layer(), tmp_path / "other.onnx")
    np.save(tmp_path / "x.npy", FEEDS["x"])
    code = f"""
        import os, numpy as np, onnxruntime, tvm_attn.onnx
        del os.memfd_create  # as in conda-forge's Python
        os.chdir({str(tmp_path)!r})
        options, feeds = onnxruntime.SessionOptions(), {{"x": np.load("x.npy")}}
        tvm_attn.onnx.session("other.onnx", options)
        starts = onnxruntime.InferenceSession, tvm_attn.onnx.session
        np.save("out.npy", [start("saved.onnx", options).run(None, feeds)[0] for start in starts])
    """
    run_python(code)
    assert_close(np.load(tmp_path / "out.npy"), stock(model).run(None, FEEDS) * 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"softcap": None, "site": 0}, "make the session from the original model"),
        ({"left": None}, "left"),
        ({"q_axes": [0, 1, 2, 9]}, "q_axes needs 4 of -1 to 7"),
        ({"k_axes": [1, 1, 2, 3]}, "contradict"),
        ({"columns": [1, D, 0, 0, 0, 0]}, "lacks the columns"),
        ({"result_rank": 2}, "contradict"),
        ({"lengths_input": 3}, "wrong number of inputs"),
        ({"scale": onnx.numpy_helper.from_array(np.float32(1))}, "scale is not one double"),
        ({"element_type": onnx.TensorProto.DOUBLE}, "input 0 is not what the attributes say"),
        ({"head_dim": 10**6}, "no kernel has the spec"),
    ],
)
def test_a_saved_node_that_was_changed_is_refused(changes, message, tmp_path):
    model = rewritten(layer(), tmp_path / "saved.onnx")
    (node,) = (x for x in model.graph.node if x.domain.startswith("tvm_attn"))
    values = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute} | changes
    node.ClearField("attribute")
    node.attribute.extend(
        onnx.helper.make_attribute(*x) for x in values.items() if x[1] is not None
    )
    with pytest.raises(Exception, match=message):
        tvm_attn.onnx.session(model).run(None, FEEDS)


def test_a_warm_start_needs_neither_onnx_nor_tvm_and_the_cache_holds_no_weights(tmp_path):
    onnx.save(layer(1.5), tmp_path / "inner.onnx")
    paths = [str(tmp_path / "inner.onnx"), str(saved(layer(1.5), tmp_path / "outer"))]
    for path in paths:
        assert len(tvm_attn.onnx.session(path)._plan.graph) < 2000
    code = f"""
        import sys, tvm_attn.onnx
        assert all(tvm_attn.onnx.session(x).report.fused for x in {paths})
        assert not sys.modules.keys() & {{"onnx", "tvm", "torch"}}
    """
    run_python(code, CC="none")


def test_a_model_that_is_saved_again_changes_only_later_sessions(tmp_path):
    path = tmp_path / "model.onnx"
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # which would copy them
    sessions = []
    for gain in (1, 2):
        onnx.save(layer(gain), path)
        sessions.append(tvm_attn.onnx.session(path, options))
    sessions[1].set_providers(["CPUExecutionProvider"])
    for gain, session in enumerate(sessions, 1):
        assert_close(session.run(None, FEEDS), stock(layer(gain)).run(None, FEEDS))
    with pytest.raises(ValueError, match="the model's file has changed"):
        sessions[0].set_providers(["CPUExecutionProvider"])


def test_an_external_scale_that_changes_is_read_again(tmp_path):
    for scale in (0.5, 0.125):
        g = Graph()
        x = g.input("x", [1, 2, "L", D])
        scores = g.Mul(g.MatMul(x, g.Transpose(x, perm=[0, 1, 3, 2])), scale)
        model = g.model(g.MatMul(g.Softmax(scores), x))
        expected = stock(model).run(None, FEEDS)
        (tmp_path / "weights").unlink(missing_ok=True)
        where = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(model, tmp_path / "model.onnx", **where)
        session = tvm_attn.onnx.session(tmp_path / "model.onnx")
        assert session.report.fused
        assert_close(session.run(None, FEEDS), expected)


def test_a_model_with_both_inner_and_external_weights(tmp_path):
    model = layer(2)
    model.graph.node.append(onnx.helper.make_node("MatMul", ["x", "outer"], ["y"]))
    model.graph.output.append(onnx.ValueInfoProto(name="y"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal((D, 900)), "outer"))
    expected = stock(model).run(None, FEEDS)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=50000)
    assert_close(tvm_attn.onnx.session(tmp_path / "model.onnx").run(None, FEEDS), expected)
