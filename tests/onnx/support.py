"""Small ONNX models, and the two routes that run them."""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tvm_attn.onnx
from tvm_attn.onnx.frontend.files import needed_nodes

ROUTES = ("relax", "session")


class Graph:
    """`g.Add(x, 1.0)` adds a node and gives its output's name. Arrays and numbers are weights."""

    def __init__(self, opset=18):
        self.opset, self.nodes, self.inputs, self.weights = opset, [], [], []
        self._names = (f"t{n}" for n in itertools.count())

    def input(self, name, shape, dtype="float32"):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, domain="", name=None, **attributes):
            names = [next(self._names) for _ in range(outputs)]
            inputs = [self._named(x) for x in inputs]
            self.nodes.append(
                helper.make_node(kind, inputs, names, name, domain=domain, **attributes)
            )
            return names[0] if outputs == 1 else names

        return add

    def _named(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(value, "float32" if type(value) is float else None)
        self.weights.append(numpy_helper.from_array(array, next(self._names)))
        return self.weights[-1].name

    def model(self, *outputs):
        infos = [onnx.ValueInfoProto(name=x) for x in outputs]
        nodes = needed_nodes(self.nodes, infos)
        graph = helper.make_graph(nodes, "test", self.inputs, infos, self.weights)
        domains = {x.domain: 1 for x in self.nodes} | {"": self.opset}
        opsets = [helper.make_opsetid(*pair) for pair in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def stock(model, optimized=False):
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def prepared(route, model, folder):
    """What has `run`, and its report."""
    if route == "session":
        session = tvm_attn.onnx.session(model)
        kinds = [x.op_type for x in onnx.ModelProto.FromString(session._model_bytes).graph.node]
        if session.report.fused and not session.report.left:
            assert kinds.count("Attention") + kinds.count("CachedAttention") == len(
                session.report.fused
            )
            assert "Softmax" not in kinds or "ReduceMax" in kinds  # but for weights as an output
        return session, session.report
    report = tvm_attn.onnx.compile(model, folder / "model.so")
    return tvm_attn.onnx.load(folder / "model.so"), report


def assert_close(results, expected, tolerance=1e-5):
    """Relative to each output's largest finite value."""
    for got, wanted in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        got, wanted = got.astype("float64"), wanted.astype("float64")
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)
