"""Settings that default configs leave off, and that change how tokens mix. Each case is named `type+what`."""

from .configs import LATE
from .exceptions import inside


def _rope(kind, **settings):
    return {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **settings}


_PLAIN = {"rope_type": "default", "rope_theta": 1e4}
_YARN = _rope("yarn", original_max_position_embeddings=LATE)
_LONG = _rope("longrope", original_max_position_embeddings=LATE, short_factor=[1.0] * 8, long_factor=[4.0] * 8)
_DYNAMIC = {"rope_parameters": _rope("dynamic"), "max_position_embeddings": LATE}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": LATE}
_WINDOWS = _ALTERNATING | {"use_sliding_window": True}
_SHARED_KEYS = _ALTERNATING | {"num_kv_shared_layers": 2, "per_layer_config": ...}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}


def _on_full_layers(rope):
    return {"rope_parameters": {"full_attention": rope, "sliding_attention": _PLAIN}, "max_position_embeddings": LATE}


OPTIONS = {
    "llama+dynamic-rope": ("causal", _DYNAMIC),
    "llama+yarn": ("causal", {"rope_parameters": _YARN}),
    "llama+bidirectional": ("causal", {"is_causal": False}),
    "phi3+longrope": ("causal", {"rope_parameters": _LONG, "original_max_position_embeddings": LATE}),
    "phi3+window": ("causal", {"sliding_window": LATE}),
    "phimoe+scale-by-length": ("causal", {"rope_parameters": _YARN | {"short_mscale": 1.0, "long_mscale": 1.5}}),
    "ministral3+scale-by-position": ("causal", {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}}),
    "gemma3_text+dynamic-rope": ("causal", _on_full_layers(_rope("dynamic"))),
    "gemma3_text+longrope": ("causal", _on_full_layers(_LONG)),
    "gemma3_text+bidirectional": ("causal", {"use_bidirectional_attention": True}),
    "gemma2+no-soft-cap": ("causal", {"attn_logit_softcapping": None}),
    "gemma4_text+shared-keys": ("causal", _SHARED_KEYS),
    "gemma4_text+experts": ("causal", _EXPERTS),
    "gemma4_text+bidirectional": ("causal", {"use_bidirectional_attention": "all"}),
    "gemma4+shared-keys": ("image-text", inside("text_config", _SHARED_KEYS)),
    "gemma4+bidirectional-images": ("image-text", {"text_config.use_bidirectional_attention": "vision"}),
    "qwen2+window": ("causal", _WINDOWS),
    "qwen2_moe+window": ("causal", _WINDOWS),
    "qwen3+window": ("causal", _WINDOWS),
    "qwen3_moe+window": ("causal", {"use_sliding_window": True, "sliding_window": LATE}),
    "qwen2_vl+window": ("image-text", inside("text_config", _WINDOWS)),
    "smollm3+window": ("causal", _WINDOWS),
    "starcoder2+window": ("causal", {"sliding_window": LATE}),
    "mixtral+window": ("causal", {"sliding_window": LATE}),
    "mixtral+balancing-loss": ("causal", {"output_router_logits": True}),
    "minimax_m3_vl_text+sparse": ("causal", {"layer_types": ["indexed_attention"] * 4, "index_n_heads": 2}),
    "doge+sparse": ("causal", {"is_moe": True, "keep_window_size": LATE}),
    "falcon+alibi": ("causal", {"alibi": True}),
    "gpt2+scale-by-layer": ("causal", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    "llama4_text+no-chunks": (
        "causal",
        {"attention_chunk_size": None, "attn_temperature_tuning": False, "layer_types": ["full_attention"] * 4},
    ),
    "bamba+z-loss": ("causal", {"attn_layer_indices": [0, 1, 2, 3], "z_loss_coefficient": 1e-3}),
    "esm+rotary": ("masked", {"position_embedding_type": "rotary"}),
    "esm+token-dropout": ("masked", {"position_embedding_type": "rotary", "token_dropout": True}),
    "nomic_bert+dynamic-rope": ("masked", _DYNAMIC),
}
