"""The attention function and the mask that the trainer registers with transformers."""

from typing import Any

import torch
from torch import nn

from ..._errors import TrainerError
from ..attention import attention, current_scope

# The options that are applied here, and those that every attention function gets and ignores. Any other is refused.
_APPLIED = {"dropout", "scaling", "is_causal", "sliding_window"}
_IGNORED = {
    *("position_ids", "cache_position", "use_cache", "deterministic", "labels", "shift_labels", "num_items_in_batch"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"),
    *("token_type_ids", "mm_token_type_ids"),
}
_IN_WORDS = {"softcap": "soft-capped scores", "s_aux": "attention sinks", "position_bias": "a bias on the scores"}


class Window:
    """A placeholder for transformers' mask. It records the layer's sliding window, which some models give only here."""

    def __init__(self, *, local_size: int | None = None, use_vmap: bool = False, **mask: Any) -> None:
        self.causal = "allow_is_bidirectional_skip" not in mask
        if use_vmap or (self.causal and _looks_ahead(**mask)):
            raise TrainerError(
                "The model adds its own mask to the causal mask, such as full attention within an image. "
                "The trainer cannot apply that."
            )
        # A causal window counts the token itself, and the other kind is a distance.
        self.tokens = local_size if self.causal or local_size is None else local_size + 1

    def __getitem__(self, index: tuple[Any, ...]) -> "Window":
        """Allow a slice that keeps everything, as Gemma 4 takes when it computes all logits."""
        if not all(each in (..., slice(None), slice(0, None)) for each in index):
            raise TypeError(f"'{type(self).__name__}' cannot be cut")
        return self


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _looks_ahead(mask_function: Any, q_length: int, device: Any = None, **_: Any) -> bool:
    """Return whether a token may attend to the next. Only the check looks, because that waits for the device."""
    if not (scope := current_scope()) or not scope.substitute:
        return False
    tokens = torch.arange(q_length - 1, device=device)
    return bool(mask_function(tokens * 0, tokens * 0, tokens, tokens + 1).any())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    used = [_IN_WORDS.get(name, f"the option {name}") for name in _unknown(options)]
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    made = isinstance(attention_mask, Window)
    window = attention_mask.tokens if made else options.get("sliding_window")
    if (attention_mask is not None and not made) or (window and causal != (not made or attention_mask.causal)):
        used.append("a mask of its own")
    if used:
        raise TrainerError(f"{type(module).__name__} uses {' and '.join(used)}, which dcp.attention does not have.")
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    result = attention(
        query, key, value, dropout_p=dropout, is_causal=causal, scale=scale, enable_gqa=True, window=window
    )
    return result.transpose(1, 2).contiguous(), None


def _unknown(options: dict[str, Any]) -> list[str]:
    given = [name for name, value in options.items() if value is not None and value is not False]
    return [name for name in given if name not in _APPLIED and name not in _IGNORED]
