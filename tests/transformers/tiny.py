"""Shrinks any architecture of transformers, and turns its optional attention features on."""

import copy
import dataclasses
import importlib
import re

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from tests.transformers.quirks import SETTINGS

VOCABULARY = 160
FIRST_SPECIAL_TOKEN = 100
WIDTH, HEAD, LAYERS = 64, 32, 4
MOST_PARAMETERS = 50_000_000

# A field that matches is cut down to the size. The first match counts.
SIZES = {
    r".*vocab(_size)?(_per_layer_input)?|num_embeddings": VOCABULARY,
    r"(swa_)?qk_(nope|rope)_head_dim|rotary_dim": HEAD // 2,
    r".*head_dim|d_kv|d_head|dim_head|kv_channels|mamba_d_head|base_channels": HEAD,
    r"mamba_n(um)?_heads|num_filters": 4,
    r".*(n_groups|o_groups|topk_group|n_group)": 1,
    r".*heads?|num_attention_groups": 2,
    r".*(experts_per_tok(en)?|moe_topk|top_k_experts|moe_k|moe_top_k)": 2,
    r".*(routed|local|num)_experts|zero_expert_num": 4,
    r"(.*_)?(num|n)_(\w+_)?layers?|(.*coder_)?layers|depth|num_blocks": LAYERS,
    r".*(_rank|d_state|state_size)|hidden_size_per_layer_input": 16,
    r"(mamba_)?chunk_size": 8,
    r".*(hidden|intermediate|embed|embedding|ffn|mlp|feedforward|projection)_(size|dim).*": WIDTH,
    r"d_model|d_ff|d_inner|n_embd|n_inner|dim|emb_dim|dim_feedforward|(vision_)?output_dim": WIDTH,
    r"adapter_(in|out|input)_(dim|size)|upsample_(groups|initial_channel)|codebook_dim": WIDTH,
    r"num_queries|num_query_tokens": 6,
}
# These have to be given, though their default is None.
REQUIRED = r"vocab_size|num_key_value_heads|n_routed_experts|num_experts_per_tok"
# These make windows, chunks and sparse choices smaller than a prompt.
FEATURES = {
    r"sliding_window(_size)?|local_attention|attention_chunk_size|keep_window_size": 6,
    r"local_radius|index_topk|indexer_budget|index_pool_size": 8,
    r"index_block_size|global_block_size": 4,
    r"index_topk_blocks|index_kpool|index_compression|index_num_(local|sink)_tokens": 2,
    r"max_window_layers|sliding_window_pattern": 2,
    r"use_sliding_window": True,
    r"attn_logit_softcapping": 2.0,
}
# The config works these out from the others.
DERIVED = r"qk_head_dim|num_layers_per_stack|index_layers|attention_types|per_layer_config"


def model_classes(model_type):
    """The architecture's model that generates, and its bare model if that may attend otherwise."""
    config = CONFIG_MAPPING[model_type]
    code = importlib.import_module(config.__module__.replace("configuration_", "modeling_"))
    classes = [
        kind
        for name, kind in vars(code).items()
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel)
        if kind.config_class is config and not re.search("Pre[tT]rainedModel", name)
    ]
    generating = [kind for kind in classes if issubclass(kind, transformers.GenerationMixin)]
    generating.sort(key=lambda kind: bool(re.search("ForCausalLM|TextToUnit", kind.__name__)))
    bare = [kind for kind in classes if kind.__name__ == config.__name__[:-6] + "Model"]
    if generating and not hasattr(config, "is_decoder"):
        return generating[:1]
    return list(dict.fromkeys(generating[:1] + (bare or classes)[:1]))


def tiny_config(kind):
    config = kind.config_class
    settings = _shrunk(config())
    if issubclass(kind, transformers.GenerationMixin) and not settings.get("is_encoder_decoder"):
        settings |= {name: True for name in settings if name == "is_decoder"}
    return config(**settings)


def tiny_model(kind, implementation):
    """The model, with weights large enough that a wrong key changes its output."""
    torch.manual_seed(0)
    model = kind._from_config(tiny_config(kind), attn_implementation=implementation).eval()
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
            weight.data += torch.randn_like(weight) * min(spread, 0.15)
    return model


def count_parameters(kind):
    with torch.device("meta"):
        return kind._from_config(tiny_config(kind), attn_implementation="eager").num_parameters()


def _shrunk(config):
    """The keywords for a small config like this one."""
    fields = [field for field in dataclasses.fields(config) if field.name in vars(config)]
    settings = {field.name: vars(config)[field.name] for field in fields}
    unused_tokens = iter(range(FIRST_SPECIAL_TOKEN, VOCABULARY))
    layers = settings.get("num_hidden_layers")
    # A model of stages has a head count or a width for each, and they have to fit its first width.
    has_stages = any(name in settings for name in ("depths", "blocks_per_stage"))
    for name, value in settings.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = type(value)(**_shrunk(value))
        elif re.fullmatch(r".*token_(id|index)", name):
            settings[name] = _special_token(name, value, unused_tokens)
        elif isinstance(value, (list, tuple)):
            settings[name] = _shrunk_list(name, value, layers)
        elif (feature := look_up(FEATURES, name)) is not None:
            settings[name] = feature
        elif type(value) is int and not has_stages:
            settings[name] = min(value, look_up(SIZES, name) or value)
        elif value is None and re.fullmatch(REQUIRED, name):
            settings[name] = look_up(SIZES, name)
    if vars(config).get("num_key_value_heads") not in (
        None,
        vars(config).get("num_attention_heads"),
    ):
        settings["num_key_value_heads"] = 1
    if indices := settings.pop("_out_indices", None):
        last = range(LAYERS + 1)[-len(indices) :]
        settings["out_indices"] = list(indices if has_stages or not layers else last)
    settings.pop("_out_features", None)
    for field in fields:
        is_uniform = field.name == "layer_types" and len(set(settings[field.name] or ())) < 2
        if field.default is None and (is_uniform or re.fullmatch(DERIVED, field.name)):
            del settings[field.name]
    return settings | copy.deepcopy(look_up(SETTINGS, config.model_type) or {})


def _special_token(name, value, unused):
    if name == "pad_token_id":
        return value if value in (1, 2) else 0
    if value is None:
        return 1 if name == "decoder_start_token_id" else None
    return value if value in (0, 1, 2) else next(unused)


def _shrunk_list(name, values, layers):
    if len(values) == layers and layers > LAYERS:
        # One layer of each kind is kept, in order.
        firsts = {values.index(value) for value in values}
        kept = sorted([*firsts, *(n for n in range(layers) if n not in firsts)][:LAYERS])
        return type(values)(values[n] for n in kept)
    if name in ("vision_feature_layer", "deepstack_visual_indexes"):
        return [n % LAYERS for n in values]
    if name == "decoder_in_channels":
        return [WIDTH] * len(values)
    if name == "depths":
        return type(values)(min(depth, 2) for depth in values)
    return values


def look_up(table, name):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)
