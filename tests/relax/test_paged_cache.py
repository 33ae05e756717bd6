"""`PagedKVCache` in TVM's runtime, against `TIRPagedKVCache` and against the definition."""

import functools

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode, TIRPagedKVCache, _prepare_yarn_rope_scaling
from tvm.relax.frontend.nn.llm.position_embedding import llama_rope_with_position_map

from tests.relax.paged_decoder import KV, TARGET, Decoder, H, module_for
from tests.support import D, normal, run_python
from tvm_attn.relax import PagedKVCache
from tvm_attn.relax.paged.rotary import split_rotary

pytestmark = pytest.mark.xdist_group("paged cache")
WINDOW = 24


@functools.cache
def built(kind, rope_mode):
    return tvm.compile(module_for(kind, rope_mode=rope_mode), TARGET)


@functools.cache
def plain(dtype):
    """It rotates nothing, and its second layer has a window."""
    layers = {"attn_kind": ["mha", "mha_sliding"], "layer_sliding_window_size": WINDOW}
    module = module_for(PagedKVCache, rope_mode=RopeMode.NONE, dtype=dtype, **layers)
    return tvm.compile(module, TARGET)


def tokens(count, seed, dtype="float32"):
    return normal((count, H + 2 * KV, D), dtype, seed)


def definition(qkv, sees):
    """The last tokens of `qkv` are the queries, one for each row of `sees`."""
    q, k, v = np.split(qkv.astype("float64"), [H, H + KV], 1)
    k, v = (x.repeat(H // KV, 1) for x in (k, v))
    weights = np.exp(np.einsum("ihd,jhd->hij", q[-len(sees) :], k) / D**0.5) * sees
    return np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)


COUNTS = st.dictionaries(st.integers(0, 3), st.sampled_from([1, 1, 1, 2, 16, 29]), min_size=1)


@pytest.fixture(scope="module", params=[RopeMode.NORMAL, RopeMode.NONE], ids=["rope", "no rope"])
def rope_mode(request):
    if request.param == RopeMode.NONE and not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    return request.param


@settings(max_examples=15)
@given(st.lists(COUNTS, min_size=2, max_size=5), st.integers(0, 40), st.booleans())
def test_any_steps_equal_those_on_tvms_own_kernels(rope_mode, steps, shared, slides):
    """Two sequences share a prefix. With `slides`, two others keep a window, one with sinks."""
    results = []
    for kind in (PagedKVCache, TIRPagedKVCache):
        decoder = Decoder(built(kind, rope_mode), slides, capacity=1024)
        for sequence in (0, 2, 3):
            decoder.call("kv_state_add_sequence", sequence)
        for sequence, sinks in ((2, 0), (3, 5)) if slides else ():
            decoder.call("attention_kv_cache_enable_sliding_window_for_seq", sequence, 35, sinks)
        found = [decoder.step({0: 40}, tokens(40, 0))]
        decoder.call("kv_state_fork_sequence", 0, 1, shared)
        for n, counts in enumerate(steps, 1):
            found.append(decoder.step(counts, tokens(sum(counts.values()), n)))
        results.append(np.concatenate(found, 1))
    np.testing.assert_allclose(*results, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("kind", ["float32", "float16"])
def test_a_layer_with_a_window(kind, request):
    if kind != "float32" and not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    decoder, qkv, done = Decoder(plain(kind)), tokens(100, 0, kind), 0
    decoder.call("kv_state_add_sequence", 0)
    for count in (20, 1, 9, 1, 1, 24, 17, 1):
        results = decoder.step({0: count}, qkv[done : done + count])
        distance = np.arange(done, done + count)[:, None] - np.arange(done + count)
        done += count
        for result, window in zip(results, (np.inf, WINDOW), strict=True):
            exact = definition(qkv[:done], (distance >= 0) & (distance < window))
            np.testing.assert_allclose(result, exact, atol=1e-5 if kind == "float32" else 4e-3)


def test_a_tree_of_drafts_that_grows():
    """TVM 0.27 cannot run this on the CPU: it passes its two tree kernels in the wrong order."""
    decoder, prompt = Decoder(plain("float32")), 19
    parents = [-1, 0, 0, 1, 2, 2, 4]
    sees = np.tri(prompt + len(parents), dtype=bool)
    for node, parent in enumerate(parents, prompt):
        sees[node] = sees[prompt + parent]
        sees[node, node] = True
    qkv = [tokens(len(sees), seed) for seed in (0, 1)]
    for sequence in (0, 1):
        decoder.call("kv_state_add_sequence", sequence)
        decoder.step({sequence: prompt}, qkv[sequence][:prompt])
    for start, stop in ((0, 4), (4, 7)):
        rows = slice(prompt + start, prompt + stop)
        new = np.concatenate([x[rows] for x in qkv])
        result, _ = decoder.step(dict.fromkeys((0, 1), stop - start), new, parents[start:stop] * 2)
        exact = [definition(x[: rows.stop], sees[rows, : rows.stop]) for x in qkv]
        np.testing.assert_allclose(result, np.concatenate(exact), atol=1e-5)


YARN = {"rope_type": "yarn", "factor": 4, "beta_fast": 32, "beta_slow": 1}
LLAMA = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    "scaling", [{"rope_type": "gptj"}, YARN, LLAMA], ids=lambda x: x["rope_type"]
)
def test_the_rotation_is_tvms(scaling, request):
    if not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    scaling = _prepare_yarn_rope_scaling(scaling | {"original_max_position_embeddings": 64}, 500)
    given = {"num_attention_heads": H, "num_key_value_heads": KV, "qk_head_dim": D}
    given |= {"dtype": "float32", "rotary_dim": 20, "rope_scale": 0.5, "rope_theta": 500}
    own = llama_rope_with_position_map(500, 0.5, D, H, KV, "float32", scaling, 20)
    inputs = [*map(tvm.runtime.tensor, (tokens(3, 0), np.array([0, 7, 90], "int32")))]
    results = []
    for function in (split_rotary(given, scaling), own):
        outputs = [tvm.runtime.empty((3, count, D), "float32") for count in (H, KV, KV)]
        tvm.compile(function.with_attr("global_symbol", "main"), TARGET)(*inputs, *outputs, 1)
        results.append(np.concatenate([x.numpy() for x in outputs], 1))
    np.testing.assert_allclose(*results, atol=1e-5)


def test_an_exported_library_needs_only_tvm(request, tmp_path):
    if not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    plain("float32").export_library(tmp_path / "decoder.so")
    np.save(tmp_path / "qkv.npy", tokens(9, 0))
    code = f"""
        import os, sys, numpy as np, tvm, tvm_ffi
        os.chdir({str(tmp_path)!r})
        machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("decoder.so"), tvm.cpu())
        cache = machine["create"](tvm.runtime.empty((1, 64, 64, 16, 0), "bool"))
        tvm.get_global_func("vm.builtin.kv_state_add_sequence")(cache, 0)
        begin = tvm.get_global_func("vm.builtin.kv_state_begin_forward")
        begin(cache, tvm_ffi.Shape([0]), tvm_ffi.Shape([9]))
        results = machine["attend"](tvm.runtime.tensor(np.load("qkv.npy")[None]), cache)
        np.save("out.npy", results[0].numpy()[0])
        assert "tvm_attn" not in sys.modules
    """
    run_python(code)
    exact = definition(tokens(9, 0), np.tri(9))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), exact, atol=1e-5)


def test_inline_rotation_says_that_it_keeps_tvms_kernels():
    with pytest.warns(UserWarning, match="keeps TVM's scalar attention"):
        module_for(PagedKVCache, rope_mode=RopeMode.INLINE)


def test_support_for_windows_says_once_that_it_keeps_tvms_kernels(request, capfd):
    if not request.config.getoption("full_grid"):
        pytest.skip("it needs a module that has not warned yet")
    executable = tvm.compile(module_for(PagedKVCache), TARGET)
    for slides in (False, True):
        decoder = Decoder(executable, slides)
        decoder.call("kv_state_add_sequence", 0)
        for count in (5, 1):
            decoder.step({0: count}, tokens(count, 0))
        assert capfd.readouterr().err.count("keeps TVM's scalar attention") == slides


@pytest.mark.parametrize(
    "change",
    [{"dtype": "float64"}, {"v_head_dim": 16}, {"qk_head_dim": 2048}, {"target": "cuda"}],
)
def test_what_the_kernels_lack_is_refused(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))}: got"):
        module_for(PagedKVCache, **change)
