"""Refuses the models whose faults a few short samples may not show. The general check finds all others."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..._errors import TrainerError

# Each setting of a config that is refused if it is on, and why.
_SETTINGS = {
    "is_encoder_decoder": "The model is an encoder and a decoder. The trainer takes models that are one of them.",
    "attention_chunk_size": "The model attends in chunks. The trainer has causal, full and sliding-window masks.",
    "attn_temperature_tuning": "The model scales queries by their place in the batch (attn_temperature_tuning).",
    "layerdrop": "Ranks that share a sample would skip different layers. Set config.layerdrop = 0.",
    "token_dropout": "The model scales embeddings by the share of masked tokens in the batch (token_dropout).",
    "alora_invocation_tokens": "Activated LoRA looks for its tokens once in a batch, and a batch has several samples.",
    "z_loss_coefficient": "The model's z-loss is a mean over the batch. Set config.z_loss_coefficient = 0.",
    "output_router_logits": (
        "The router's balancing loss depends on which samples share a batch, so it would change with the plan. "
        "Set config.output_router_logits = False."
    ),
}
_ATTENTION_LAYERS = ("full_attention", "sliding_attention")


def check_config(config: Any) -> None:
    for name, reason in _SETTINGS.items():
        if getattr(config, name, None):
            raise TrainerError(reason)
    # Sparse attention is dense for short samples.
    for kind in getattr(config, "layer_types", None) or ():
        if kind.endswith("_attention") and kind not in _ATTENTION_LAYERS:
            raise TrainerError(f"The model has layers of {kind}. The trainer has full and sliding-window attention.")


def length_limits(model: nn.Module) -> Iterator[tuple[int, str]]:
    """Yield each length past which a sample is refused, and what the model does there."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and name.rpartition(".")[2] in ("wpe", "embed_positions"):
            yield module.num_embeddings - getattr(module, "offset", 0), "has no position"
        yield from _rotary_limits(module)


def _rotary_limits(module: Any) -> Iterator[tuple[int, str]]:
    kinds = getattr(module, "rope_type", None)
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, str(kinds))]:
        reason = f"changes its rotary embedding ({kind}) for all of a batch's samples"
        if "dynamic" in kind:
            yield module.original_max_seq_len, reason
        elif kinds and kind != "default":
            settings = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
            settings = settings.get(layer_type, settings)
            if kind == "longrope" or "long_mscale" in settings:
                yield settings["original_max_position_embeddings"], reason
