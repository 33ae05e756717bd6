"""`InPlaceCache` against the stock cache."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, DynamicCache

from tests.transformers.support import SMALL, assert_same_generation, padded_tokens, untrained
from tvm_attn.transformers import InPlaceCache
from tvm_attn.transformers.formats import NarrowStates

pytestmark = pytest.mark.xdist_group("transformers")
ACTIONS = ["append"] * 3 + ["crop"] * 2 + ["fork", "keep", "reorder", "reset", "widen", "infer"]


@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"max_new_tokens": 30, "min_new_tokens": 30}, {"max_new_tokens": 8, "num_beams": 3}],
)
def test_the_in_place_cache_grows_and_reorders(options, with_config, monkeypatch):
    monkeypatch.setattr("tvm_attn.transformers.cache._SPARE_TOKENS", 2)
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


def forked(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


def play(kind, steps):
    """Every tensor that the steps leave in a cache, or have kept from one."""
    caches, kept = [kind()], []
    caches[0].update(*torch.zeros(2, 2, 1, 4, 2), 0)
    for number, (action, which, count) in enumerate(steps, 1):
        cache = caches[which % len(caches)]
        states = number + torch.arange(2.0 * count * 2).view(2, 1, count, 2) / 64
        if action in ("append", "widen", "infer"):
            with torch.inference_mode(action == "infer"):
                cache.update(states.double() if action == "widen" else states, -states, 0)
        elif action == "crop":
            cache.crop(-count)
        elif action == "fork":
            caches.append(forked(cache))
        elif action == "keep" and cache.get_seq_length():
            kept.append(cache.layers[0].keys[:, :, -count:])
        elif action == "reorder":
            cache.reorder_cache(torch.tensor([1, 0]))
        elif action == "reset":
            cache.reset()
    return kept + [(cache.layers[0].keys, cache.layers[0].values) for cache in caches]


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 2), st.integers(1, 4)), min_size=6)
)
def test_any_use_leaves_what_the_stock_cache_would(steps):
    torch.testing.assert_close(play(InPlaceCache, steps), play(DynamicCache, steps), atol=0, rtol=0)


@pytest.mark.parametrize(
    "actions",
    ["fork append append", "crop fork append append", "fork crop append", "keep crop append"],
)
def test_an_append_changes_no_tensor_that_was_handed_out(actions):
    steps = [(action, n // 2, 2) for n, action in enumerate(actions.split(), 1)]
    steps += [("append", 0, 2)]
    torch.testing.assert_close(play(InPlaceCache, steps), play(DynamicCache, steps), atol=0, rtol=0)


@pytest.mark.parametrize("learning", ["proj", "1.self_attn.q_proj"])
def test_a_backward_pass_through_several_calls(learning):
    """Where only queries learn, autograd saves keys that need no gradient themselves."""
    model, gradients = untrained(AutoModelForCausalLM, "llama", **SMALL)[0], []
    for name, weight in model.named_parameters():
        weight.requires_grad_(learning in name)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    tokens = padded_tokens()["input_ids"][:1]
    for cache in (InPlaceCache(), DynamicCache()):
        model(tokens[:, :5], cache=cache)
        with torch.enable_grad():
            loss = model(tokens[:, 5:9], cache=cache).logits.square().mean()
            cache.crop(-2)
            loss = loss + model(tokens[:, 9:], cache=cache).logits.square().mean()
        model(tokens[:, :1], cache=cache)
        gradients.append(torch.autograd.grad(loss, weights))
    torch.testing.assert_close(*gradients)


class RoundingCache(DynamicCache):
    """The stock cache, holding the values that a narrow one would."""

    narrow = torch.float16

    def update(self, keys, values, *args, **options):
        keys, values = (x.to(self.narrow).float() for x in (keys, values))
        return super().update(keys, values, *args, **options)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_a_narrow_cache_is_read_in_place(narrow, monkeypatch):
    # With one layer of each kind, both runs round the same numbers.
    for kind in ("sliding_attention", "full_attention"):
        settings = {"num_hidden_layers": 1, "layer_types": [kind], "sliding_window": 6}
        ours, eager = untrained(AutoModelForCausalLM, "ministral", **SMALL | settings)
        cache, rounding = InPlaceCache(ours.config, dtype=narrow), RoundingCache(config=ours.config)
        rounding.narrow = narrow
        tokens, mask = padded_tokens().values()
        mask[2, 9:] = 1
        for start, end in ((0, 12), (12, 17), (17, 18), (18, 19)):
            inputs = {"input_ids": tokens[:, start:end], "attention_mask": mask[:, :end]}
            with monkeypatch.context() as patch:
                if start:
                    patch.setattr(NarrowStates, "compute", None)
                logits = ours(**inputs, cache=cache).logits
            expected = eager(**inputs, cache=rounding).logits
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
        assert cache.layers[0].keys.dtype == cache.layers[0].values.dtype == narrow


@pytest.mark.parametrize(
    ("keys", "values", "error"), [(torch.float8_e4m3fn, torch.int8, 0.05), ("int4", None, 0.15)]
)
def test_a_quantized_cache_is_read_in_place_and_by_any_attention(keys, values, error, monkeypatch):
    states = torch.randn(2, 2, 5, 32, generator=torch.Generator().manual_seed(0))
    for kept in InPlaceCache(dtype=keys, value_dtype=values).update(states, states, 0):
        assert 0 < (kept - states).norm() < error * states.norm()
    settings = SMALL | {"num_hidden_layers": 1, "head_dim": 32}
    ours, eager = untrained(AutoModelForCausalLM, "llama", **settings)
    caches = [InPlaceCache(dtype=keys, value_dtype=values) for _ in range(2)]
    tokens = padded_tokens()["input_ids"]
    for piece in tokens[:, :12], tokens[:, 12:13]:
        with monkeypatch.context() as patch:
            patch.setattr(NarrowStates, "compute", None)
            logits = ours(piece, cache=caches[0]).logits
        expected = eager(piece, cache=caches[1]).logits
        assert (logits - expected).norm() < error / 10 * expected.norm()
        for cache in caches:
            cache.crop(-2)
            cache.reorder_cache(torch.tensor([2, 0, 0]))


@pytest.mark.parametrize("learning", ["proj", "q_proj"])
def test_a_narrow_cache_under_any_attention_and_with_gradients(learning):
    tokens, gradients = padded_tokens()["input_ids"][:1], []
    ours, eager = untrained(AutoModelForCausalLM, "llama", **SMALL | {"num_hidden_layers": 1})
    for model in (ours, eager):
        for name, weight in model.named_parameters():
            weight.requires_grad_(learning in name)
        cache = InPlaceCache(dtype=torch.float16)
        model(tokens[:, :9], cache=cache)
        with torch.enable_grad():
            model(tokens[:, 9:], cache=cache).logits.square().mean().backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.weight.grad)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wrong", [torch.uint8, "float16"])
def test_a_cache_of_another_dtype_is_refused(wrong):
    with pytest.raises(TypeError, match="dtype: got"):
        InPlaceCache(dtype=wrong)


def test_compiled_and_eager_steps_share_a_cache():
    ours, eager = untrained(AutoModelForCausalLM, "llama", **SMALL | {"num_hidden_layers": 1})
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    tokens, cache = padded_tokens()["input_ids"][:1, :12], InPlaceCache()
    steps = zip((ours, compiled, ours), tokens.split([10, 1, 1], 1), strict=True)
    with torch.no_grad():
        logits = torch.cat([model(piece, cache=cache).logits for model, piece in steps], 1)
        torch.testing.assert_close(logits, eager(tokens).logits, atol=1e-4, rtol=1e-4)
