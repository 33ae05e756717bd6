"""The real engine, with and without the plugin. Small random models bring one feature each."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import tvm_attn
from tests.support import ROOT
from tvm_attn.bench.models import GENERATOR
from tvm_attn.vllm import register

VOCABULARY = 64
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**26,
    "max_model_len": 256,
    "max_num_batched_tokens": 64,  # Longer prompts go in chunks, beside other sequences' decoding.
    "max_num_seqs": 8,
    "block_size": 32,
    "skip_tokenizer_init": True,
}
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,  # With the usual small weights, attention would hardly matter.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40}


@contextmanager
def engine(model, with_plugin, **options):
    """Gives the engine, and a list that describes its calls of attention."""
    calls = []

    def watched(function):
        def call(q, *arguments, **keywords):
            counts = arguments[2].diff().tolist()
            calls.append(keywords | {"function": function.__name__, "counts": counts})
            return function(q, *arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_ATTN_VLLM", str(int(with_plugin)))
        # A new engine looks through all modules, and trips over this one, which "ngram" imports.
        patch.delitem(sys.modules, "llvmlite.binding.ffi", raising=False)
        for name in ("paged_attention", "varlen_attention"):
            patch.setattr(tvm_attn, name, watched(getattr(tvm_attn, name)))
        register()
        try:
            llm = vllm.LLM(str(model), **ENGINE | options)
            calls.clear()
            yield llm, calls
            llm.llm_engine.engine_core.shutdown()
        finally:
            AttentionBackendEnum.CPU_ATTN.clear_override()
            selector._cached_get_attn_backend.cache_clear()
            cleanup_dist_env_and_memory()


def both(model, work, **options):
    """Returns the plugin's result, stock vLLM's, and the plugin's calls."""
    with engine(model, False, **options) as (llm, calls):
        stock = work(llm)
        assert not calls
    with engine(model, True, **options) as (llm, calls):
        return work(llm), stock, calls


def random_model(folder, kind, auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | options))
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.uniform_(0, 4)
    model.save_pretrained(folder)
    return folder


def prompts(*lengths):
    """All begin with the same 70 tokens, as far as they reach."""
    generator = np.random.default_rng(0)
    prefix = generator.integers(3, VOCABULARY, 70).tolist()
    return [
        {"prompt_token_ids": (prefix + generator.integers(3, VOCABULARY, n).tolist())[:n]}
        for n in lengths
    ]


def greedy(llm, batch, tokens=12):
    settings = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    return llm.generate(batch, settings, use_tqdm=False)


def two_batches(llm):
    """The second finds the first's prefix in the cache."""
    return greedy(llm, prompts(5, 150, 33, 90)) + greedy(llm, prompts(120, 1, 80))


def assert_same_text(ours, stock):
    for mine, theirs in zip(ours, stock, strict=True):
        assert mine.outputs[0].token_ids == theirs.outputs[0].token_ids
        expected = pytest.approx(theirs.outputs[0].cumulative_logprob, abs=5e-3)
        assert mine.outputs[0].cumulative_logprob == expected


def has_mixed_batch(calls):
    return any(1 in call["counts"] and max(call["counts"]) > 8 for call in calls)


@pytest.mark.parametrize(
    ("kind", "config", "features"),
    [
        (
            "gemma2",
            GROUPED | ALTERNATING | {"head_dim": 64, "attn_logit_softcapping": 2.0},
            "softcap window",
        ),
        ("granite_swa", GROUPED | ALTERNATING | {"attention_multiplier": 0.1}, "sinks window"),
        ("bloom", {}, "score_mod"),
    ],
    ids=["softcap", "sinks", "alibi"],
)
def test_a_decoder(tmp_path, kind, config, features):
    ours, stock, calls = both(random_model(tmp_path, kind, **config), two_batches)
    assert_same_text(ours, stock)
    assert has_mixed_batch(calls) and any(x.num_cached_tokens for x in ours)
    for feature in features.split():
        assert any(call.get(feature) is not None for call in calls)


def test_layers_that_share_a_cache(tmp_path):
    config = GROUPED | ALTERNATING | {"head_dim": 64, "global_head_dim": 64}
    config |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    config |= {"layer_types": ALTERNATING["layer_types"] * 2}
    config |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 32}
    ours, stock, calls = both(random_model(tmp_path, "gemma4_text", **config), two_batches)
    assert_same_text(ours, stock)
    assert has_mixed_batch(calls)


def test_a_hybrid_of_attention_and_state(tmp_path):
    config = GROUPED | {"layer_types": ["conv", "full_attention"], "conv_dim": 256}
    config["block_dim"] = 256  # vLLM reads this, and transformers has no default for it.
    ours, stock, calls = both(random_model(tmp_path, "lfm2", **config), two_batches)
    assert_same_text(ours, stock)
    assert has_mixed_batch(calls)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculative_decoding(tmp_path, method):
    model = random_model(tmp_path / "target", "llama", **GROUPED)
    speculation = {"method": method, "num_speculative_tokens": 3}
    if method == "ngram":
        speculation |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    else:
        draft = random_model(tmp_path / "draft", "llama", num_hidden_layers=1, **GROUPED)
        speculation["model"] = str(draft)

    def work(llm):  # The last sequence runs into the model's greatest length.
        return two_batches(llm) + greedy(llm, prompts(248))

    with engine(model, False) as (llm, _):
        stock = work(llm)
    with engine(model, True, speculative_config=speculation) as (llm, calls):
        assert_same_text(work(llm), stock)
    assert any(Counter(call["counts"])[4] > 1 for call in calls)


@pytest.mark.parametrize(("narrow", "error"), [("float16", 1e-2), ("fp8", 0.3)])
def test_a_narrow_cache_under_a_float32_model(tmp_path, narrow, error):
    model = random_model(tmp_path, "llama", **GROUPED)
    results = []
    for dtype in ("auto", narrow):
        with engine(model, True, kv_cache_dtype=dtype) as (llm, _):
            outputs = greedy(llm, prompts(5, 150, 33, 90), 1)
            results.append([x.outputs[0].cumulative_logprob for x in outputs])
    assert results[0] != results[1] and results[0] == pytest.approx(results[1], abs=error)


@pytest.mark.parametrize(
    ("kind", "config"),
    [("bert", {}), ("modernbert", {"local_attention": 32, "cls_token_id": 1, "sep_token_id": 2})],
)
def test_an_encoder(tmp_path, kind, config):
    def work(llm):
        outputs = llm.embed(prompts(5, 150, 33, 90), use_tqdm=False)
        return [x.outputs.embedding for x in outputs]

    model = random_model(tmp_path, kind, transformers.AutoModel, **config)
    transformers.BertTokenizer().save_pretrained(model)  # vLLM asks for one, which goes unused.
    options = {"runner": "pooling", "skip_tokenizer_init": False, "max_num_batched_tokens": 256}
    ours, stock, calls = both(model, work, **options)
    np.testing.assert_allclose(ours, stock, atol=1e-4)
    assert {call["function"] for call in calls} == {"varlen_attention"}
    assert any("window" in call for call in calls) == (kind == "modernbert")


@pytest.mark.hub
def test_cross_attention_in_whisper():
    time = np.arange(32000, dtype=np.float32) / 16000
    batch = [
        {
            "prompt": "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>",
            "multi_modal_data": {"audio": (np.sin(pitch * time * (1 + time)), 16000)},
        }
        for pitch in (900, 4000)
    ]
    options = {"skip_tokenizer_init": False, "max_num_batched_tokens": 4096, "max_num_seqs": 2}
    ours, stock, calls = both("openai/whisper-tiny", lambda llm: greedy(llm, batch, 6), **options)
    assert_same_text(ours, stock)
    assert {call["causal"] for call in calls} == {True, False}


@pytest.mark.hub
def test_smollm2_gives_stock_tokens_on_mixed_batches_with_prefix_caching():
    story = " ".join(f"On day {n} the ship sailed {n * 7 % 31} miles." for n in range(1, 15))
    first = ["The capital of France is", story + " On day", "def fibonacci(n):", story[:300]]
    second = [story + " In all, the ship", "Once upon a time", story + " The captain said"]

    def work(llm):
        return greedy(llm, first, 24) + greedy(llm, second, 24)

    options = {"skip_tokenizer_init": False, "block_size": 128, "kv_cache_memory_bytes": 2**28}
    ours, stock, calls = both(GENERATOR, work, enable_prefix_caching=True, **options)
    assert_same_text(ours, stock)
    assert has_mixed_batch(calls) and ours[-1].num_cached_tokens == 128


def test_the_variable_alone_reaches_a_compiled_model_in_a_worker_process(tmp_path):
    """These are vLLM's defaults: its own processes, bound threads and torch.compile."""
    model = str(random_model(tmp_path / "model", "llama", **GROUPED))
    batch, record = prompts(5, 150, 33, 90), tmp_path / "calls.jsonl"
    with engine(model, False) as (llm, _):
        expected = [list(x.outputs[0].token_ids) for x in greedy(llm, batch)]
    code = """
import json, sys, vllm
model, options, batch = json.loads(sys.argv[1])
settings = vllm.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
outputs = vllm.LLM(model, **options).generate(batch, settings, use_tqdm=False)
print("tokens:", json.dumps([list(x.outputs[0].token_ids) for x in outputs]))
"""
    environment = os.environ | {
        "TVM_ATTN_VLLM": "1",
        "TVM_ATTN_RECORD": str(record),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "auto",
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
    }
    arguments = json.dumps([model, ENGINE | {"enforce_eager": False}, batch])
    done = subprocess.run(
        [sys.executable, "-c", code, arguments],
        env=environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert f"tokens: {json.dumps(expected)}" in done.stdout, done.stdout + done.stderr
    assert "tvm-attn runs decoder attention" in done.stdout
    shapes = [json.loads(line)["shape"] for line in record.read_text().splitlines()]
    assert any(shape and shape[0] > 1 for shape in shapes)
