"""`Resize`, `TopK` and `GroupNormalization` with dynamic sizes, and DINOv2."""

import warnings

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.onnx.support import Graph, assert_close, prepared, stock
from tests.support import normal

pytestmark = pytest.mark.xdist_group("onnx nodes")


def test_images_of_any_size(tmp_path):
    g = Graph(21)
    x = g.input("x", ["B", 4, "H", "W"])
    wanted = g.Concat(g.Shape(x, end=3), g.input("width", [1], "int64"), axis=0)
    model = g.model(
        g.Resize(x, None, np.array([1, 1, 0.7, 2], "float32"), mode="nearest"),
        g.Resize(x, None, None, wanted, mode="cubic"),
        g.GroupNormalization(x, normal((4,)), normal((4,), seed=1), num_groups=2),
        *g.TopK(x, [2], axis=2, outputs=2),
    )
    runner, peer = prepared("relax", model, tmp_path)[0], stock(model)

    @settings(max_examples=20)
    @given(st.integers(1, 2), st.integers(2, 20), st.integers(1, 20), st.integers(1, 30))
    def agrees(batch, rows, columns, width):
        feeds = {"x": normal((batch, 4, rows, columns)), "width": np.array([width])}
        assert_close(runner.run(None, feeds), peer.run(None, feeds), 2e-5)

    agrees()


@pytest.mark.hub
@torch.no_grad()
def test_dinov2(request, tmp_path):
    if not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(),
            (torch.ones(2, 3, 224, 224),),
            tmp_path / "model.onnx",
            input_names=["pixels"],
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            verbose=False,
        )
    runner, report = prepared("relax", tmp_path / "model.onnx", tmp_path)
    assert (len(report.fused), report.left) == (12, [])
    for shape in ((1, 3, 224, 224), (2, 3, 70, 126)):
        outputs = model.double()(torch.tensor(normal(shape)).double())
        exact = [x.float().numpy() for x in outputs.values()]
        assert_close(runner.run(None, {"pixels": normal(shape)}), exact, 1e-4)
