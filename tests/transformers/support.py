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
