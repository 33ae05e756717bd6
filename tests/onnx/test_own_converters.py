"""Each converter that TVM has too needs a case here, in which TVM's is wrong or slow.

When a release of TVM passes one, look for another case, or else delete our converter.
"""

import numpy as np
import onnx
import pytest
from tvm.relax.frontend.onnx import onnx_frontend

from tests.onnx.support import Graph, assert_close, prepared
from tests.support import normal
from tvm_attn.onnx.frontend import borrowed
from tvm_attn.onnx.frontend.node import CONVERTERS, MICROSOFT

pytestmark = pytest.mark.xdist_group("onnx nodes")
HALF, DOUBLE, INT32 = onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE, onnx.TensorProto.INT32
ORT = {"domain": "com.microsoft"}
GAIN = normal((4,))


def half(g, x, factor=1.0):
    return g.Cast(g.Mul(x, factor), to=HALF)


def tokens(g, x):
    return g.Shape(x, start=1, end=2)


def far_below(g, x):
    """This index is outside an axis of 4, and has to be refused."""
    return g.Add(g.Shape(x, start=2), [-10])


# Each builds a graph on an input of `[B,L,4]`.
CASES = {
    "Sum": lambda g, x: g.Sum(x, GAIN, x),
    "Max": lambda g, x: g.Max(x, GAIN),
    "Min": lambda g, x: g.Min(x, GAIN),
    "Pow": lambda g, x: g.Pow(x, np.array(2)),
    "IsInf": lambda g, x: g.IsInf(g.Div(x, 0.0), detect_negative=0),
    "Clip": lambda g, x: g.Clip(x, -1.0, 1.0),
    "Cast": lambda g, x: g.Cast(x, to=onnx.TensorProto.INT8),
    "CastLike": lambda g, x: g.CastLike(x, np.zeros(1, "int8")),
    "ThresholdedRelu": lambda g, x: g.ThresholdedRelu(g.Div(x, 0.0)),
    "Elu": lambda g, x: g.Elu(half(g, x)),
    "Selu": lambda g, x: g.Selu(half(g, x)),
    "FastGelu": lambda g, x: g.FastGelu(half(g, x), **ORT),
    "ReduceL2": lambda g, x: g.ReduceL2(x, noop_with_empty_axes=1),
    "DynamicQuantizeLinear": lambda g, x: g.DynamicQuantizeLinear(g.Mul(x, 0.0), outputs=3)[1],
    "LayerNormalization": lambda g, x: g.LayerNormalization(x, GAIN, outputs=3)[1],
    "RMSNormalization": lambda g, x: g.RMSNormalization(g.Cast(x, to=DOUBLE), GAIN.astype("d")),
    "InstanceNormalization": lambda g, x: g.InstanceNormalization(
        half(g, g.Transpose(x, perm=[0, 2, 1]), 900.0), *[GAIN.astype("e")] * 2
    ),
    "SkipLayerNormalization": lambda g, x: g.SkipLayerNormalization(x, x, GAIN, **ORT),
    "EmbedLayerNormalization": lambda g, x: g.EmbedLayerNormalization(
        g.Cast(g.Greater(g.Gather(x, 0, axis=2), 0.0), to=INT32),
        None,
        *[normal((9, 4))] * 2,
        None,
        GAIN,
        GAIN,
        **ORT,
    ),
    "Identity": lambda g, x: g.Reshape(x, g.Identity(g.Shape(x))),
    "Dropout": lambda g, x: g.Dropout(x, 0.5, outputs=2)[1],
    "Shape": lambda g, x: g.Add(tokens(g, x), [1]),
    "Size": lambda g, x: g.Reshape(x, g.Unsqueeze(g.Size(x), [0])),
    "Reshape": lambda g, x: g.Reshape(x, g.Concat(tokens(g, x), [-1], axis=0)),
    "Unsqueeze": lambda g, x: g.MatMul(
        g.Softmax(g.Unsqueeze(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), [1])),
        g.Unsqueeze(x, [1]),
    ),
    "Squeeze": lambda g, x: g.Squeeze(g.Slice(x, [0], [1], [1]), [1]),
    "Expand": lambda g, x: g.Expand(GAIN, g.Shape(x)),
    "Tile": lambda g, x: g.Tile(x, g.Concat([1, 1], tokens(g, x), axis=0)),
    "ConstantOfShape": lambda g, x: g.Add(x, g.ConstantOfShape(g.Shape(x))),
    "Range": lambda g, x: g.Range(np.array(0), g.Squeeze(tokens(g, x)), np.array(1)),
    "Concat": lambda g, x: g.Concat(x, g.Slice(x, [0], [9], [0]), axis=1),
    "Split": lambda g, x: g.Split(
        x, g.Concat([1], g.Sub(tokens(g, x), [1]), axis=0), axis=1, outputs=2
    )[1],
    "Slice": lambda g, x: g.Slice(x, [1], tokens(g, x), [1]),
    "Gather": lambda g, x: g.Gather(x, far_below(g, x), axis=2),
    "GatherElements": lambda g, x: g.GatherElements(x, [[[-6]]], axis=2),
    "GatherND": lambda g, x: g.GatherND(x, [[0, 0, -6]]),
    "ScatterND": lambda g, x: g.ScatterND(x, [[0, 0, -6]], GAIN[:1]),
    "Pad": lambda g, x: g.Pad(g.Neg(x), [1, 1], None, [2]),
    "Gemm": lambda g, x: g.Gemm(g.Reshape(x, [-1, 4]), normal((4, 4)), GAIN * np.nan, beta=0.0),
    "Einsum": lambda g, x: g.Neg(g.Einsum(x, x, equation="bid,bjd->bij")),
    "Conv": lambda g, x: g.Conv(
        g.Transpose(x, perm=[0, 2, 1]), normal((2, 4, 3)), strides=[2], auto_pad="SAME_LOWER"
    ),
    "Resize": lambda g, x: g.Resize(x, None, None, g.Add(g.Shape(x), [0, 1, 0])),
    "Attention": lambda g, x: g.Attention(x, x, x, q_num_heads=1, kv_num_heads=1, softcap=2.0),
}


def test_every_converter_that_tvm_has_too_has_a_case():
    own = [x for x, f in CONVERTERS.items() if f.__module__ != borrowed.__name__]
    names = {x.removeprefix(MICROSOFT) for x in own}
    assert names & onnx_frontend._get_convert_map().keys() == CASES.keys()


def outcome(model, folder):
    """Returns the result and the number of kernels, or None if the model is refused."""
    try:
        runner, _ = prepared("relax", model, folder)
        return runner.run(None, {"x": normal((2, 5, 4))}), len(runner._manifest["kernels"])
    except ValueError:
        return None


@pytest.mark.parametrize("kind", CASES)
def test_tvms_converter_is_wrong_or_slow(kind, request, tmp_path, monkeypatch):
    if not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    g = Graph(23)
    model = g.model(g.Identity(CASES[kind](g, g.input("x", ["B", "L", 4]))))
    ours = outcome(model, tmp_path)
    assert (ours is None) == kind.startswith(("Gather", "Scatter"))
    monkeypatch.setitem(
        CONVERTERS, kind if kind in CONVERTERS else MICROSOFT + kind, borrowed.as_is
    )
    theirs = outcome(model, tmp_path)
    if ours is None or theirs is None:
        assert ours is not theirs
    elif theirs[1] <= ours[1]:
        with pytest.raises(AssertionError):
            assert_close(theirs[0], ours[0], 1e-9)
