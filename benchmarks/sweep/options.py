"""Settings that are off by default, and that change how tokens mix. Each case is named `type+what`."""

from .exceptions import inside

_SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}


OPTIONS = {
    "gemma4_text+shared-keys": ("causal", _SHARED_KEYS),
    "gemma4+shared-keys": ("image-text", inside("text_config", _SHARED_KEYS)),
}
