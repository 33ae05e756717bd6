"""What a call on a GPU promises beyond its result: its stream, no wait, graphs, and late errors."""

import ctypes
import itertools

import numpy as np
import pytest

import tvm_attn
from tests.gpu import arrays
from tests.gpu.arrays import asarray
from tests.gpu.machine import emulated_driver
from tests.support import assert_right, normal, offsets, operands, paged, rotary_tables
from tvm_attn import mods, reference
from tvm_attn.native import cuda_api

pytestmark = pytest.mark.gpu
_NON_BLOCKING, _GLOBAL_CAPTURE = 1, 0
# These are called by a user's program, and never by the library.
cuda_api.FUNCTIONS |= {
    "cuStreamCreate": "void **, unsigned",
    "cuStreamBeginCapture_v2": "void *, int",
    "cuStreamEndCapture": "void *, void **",
    "cuGraphInstantiateWithFlags": "void **, void *, uint64_t",
    "cuGraphLaunch": "void *, void *",
}


@pytest.fixture
def stream(gpu, monkeypatch):
    monkeypatch.setattr(arrays.stream, "ptr", gpu.ask("cuStreamCreate", _NON_BLOCKING))
    yield arrays.stream.ptr
    tvm_attn.synchronize()


def count_waits():
    library = emulated_driver()
    return ctypes.c_long.in_dll(library, "emu_waits").value if library else 0


def captured(gpu, stream, work):
    """Any wait inside would be an error."""
    work()  # compiles and loads
    graph = ctypes.c_uint64()
    gpu.call("cuStreamBeginCapture_v2", stream, _GLOBAL_CAPTURE)
    try:
        work()
    finally:
        gpu.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    runnable = gpu.ask("cuGraphInstantiateWithFlags", graph.value, 0)
    return lambda: gpu.call("cuGraphLaunch", runnable, stream)


def test_every_function_runs_on_the_stream_and_none_waits(stream):
    host = operands("float16", L=40, S=40)
    q, k, v = map(asarray, host)
    packed = [asarray(x[0].swapaxes(0, 1)) for x in host]
    starts, lengths, sinks = (
        asarray(x) for x in (offsets([9, 31]), np.array([40, 7]), normal((4,)))
    )
    ids, slopes = asarray(np.arange(40) // 16), mods.alibi(4)
    qkv, tables = (
        asarray(normal((2, 8, 32), "float16")),
        [asarray(x) for x in rotary_tables(40, 16)],
    )
    short, turned = asarray(np.array([3, 7])), asarray(np.asfortranarray(host[0]))
    x, w = asarray(normal((2, 9, 64), "float16")), asarray(normal((64, 64), "float16") / 8)
    bytes_, pairs = (
        tvm_attn.quantize(k, (0.03, 128)),
        {f"{x}_quant": (0.03, 128) for x in ("q", "k", "v", "p", "out")},
    )

    before = count_waits()
    out, lse = tvm_attn.attention(turned, k, v, sinks=sinks, return_lse=True)
    tvm_attn.attention_backward(out, q, k, v, out, lse)
    tvm_attn.varlen_attention(*packed, starts, starts, causal=True, align=None)
    for mask_mod in (mods.documents(ids), mods.causal):
        blocks = tvm_attn.create_block_mask(mask_mod, None, None, 40, 40, block_size=16)
        flexed = tvm_attn.flex_attention(q, k, v, score_mod=slopes, block_mask=blocks)
    decoded = tvm_attn.decode(q, k, v, lengths)
    tvm_attn.decode_shared_prefix(q, k[:1], v[:1], k, v, lengths)
    tvm_attn.quantized_attention(bytes_, bytes_, bytes_, **pairs)
    tvm_attn.projected_attention_backward(x, x, tvm_attn.Projections(w, w, w, w, bo=w[0]), 2)
    tvm_attn.restore_padding(packed[0], starts, 31)
    tvm_attn.decode_step(qkv, k, v, short, cos=tables[0], sin=tables[1])
    assert count_waits() == before

    assert_right(out.get(), lse.get(), reference.attention, *host, sinks=normal((4,)))
    assert_right(decoded.get(), None, reference.decode, *host, np.array([40, 7]))
    distance = abs(np.arange(40)[:, None] - np.arange(40))
    bias = -np.exp2(-2.0 * np.arange(1, 5))[:, None, None] * distance
    assert_right(flexed.get(), None, reference.attention, *host, mask=bias, causal=True)


def test_a_graph_of_a_step_follows_its_lengths_and_pages(gpu, stream):
    _, k, v = operands("float16", S=600)
    *pools, table = paged((k, v), [600, 600], 16)
    qkv, tables = normal((2, 8, 32), "float16"), rotary_tables(600, 16)
    caches, lengths = [asarray(x) for x in pools], asarray(np.array([5, 5]))
    out, given = asarray(np.zeros((2, 4, 32), "float16")), asarray(qkv)
    options = {"page_table": asarray(table), "cos": asarray(tables[0]), "sin": asarray(tables[1])}
    replay = captured(
        gpu, stream, lambda: tvm_attn.decode_step(given, *caches, lengths, **options, out=out)
    )
    for counts in ([0, 599], [300, 17]):
        lengths.set(counts)
        replay()
        q = reference.rotary(qkv[:, :4, None], *tables, np.array(counts)[:, None, None])
        now = [x.get() for x in caches]
        exact, _ = reference.decode(q, *now, np.array(counts) + 1, page_table=table)
        np.testing.assert_allclose(out.get(), exact[:, :, 0], atol=2e-3)
        assert (now[1][table[1, counts[1] // 16], :, counts[1] % 16] == qkv[1, 6:]).all()


def test_a_graph_of_flex_attention_follows_a_table(gpu, stream):
    host = operands("float16", L=90, S=90)
    inputs, ids = [asarray(x) for x in host], asarray(np.zeros(90, np.int32))
    blocks = tvm_attn.create_block_mask(mods.documents(ids), None, None, 90, 90, block_size=16)
    out = asarray(np.zeros_like(host[0]))
    replay = captured(
        gpu, stream, lambda: tvm_attn.flex_attention(*inputs, block_mask=blocks, out=out)
    )
    ids.set(documents := np.arange(90) // 37)
    replay()
    assert_right(out.get(), None, reference.attention, *host, mask=documents[:, None] == documents)


def test_what_a_graph_cannot_hold_is_an_error(gpu, stream):
    q, k, v, out = map(asarray, [*operands("float16"), operands("float16")[0]])
    older = [tvm_attn.attention(q, k, v) for _ in range(2)]
    captured(gpu, stream, lambda: (older.pop(), tvm_attn.attention(q, k, v, out=out)))
    with pytest.raises(ValueError, match="out: got None while a graph is captured"):
        captured(gpu, stream, lambda: tvm_attn.attention(q, k, v))


@pytest.mark.parametrize("seed", [None, 5])
def test_each_replay_drops_other_pairs_unless_there_is_a_seed(gpu, stream, seed):
    # The weights are equal and V is the identity, so the result shows the pattern.
    zeros = np.zeros((1, 1, 32, 32), "float16")
    q, v, out = map(asarray, [zeros, zeros + np.eye(32, dtype="float16"), zeros])
    replay = captured(
        gpu, stream, lambda: tvm_attn.attention(q, q, v, dropout_p=0.5, seed=seed, out=out)
    )
    patterns = []
    for _ in range(3):
        replay()
        patterns.append(out.get() * 16)
        assert {*patterns[-1].flat} == {0, 1} and 0.4 < patterns[-1].mean() < 0.6
    for one, other in itertools.combinations(patterns, 2):
        assert (one == other).all() if seed else 0.4 < (one == other).mean() < 0.6


@pytest.mark.parametrize("dtype_name", ["float16", "float32"])
@pytest.mark.parametrize(
    "bad",
    [
        {"lengths": [2**62, 1]},
        {"lengths": [1, -(2**40)]},
        {"page_table": [[0], [2**30]]},
        {"page_table": [[-1], [0]]},
        {"beam_table": [[2**33] * 8] * 2},
    ],
    ids=str,
)
def test_a_bad_value_writes_nothing_and_is_reported_later(stream, dtype_name, bad):
    q, k, v = map(asarray, operands(dtype_name, L=1, S=8))
    tables = {name: asarray(np.array(x)) for name, x in ({"lengths": [8, 3]} | bad).items()}
    out = asarray(np.full((2, 4, 1, 33), 7, dtype_name)[..., 1:])  # unaligned, and so copied
    tvm_attn.decode(q, k, v, **tables, out=out)
    assert (out.get() == 7).all()
    with pytest.raises(
        ValueError, match=r"an earlier call of the decode kernel.*CUDA_LAUNCH_BLOCKING"
    ):
        tvm_attn.attention(q, k, v)
    assert np.isfinite(tvm_attn.attention(q, k, v).get()).all()


def test_a_step_stops_at_its_first_refusal(stream):
    _, *host = operands("float16", S=8)
    k, v = map(asarray, host)
    cos, sin = map(asarray, rotary_tables(4, 16))
    out, qkv = asarray(np.full((2, 4, 32), 7, "float16")), asarray(normal((2, 8, 32), "float16"))
    with pytest.raises(ValueError, match="a position outside the rotary table"):
        tvm_attn.decode_step(qkv, k, v, asarray(np.array([1, 4])), cos=cos, sin=sin, out=out)
        tvm_attn.synchronize()
    assert (out.get() == 7).all() and (k.get() == host[0]).all() and (v.get() == host[1]).all()


def test_tokens_that_cannot_fit_their_padding(gpu):
    x, starts = asarray(normal((5, 4))), asarray(offsets([4, 1]))
    with pytest.raises(ValueError, match="x: got 5 tokens, expected no more than 2 sequences of 0"):
        tvm_attn.restore_padding(x, starts, 0)
    tvm_attn.restore_padding(x, starts, 3)
    with pytest.raises(ValueError, match="too short a length"):
        tvm_attn.synchronize()


def test_a_library_that_names_no_stream_gets_its_errors_at_once(gpu, monkeypatch):
    q, k, v = map(asarray, operands("float16", L=1, S=8))
    lengths = asarray(np.array([9, 1]))
    monkeypatch.setattr(arrays, "cuda", None)
    with pytest.raises(ValueError, match="lengths: got 9 for sequence 0"):
        tvm_attn.decode(q, k, v, lengths)


def test_tensors_on_different_devices(gpu):
    host = operands("float16", L=1, S=8)
    q, k, v = map(asarray, host)
    lengths, table = np.array([8, 3]), tvm_attn.capture(asarray(normal((4,))))
    for name, call in {
        "k": lambda: tvm_attn.attention(q, host[1], v),
        "v": lambda: tvm_attn.attention(*host[:2], v),
        "mask": lambda: tvm_attn.attention(q, k, v, mask=np.ones(8, bool)),
        "out": lambda: tvm_attn.attention(q, k, v, out=host[0].copy()),
        "lengths": lambda: tvm_attn.decode(q, k, v, lengths),
        "k_cache": lambda: tvm_attn.write_cache(k, v, *host[1:]),
        "lses": lambda: tvm_attn.merge_states(q, normal((2, 4, 1))),
        "score_mod's tensor 1": lambda: tvm_attn.flex_attention(
            *host, score_mod=lambda s, b, h, i, j: s + table[h]
        ),
    }.items():
        with pytest.raises(
            ValueError, match=f"^{name}: got a tensor on (the CPU|cuda:0), expected one on"
        ):
            call()
    with pytest.raises(TypeError, match="q: got float64 on cuda:0"):
        tvm_attn.attention(*map(asarray, operands("float64")))


def test_a_kernel_that_the_driver_cannot_load_says_why(gpu):
    image = ctypes.create_string_buffer(b"\x50\xed\x55\xba\x01\x00\x10", 64)  # an empty fatbin
    with pytest.raises(RuntimeError, match="a driver at least as new as the nvcc that built it"):
        gpu.ask("cuModuleLoadData", image)
