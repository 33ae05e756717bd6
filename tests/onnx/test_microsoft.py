"""The `com.microsoft` operators, by both routes, against ONNX Runtime's own kernels."""

import numpy as np
import onnxruntime
import pytest

from tests.onnx.support import ROUTES, Graph, assert_close, prepared, stock
from tests.support import D, normal

pytestmark = [pytest.mark.xdist_group("onnx"), pytest.mark.parametrize("route", ROUTES)]
B, H, KV, L, S, PAST = 2, 4, 2, 5, 7, 3


def node(kind, arrays, outputs=1, **attributes):
    """A model and its feeds. Each array is a tuple of sizes, a named array, or a weight."""
    g, feeds, inputs = Graph(), {}, []
    for n, one in enumerate(arrays):
        if isinstance(one, tuple):
            *dims, value = one if isinstance(one[-1], np.ndarray) else (*one, None)
            sizes = {"B": B, "L": L, "S": S, "past": PAST, "all": PAST + L, "N": L}
            shape = [sizes.get(x, x) for x in dims]
            feeds[f"x{n}"] = normal(shape, seed=n) if value is None else value
            one = g.input(f"x{n}", dims, feeds[f"x{n}"].dtype)
        inputs.append(one)
    results = getattr(g, kind)(
        *inputs, outputs=outputs, domain="com.microsoft", name="layer", **attributes
    )
    return g.model(*([results] if outputs == 1 else results)), feeds


def check(route, folder, model, feeds, fused=1):
    runner, report = prepared(route, model, folder)
    assert (len(report.fused), report.left) == (fused, [])
    assert_close(runner.run(None, feeds), stock(model).run(None, feeds))


def ints(*values):
    return np.array(values, "int32")


def padding(*shape):
    mask = (normal(shape) > -0.5).astype("int32")
    mask[..., 0] = 1
    return mask


PROJECTION = [("B", "L", 24), normal((24, 3 * H * D)) / 5, normal((3 * H * D,))]
ATTENTION = {
    "plain": ([], {"scale": 0.1}),
    "ends": ([("B", ints(5, 2))], {}),
    "raw mask": ([("B", "L", padding(B, L))], {"mask_filter_value": -2.0}),
    "mask of pairs": ([("B", "L", "L", padding(B, L, L))], {}),
    "bias": ([None, None, (1, H, "L", "L")], {}),
    "past": (
        [("B", "all", padding(B, PAST + L)), (2, "B", H, "past", D)],
        {"unidirectional": 1, "outputs": 2},
    ),
}


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(case, route, tmp_path):
    more, attributes = ATTENTION[case]
    model, feeds = node("Attention", PROJECTION + more, num_heads=H, **attributes)
    if (case, route) == ("past", "session"):
        assert "would be slower" in prepared(route, model, tmp_path)[1].left[0].detail
    else:
        check(route, tmp_path, model, feeds)


def test_attention_with_starts_and_narrow_values(route, tmp_path):
    widths = [H * D, H * D, H * 8]
    arrays = [
        (B, "L", 24),
        normal((24, sum(widths))) / 5,
        normal((sum(widths),)),
        (2 * B, ints(5, 4, 0, 2)),
    ]
    check(route, tmp_path, *node("Attention", arrays, num_heads=H, qkv_hidden_sizes=widths))


QUERY, KEYS, CACHE = ("B", "L", H * D), ("B", "S", H * D), ("B", H, "past", D)
MULTI_HEAD = {
    "cross": ([QUERY, KEYS, KEYS, normal((3 * H * D,)), ("B", "S", padding(B, S))], {}),
    "lengths": ([QUERY, KEYS, KEYS, None, ("B", ints(7, 3)), ("B", 1, "L", "S")], {}),
    "cached keys": ([QUERY, CACHE, CACHE, normal((3 * H * D,))], {"scale": 0.2}),
    "past": ([QUERY] * 3 + [None] * 3 + [CACHE] * 2, {"unidirectional": 1, "outputs": 3}),
    "causal cross": ([QUERY, KEYS, KEYS], {"unidirectional": 1}),
}


@pytest.mark.parametrize("case", MULTI_HEAD)
def test_multi_head_attention(case, route, tmp_path):
    arrays, attributes = MULTI_HEAD[case]
    check(route, tmp_path, *node("MultiHeadAttention", arrays, num_heads=H, **attributes))


def test_packed_multi_head_attention(route, tmp_path):
    """ONNX Runtime has this form only on GPUs."""
    model, feeds = node("MultiHeadAttention", [("B", "L", H, 3, D)], num_heads=H)
    apart, _ = node("MultiHeadAttention", [QUERY] * 3, num_heads=H)
    parts = {f"x{n}": feeds["x0"][:, :, :, n].reshape(B, L, -1) for n in range(3)}
    assert_close(
        prepared(route, model, tmp_path)[0].run(None, feeds), stock(apart).run(None, parts)
    )


ANGLES = normal((20, D // 2))
TABLES = [np.cos(ANGLES), np.sin(ANGLES)]
GROUPED = {
    "plain": ([], {}),
    "window and softcap": ([], {"local_window_size": 3, "softcap": 1.5, "scale": 0.4}),
    "rotary": (TABLES, {"do_rotary": 1}),
    "packed and interleaved": (
        [x[:, :8] for x in TABLES],
        {"do_rotary": 1, "rotary_interleaved": 1},
    ),
    "smooth": ([], {"smooth_softmax": 1}),
    "bias and sinks": ([None] * 3 + [("B", H, "L", "all"), normal((H,))], {}),
    "positions": ([*TABLES, ("B", "L", np.zeros(0, "int64"))], {"do_rotary": 1}),
}
# New tokens, the old cache's slots, and each sequence's keys after the call.
STEPS = [
    (5, 0, [5, 5]),
    (5, 0, [5, 3]),
    (1, 5, [6, 4]),
    (1, 12, [9, 2]),
    (4, 12, [4, 4]),
    (3, 6, [9]),
]


def grouped(case, new_keys="L"):
    more, attributes = GROUPED[case]
    new = [("B", "L", H * D), *[("B", new_keys, KV * D)] * 2]
    new = [("B", "L", (H + 2 * KV) * D), None, None] if "packed" in case else new
    arrays = [*new, *[("B", KV, "past", D)] * 2, ("B", ints()), (1, ints()), *more]
    return node("GroupQueryAttention", arrays, 3, num_heads=H, kv_num_heads=KV, **attributes)[0]


def step_feeds(model, tokens, slots, lengths, new_keys=0):
    sizes = {"B": len(lengths), "L": tokens, "N": new_keys, "past": slots, "all": max(lengths)}
    feeds = {}
    for n, info in enumerate(model.graph.input):
        shape = [sizes.get(x.dim_param, x.dim_value) for x in info.type.tensor_type.shape.dim]
        feeds[info.name] = normal(shape, seed=n)
    if "x9" in feeds:
        feeds["x9"] = np.arange(tokens) * 2 + np.arange(len(lengths))[:, None] + 3
    return feeds | {"x5": ints(*lengths) - 1, "x6": ints(max(lengths))}


@pytest.mark.parametrize("case", GROUPED)
def test_group_query_attention(case, route, tmp_path):
    model = grouped(case)
    runner, report = prepared(route, model, tmp_path)
    assert (len(report.fused), report.left) == (1, [])
    for tokens, slots, lengths in STEPS:
        feeds = step_feeds(model, tokens, slots, lengths)
        got, wanted = runner.run(None, feeds), stock(model).run(None, feeds)
        for out, k, v in (got, wanted):  # what belongs to padding is unspecified
            for b, length in enumerate(lengths):
                out[b, length:] = k[b, :, length:] = v[b, :, length:] = 0
        assert_close(got, wanted)


def test_slots_past_a_length_are_not_used_and_a_length_past_the_cache_is_an_error(route, tmp_path):
    model = grouped("plain")
    runner, _ = prepared(route, model, tmp_path)
    feeds = step_feeds(model, 1, 12, [9, 2])
    clean = runner.run(None, feeds)
    feeds["x3"][1, :, 1:] = feeds["x4"][1, :, 1:] = np.nan
    assert_close(runner.run(None, feeds)[:1], clean[:1], 0)
    with pytest.raises(Exception, match=r"(?i)index|keys"):
        runner.run(None, step_feeds(model, 1, 4, [9, 2]))


@pytest.mark.parametrize("case", ["plain", "window and softcap", "rotary", "positions"])
def test_grouped_queries_with_no_new_keys(case, route, tmp_path):
    model = grouped(case, new_keys="N")
    runner, report = prepared(route, model, tmp_path)
    assert (len(report.fused), report.left) == (1, [])
    for tokens, lengths in [(1, [6]), (1, [6, 3]), (3, [5]), (3, [3, 3])]:
        feeds = step_feeds(model, tokens, 6, lengths)
        assert_close(runner.run(None, feeds)[:1], stock(model).run(None, feeds)[:1])
        assert_close(runner.run(None, feeds)[1:], [feeds["x3"], feeds["x4"]], 0)
    feeds = step_feeds(model, 3, 6, [5], new_keys=3)
    assert_close(runner.run(None, feeds)[:1], stock(model).run(None, feeds)[:1])
    with pytest.raises(Exception, match=r"(?i)reshape|key: got shape"):
        runner.run(None, step_feeds(model, 3, 6, [5], new_keys=2))


def test_a_present_cache_keeps_the_slots_that_get_no_new_key(route, tmp_path):
    model = grouped("plain")
    feeds = step_feeds(model, 1, 12, [9, 2])
    expected = [feeds["x3"].copy(), feeds["x4"].copy()]
    for cache, new in zip(expected, (feeds["x1"], feeds["x2"]), strict=True):
        cache[[0, 1], :, [8, 1]] = new.reshape(2, KV, D)
    runner, _ = prepared(route, model, tmp_path)
    assert_close(runner.run(None, feeds)[1:], expected, 0)
    if route == "session":  # where the past and the present may be one buffer
        binding, names = runner.io_binding(), [x.name for x in runner.get_outputs()]
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output(names[0])
        binding.bind_ortvalue_output(names[1], values["x3"])
        binding.bind_ortvalue_output(names[2], values["x4"])
        runner.run_with_iobinding(binding)
        assert_close([values["x3"].numpy(), values["x4"].numpy()], expected, 0)


def test_rotary_embedding_and_normalisation(route, tmp_path):
    places = ("B", "L", np.arange(B * L).reshape(B, L))
    for kind, arrays in {
        "RotaryEmbedding": [QUERY, places, *TABLES],
        "SkipLayerNormalization": [QUERY, QUERY, *normal((3, H * D))],
        "SkipSimplifiedLayerNormalization": [QUERY, QUERY, normal((H * D,))],
        "FastGelu": [QUERY, normal((H * D,))],
        "QuickGelu": [QUERY],
    }.items():
        check(route, tmp_path, *node(kind, arrays), fused=0)
