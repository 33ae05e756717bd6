"""`generate_batch` against `generate` with `eager`."""

from unittest.mock import Mock

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from tests.transformers import tiny
from tests.transformers.support import SMALL, generate_batch, generate_each, prompts, untrained
from tvm_attn.ops import forward, paged
from tvm_attn.transformers.mixed_batch import MixedBatch, PagedStates

pytestmark = pytest.mark.xdist_group("transformers")


def assert_generates_alike(ours, eager, **settings):
    torch.testing.assert_close(
        generate_batch(ours, prompts(), 9, **settings),
        generate_each(eager, prompts(), 9),
        atol=2e-4,
        rtol=0,
    )


@pytest.fixture
def paged_calls(monkeypatch):
    spy = Mock(wraps=paged.paged_attention)
    monkeypatch.setattr(paged, "paged_attention", spy)
    return spy.call_args_list


@pytest.mark.parametrize("max_batch_tokens", [7, 128])
def test_the_cache_is_read_in_place_and_no_mask_is_written(
    max_batch_tokens, paged_calls, monkeypatch
):
    monkeypatch.setattr(MixedBatch, "compute", None)
    monkeypatch.setattr(PagedStates, "compute", None)
    models = untrained(AutoModelForCausalLM, "llama", **SMALL)
    assert_generates_alike(*models, max_batch_tokens=max_batch_tokens)
    assert paged_calls and all(call.args[1].shape[2] == 4 for call in paged_calls)
    assert models[0].config._attn_implementation == "tvm_attn"


def test_a_cache_too_small_for_all_requests():
    assert_generates_alike(*untrained(AutoModelForCausalLM, "llama", **SMALL), num_blocks=12)


@pytest.mark.parametrize(("window", "is_read_in_place"), [(3, True), (6, False), (8, True)])
def test_a_ring_of_pages(window, is_read_in_place, paged_calls):
    """Pages hold four tokens, so a full ring of six has a short page in its middle."""
    models = untrained(AutoModelForCausalLM, "mistral", **SMALL, sliding_window=window)
    assert_generates_alike(*models)
    assert any(call.args[4].max() == window for call in paged_calls) == is_read_in_place


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"attn_logit_softcapping": 1.0}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
    ids=["softcap", "sinks"],
)
def test_full_and_sliding_layers_together(model_type, settings):
    models = untrained(AutoModelForCausalLM, model_type, **SMALL, **settings, sliding_window=8)
    assert_generates_alike(*models)


@pytest.mark.parametrize("name", ["DeepseekV3", "DiffLlama", "Doge"])
def test_a_model_that_computes_with_its_cached_keys_or_its_mask(name):
    kind = getattr(transformers, f"{name}ForCausalLM")
    assert_generates_alike(*(tiny.tiny_model(kind, x) for x in ("tvm_attn", "eager")))


def test_a_padded_step(monkeypatch):
    """Compiling pads a step's queries and keys past its offsets."""
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    models = untrained(AutoModelForCausalLM, "gemma2", **SMALL, sliding_window=8)
    padding = {"q_padding_interval_size": 8, "kv_padding_interval_size": 16}
    assert_generates_alike(*models, default_compile_level=1, **padding)


def test_eight_bits_stay_eight_bits(monkeypatch):
    attention, quantized = forward.attention, []

    def unquantized(*args, quantize, **options):
        quantized.append(quantize)
        return attention(*args, **options)

    monkeypatch.setattr(forward, "attention", unquantized)
    ours, eager = untrained(AutoModelForCausalLM, "mistral", **SMALL, sliding_window=8)
    ours.set_attn_implementation("tvm_attn_int8")
    assert_generates_alike(ours, eager)
    assert set(quantized) == {"int8"}


def test_other_implementations_are_left_alone(paged_calls):
    eager = untrained(AutoModelForCausalLM, "llama", **SMALL)[1]
    assert_generates_alike(eager, eager)
    assert not paged_calls
