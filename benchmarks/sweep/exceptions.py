"""The settings that the general rules get wrong, by model type. The value `...` leaves a setting to the config."""


def inside(part, settings):
    return {f"{part}.{name}": value for name, value in settings.items()}


def _text(**settings):
    return inside("text_config", settings)


def _vision(**settings):
    return inside("vision_config", settings)


_ALL_KEYS = {"num_key_value_heads": 4}
_ROPE_BY_LAYER = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 72,
    "indexer_compress_ratio": 4,
}
_REFORMER = {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 1}
_MINICPM = {"image_token_id": 7, "insert_layer_id": 1} | _vision(insert_layer_id=1)
_MOLMO = {"adapter_config.vision_feature_layer": [3, 2]} | _vision(image_size=[16, 16])
_SAM = {"mlp_dim": 64, "downsample_channels": [64, 64]}
_CODES = {f"IMGIMG{''.join(chr(65 + int(digit)) for digit in str(code))}Z": 250 + code for code in range(64)}
_VISUAL_TOKENS = {f"<|visual token {code:06}|>": 250 + code for code in range(64)}

EXCEPTIONS = {
    "apertus1p5": {"image_token_offset": 250, "audio_token_offset": 314} | _text(vocab_size=400),
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "blenderbot": {"max_position_embeddings": 256},
    "blip-2": {"image_token_index": 7},
    "chameleon": {"vocabulary_map": {"<image>": 7} | _CODES, "vq_config.channel_multiplier": [1, 1, 1]},
    "cohere_compass": inside("text_config", _ROPE_BY_LAYER),
    "cohere_compass_text": _ROPE_BY_LAYER,
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0},
    "deepseek_ocr2": _text(mlp_layer_types=["dense", "sparse"] * 2) | inside("vision_config.sam_config", _SAM),
    "diffusion_gemma": _text(num_experts=4, top_k_experts=2, moe_intermediate_size=64),
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "layer_types": ...,
        "num_hidden_layers": 4,
    },
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": 7, "<|extra_200|>": 6} | _VISUAL_TOKENS},
    "ernie4_5_vl_moe": {"text_config.rope_parameters.mrope_section": [3, 3, 2]},
    "esm": {"vocab_size": 320, "pad_token_id": 1, "mask_token_id": 99},
    "esmc": _ALL_KEYS | {"vocab_size": 320},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma4_unified": _vision(mm_embed_dim=64, output_proj_dims=64),
    "glm5_next": inside("text_config", _ALL_KEYS),
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "spatial_target_layers": [0, 1, 2, 3],
    },
    "hy_v4_vl": {"text_config.rope_parameters.mrope_section": [2, 1, 1]},
    "instructblip": {"image_token_index": 7},
    "kolibri1_1": {"index_layers": ..., "kv_source_layers": ..., "layer_types": ...},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4": _vision(intermediate_size=256),
    "mamba2": {"num_heads": 8},
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "mllama": _vision(vision_output_dim=128, intermediate_layers_indices=[0], num_global_layers=1)
    | _text(cross_attention_layers=[1]),
    "mobilebert": {"intra_bottleneck_size": 64, "embedding_size": 32},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {"out_hidden_size": 256, "audio_config.hidden_sizes": [16] * 4},
    "nemotron_h_omni": {"image_token_id": 7},
    "paddleocr_vl": {"text_config.rope_parameters.mrope_section": [4, 2, 2]},
    "pp_formulanet": _vision(post_conv_in_channels=64, post_conv_mid_channels=64, post_conv_out_channels=64),
    "qwen4_exp": inside("text_config", _INDEXER),
    "qwen4_exp_text": _INDEXER,
    "reformer": _REFORMER,
    "step3p7": _text(sliding_window=72),
    "udop": {"decoder_start_token_id": 0},
    "vision-encoder-decoder": {"pad_token_id": 0, "decoder_start_token_id": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {"attention_head_dim": ..., "attention_hidden_size": ..., "kv_channels": ..., "mamba_headdim": ...},
}
