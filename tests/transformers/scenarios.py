"""Ways to call a model that is known only by its signature and config."""

import inspect

import torch
import transformers

from tests.transformers.quirks import INPUTS, noise
from tests.transformers.support import generate_batch, generate_each
from tests.transformers.tiny import FIRST_SPECIAL_TOKEN, look_up
from tvm_attn.transformers import InPlaceCache

TOKENS = 23
SAMPLES = 4000
GREEDY = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1}
GREEDY |= {"output_logits": True, "return_dict_in_generate": True}


def scenarios(model):
    """Functions of a model, by name. Those that `eager` fails at do not suit the architecture."""
    takes = inspect.signature(model.forward).parameters
    found = {}
    for padding in ("unpadded", "left", "right"):
        inputs = _inputs(model.config, takes, padding)
        if padding != "unpadded" and not any(name.endswith("_mask") for name in inputs):
            continue
        found[padding] = _forward(inputs)
        if padding != "right" and isinstance(model, transformers.GenerationMixin):
            prompt = {name: x for name, x in inputs.items() if not name.startswith("decoder_")}
            found[f"generate {padding}"] = _generate(prompt)
            found[f"static cache {padding}"] = _generate(prompt, cache_implementation="static")
            if padding == "left":
                found["in-place cache"] = _generate_in_place(prompt)
    if "input_ids" in takes and "position_ids" in takes:
        positions = torch.cat([torch.arange(9), torch.arange(TOKENS - 9)]).expand(2, -1)
        packed = {"input_ids": _tokens(), "position_ids": positions, "use_cache": False}
        found["packed"] = _forward(packed)
    if "labels" in takes and "input_ids" in takes:
        extras = {"labels": _tokens(), "token_type_ids": _tokens() * 0}
        found["labels"] = _forward(_inputs(model.config, takes, "right") | extras)
    if "logits_to_keep" in takes:
        found["last logits"] = _forward({"input_ids": _tokens(), "logits_to_keep": 3})
    if "input_ids" in takes and "pixel_values" in takes:
        found["text and image"] = _with_image(takes)
    # CSM's `generate` gives frames of audio codes, which no batch of tokens can equal.
    is_text = not model.config.is_encoder_decoder and model.config.model_type != "csm"
    if isinstance(model, transformers.GenerationMixin) and is_text:
        found["generate_batch"] = _generate_batch  # last, as it may leave `eager` switched
    return found


def _forward(inputs):
    return lambda model: model(**inputs)


def _generate(inputs, **options):
    def run(model):
        result = model.generate(**inputs, **GREEDY, **options)
        return result.sequences, result.logits

    return run


def _generate_in_place(inputs):
    def run(model):
        is_ours = model.config._attn_implementation == "tvm_attn"
        kind = InPlaceCache if is_ours else transformers.DynamicCache
        return _generate(inputs, cache=kind(config=model.config))(model)

    return run


def _generate_batch(model):
    """Ours has to give `generate`'s results wherever transformers' own attention runs this."""
    prompts = [_tokens()[0, :19].tolist(), _tokens()[1, :3].tolist()]
    results = generate_batch(model, prompts, 2)
    is_ours = model.config._attn_implementation == "tvm_attn"
    # This model's `generate_batch` differs from its `generate` under `eager` too.
    is_unequal = model.config.model_type == "qwen3_omni_moe_thinker"
    return results if is_ours or is_unequal else generate_each(model, prompts, 2)


def _with_image(takes):
    def run(model):
        image = _image(model.config, takes)
        tokens = _tokens()
        placeholder = getattr(model.config, "image_token_id", None)
        if placeholder is not None:
            features = model.get_image_features(**image).pooler_output[0]
            count = features.numel() // features.shape[-1]
            tokens = torch.cat([tokens[:, :5], torch.full((2, count), placeholder), tokens], 1)
            kinds = {"token_type_ids", "mm_token_type_ids"} & takes.keys()
            image |= dict.fromkeys(kinds, (tokens == placeholder).long())
        return model(input_ids=tokens, attention_mask=_mask(tokens.shape[1], "left", 3), **image)

    return run


def _inputs(config, takes, padding):
    inputs = {}
    if "input_features" in takes and ("input_ids" not in takes or config.is_encoder_decoder):
        inputs = _spectrogram(config, padding)
    elif "input_ids" in takes:
        inputs = {"input_ids": _tokens(), "attention_mask": _mask(TOKENS, padding)}
    elif "input_values" in takes:
        inputs = {"input_values": noise(2, SAMPLES), "attention_mask": _mask(SAMPLES, padding, 900)}
    elif "past_values" in takes:
        inputs = {"past_values": noise(2, getattr(config, "context_length", 32) or 32, 1)}
    elif "inputs_embeds" in takes and "pixel_values" not in takes:
        states = noise(2, TOKENS, getattr(config, "hidden_size", 1))
        inputs = {"inputs_embeds": states, "attention_mask": _mask(TOKENS, padding)}
    elif padding == "unpadded" and not look_up(INPUTS, config.model_type):
        inputs = _image(config, takes)
    if "pixel_values" in takes and takes["pixel_values"].default is inspect.Parameter.empty:
        inputs |= _image(config, takes)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = _tokens()[:, :11]
        inputs["decoder_attention_mask"] = _mask(11, padding, 3)
    inputs["input_features_mask"] = inputs.get("attention_mask")
    inputs = {name: x for name, x in inputs.items() if name in takes}
    inputs |= look_up(INPUTS, config.model_type) or {}
    return {name: x for name, x in inputs.items() if x is not None}


def _spectrogram(config, padding):
    audio = getattr(config, "encoder_config", config)
    names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    bins = next((getattr(audio, name) for name in names if hasattr(audio, name)), 80)
    if hasattr(audio, "num_mel_bins") and hasattr(audio, "max_source_positions"):
        return {"input_features": noise(2, bins, 2 * audio.max_source_positions)}
    return {"input_features": noise(2, 96, bins), "attention_mask": _mask(96, padding, 32)}


def _image(config, takes):
    parts = (
        getattr(config, name, None) for name in ("vision_config", "encoder", "backbone_config")
    )
    vision = next(filter(None, parts), config)
    channels = getattr(vision, "num_channels", None) or 3
    if grid := next((name for name in takes if name in ("grid_thw", "image_grid_thw")), None):
        size = (
            channels
            * getattr(vision, "temporal_patch_size", 1)
            * getattr(vision, "patch_size", 1) ** 2
        )
        name = "pixel_values" if "pixel_values" in takes else "hidden_states"
        return {name: noise(32, size), grid: torch.tensor([[1, 4, 4]] * 2)}
    size = getattr(vision, "image_size", None) or 128
    shape = (channels, *(size if isinstance(size, (list, tuple)) else (size, size)))
    frames = getattr(vision, "num_frames", None) or getattr(vision, "frames_per_clip", None)
    name = "pixel_values" if "pixel_values" in takes else "pixel_values_videos"
    return {name: noise(2, frames, *shape) if frames else noise(2, *shape)}


def _tokens():
    return torch.randint(3, FIRST_SPECIAL_TOKEN - 1, (2, TOKENS), generator=_seeded())


def _mask(length, padding, count=7):
    mask = torch.ones(2, length, dtype=torch.long)
    if padding != "unpadded":
        mask[1, :count] = 0
    return mask.flip(1) if padding == "right" else mask


def _seeded():
    return torch.Generator().manual_seed(0)
