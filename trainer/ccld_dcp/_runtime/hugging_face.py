"""Runs an unchanged transformers model on `dcp.attention`. The trainer never imports transformers itself."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._errors import TrainerError
from .attention import attention
from .overrides import overridden

_NAME = "ccld_dcp"
# Attention arguments that change the result, and that none of PyTorch's fused kernels supports.
_REFUSED = {"softcap": "soft-capped scores", "s_aux": "attention sinks", "position_bias": "a bias on the scores"}


class HuggingFace:
    """Adapts any transformers models inside the user's model to the trainer. If there are none, it does nothing."""

    def __init__(self, model: nn.Module) -> None:
        loaded = sys.modules.get("transformers.modeling_utils")
        self._models: list[Any] = [m for m in model.modules() if loaded and isinstance(m, loaded.PreTrainedModel)]
        self.causal_lm = any(part.can_generate() for part in self._models)
        configs = (getattr(module, "config", None) for part in self._models for module in part.modules())
        self._configs = list({id(each): each for each in configs if hasattr(each, "_attn_implementation")}.values())
        for config in self._configs:
            _check_config(config)
        if self._models:
            transformers: Any = sys.modules["transformers"]
            transformers.AttentionInterface.register(_NAME, _attend)
            transformers.AttentionMaskInterface.register(_NAME, _Window)

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        """Switch the model to `dcp.attention` for one pass. Outside it, the model evaluates and saves as before."""
        with contextlib.ExitStack() as changes:
            for config in self._configs:
                changes.enter_context(overridden(config, "_attn_implementation_internal", _NAME))
            try:
                yield
            except (AttributeError, TypeError) as error:
                if _Window.__name__ not in str(error):
                    raise
                raise TrainerError(
                    "The model applies its attention mask itself, not through transformers' AttentionInterface. "
                    "The trainer cannot keep its packed samples apart."
                ) from error

    def guarding(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which calling a causal language model without some of `batch.inputs` raises an error."""
        if not self.causal_lm:
            return contextlib.nullcontext()
        outermost = next(part for part in self._models if part.can_generate())
        return outermost.register_forward_pre_hook(_check_call, with_kwargs=True)  # type: ignore[no-any-return]

    def inputs(self, fields: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Return the model's arguments. A causal language model is told to use shifted labels and sum its loss."""
        if not self.causal_lm:
            return dict(fields)
        return fields | {"shift_labels": fields["labels"], "num_items_in_batch": 1, "use_cache": False}

    def check_length(self, sample: int, tokens: int) -> None:
        for name, module in self._models[0].named_modules() if self._models else ():
            if isinstance(module, nn.Embedding) and name.rpartition(".")[2] in ("wpe", "embed_positions"):
                max_tokens, reason = module.num_embeddings - getattr(module, "offset", 0), "has no position"
            elif "dynamic" in (kind := str(getattr(module, "rope_type", ""))) or "longrope" in kind:
                settings = getattr(module.config, "rope_parameters", None) or {}
                max_tokens = settings.get("original_max_position_embeddings", module.original_max_seq_len)
                reason = f"changes its rotary embedding ({kind}) for all of a batch's samples"
            else:
                continue
            if tokens > max_tokens:
                raise TrainerError(
                    f"Sample {sample} has {tokens} tokens, and the model {reason} past {max_tokens}. Split it."
                )


def _check_call(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
    needed = ["position_ids", *(["shift_labels", "num_items_in_batch"] if keywords.get("labels") is not None else [])]
    if missing := [name for name in needed if keywords.get(name) is None]:
        raise TrainerError(f"The model was called without the batch's {missing[0]}. Call model(**batch.inputs).")


def _check_config(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise TrainerError("The model is an encoder and a decoder. The trainer takes causal language models.")
    if getattr(config, "attention_chunk_size", None):
        raise TrainerError("The model attends in chunks. The trainer has causal, full and sliding-window masks.")
    if getattr(config, "attn_temperature_tuning", False):
        raise TrainerError("The model scales queries by their place in the batch (attn_temperature_tuning).")
    if getattr(config, "layerdrop", 0):
        raise TrainerError("Ranks that share a sample would skip different layers. Set config.layerdrop = 0.")
    if getattr(config, "output_router_logits", False):
        raise TrainerError(
            "The router's balancing loss depends on which samples share a batch, so it would change with the plan. "
            "Set config.output_router_logits = False."
        )


class _Window:
    """A placeholder for transformers' mask. It records the layer's sliding window, which some models give only here."""

    def __init__(self, *, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> None:
        if use_vmap:
            raise TrainerError("The model adds its own mask to the causal mask, which the trainer cannot apply.")
        self.tokens = local_size


def _attend(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    used = [what for name, what in _REFUSED.items() if options.get(name) is not None]
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    window = attention_mask.tokens if isinstance(attention_mask, _Window) else options.get("sliding_window")
    if isinstance(attention_mask, torch.Tensor) or (window and not causal):
        used.append("a mask of its own")
    if used:
        raise TrainerError(f"{type(module).__name__} uses {' and '.join(used)}, which dcp.attention does not have.")
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    result = attention(
        query, key, value, dropout_p=dropout, is_causal=causal, scale=scale, enable_gqa=True, window=window
    )
    return result.transpose(1, 2).contiguous(), None
