"""Lets a vision-language model place images in samples that are cut across ranks.

The model gets whole samples, so that its own code encodes their images, and numbers their positions. The rows of other
ranks are dropped where its text decoder starts.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..._data.shards import Shard
from ..overrides import overridden


@contextlib.contextmanager
def placing(model: nn.Module, decoder: nn.Module, shard: Shard, device: torch.device) -> Iterator[None]:
    before, after = ({name: each.to(device) for name, each in rows.items()} for rows in (shard.before, shard.after))
    own = shard.fields["position_ids"].to(device)
    positions = torch.cat([before.pop("position_ids"), own, after.pop("position_ids")], dim=1)
    start = before.pop("labels").shape[1]
    # Replace `forward` itself, because PEFT calls it directly, which skips hooks.
    with (
        overridden(model, "forward", functools.partial(_widened, model.forward, before, after)),
        overridden(decoder, "forward", functools.partial(_narrowed, decoder.forward, positions, start, own.shape[1])),
    ):
        yield


def _widened(
    forward: Callable[..., Any], before: dict[str, Any], after: dict[str, Any], /, input_ids: Any, **keywords: Any
) -> Any:
    keywords |= {"input_ids": input_ids, "position_ids": None}
    for name in before.keys() & keywords.keys():
        keywords[name] = torch.cat([before[name], keywords[name], after[name]], dim=1)
    return forward(**keywords)


def _narrowed(
    forward: Callable[..., Any], positions: torch.Tensor, start: int, tokens: int, /, *arguments: Any, **keywords: Any
) -> Any:
    def narrow(value: Any) -> Any:
        by_token = isinstance(value, torch.Tensor) and value.shape[:2] == positions.shape
        return value.narrow(1, start, tokens) if by_token else value

    if (made := keywords.pop("position_ids", None)) is None:
        made = positions
    else:  # the model numbered the whole row, perhaps along several axes
        made = made - made[..., torch.arange(positions.shape[1], device=positions.device) - positions[0]]
    if keywords.get("deepstack_visual_embeds") is not None:  # Qwen3-VL's has a row for each image token
        visual = keywords["visual_pos_masks"][0]
        rows = slice(int(visual[:start].sum()), int(visual[: start + tokens].sum()))
        keywords["deepstack_visual_embeds"] = [each[rows] for each in keywords["deepstack_visual_embeds"]]
    keywords = {name: narrow(value) for name, value in keywords.items()}
    return forward(*map(narrow, arguments), **keywords, position_ids=made.narrow(-1, start, tokens))
