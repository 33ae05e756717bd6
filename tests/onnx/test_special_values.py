"""Every operator that computes, on NaN, infinities, and numbers near the ends of their range."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from tests.onnx.support import Graph, prepared, stock
from tests.support import normal

pytestmark = pytest.mark.xdist_group("onnx nodes")
MAGNITUDES = [0, 1e-30, 1e-6, 0.3, 0.5, 1, 2.5, 3, 20, 50, 89, 200, 1e4, 1e20, 3e38, np.inf]
VALUES = np.array([np.nan, *MAGNITUDES, *(-x for x in MAGNITUDES)])
MICROSOFT = {"domain": "com.microsoft"}
UNARY = """
    Abs Neg Reciprocal Sqrt Exp Log Sin Cos Tan Erf Floor Ceil Round Sign IsNaN IsInf Acos Acosh
    Asin Asinh Atan Atanh Cosh Sinh Tanh Relu Gelu Sigmoid Swish Elu Selu LeakyRelu ThresholdedRelu
    HardSigmoid HardSwish Mish Softplus Softsign
"""
BINARY = "Add Sub Mul Div Pow Sum Max Min PRelu Equal Less LessOrEqual Greater GreaterOrEqual"
REDUCTIONS = "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL2"
# ONNX Runtime and ONNX's evaluator lose or invent a NaN in these.
BY_TORCH = {
    "PRelu": lambda x: torch.where(x < 0, x * x.T, x),
    "LogSoftmax": lambda x: x.log_softmax(-1),
    "MaxPool": lambda x: torch.max_pool2d(x.view(-1, 2, 3, 6), 2, 1, 1),
    "AveragePool": lambda x: torch.nn.functional.avg_pool2d(
        x.view(-1, 2, 3, 6), 2, 1, 1, False, False
    ),
    "last ArgMax": lambda x: x.shape[1] - 1 - x.flip(1).argmax(1, keepdim=True),
}


def elementwise(g, dtype):
    x, y = (g.input(name, ["N", len(VALUES)], dtype) for name in "xy")
    low, high = np.array(-1, dtype), np.array(2, dtype)
    outputs = {kind: getattr(g, kind)(x) for kind in UNARY.split()}
    outputs |= {kind: getattr(g, kind)(x, y) for kind in BINARY.split()}
    outputs |= {f"Pow {n}": g.Pow(x, np.array(n, dtype)) for n in (2, 3, 0.5, -1, 0)}
    outputs |= {
        "Mod": g.Mod(x, y, fmod=1),
        "Clip": g.Clip(x, low, high),
        "Clip above": g.Clip(x, None, high),
        "Clip at NaN": g.Clip(x, np.array(np.nan, dtype), high),
        "Where": g.Where(g.Less(x, y), x, y),
        "times 0": g.Mul(x, np.array(0, dtype)),
        "less itself": g.Sub(x, x),
        "equals itself": g.Equal(x, x),
        "over itself": g.Div(x, x),
        "at least itself": g.GreaterOrEqual(x, x),
        "not less": g.Not(g.Less(x, y)),
        "not equal": g.Not(g.Equal(x, y)),
        "below infinity": g.Less(x, np.array(np.inf, dtype)),
        "IsInf positive": g.IsInf(x, detect_negative=0),
        "tanh Gelu": g.Gelu(x, approximate="tanh"),
        "steep LeakyRelu": g.LeakyRelu(x, alpha=2.0),
        "flat LeakyRelu": g.LeakyRelu(x, alpha=0.0),
        "to bool": g.Cast(x, to=onnx.TensorProto.BOOL),
        "to half": g.Cast(x, to=onnx.TensorProto.FLOAT16),
    }
    if dtype == "float32":
        outputs |= {kind: getattr(g, kind)(x, **MICROSOFT) for kind in ("FastGelu", "QuickGelu")}
        outputs["QuantizeLinear"] = g.QuantizeLinear(x, 0.5, np.array(3, "int8"))
    return outputs, dict(zip("xy", np.meshgrid(VALUES, VALUES), strict=True))


def rows(g, dtype):
    """Each row holds one or two special values, at its start, in its middle or at its end."""
    width, special = 36, [np.nan, np.inf, -np.inf]
    x = g.input("x", ["N", width], dtype)
    gain, weights = (normal(shape, dtype, 1) for shape in ((width,), (width, 5)))
    outputs = {kind: getattr(g, kind)(x, [1]) for kind in REDUCTIONS.split()}
    image, line = g.Reshape(x, [-1, 2, 3, 6]), g.Reshape(x, [-1, 1, width])
    window = {"kernel_shape": [2, 2], "pads": [1, 1, 1, 1]}
    outputs |= {
        "Softmax": g.Softmax(x),
        "LogSoftmax": g.LogSoftmax(x),
        "ArgMax": g.ArgMax(x, axis=1),
        "ArgMin": g.ArgMin(x, axis=1),
        "last ArgMax": g.ArgMax(x, axis=1, select_last_index=1),
        "CumSum": g.CumSum(x, np.array(1)),
        "MatMul": g.MatMul(x, weights),
        "Gemm": g.Gemm(g.Relu(g.Tanh(x)), weights, g.Slice(x, [0], [5], [1]), beta=0.0),
        "Trilu": g.Trilu(image),
        "LayerNormalization": g.LayerNormalization(x, gain),
        "RMSNormalization": g.RMSNormalization(x, gain),
        "InstanceNormalization": g.InstanceNormalization(image, gain[:2], gain[2:4]),
        "BatchNormalization": g.BatchNormalization(image, *np.abs(gain[:8]).reshape(4, 2)),
        "Conv": g.Conv(line, gain[:6].reshape(2, 1, 3), pads=[1, 1]),
        "MaxPool": g.MaxPool(image, **window),
        "AveragePool": g.AveragePool(image, **window),
        "GlobalMaxPool": g.GlobalMaxPool(image),
        "GlobalAveragePool": g.GlobalAveragePool(image),
    }
    lines = [np.full(width, one) for one in special]
    for one in special:
        for other in (one, *special):
            for place in (0, 17, width - 1):
                lines.append(normal((width,), "float64", len(lines)))
                lines[-1][[place, 9]] = one, other
    return outputs, {"x": np.array(lines)}


def answers(g, name, feeds):
    """ONNX leaves some of these values open, so its evaluator and ONNX Runtime may differ."""
    model = g.model(name)
    found = []
    for make in (ReferenceEvaluator, stock):
        try:
            found += make(model).run(None, feeds)
        except Exception:  # each lacks some operators or dtypes
            continue
    return found


@pytest.mark.parametrize("build", [elementwise, rows])
@pytest.mark.parametrize("kind", ["float32", "float16", "float64"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_special_values(build, kind, request, tmp_path):
    if kind != "float32" and not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    g = Graph(24)
    outputs, feeds = build(g, kind)
    feeds = {name: x.astype(kind) for name, x in feeds.items()}
    results = prepared("relax", g.model(*outputs.values()), tmp_path)[0].run(None, feeds)
    tolerance, wrong = (4e-3 if kind == "float16" else 2e-5), []
    for (label, name), got in zip(outputs.items(), results, strict=True):
        allowed = answers(g, name, feeds)
        if label in BY_TORCH:
            exact = BY_TORCH[label](torch.tensor(feeds["x"], dtype=torch.float64)).numpy()
            allowed = [exact.astype(got.dtype)]
        assert allowed and got.shape == allowed[0].shape, label
        got = got.astype("float64")
        is_right = [np.isclose(got, x, tolerance, tolerance / 10, equal_nan=True) for x in allowed]
        if not any(x.all() for x in is_right):
            wrong.append(label)
    assert not wrong
