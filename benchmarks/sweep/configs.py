"""Shrinks a model type's default config by general rules, which go by the names of its settings."""

import inspect
import re

import transformers

from .exceptions import EXCEPTIONS

WIDTH, HEADS, HEAD_WIDTH, LAYERS, VOCABULARY = 64, 4, 16, 4, 320
PATCH, IMAGE = 4, 16  # in pixels
LATE = 72  # tokens in a window or a chunk: more than the trainer checks by itself, and fewer than two samples have
FIRST_WORD = 100  # special tokens get the ids below it

# The first pattern that matches a setting's whole name gives the most that it may be.
LIMITS = {
    r"(decoder_|unpadded_|entity_|encoder_hash_byte_group_|ngram_)?vocab(_size)?(_per_layer_input|_base)?": VOCABULARY,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx": 1024,
    r"(swa_)?num_(key_value|kv|global_key_value)_heads|kv_n_heads|num_query_groups|linear_num_key_heads": 2,
    r"(mamba_)?n_groups|num_experts_per_tok(en)?|moe_topk|moe_top_k|moe_k|top_k_experts": 2,
    r"index_num_heads|n_group|num_expert_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"mamba_(n|num)_heads": 2 * WIDTH // HEAD_WIDTH,
    r".*heads|n_head": HEADS,
    r".*experts|zero_expert_num": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim|index_block_size|index_kpool|block_size": HEAD_WIDTH // 2,
    r".*head_(dim|size)|d_head|d_kv|dim_head|kv_channels|mamba_(d_head|headdim)": HEAD_WIDTH,
    r".*_rank|.*state_size|.*d_state": 16,
    r"query_pre_attn_scalar|num_(query|image)_tokens|.*n(um)?_latents|num_position_embeddings|num_patches": 16,
    r"(sliding|attention|keep)_window(_size)?|local_attention|attention_chunk_size|index_topk|indexer_budget": LATE,
    r"(mamba_)?chunk_size|rel_extent|window_size": 16,
    r"floor_scale|log_scaling_n_floor": LATE,
    r"index_topk_blocks": LATE // (HEAD_WIDTH // 2),
    r"patch_size": PATCH,
    r"image_size": IMAGE,
    r"mm_tokens_per_image|latent_query_num": 4,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*(hidden|intermediate|embed|embedding|ffn|proj|projection|output|input|mlp)_(size|dim)(_.*)?": WIDTH,
    r"d_(model|ff|inner|latents)|n_embd|dim|dff|dim_ff|emb_dim|lru_width|.*_(in|out)_dim|feed_forward_size": WIDTH,
    r"(base|latent|output)_channels|codebook_(dim|size)|num_embeddings|hc_lowrank|share_expert_dim": WIDTH,
}
# For settings that a default config leaves as None.
OPEN = {"head_dim": HEAD_WIDTH, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
DEPTH = (
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth|layers|num_blocks|.*_num_hidden_layers"
)
LAYER_NUMBERS = r".*(_layers|_layer|_idxs|_indexes|_indices|_layer_ids)"
RANDOM = r".*(dropout|drop_path|pdrop|layerdrop|jitter|_noise|drop_rate).*"
TOKEN = r".*(token_(id|index)|_(start|end|newline|patch|res|col|loc|subpatch|mask)_id)"


def small_config(model_type, options):
    """Return a small config of the type, with the settings in `options`, whose names may be dotted paths."""
    default = transformers.AutoConfig.for_model(model_type)
    if getattr(default, "vision_config", ...) is None:
        default.vision_config = default.sub_configs["vision_config"]()
    settings = _shrunk(default, {})
    for path, value in (EXCEPTIONS.get(model_type, {}) | options).items():
        *parents, name = path.split(".")
        inner = settings
        for parent in parents:
            inner = inner[parent]
        inner[name] = value
        if value is ...:
            del inner[name]
    return type(default)(**settings)


def _shrunk(config, tokens):
    settings = config.to_dict()
    parts = {name: part for name, part in vars(config).items() if isinstance(part, transformers.PreTrainedConfig)}
    depths = [value for name, value in settings.items() if re.fullmatch(DEPTH, name) and type(value) is int]
    depth = max(depths, default=0)
    by_layer = {
        name: value for name, value in settings.items() if isinstance(value, list | tuple) and len(value) == depth
    }
    kept = _layers_of_each_kind(by_layer, depth)
    for name, value in settings.items():
        if name in parts:
            settings[name] = _shrunk(parts[name], tokens)
        elif name == "per_layer_config" and value:
            value = {int(layer): {key: _limited(key, own[key], tokens) for key in own} for layer, own in value.items()}
            settings[name] = {place: value[layer] for place, layer in enumerate(kept) if layer in value}
        elif name in by_layer and depth > LAYERS and list(value) != list(range(depth)):
            settings[name] = [_limited(name, value[layer], tokens) for layer in kept]
        elif re.fullmatch(DEPTH, name) and type(value) is int:
            settings[name] = min(value, len(kept))
        elif re.fullmatch(LAYER_NUMBERS, name) and isinstance(value, list | tuple) and {*map(type, value)} == {int}:
            settings[name] = value if depth and max(value) < len(kept) else list(range(LAYERS))[-len(value) :]
        else:
            settings[name] = _limited(name, value, tokens)
    _complete(settings, config)
    return settings


def _layers_of_each_kind(by_layer, depth):
    kinds = [[each[layer] for each in by_layer.values() if isinstance(each[layer], str)] for layer in range(depth)]
    first = {kinds.index(kind) for kind in kinds}
    others = [layer for layer in range(depth) if layer not in first]
    return sorted([*first, *others[: max(0, LAYERS - len(first))]])


def _limited(name, value, tokens):
    if isinstance(value, list | tuple):
        return type(value)(_limited(name, each, tokens) for each in value)
    if type(value) in (int, float) and re.fullmatch(RANDOM, name):
        return type(value)(0)
    if type(value) is not int:
        return value
    if re.fullmatch(TOKEN, name):
        return value if value < 8 else tokens.setdefault(value, 8 + len(tokens))
    return min(value, next((most for pattern, most in LIMITS.items() if re.fullmatch(pattern, name)), value))


def _complete(settings, config):
    """Repair the settings that depend on others, and fill those that a default config leaves open."""
    if "qk_head_dim" in settings:
        settings["qk_head_dim"] = HEAD_WIDTH
    if settings.get("kv_lora_rank") and settings.get("qk_rope_head_dim"):  # latent attention has a key for each head
        settings["num_key_value_heads"] = HEADS
        for own in (settings.get("per_layer_config") or {}).values():
            own.pop("num_key_value_heads", None)
        if settings.get("head_dim") and vars(config).get("head_dim") == vars(config).get("qk_rope_head_dim"):
            settings["head_dim"] = settings["qk_rope_head_dim"]
    if settings.get("num_kv_shared_layers"):
        settings["num_kv_shared_layers"] = 0
    if "image_grid_pinpoints" in settings:
        settings["image_grid_pinpoints"] = [[IMAGE, 2 * IMAGE], [2 * IMAGE, IMAGE], [2 * IMAGE, 2 * IMAGE]]
    for name, value in OPEN.items():
        if name in settings and settings[name] is None:
            settings[name] = value
    rope = settings.get("rope_parameters")
    if rope and "vocab_size" in settings and "mrope_section" in inspect.getsource(type(config)):
        pairs = int(HEAD_WIDTH * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
