"""The operators that append to a cache, in ONNX Runtime."""

import ctypes
import functools
import mmap

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_attn.onnx
from tests.onnx.support import Graph, assert_close, stock
from tests.support import D, normal

pytestmark = pytest.mark.xdist_group("onnx")
H, KV = 4, 2
ANGLES = normal((200, D // 2))
SCALES = {
    "PER_TENSOR": np.array([0.02], "float32"),
    "PER_CHANNEL": 0.01 + np.abs(normal((1, KV, 1, D))) / 50,
}


def grouped(scaled=None, dtype="float32", counts=False, outputs=3, **attributes):
    g = Graph()
    tokens = [g.input(x, ["B", "L", n * D], dtype) for x, n in zip("qkv", (H, KV, KV), strict=True)]
    stored = "int8" if scaled else dtype
    past = [g.input(x, ["B", KV, "slots", "width"], stored) for x in ("past_k", "past_v")]
    inputs = [*tokens, *past, g.input("last", ["B"], "int32"), g.input("total", [], "int32")]
    inputs += [np.cos(ANGLES).astype(dtype), np.sin(ANGLES).astype(dtype), None, None, None]
    if scaled:
        inputs += [SCALES[scaled], 2 * SCALES[scaled]]
        attributes = {"k_quant_type": scaled, "v_quant_type": scaled, "kv_cache_bit_width": 8}
    if counts:
        inputs += [None] * (16 - len(inputs)) + [g.input("counts", ["B"], "int32")]
    attributes |= {"num_heads": H, "kv_num_heads": KV, "do_rotary": 1, "domain": "com.microsoft"}
    results = g.GroupQueryAttention(*inputs, outputs=outputs, **attributes)
    return g.model(*([results] if outputs == 1 else results))


def fused(model):
    session = tvm_attn.onnx.session(model)
    assert (len(session.report.fused), session.report.left) == (1, [])
    return session


def step(tokens, slots, lengths, dtype="float32", stored=None):
    batch = len(lengths)
    feeds = {
        name: normal((batch, tokens, heads * D), seed=n).astype(dtype)
        for n, (name, heads) in enumerate(zip("qkv", (H, KV, KV), strict=True))
    }
    for n, name in enumerate(("past_k", "past_v")):
        past = normal((batch, KV, slots, D), seed=3 + n)
        past = np.clip(70 * past, -128, 127) if stored == "int8" else past
        feeds[name] = past.astype(stored or dtype)
    total = np.array(max(*lengths, tokens), "int32")
    return feeds | {"last": np.array(lengths, "int32") - 1, "total": total}


def run_in_place(session, feeds, present=("past_k", "past_v")):
    """Runs with these feeds as the memory of the present cache, and returns the first output."""
    binding, names = session.io_binding(), [x.name for x in session.get_outputs()]
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for one in session.get_inputs():
        binding.bind_ortvalue_input(one.name, values[one.name])
    binding.bind_output(names[0])
    for name, feed in zip(names[1:], present, strict=True):
        binding.bind_ortvalue_output(name, values[feed])
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy().copy()


def both_in_place(session, peer, feeds):
    """Returns the output and the caches of each."""
    copies = [{name: x.copy() for name, x in feeds.items()} for _ in range(2)]
    pairs = zip((session, peer), copies, strict=True)
    return [[run_in_place(runner, x), x["past_k"], x["past_v"]] for runner, x in pairs]


def rotated(x, positions):
    cos, sin = (f(ANGLES)[positions, None].astype("float64") for f in (np.cos, np.sin))
    first, second = np.split(x.reshape(len(x), -1, D), 2, -1)
    return np.concatenate([first * cos - second * sin, first * sin + second * cos], -1)


@functools.cache
def chunked():
    return fused(grouped(counts=True, local_window_size=40))


@settings(max_examples=25)
@given(
    st.integers(1, 60),
    st.lists(st.tuples(st.integers(1, 120), st.integers(0, 60)), min_size=1, max_size=3),
)
def test_any_chunks_against_the_definition(tokens, sequences):
    olds, counts = [x for x, _ in sequences], [min(x, tokens) for _, x in sequences]
    feeds = step(tokens, 180, [a + b for a, b in zip(olds, counts, strict=True)])
    feeds["counts"] = np.array(counts, "int32")
    k, v = feeds["past_k"].astype("float64"), feeds["past_v"].astype("float64")
    expected = np.zeros(feeds["q"].shape)
    for b, (old, count) in enumerate(zip(olds, counts, strict=True)):
        for t, place in enumerate(range(old, old + count)):
            k[b, :, place] = rotated(feeds["k"][b, [t]], [place])[0]
            v[b, :, place] = feeds["v"][b, t].reshape(KV, D)
            keys, values = (
                x[b, :, max(place - 39, 0) : place + 1].repeat(H // KV, 0) for x in (k, v)
            )
            weights = np.exp(
                np.einsum("hd,hsd->hs", rotated(feeds["q"][b, [t]], [place])[0], keys) / D**0.5
            )
            expected[b, t] = (
                np.einsum("hs,hsd->hd", weights, values) / weights.sum(1)[:, None]
            ).ravel()
    results = [run_in_place(chunked(), feeds), feeds["past_k"], feeds["past_v"]]
    assert_close(results, [x.astype("float32") for x in (expected, k, v)])


def test_chunks_are_those_of_onnx_runtime():
    feeds = step(3, 50, [9, 45, 3]) | {"counts": np.array([3, 1, 2], "int32")}
    got, wanted = both_in_place(chunked(), stock(grouped(counts=True, local_window_size=40)), feeds)
    for b, (length, count) in enumerate([(9, 3), (45, 1), (3, 2)]):
        assert_close(
            [got[0][b, :count], got[1][b, :, :length]],
            [wanted[0][b, :count], wanted[1][b, :, :length]],
        )


def test_slots_past_the_length_are_not_touched():
    """They cannot be read or written, so touching them would crash."""
    used, slots = 2 * mmap.PAGESIZE // (4 * D), 8 * mmap.PAGESIZE // (4 * D)
    feeds = step(1, slots, [used])
    expected = stock(grouped()).run(None, feeds)
    for name in ("past_k", "past_v"):
        guarded = np.frombuffer(mmap.mmap(-1, feeds[name].nbytes), "float32").reshape(1, KV, -1, D)
        guarded[...] = feeds[name]
        feeds[name] = guarded
        for rest in guarded[0, :, used:]:
            address, size = ctypes.c_void_p(rest.ctypes.data), ctypes.c_size_t(rest.nbytes)
            assert not ctypes.CDLL(None).mprotect(address, size, 0)
    out = run_in_place(fused(grouped()), feeds)
    present = [feeds.pop(name)[:, :, :used].copy() for name in ("past_k", "past_v")]
    assert_close([out, *present], [expected[0], *(x[:, :, :used] for x in expected[1:])])


@pytest.mark.parametrize("real", ["float32", "float16"])
@pytest.mark.parametrize("scaled", SCALES)
def test_an_int8_cache(scaled, real):
    model = grouped(scaled, real)
    session, peer = fused(model), stock(model)
    assert "int8 cache" in session.report.fused[0].detail
    for tokens, lengths in [(70, [70, 70]), (1, [90, 3]), (5, [33])]:
        got, wanted = both_in_place(session, peer, step(tokens, 100, lengths, real, "int8"))
        assert_close(got[2:], wanted[2:], 0)
        assert got[2].min() == -128
        # A rotated key may differ in its last bit, and so round to the next level.
        steps = np.abs(got[1].astype(int) - wanted[1])
        assert steps.max() <= 1 and steps.mean() < (1e-4 if real == "float32" else 0.02)
        if steps.any() or real == "float16":
            assert_close(got[:1], wanted[:1], 5e-3)
        else:  # Integer products may add a tenth of the cache's rounding error of half a level.
            level = 2 * SCALES[scaled].min()
            np.testing.assert_allclose(got[0], wanted[0], rtol=0, atol=level / 20)


@pytest.mark.parametrize("scale", [0, -0.02, np.inf, np.nan])
@pytest.mark.parametrize(("scaled", "role"), [("PER_TENSOR", "k"), ("PER_CHANNEL", "v")])
def test_a_bad_scale_writes_nothing(scaled, role, scale):
    model = grouped(scaled)
    tensor = model.graph.initializer[2 + "kv".index(role)]
    tensor.raw_data = tensor.raw_data[:-4] + np.float32(scale).tobytes()
    feeds, before = (step(1, 12, [5], stored="int8") for _ in range(2))
    with pytest.raises(RuntimeError, match=f"{role}_scale: got .* a finite number above 0"):
        run_in_place(fused(model), feeds)
    assert_close(feeds.values(), before.values(), 0)


def test_a_float16_cache(request):
    if not request.config.getoption("full_grid"):
        pytest.skip("it needs a kernel of its own")
    model = grouped(dtype="float16")
    for tokens, lengths in [(70, [70, 70]), (1, [90, 3])]:
        feeds = step(tokens, 100, lengths, "float16")
        assert_close(*both_in_place(fused(model), stock(model), feeds), 2e-3)


def test_a_node_without_a_present_cache():
    feeds = step(1, 12, [9, 2])
    assert_close(fused(grouped(outputs=1)).run(None, feeds), stock(grouped()).run(None, feeds)[:1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"last": np.array([4, 12], "int32")}, "sequence 1 has 13 keys, expected 1 to 12"),
        ({"last": np.array([4, -1], "int32")}, "seqlens_k: got -1 for sequence 1"),
        ({"total": np.array(0, "int32")}, "total_sequence_length: got 0"),
        ({"past_v": normal((2, KV, 11, D))}, "past_value: got shape"),
        (step(1, 300, [5, 201]), "cos_cache: got 200 rows"),
    ],
)
def test_a_bad_step_writes_nothing(changes, message):
    feeds = step(1, 12, [5, 7]) | changes
    before = feeds["past_k"].copy()
    with pytest.raises(RuntimeError, match=message):
        run_in_place(fused(grouped()), feeds)
    assert_close([feeds["past_k"]], [before], 0)


def test_a_present_that_is_the_other_past_is_refused():
    with pytest.raises(RuntimeError, match="present_key: got memory that overlaps past_value"):
        run_in_place(fused(grouped()), step(1, 12, [5]), ("past_v", "past_k"))


def multi_head(kind, beams=False):
    g = Graph()
    q, k, v = (g.input(x, ["B", "L", KV * D]) for x in "qkv")
    past = [g.input(x, ["B", KV, "slots", D]) for x in ("past_k", "past_v")]
    past.append(g.input("old", [1], "int32"))
    table = g.input("beams", ["B", 1, "slots"], "int32") if beams else None
    bias = normal((3 * KV * D,))
    if kind == "MultiHeadAttention":
        inputs, attributes = [bias, None, None, *past, table], {"unidirectional": 1}
    else:
        inputs, attributes = (
            [None, None, *past, None, table, bias],
            {"past_present_share_buffer": 1},
        )
    add = getattr(g, kind)
    return g.model(
        *add(q, k, v, *inputs, outputs=3, domain="com.microsoft", num_heads=KV, **attributes)
    )


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [("MultiHeadAttention", 1), ("MultiHeadAttention", 3), ("DecoderMaskedMultiHeadAttention", 1)],
)
def test_multi_head_attention_with_a_shared_buffer(kind, tokens):
    feeds = step(tokens, 12, [0, 0]) | {"old": np.array([5], "int32")}
    feeds["q"] = feeds["q"][..., : KV * D]
    session = fused(multi_head(kind))
    assert_close(*both_in_place(session, stock(multi_head(kind)), feeds))
    for old in (-1, 12):
        with pytest.raises(RuntimeError, match="sequence 0 has"):
            run_in_place(session, feeds | {"q": feeds["k"], "old": np.array([old], "int32")})


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (multi_head("MultiHeadAttention", beams=True), "its cache_indirection, 'beams', is not"),
        (grouped(local_window_size=4, sliding_window_cache=1), "sliding_window_cache=1"),
        (grouped(local_window_size=0), "local_window_size=0"),
    ],
)
def test_other_caches_stay_with_onnx_runtime(model, reason):
    report = tvm_attn.onnx.session(model).report
    assert not report.fused and reason in report.left[0].detail


@pytest.mark.parametrize(
    ("kind", "tokens", "heads", "is_left"),
    [
        ("MultiHeadAttention", 1, KV, True),
        ("MultiHeadAttention", "L", KV, False),
        ("Attention", 1, KV, True),
        ("Attention", "L", KV, False),
        ("Attention", 1, H, False),
    ],
)
def test_a_node_that_only_decodes_on_a_copy_is_left(kind, tokens, heads, is_left):
    g = Graph(23)
    qkv = [g.input(x, [1, tokens, n * D]) for x, n in zip("qkv", (heads, KV, KV), strict=True)]
    past = [g.input(x, [1, KV, "slots", D]) for x in ("past_k", "past_v")]
    if kind == "Attention":
        outputs = g.Attention(*qkv, None, *past, outputs=3, q_num_heads=heads, kv_num_heads=KV)
    else:
        attributes = {"domain": "com.microsoft", "num_heads": heads}
        outputs = g.MultiHeadAttention(*qkv, None, None, None, *past, outputs=3, **attributes)
    model = g.model(*outputs)
    session = tvm_attn.onnx.session(model)
    assert len(session.report.fused) == (not is_left)
    assert ["stock is faster" in x.detail for x in session.report.left] == [True] * is_left
    feeds = {name: x for name, x in step(1, 12, [5]).items() if name in (*qkv, *past)}
    feeds["q"] = feeds["q"][..., : heads * D]
    assert_close(session.run(None, feeds), stock(model).run(None, feeds))


def test_another_layout_of_the_values_is_refused():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.gqa_value_layout", "BNHS")
    with pytest.raises(ValueError, match="gqa_value_layout"):
        tvm_attn.onnx.session(grouped(), options)
