"""A causal language model as ONNX, with its cache as inputs and outputs."""

import inspect
import warnings

import torch
import transformers


class WithCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self.keyword = "cache" if is_renamed else "past_key_values"

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache()
        for n in range(len(past) // 2):
            cache.update(past[2 * n], past[2 * n + 1], n)
        options = {"attention_mask": attention_mask, "position_ids": position_ids}
        logits = self.model(input_ids, use_cache=True, **options, **{self.keyword: cache}).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export_with_cache(model, path, opset):
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = config.hidden_size // config.num_attention_heads
    past = [torch.zeros(2, heads, 5, width) for _ in range(2 * config.num_hidden_layers)]
    ids, places = torch.ones(2, 3, dtype=torch.long), torch.arange(5, 8).repeat(2, 1)
    new, parts = {0: "batch", 1: "tokens"}, range(len(past))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            WithCache(model).eval(),
            (ids, torch.ones(2, 8, dtype=torch.long), places, past),
            path,
            input_names=[
                "input_ids",
                "attention_mask",
                "position_ids",
                *(f"past{n}" for n in parts),
            ],
            output_names=["logits", *(f"present{n}" for n in parts)],
            dynamic_shapes=(
                new,
                {0: "batch", 1: "total"},
                new,
                [{0: "batch", 2: "past"}] * len(past),
            ),
            opset_version=opset,
            verbose=False,
        )
    return path
