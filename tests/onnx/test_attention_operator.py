"""ONNX's `Attention` with dynamic sizes, by both routes, against its definition in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from tests.onnx.support import ROUTES, Graph, assert_close, prepared
from tests.support import D, normal

pytestmark = pytest.mark.xdist_group("onnx")
H, KV = 6, 2
CASES = {
    "past, causal": ("past", {"is_causal": 1}),
    "past, window": ("past", {"left_window_size": 20, "right_window_size": 3}),
    "past, weights": ("past", {"is_causal": 1, "qk_matmul_output_mode": 3}),
    "lengths, causal": ("lengths", {"is_causal": 1, "left_window_size": 40}),
    "lengths, scores": ("lengths", {"qk_matmul_output_mode": 2}),
}


def model_of(cache, attributes, dtype):
    g = Graph(25)
    inputs = [g.input("q", ["B", H, "L", D], dtype)]
    inputs += [g.input(x, ["B", KV, "S", D], dtype) for x in "kv"]
    inputs.append(g.input("mask", ["B", 1, "L", "masked"], "bool"))
    if cache == "past":
        inputs += [g.input(x, ["B", KV, "P", D], dtype) for x in ("past_k", "past_v")]
    else:
        inputs += [None, None, g.input("lengths", ["B"], "int64")]
    count = 4 if "qk_matmul_output_mode" in attributes else 3
    return g.model(*g.Attention(*inputs, outputs=count, name="layer", **attributes))


def feeds_for(cache, batch, queries, keys, past, short):
    feeds = {"q": normal((batch, H, queries, D))}
    feeds |= {x: normal((batch, KV, keys, D), seed=n) for n, x in enumerate("kv")}
    if cache == "past":
        feeds |= {f"past_{x}": normal((batch, KV, past, D), seed=n) for n, x in enumerate("kv", 2)}
    else:
        feeds["lengths"] = (past + np.arange(batch) * 37) % (keys + 1)
    masked = max(keys + past * (cache == "past") - short, 1)
    return feeds | {"mask": normal((batch, 1, queries, masked)) > -1}


def test_a_session_leaves_a_node_whose_scores_are_an_output(tmp_path):
    _, report = prepared("session", model_of(*CASES["past, weights"], "float32"), tmp_path)
    assert not report.fused and "computed twice" in report.left[0].detail


@pytest.mark.parametrize(
    ("case", "route"),
    [
        (case, route)
        for case, (_, attributes) in CASES.items()
        for route in (["relax"] if "qk_matmul_output_mode" in attributes else ROUTES)
    ],
)
def test_any_sizes(case, route, tmp_path):
    runner, report = prepared(route, model_of(*CASES[case], "float32"), tmp_path)
    assert (len(report.fused), report.left) == (1, [])
    definition = ReferenceEvaluator(model_of(*CASES[case], "float64"))

    @settings(max_examples=15)
    @given(*(st.integers(*x) for x in ((1, 3), (1, 70), (1, 120), (0, 150), (0, 2))))
    def agrees(batch, queries, keys, past, short):
        feeds = feeds_for(CASES[case][0], batch, queries, keys, past, short)
        wide = {n: x.astype("float64") if x.dtype == "float32" else x for n, x in feeds.items()}
        exact = [x.astype("float32") for x in definition.run(None, wide)]
        assert_close(runner.run(None, feeds), exact)

    agrees()


@pytest.mark.parametrize("route", ROUTES)
def test_slots_past_a_length_do_not_matter_and_a_bad_length_is_an_error(route, tmp_path):
    runner, _ = prepared(route, model_of(*CASES["lengths, causal"], "float32"), tmp_path)
    feeds = feeds_for("lengths", 2, 4, 50, 9, 0)
    clean = runner.run(None, feeds)[0]
    feeds["k"][0, :, 9:] = feeds["v"][0, :, 9:] = np.nan
    assert_close(runner.run(None, feeds)[:1], [clean], 0)
    for length in (-1, 51):
        with pytest.raises(Exception, match=f"layer.*sequence 1 has {length} keys"):
            runner.run(None, feeds | {"lengths": np.array([9, length])})
