"""Outputs that are the same tensor as each other, as an input or as a weight."""

import itertools

import numpy as np
import pytest

from tests.onnx.support import ROUTES, Graph, assert_close, prepared, stock
from tests.support import D, normal

pytestmark = pytest.mark.xdist_group("onnx")


def aliases():
    g = Graph(23)
    x, shape = g.input("x", [1, 2, "L", D]), g.input("shape", [2], "int64")
    out = g.Attention(x, x, x, g.input("mask", ["L", "L"]))
    same = g.Attention(x, x, x, "mask")
    weight, number = g._named(normal((7, 1000))), g._named(2.0)
    negative, sizes, running = g.Neg(x), g.Abs(shape), g.CumSum(x, np.array(2))
    outputs = [out, out, g.Identity(out), same, negative, g.Neg(x), negative, running, running]
    outputs += [
        x,
        x,
        g.Identity(x),
        g.Dropout(x),
        g.Flatten(x),
        g.Cast(x, to=1),
        g.Concat(x, axis=0),
    ]
    outputs += [weight, weight, g.Identity(weight), g.Transpose(weight), number, number]
    outputs += [
        sizes,
        g.Reshape(negative, sizes),
        sizes,
        g.Flatten(negative),
        g.Shape(x),
        g.Shape(x),
    ]
    return g, outputs


@pytest.mark.parametrize("route", ROUTES)
def test_every_output_has_its_values_in_memory_of_its_own(route, tmp_path):
    g, outputs = aliases()
    model = g.model(*outputs)
    runner, peer = prepared(route, model, tmp_path)[0], stock(model)
    for tokens in (5, 600):  # the larger outputs are mapped, so that a stale address would crash
        feeds = {"x": normal((1, 2, tokens, D)), "mask": normal((tokens, tokens))}
        feeds["shape"] = np.array([2 * tokens, D])
        for names in (None, [outputs[0], outputs[4], outputs[0], "x"]):
            results = runner.run(names, feeds)
            assert_close(results, peer.run(names, feeds))
            if route == "relax":
                for one, other in itertools.combinations([*results, *feeds.values()], 2):
                    assert not np.shares_memory(one, other)
                for result in results:  # which must not reach a weight or the next run
                    result[...] = 0
