"""Brings two more cases under accelerate's FSDP2, so that transformers saves and loads their checkpoints."""

from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from accelerate.utils import FullyShardedDataParallelPlugin
from torch.distributed.fsdp import FSDPModule


def is_sharded_by_user(model: Any) -> bool:
    return isinstance(model, FSDPModule) and not getattr(model, "is_distributed_loading_by_transformers", False)


def switch_to_fsdp2(accelerator: Any, settings: dict[str, Any] | None) -> None:
    """Do what accelerate does for `fsdp=True` on GPUs. It ignores that on CPUs, and gives a sharded model to DDP."""
    plugin = FullyShardedDataParallelPlugin(**settings or {"fsdp_version": 2, "state_dict_type": "FULL_STATE_DICT"})
    if accelerator.mixed_precision != "no":
        plugin.set_mixed_precision(accelerator.mixed_precision)
    accelerator.state.fsdp_plugin = plugin
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP


def is_stateless(optimizer: Any) -> bool:
    """Return whether this is SGD without momentum. Under FSDP2, torch 2.13 fails to load a state with no tensor."""
    plain = isinstance(optimizer.optimizer, torch.optim.SGD)
    return plain and not any(group["momentum"] for group in optimizer.param_groups)


def load_schedule(scheduler: Any, path: Path) -> None:
    """Load a scheduler's state, and the learning rates, which otherwise come with the optimizer's."""
    if path.exists():  # it does not under save_only_model
        scheduler.load_state_dict(torch.load(path, weights_only=True))
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = rate
