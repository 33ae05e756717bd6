"""Models on these kernels against the same models with `eager`."""

import functools
import re
from unittest.mock import Mock

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tests.support import ROOT
from tests.transformers.quirks import MIXED
from tests.transformers.support import SMALL, assert_same_generation, padded_tokens, untrained
from tvm_attn.ops import forward
from tvm_attn.transformers import InPlaceCache

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [
    "Rain.",
    "The night train to Vienna was held at the border for two hours.",
    "Knead the dough until it is smooth, cover it, and leave it somewhere warm. " * 12,
]
pytestmark = pytest.mark.xdist_group("transformers")


@functools.cache
def pretrained(kind, name):
    """The model with `tvm_attn`, and with `eager`."""
    return [
        kind.from_pretrained(name, dtype=torch.float32, attn_implementation=implementation)
        for implementation in ("tvm_attn", "eager")
    ]


@pytest.mark.sampled(0)
@pytest.mark.hub
def test_fine_tuning_follows_sdpa():
    name, text = "distilbert/distilgpt2", " ".join((ROOT / "LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    no_dropout, losses = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0), []
    for implementation in ("tvm_attn", "sdpa"):
        model = AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=implementation, **no_dropout
        ).train()
        optimizer = torch.optim.AdamW(model.transformer.h.parameters(), 1e-4, fused=True)
        model.transformer.wte.requires_grad_(False)  # most of the time would go there
        for batch in tokens[: 20 * 64].view(20, 1, 64):
            with torch.enable_grad():
                loss = model(batch, labels=batch).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses[:20] == pytest.approx(losses[20:], abs=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_output_attentions(model_type):
    settings = SMALL if model_type == "llama" else {"n_embd": 64, "n_head": 2, "n_layer": 2}
    ours, eager = (
        model(**padded_tokens(), output_attentions=True).attentions
        for model in untrained(AutoModel, model_type, **settings)
    )
    assert len(ours) == 2
    torch.testing.assert_close(ours, eager)


def test_a_position_bias_learns_and_dropout_drops():
    settings = {"vocab_size": 99, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1}
    models = untrained(transformers.AutoModelForTextEncoding, "t5", **settings, num_heads=2)
    gradients = []
    for model in models:
        with torch.enable_grad():
            model(**padded_tokens()).last_hidden_state[..., 0].sum().backward()
        layer = model.encoder.block[0].layer[0].SelfAttention
        gradients.append(layer.relative_attention_bias.weight.grad)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    model = untrained(AutoModel, "llama", **SMALL, attention_dropout=0.5)[0].train()
    assert not torch.equal(*(model(**padded_tokens()).last_hidden_state for _ in range(2)))


@pytest.mark.hub
def test_minilm_in_int8():
    inputs = AutoTokenizer.from_pretrained(ENCODER)(SENTENCES, padding=True, return_tensors="pt")
    model = AutoModel.from_pretrained(ENCODER, attn_implementation="tvm_attn_int8")
    ours, eager = (
        (one(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
        for one in (model, pretrained(AutoModel, ENCODER)[1])
    )
    assert torch.cosine_similarity(ours, eager).min() > 0.999
    assert (ours - eager).norm() > 1e-4 * eager.norm()  # so it did quantize


@pytest.mark.hub
def test_minilm_on_a_padded_batch(monkeypatch):
    spy = Mock(wraps=forward.attention)
    monkeypatch.setattr(forward, "attention", spy)
    inputs = AutoTokenizer.from_pretrained(ENCODER)(SENTENCES, padding=True, return_tensors="pt")
    ours, eager = (m(**inputs).last_hidden_state for m in pretrained(AutoModel, ENCODER))
    torch.testing.assert_close(ours, eager, atol=2e-5, rtol=1e-5)
    assert spy.call_count == 6


@pytest.mark.sampled(2)
@pytest.mark.hub
@pytest.mark.parametrize(("count", "in_place"), [(1, False), (1, True), (2, True)])
def test_smollm2_generates_eagers_text(count, in_place):
    tokenizer = AutoTokenizer.from_pretrained(GENERATOR, padding_side="left")
    questions = ["What is the capital of France?", "Name three animals that live in the open sea."]
    chats = [[{"role": "user", "content": question}] for question in questions[:count]]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    models = pretrained(AutoModelForCausalLM, GENERATOR)
    cache = InPlaceCache(models[0].config) if in_place else None
    tokens = assert_same_generation(models, inputs, cache, max_new_tokens=24)
    assert "Paris" in tokenizer.decode(tokens[0])


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 1.0}),
        ("gpt_oss", {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
    ids=["plain", "window", "softcap", "sinks"],
)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(model_type, settings, cache):
    models = untrained(AutoModelForCausalLM, model_type, **SMALL, **settings)
    padded = padded_tokens()
    for inputs in (padded, {name: x[:1] for name, x in padded.items()}):
        assert_same_generation(models, inputs, max_new_tokens=8, cache_implementation=cache)


def test_position_bias_and_cross_attention():
    sizes = {"vocab_size": 99, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 2}
    models = untrained(transformers.AutoModelForSeq2SeqLM, "t5", **sizes, decoder_start_token_id=0)
    assert_same_generation(models, padded_tokens(), max_new_tokens=6)


def test_models_without_sdpa_take_causality_from_the_mask():
    """Splinter's layers do not say whether they are causal, and PEGASUS-X's say it wrongly."""
    tokens = {"input_ids": torch.arange(3, 15)[None]}
    sizes = {"vocab_size": 199, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2}
    for models, inputs in (
        (untrained(AutoModel, "splinter", **sizes), tokens),
        (
            untrained(AutoModel, "pegasus_x", **sizes, **decoder),
            {**tokens, "decoder_input_ids": tokens["input_ids"]},
        ),
    ):
        ours, eager = (model(**inputs).last_hidden_state for model in models)
        torch.testing.assert_close(ours, eager)


def test_a_layer_in_eval_mode_drops_nothing():
    layer, (q, k, v) = torch.nn.Module().eval(), torch.randn(3, 1, 2, 9, 32)
    attend = transformers.AttentionInterface()["tvm_attn"]
    assert torch.equal(
        attend(layer, q, k, v, None, dropout=0.5)[0], attend(layer, q, k, v, None)[0]
    )


@pytest.mark.parametrize("sliding_window", [6, 512])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_layers_that_take_only_the_last_queries(sliding_window, cache):
    """Gemma 4 drops the other queries before the layers that share their keys."""
    settings = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 32}
    settings |= {"layer_types": MIXED, "sliding_window": sliding_window}
    models = untrained(AutoModelForCausalLM, "gemma4_unified_text", **SMALL | settings)
    inputs = {"input_ids": padded_tokens()["input_ids"][:1]}
    ours, eager = (model(**inputs, logits_to_keep=3).logits for model in models)
    torch.testing.assert_close(ours, eager, atol=1e-3, rtol=0)
    assert_same_generation(models, inputs, max_new_tokens=2, cache_implementation=cache)


@pytest.mark.hub
def test_the_examples_in_the_docs_run():
    names = {}
    for code in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text(), re.S
    ):
        with torch.enable_grad():
            exec(code, names)
        if "backward()" in code:
            assert all(x.grad.isfinite().all() for x in names["model"].parameters())
        else:
            assert "Paris" in names["tokenizer"].decode(names.pop("tokens")[0])
