"""Models on these kernels against the same models with `eager`."""

import copy
import functools
from unittest.mock import Mock

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import tvm_attn.transformers
from tests.support import ROOT
from tvm_attn.ops import forward
from tvm_attn.transformers import InPlaceCache

tvm_attn.transformers.register()
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [
    "Rain.",
    "The night train to Vienna was held at the border for two hours.",
    "Knead the dough until it is smooth, cover it, and leave it somewhere warm. " * 12,
]
SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
SMALL |= {"initializer_range": 0.2}
pytestmark = pytest.mark.xdist_group("transformers")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@functools.cache
def pretrained(kind, name):
    """The model with `tvm_attn`, and with `eager`."""
    return [
        kind.from_pretrained(name, dtype=torch.float32, attn_implementation=implementation)
        for implementation in ("tvm_attn", "eager")
    ]


def untrained(kind, model_type, **settings):
    models = []
    for implementation in ("tvm_attn", "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **settings)
        models.append(kind.from_config(config, attn_implementation=implementation).eval())
    return models


def padded_tokens():
    tokens = torch.randint(3, 99, (3, 21), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(21) >= torch.tensor([[0], [5], [19]])
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def assert_same_generation(models, inputs, cache=None, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours = models[0].generate(**inputs, **options, cache=cache)
    eager = models[1].generate(**inputs, **options)
    assert torch.equal(ours.sequences, eager.sequences)
    torch.testing.assert_close(ours.logits, eager.logits, atol=1e-3, rtol=1e-4)
    return ours.sequences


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
    for one, other in zip(ours, eager, strict=True):  # eager lets padding attend
        torch.testing.assert_close(one[:, :, 19:], other[:, :, 19:])


def test_a_position_bias_learns_and_dropout_drops():
    settings = {"vocab_size": 99, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1}
    models, gradients = (
        untrained(transformers.AutoModelForTextEncoding, "t5", **settings, num_heads=2),
        [],
    )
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


@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"max_new_tokens": 300, "min_new_tokens": 300}, {"max_new_tokens": 8, "num_beams": 3}],
)
def test_the_in_place_cache_grows_and_reorders(options, with_config):
    models = untrained(AutoModelForCausalLM, "gemma2", **SMALL, sliding_window=6)
    cache = InPlaceCache(models[0].config if with_config else None)
    assert_same_generation(models, padded_tokens(), cache, **options)


def test_the_in_place_cache_copies_nothing_to_append_or_crop():
    cache, states = InPlaceCache(), torch.randn(2, 2, 9, 32)
    start = cache.update(states[:, :, :6], states[:, :, :6], 0)[0].data_ptr()
    cache.crop(-2)
    saved = copy.deepcopy(cache)
    keys, values = cache.update(states[:, :, 4:], -states[:, :, 4:], 0)
    saved.update(states, states, 0)
    assert keys.data_ptr() == start and torch.equal(keys, states)
    assert torch.equal(values[:, :, 4:], -states[:, :, 4:])
    layer = cache.layers[0]
    layer.keys, layer.values = keys[:, :, ::2], values[:, :, ::2]  # as an eviction policy might
    assert torch.equal(cache.update(states, states, 0)[0][:, :, :5], states[:, :, ::2])
    with pytest.raises(ValueError, match="cache: got states"):
        cache.update(states[:1], states[:1], 0)


def test_a_prompt_in_two_pieces():
    ours, eager = untrained(AutoModelForCausalLM, "llama", **SMALL)
    tokens = padded_tokens()["input_ids"][:1]
    cache = InPlaceCache()
    ours(tokens[:, :12], cache=cache)
    later = ours(tokens[:, 12:], cache=cache).logits
    torch.testing.assert_close(later, eager(tokens).logits[:, 12:], atol=1e-4, rtol=1e-4)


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


def test_a_model_compiles_without_a_graph_break():
    ours, eager = untrained(AutoModelForCausalLM, "llama", **SMALL)
    tokens = padded_tokens()["input_ids"][:1]
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(tokens).logits, eager(tokens).logits, atol=1e-4, rtol=1e-4)


def test_a_model_that_computes_attention_itself_is_refused():
    with pytest.raises(ValueError, match="attn_implementation"):
        model, _ = untrained(AutoModelForCausalLM, "bloom", vocab_size=99)
        model(**padded_tokens())
