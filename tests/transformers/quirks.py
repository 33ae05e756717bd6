"""What some architectures need beyond the general rules, by a pattern for their model type."""

import torch


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def tokens(*shape):
    return torch.randint(3, 30, shape, generator=torch.Generator().manual_seed(0))


def ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def rope(*sections):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}


MIXED = ["sliding_attention", "full_attention"] * 2
EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
THREE_AXES = {"rope_parameters": rope(6, 6, 4)}
SETTINGS = {
    "gemma(3n|4|4_unified)_text": {"num_kv_shared_layers": 2, "layer_types": MIXED},
    "minimax_m3_vl_text": {
        "layer_types": ["indexed_attention", "full_attention"] * 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    "deepseek_v4": {
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"] * 2,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    "qwen4(_exp|_moe)?_text": {**INDEXER, "indexer_compress_ratio": 2},
    "(qwen2_vl|qwen2_5_vl|qwen2_5_omni|paddleocr_vl|cosmos3_edge)_text": THREE_AXES,
    "(glm4v|glm_image|glm_ocr|ernie4_5_vl_moe)_text": THREE_AXES,
    "(glm4v_moe|hy_v4_vl)_text": {"rope_parameters": rope(2, 3, 3)},
    "cohere_compass_text": {"rope_parameters": dict.fromkeys(MIXED, rope(6, 6, 4))},
    "hunyuan_vl_text": {"head_dim": 32, "rope_parameters": rope(4, 4, 4, 4)},
    "hunyuan_v1_(dense|moe)|ministral": {"head_dim": 32},
    "diffusion_gemma_text": EXPERTS,
    "dots1": {"n_shared_experts": 1},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 4},
    "longcat_flash": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 32, "mamba_n_heads": 4},
    "bamba": {"attn_layer_indices": [1, 3], "mamba_d_head": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "patchtsmixer": {"self_attn": True},
    # Its usual layers normalise nothing, and would amplify rounding a hundredfold.
    "mobilebert": {"normalization_type": "layer_norm"},
    "mamba2": {"num_heads": 4},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": 128,
        "num_attention_heads": 4,
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "bigbird_pegasus": {"block_size": 2, "num_random_blocks": 1},
    "chameleon|emu3": {"vocabulary_map": {"<image>": 150, "<|extra_200|>": 151}},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "t5gemma2_(decoder|text)": {"dropout_rate": 0.0},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 64},
    "qwen(2_5_omni|3_omni_moe)_thinker": {"vision_start_token_id": 150},
    "esmc": {"vocab_size": 160},
    "xmod": {"default_language": "en_XX"},
    "owl(v2|vit)_text_model": {"max_position_embeddings": 64},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "autoformer|informer|time_series_transformer": {"prediction_length": 4, "context_length": 8},
    "(conditional_|deformable_)?detr": {"backbone_config": {"model_type": "resnet"}},
    "pixtral|sam3_vit_model|sam2_hiera_det_model": {"image_size": 224},
    "mllama_vision_model": {"image_size": 56, "intermediate_layers_indices": [1]},
    "vivit": {"num_frames": 4},
    "blip-2|instructblip": {"image_token_index": 150},
    "sapiens2": {"num_key_value_heads_per_layer": [2] * 4},
    "llama4_vision_model": {
        "intermediate_size": 256,
        "projector_input_dim": 64,
        "projector_output_dim": 64,
    },
    "blt": {"num_hidden_layers": 4},
    "sam_vision_model": {"image_size": 224},
    "sam": {
        "prompt_encoder_config": {"hidden_size": 256, "image_size": 224},
        "mask_decoder_config": {"mlp_dim": 64},
    },
    "vjepa2": {"frames_per_clip": 4},
}

NO_MASKS = {"attention_mask": None, "decoder_attention_mask": None}
WAVE = {"input_values": noise(2, 1, 4000), "attention_mask": None}
PAST = {"past_values": noise(2, 15), "past_observed_mask": ones(2, 15)}
PAST |= {"past_time_features": noise(2, 15, 0), "future_time_features": noise(2, 4, 0)}
# These join or replace the inputs that follow from a signature, and None takes one away.
INPUTS = {
    "audio-spectrogram-transformer": {"input_values": noise(2, 1024, 128)},
    "mimi.*|omniasr_(audio|ctc)|pe_audio.*|xcodec|pocket_tts_audio_tokenizer(_encoder)?": WAVE,
    "(glmasr|voxtral_realtime)_encoder": {"input_features": noise(2, 128, 96), **NO_MASKS},
    "audioflamingo3_encoder": {"input_features_mask": ones(2, 3000)},
    "granite_speech5_.*": {"input_features": noise(2, 96, 320)},
    "nemotron3_(5_transcribe_audio|diarization)": {"input_features": noise(2, 96, 128)},
    "pop2piano": {"input_features": noise(2, 96, 64)},
    "musicgen(_melody)?_decoder": {"input_ids": tokens(8, 23)},
    "musicgen(_melody)?": {"decoder_input_ids": tokens(8, 11)},
    "dia": {"decoder_input_ids": tokens(2, 11, 9)},
    "blip_2_qformer": {"query_embeds": noise(2, 23, 64), "encoder_hidden_states": noise(2, 9, 64)},
    "instructblip": {"qformer_input_ids": tokens(2, 7)},
    "idefics": {"pixel_values": noise(2, 1, 3, 224, 224), "image_attention_mask": ones(2, 23, 1)},
    "idefics2_perceiver": {"context": noise(2, 23, 64), "attention_mask": ones(2, 23).tril(9)},
    "kosmos-2": {
        "pixel_values": noise(2, 3, 224, 224),
        "image_embeds_position_mask": ones(2, 1) * (torch.arange(70) < 64),
        "input_ids": tokens(2, 70),
        "attention_mask": ones(2, 70).triu(),
    },
    "t5gemma2_decoder": {"encoder_hidden_states": noise(2, 9, 64)},
    "kyutai_speech_to_text": {"input_ids": tokens(2, 23, 33)},
    "muse_(glimmer|spark)_vision": {"pixel_values": noise(32, 1176)},
    "fun_asr_nano_encoder": {"input_features": noise(2, 96, 560)},
    "qwen3_asr_encoder": {
        "input_features": noise(2, 128, 100),
        "input_features_mask": ones(2, 100),
    },
    "qwen(2_5_omni|3_omni_moe)_audio_encoder": {
        "input_features": noise(128, 96),
        "feature_lens": torch.tensor([56, 40]),
        **NO_MASKS,
    },
    "liquid_codec(_encoder)?": {"input_features": noise(2, 1923, 24), **NO_MASKS},
    "mllama_vision_model": {
        "pixel_values": noise(1, 1, 4, 3, 56, 56),
        "aspect_ratio_ids": ones(1, 1),
        "aspect_ratio_mask": torch.tensor([[[1, 1, 0, 0]]]),
    },
    "gemma4_vision": {
        "pixel_values": noise(2, 36, 768),
        "pixel_position_ids": torch.cartesian_prod(*[torch.arange(6)] * 2).expand(2, -1, -1),
    },
    "pix2struct(_vision_model)?|kosmos_2_5_vision_model": {
        "flattened_patches": noise(2, 23, 66).abs()
    },
    "udop": {"bbox": tokens(2, 23, 4).float()},
    "lightglue": {"pixel_values": noise(1, 2, 3, 64, 64)},
    "informer|time_series_transformer": {**PAST, "future_values": noise(2, 4)},
    "timesfm": {
        "past_values": noise(2, 512),
        "past_values_padding": ones(2, 512).tril(70),
        "freq": ones(2, 1),
    },
    "timesfm2_5": {"past_values": noise(2, 512)},
    "siglip2_vision_model": {
        "pixel_values": noise(2, 16, 768),
        "pixel_attention_mask": torch.arange(16) < torch.tensor([[16], [12]]),
        "spatial_shapes": torch.tensor([[4, 4], [3, 4]]),
    },
    "decision_transformer": {
        "states": noise(2, 23, 17),
        "actions": noise(2, 23, 4),
        "returns_to_go": noise(2, 23, 1),
        "timesteps": tokens(2, 23),
        "attention_mask": ones(2, 23).triu(),
    },
}
