"""A compiled model that keeps its KV cache between runs."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_attn.onnx
from tests.onnx.support import Graph, assert_close, stock
from tests.support import D, normal

pytestmark = pytest.mark.xdist_group("onnx")
HEADS = 2


def decoder(kind):
    g = Graph(23)
    x = g.Gather(normal((9, HEADS * D)), g.input("ids", ["B", "L"], "int64"))
    past = [g.input(name, ["B", HEADS, "past", D]) for name in "kv"]
    if kind == "Attention":
        heads = {"q_num_heads": HEADS, "kv_num_heads": HEADS}
        out, *present = g.Attention(x, x, g.Neg(x), None, *past, is_causal=1, outputs=3, **heads)
    else:
        lengths = g.input("last", ["B"], "int32"), g.input("total", [], "int32")
        heads = {"num_heads": HEADS, "kv_num_heads": HEADS, "domain": "com.microsoft"}
        out, *present = g.GroupQueryAttention(x, x, g.Neg(x), *past, *lengths, outputs=3, **heads)
    # This comes after the cache has been written, and may fail.
    picked = g.Gather(out, g.input("pick", [1], "int64"), axis=2)
    return g.model(out, *present, picked)


@pytest.fixture(scope="module", params=["Attention", "GroupQueryAttention"])
def pair(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("kept") / "model.so"
    tvm_attn.onnx.compile(decoder(request.param), path, keep_cache=True)
    return tvm_attn.onnx.load(path), stock(decoder(request.param))


def feeds_for(model, batch, count, total):
    feeds = {
        "ids": np.random.default_rng(total).integers(0, 9, (batch, count)),
        "last": np.full(batch, total - 1, "int32"),
        "total": np.array(total, "int32"),
        "pick": np.array([0]),
    }
    return {x.name: feeds[x.name] for x in model.get_inputs() if x.name in feeds}


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 3)), min_size=1, max_size=6))
def test_any_steps_equal_those_that_feed_the_present_back(pair, steps):
    model, peer = pair
    cache, past = model.new_cache(), [np.zeros((1, HEADS, 0, D), "float32")] * 2
    for count, dropped in steps:
        feeds = feeds_for(model, 1, count, len(cache) + count)
        with pytest.raises(ValueError, match="an index is outside"):
            model.run(None, feeds | {"ids": 0 * feeds["ids"], "pick": np.array([999])}, cache=cache)
        out, *past, picked = peer.run(None, feeds | dict(zip("kv", past, strict=True)))
        assert_close(model.run(None, feeds, cache=cache), [out, picked])
        assert_close(cache.tensors.values(), [x.transpose(2, 0, 1, 3) for x in past], 0)
        cache.crop(max(len(cache) - dropped, 0))
        past = [x[:, :, : len(cache)] for x in past]


def test_a_batch_steps_in_place_and_a_plain_run_copies(pair):
    model, peer = pair
    cache = model.new_cache()
    model.run(None, feeds_for(model, 3, 20, 20), cache=cache)
    before, feeds = dict(cache.tensors), feeds_for(model, 3, 1, 21)
    turned = {name: x.transpose(1, 2, 0, 3) for name, x in before.items()}
    out, *_, picked = peer.run(None, feeds | turned)
    assert_close(model.run(None, feeds, cache=cache), [out, picked])
    assert all(x.ctypes.data == cache.tensors[name].ctypes.data for name, x in before.items())
    assert model.get_inputs()[1].shape == ["past", "B", HEADS, D]
    assert_close(model.run(None, feeds | before), [out, *cache.tensors.values(), picked])
    other = model.new_cache()
    assert_close(model.run(None, feeds | before, cache=other), [out, picked])
    assert len(other) == 21 and not np.shares_memory(other.tensors["k"], before["k"])


@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy])
def test_a_copy_goes_on_by_itself(pair, fork):
    model, peer = pair
    cache = model.new_cache()
    model.run(None, feeds_for(model, 1, 5, 5), cache=cache)
    past = {name: x.transpose(1, 2, 0, 3).copy() for name, x in cache.tensors.items()}
    other = fork(cache)
    model.run(None, feeds_for(model, 1, 1, 6), cache=cache)
    cache.crop(2)
    model.run(None, feeds_for(model, 1, 6, 8), cache=cache)
    feeds = feeds_for(model, 1, 1, 6)
    out, *_, picked = peer.run(None, feeds | past)
    assert_close(model.run(None, feeds, cache=other), [out, picked])
    assert (len(cache), len(other)) == (8, 6)


def test_what_does_not_fit_the_cache(pair):
    model, _ = pair
    cache = model.new_cache()
    model.run(None, feeds_for(model, 2, 5, 5), cache=cache)
    feeds = feeds_for(model, 2, 1, 6)
    wrong = [
        (feeds_for(model, 3, 1, 6), cache, "got 2 for 'B', but ids has 3"),
        (feeds | cache.tensors, cache, "which the cache holds already"),
        (feeds, {}, "expected one from this model's new_cache"),
    ]
    if "last" in feeds:
        padded = feeds | {"last": np.array([5, 3], "int32")}
        wrong.append((padded, cache, "every sequence has to go on at the end of a kept cache"))
    for given_feeds, given_cache, message in wrong:
        with pytest.raises(ValueError, match=message):
            model.run(None, given_feeds, cache=given_cache)
    with pytest.raises(ValueError, match="tokens: got 6, expected 0 to 5"):
        cache.crop(6)
