"""Finds the transformers models inside the user's model, and switches them to the trainer's inputs and attention."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..._data.layout import Layout
from ..._data.samples import IGNORED
from ..._data.shards import Shard
from ..._errors import TrainerError
from ..overrides import overridden
from . import images, refusals
from .attention import Window, attend

_NAME = "ccld_dcp"
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


class HuggingFace:
    """Adapts any transformers models inside the user's model to the trainer. If there are none, it does nothing."""

    def __init__(self, model: nn.Module, per_sample: frozenset[str]) -> None:
        loaded = sys.modules.get("transformers.modeling_utils")
        parts: list[Any] = [each for each in model.modules() if loaded and isinstance(each, loaded.PreTrainedModel)]
        trained = {each for each in model.parameters() if each.requires_grad}
        if per_sample and not any(trained <= set(part.parameters()) for part in parts):
            parts = []  # they encode the fields for a model of the user's own
        self._generator: Any = next((part for part in parts if part.can_generate()), None)
        self._decoder: Any = self._generator and _decoder_of(self._generator, parts)
        # The parts that attend over the tokens. An encoder of images keeps its own attention.
        self._parts = [self._decoder] if self._decoder else parts
        configs = (getattr(module, "config", None) for part in self._parts for module in part.modules())
        self._configs = list({id(each): each for each in configs if hasattr(each, "_attn_implementation")}.values())
        self.layout = self._layout(model, parts, per_sample)
        if self._parts:
            adapters = [each for module in model.modules() for each in getattr(module, "peft_config", {}).values()]
            for config in (*self._configs, *adapters, (self._generator or parts[0]).config):
                refusals.check_config(config)
            transformers: Any = sys.modules["transformers"]
            transformers.AttentionInterface.register(_NAME, attend)
            transformers.AttentionMaskInterface.register(_NAME, Window)

    @property
    def frozen_text(self) -> bool:
        return bool(self._decoder) and not any(each.requires_grad for each in self._decoder.parameters())

    def _layout(self, model: nn.Module, parts: list[Any], per_sample: frozenset[str]) -> Layout:
        if not self._generator:
            return Layout(per_sample, transformers=bool(self._parts))
        around = [module for module in model.modules() if any(each is self._generator for each in module.children())]
        forwards = (inspect.signature(type(part).forward).parameters.values() for part in (model, *around, *parts))
        names = {each.name for forward in forwards for each in forward if each.kind is each.POSITIONAL_OR_KEYWORD}
        config = self._generator.config
        tokens = [getattr(config, name, None) for name in _PLACEHOLDERS] if self._decoder else []
        side = getattr(getattr(config, "vision_config", None), "image_size", None)
        image_shape = (3, side, side) if isinstance(side, int) else ()
        placeholders = tuple(token for token in tokens if isinstance(token, int))
        return Layout(per_sample, True, True, frozenset(names - {"self"}), placeholders, image_shape)

    @contextlib.contextmanager
    def attending(self, shard: Shard, device: torch.device) -> Iterator[None]:
        """Switch the model to `dcp.attention` for one pass. Outside it, the model evaluates and saves as before."""
        with self._uncached() as changes:
            for config in self._configs:
                changes.enter_context(overridden(config, "_attn_implementation_internal", _NAME))
            if shard.before:
                changes.enter_context(images.placing(self._generator, self._decoder, shard, device))
            try:
                yield
            except (AttributeError, TypeError) as error:
                if f"'{Window.__name__}'" not in str(error) and f" {Window.__name__}" not in str(error):
                    raise
                raise TrainerError(
                    "The model applies its attention mask itself, not through transformers' AttentionInterface. "
                    "The trainer cannot keep its packed samples apart."
                ) from error

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """Let the model take one sample's `inputs` as it would without the trainer."""
        with self._uncached() as changes:
            if outermost := self._generator or next(iter(self._parts), None):
                plainly = functools.partial(_called_plainly, outermost.forward)
                changes.enter_context(overridden(outermost, "forward", plainly))
            yield

    def _uncached(self) -> contextlib.ExitStack:
        """Turn the cache of keys off, even if the call does not. A recomputed layer would add its keys twice."""
        changes = contextlib.ExitStack()
        for config in self._configs:
            if getattr(config, "use_cache", False):
                changes.enter_context(overridden(config, "use_cache", False))
        return changes

    def guarding(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which calling a causal language model without some of `batch.inputs` raises an error."""
        if not self._generator:
            return contextlib.nullcontext()
        return self._generator.register_forward_pre_hook(_check_call, with_kwargs=True)  # type: ignore[no-any-return]

    def inputs(self, fields: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Return the model's arguments. A causal language model is told to use shifted labels and sum its loss."""
        if not self._generator:
            return dict(fields)
        return fields | {"shift_labels": fields["labels"], "num_items_in_batch": 1, "use_cache": False}

    def check_length(self, sample: int, tokens: int) -> None:
        for max_tokens, reason in refusals.length_limits(self._parts[0]) if self._parts else ():
            if tokens > max_tokens:
                raise TrainerError(
                    f"Sample {sample} has {tokens} tokens, and the model {reason} past {max_tokens}. Split it."
                )


def _decoder_of(model: Any, parts: list[Any]) -> Any:
    """Return the text decoder of a model that also takes images or sound, or None."""
    text = model.config.get_text_config()
    return None if text is model.config else next((part for part in reversed(parts) if part.config is text), None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _check_call(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
    needed = ["position_ids", *(["shift_labels", "num_items_in_batch"] if keywords.get("labels") is not None else [])]
    if missing := [name for name in needed if keywords.get(name) is None]:
        raise TrainerError(f"The model was called without the batch's {missing[0]}. Call model(**batch.inputs).")


def _called_plainly(forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Let the model number the positions, shift the labels and average the loss by itself. Then sum the loss again."""
    positions, shifted = keywords.get("position_ids"), keywords.get("shift_labels")
    if positions is not None and positions.tolist() == [list(range(positions.shape[-1]))]:
        del keywords["position_ids"]
    if shifted is None or keywords.get("labels") is None or not (labels := int((shifted != IGNORED).sum())):
        return forward(*arguments, **keywords)
    del keywords["shift_labels"]
    divisor = keywords.pop("num_items_in_batch", None) or labels
    output = forward(*arguments, **keywords | {"labels": shifted.roll(1, dims=1)})
    if isinstance(output, tuple):
        return output[0] * labels / divisor, *output[1:]
    if getattr(output, "loss", None) is not None:
        output.loss = output.loss * labels / divisor
    return output
