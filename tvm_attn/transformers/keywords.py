"""The keywords that reach the attention function beside those that it applies."""

from __future__ import annotations

from torch import Tensor, nn

from tvm_attn.transformers.block_sparse import COUNTS
from tvm_attn.transformers.lazy_mask import MaskContents
from tvm_attn.transformers.visibility import Visibility

# A model hands its layers every keyword that it does not know, and some that it has used itself.
# No attention function reads these, with or without a prefix such as `image_`.
_HARMLESS_BY_KIND = {
    "positions": "position_ids cache_position position_embeddings second_per_grid_ts t_cond "
    "timestep_embeds",
    # `eager` takes packing from the mask alone, and ignores what is there for flash attention.
    "packing": "cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k seq_idx cu_seqlens "
    "max_seqlen cu_window_seqlens max_window_seqlen",
    # The mask and the keys of a step of `generate_batch` already follow these.
    "continuous batching": "read_index write_index logits_indices logits_processor_args",
    "targets": "labels shift_labels num_items_in_batch logits_to_keep",
    "text": "input_ids inputs_embeds token_type_ids mm_token_type_ids special_tokens_mask "
    "offset_mapping length overflow_to_sample_mapping assistant_masks",
    "images": "images pixel_values pixel_values_videos pixel_mask sizes original_sizes "
    "reshaped_input_sizes grid_thw grid_hw grids grids_videos aspect_ratios rows cols num_crops "
    "num_tiles num_patches num_patches_per_image num_patches_per_frame num_soft_tokens_per_image "
    "num_frames num_frames_per_video num_chunks_per_video",
    "audio": "audio input_features input_features_mask input_values input_values_cutoffs lengths "
    "beatsteps extrapolated_beatstep",
    "precomputed for a tower": "window_index bilinear_indices bilinear_weights interp_indices "
    "interp_weights merged_shape temporal_merge_index pixel_shuffle_index pool_indices "
    "valid_indices chunk_lengths padded_feature",
    "for other layers": "encoder_hidden_states encoder_attention_mask encoder_outputs "
    "decoder_attention_mask image_attention_mask cross_attention_mask cross_attention_gate "
    "full_text_row_masked_out_mask prev_topk_indices trailing_text_hidden tts_pad_embed "
    "shared_kv_states",
}
_HARMLESS = {
    prefix + name
    for names in _HARMLESS_BY_KIND.values()
    for name in names.split()
    for prefix in ("", "image_", "video_", "audio_", "decoder_")
} | {COUNTS}


def refuse_unknown(layer: nn.Module, options: dict[str, object], has_mask: bool) -> None:
    """Raises if a tensor among the options might change the result."""
    for name, value in options.items():
        if name in _HARMLESS or not _holds_tensor(value):
            continue
        if name == "indices" and has_mask:
            continue  # sparse layers have put this choice of keys into their mask
        raise ValueError(
            f"{name}: {type(layer).__name__} passed this tensor to its attention, and tvm_attn "
            "does not know what it means; leave it out, or pass attn_implementation='eager'"
        )


def declared_mask(
    layer: nn.Module, query: Tensor, key: Tensor, is_causal: bool | None
) -> MaskContents | None:
    """The mask of a layer that passed none.

    transformers' own layers then see every key, as in `eager`, whatever their `is_causal` says.
    A layer from elsewhere may make no mask at all, and rely on saying that it is causal.
    """
    if is_causal is None:
        is_causal = getattr(layer, "is_causal", False)
    batch, _, queries, _ = query.shape
    if not is_causal or queries == 1:
        return None
    if any(base.__module__.startswith("transformers.models.") for base in type(layer).__mro__):
        return None
    if queries != key.shape[2]:
        raise ValueError(
            f"is_causal: {type(layer).__name__} passed no mask for {queries} queries and "
            f"{key.shape[2]} keys, so their alignment is unknown; pass a mask"
        )
    return MaskContents(Visibility(batch, queries, queries, query.device, right=0), query.dtype)


def _holds_tensor(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return any(_holds_tensor(item) for item in value)
    return isinstance(value, Tensor)
