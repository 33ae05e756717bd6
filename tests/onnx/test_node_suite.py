"""ONNX's own node tests, from the installed package, through Relax."""

import functools
import random
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

from tests.onnx.support import prepared

pytestmark = pytest.mark.xdist_group("onnx nodes")
ATTENTION = {"Attention": 93, "RotaryEmbedding": 8, "FlexAttention": 11}  # at least
SAMPLED_OTHERS = 60


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = node.collect_testcases(None)
    return [
        x for x in found if x.model and len(x.model.graph.node) == 1 and "expanded" not in x.name
    ]


def array(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )


def check(case, folder, constants_from=None):
    """With `constants_from`, the inputs from that place on become weights."""
    model, ((inputs, outputs),) = (
        onnx.ModelProto.FromString(case.model.SerializeToString()),
        case.data_sets,
    )
    names = [x.name for x in model.graph.input]
    fed = names[:constants_from]
    for name, value in [*zip(names, inputs, strict=True)][len(fed) :]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(array(value), name))
    runner, report = prepared("relax", model, folder)
    results = runner.run(None, dict(zip(fed, map(array, inputs), strict=False)))
    for got, wanted in zip(results, map(array, outputs), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), case.name
        # ONNX's own runner allows bfloat16 this much.
        rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
        pair = got.astype("float64"), wanted.astype("float64")
        np.testing.assert_allclose(*pair, rtol=rtol, atol=case.atol, err_msg=case.name)
    return report


@pytest.mark.parametrize("kind", ATTENTION)
def test_every_case_of_an_attention_operator(kind, tmp_path):
    chosen = [x for x in cases() if x.model.graph.node[0].op_type == kind]
    assert len(chosen) >= ATTENTION[kind]
    for case in chosen:
        report = check(case, tmp_path)
        assert (len(report.fused), report.left) == (int("Attention" in kind), []), case.name


def test_any_other_case_passes_or_is_refused(request, tmp_path):
    from tvm_attn.onnx.frontend.importer import CONVERTERS

    kinds = CONVERTERS.keys() - ATTENTION.keys()
    chosen = [x for x in cases() if x.model.graph.node[0].op_type in kinds]
    if not request.config.getoption("full_grid"):
        chosen = random.Random(request.config.getoption("grid_seed")).sample(chosen, SAMPLED_OTHERS)
    passed = 0
    for case in chosen:
        for constants_from in (None, 1):
            try:
                check(case, tmp_path, constants_from)
                passed += 1
                break
            except ValueError as error:
                assert re.match("node '|the input '", str(error)), case.name
    assert passed >= 0.7 * len(chosen)
