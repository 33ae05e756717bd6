"""Operators whose form has changed between opsets, on TVM's converters."""

import numpy as np
import pytest

from tests.onnx.support import Graph, assert_close, prepared, stock
from tests.support import normal
from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.frontend.importer import Importer

pytestmark = pytest.mark.xdist_group("onnx nodes")
X = normal((2, 4, 5))
# From these opsets on, the axes are an input.
REDUCTIONS = {"ReduceSum": 13} | {f"Reduce{x}": 18 for x in ("Mean", "Max", "Min", "Prod")}


def imported_shapes(model):
    results = Importer(files.read(model)).build()["main"].body.body.ty.fields
    return [tuple(map(int, x.shape.values)) for x in results]


@pytest.mark.parametrize("opset", [9, 10, 11, 12, 13, 17, 18, 23])
def test_attributes_that_have_become_inputs(opset):
    g = Graph(opset)
    x = g.input("x", X.shape)
    outputs = g.TopK(x, k=3, outputs=2) if opset < 10 else g.TopK(x, [3], outputs=2)
    for kind, since in REDUCTIONS.items():
        add = getattr(g, kind)
        outputs.append(add(x, axes=[1]) if opset < since else add(x, [1]))
    model = g.model(*outputs)
    assert imported_shapes(model) == [x.shape for x in stock(model).run(None, {"x": X})]


@pytest.mark.parametrize(
    ("opset", "attributes", "message"), [(7, {"spatial": 0}, "spatial=0"), (6, {}, "is_test=1")]
)
def test_old_kinds_of_batch_normalization_are_refused(opset, attributes, message):
    g = Graph(opset)
    model = g.model(g.BatchNormalization(g.input("x", X.shape), *[normal((4,))] * 4, **attributes))
    with pytest.raises(ValueError, match=message):
        imported_shapes(model)


@pytest.mark.parametrize("opset", [6, 7])
def test_the_axis_of_a_vector_of_slopes(opset, request, tmp_path):
    if not request.config.getoption("full_grid"):
        pytest.skip("it needs a kernel of its own")
    g, x, slopes = Graph(opset), normal((2, 4, 4)), normal((4,))
    runner, _ = prepared("relax", g.model(g.PRelu(g.input("x", x.shape), slopes)), tmp_path)
    expected = np.where(x < 0, x * (slopes[:, None] if opset < 7 else slopes), x)
    assert_close(runner.run(None, {"x": x}), [expected])
