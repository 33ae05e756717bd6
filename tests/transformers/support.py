"""Small models, each with `tvm_attn` and with `eager`."""

import torch
import transformers

SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
SMALL |= {"initializer_range": 0.2}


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


def prompts():
    """The last shares whole pages with the first, and one is a single token."""
    random = torch.Generator().manual_seed(0)
    drawn = [torch.randint(3, 99, (n,), generator=random).tolist() for n in (21, 1, 8, 30)]
    return [*drawn, drawn[0][:14] + drawn[2]]


def generate_batch(model, prompts, count, **settings):
    """Each prompt's greedy tokens and their log-probabilities, by continuous batching."""
    settings = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 16} | settings
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**settings, return_logprobs=True),
    ).values()
    assert [result.error for result in results] == [None] * len(prompts)
    return [(torch.tensor(x.generated_tokens), torch.tensor(x.logprobs)) for x in results]


def generate_each(model, prompts, count):
    """The same by `generate`, one prompt at a time."""
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    results = []
    for prompt in prompts:
        tokens = torch.tensor([prompt])
        result = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        logprobs = torch.cat(result.logits).log_softmax(-1).amax(-1)
        results.append((result.sequences[0, len(prompt) :], logprobs))
    return results
