"""Refuses the settings of transformers' Trainer that a planned step cannot honour, and reports those it replaces."""

import os
import warnings
from typing import Any

import torch.distributed as dist
import transformers

from .._errors import TrainerError

# A subclass's version of these would never be called, or would get a step where it expects a padded batch.
_OWN_METHODS = {
    "compute_loss": "Pass the loss as compute_loss_func.",
    "training_step": "Use a callback, or write the loop with dcp.prepare.",
    "_prepare_inputs": "Change the inputs in the data_collator.",
    "get_batch_samples": "The plan makes the batches.",
    "get_train_dataloader": "Pass a train_dataset and a data_collator.",
    "get_eval_dataloader": "Pass an eval_dataset and a data_collator.",
    "_get_train_sampler": "To weight samples, repeat them in the data set.",
}
# The settings that `tokens_per_step` and the plan replace, with their defaults.
_REPLACED = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "train_sampling_strategy": "random",
    "dataloader_drop_last": False,
    "average_tokens_across_devices": True,
}


def check_class(trainer: type) -> None:
    """Refuse a subclass that overrides how batches or losses are made, and a transformers with another loop."""
    if not all(hasattr(transformers.Trainer, name) for name in ("_run_epoch", "get_resumed_dataloader")):
        raise TrainerError(f"The Trainer of transformers {transformers.__version__} has another loop. Install 5.27.")
    ours = next(each for each in trainer.__mro__ if each.__module__.startswith(f"{__package__}."))
    for subclass in (each for each in trainer.__mro__ if each not in ours.__mro__):
        for name, cure in _OWN_METHODS.items():
            if name in vars(subclass):
                raise TrainerError(
                    f"{subclass.__name__} overrides {name}, which cannot work on packed and cut samples. {cure}"
                )


def check_arguments(args: Any) -> None:
    """Refuse the `TrainingArguments` that would give another result than they ask for."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    optimizer = args.optim.value
    refusals = [
        (args.deepspeed, "deepspeed does its own accumulation. Use fsdp=True, or neither."),
        (
            (args.fsdp_plugin_args or {}).get("fsdp_version") == 1,
            "fsdp_config asks for FSDP1. Set its version to 2.",
        ),
        (
            args.parallelism_config and args.parallelism_config.non_data_parallel_size > 1,
            "parallelism_config splits samples or layers, and the plan decides that. Set tp, cp and sp_size to 1.",
        ),
        (args.n_gpu > 1, "One process has several GPUs. Start one for each with torchrun."),
        (
            ranks != args.world_size,
            f"The job has {ranks} ranks, and transformers sees {args.world_size}. On CPUs, set use_cpu=True.",
        ),
        (
            args.neftune_noise_alpha,
            "neftune_noise_alpha scales its noise by a batch's length, which changes with the plan. Leave it out.",
        ),
        (args.auto_find_batch_size, "auto_find_batch_size has no batch size to change. Lower memory_limit instead."),
        (
            args.train_sampling_strategy == "sequential",
            "train_sampling_strategy is sequential, and the trainer shuffles every epoch. Leave it out.",
        ),
        (
            "lomo" in optimizer or optimizer.endswith("layerwise"),
            f"optim={optimizer} changes weights in the backward pass, and a step has several. Choose another.",
        ),
        (
            args.torch_compile,
            "torch_compile would compile the model again for each plan. Call compile() on each of its layers.",
        ),
    ]
    for refused, message in refusals:
        if refused:
            raise TrainerError(message)


def check_setup(trainer: Any) -> None:
    """Refuse the models that are not causal, and what `accelerate launch` sets up behind the arguments."""
    accelerator = trainer.accelerator
    kind, splitting = accelerator.distributed_type.value, accelerator.parallelism_config
    if kind not in ("NO", "MULTI_CPU", "MULTI_GPU") and not accelerator.is_fsdp2:
        raise TrainerError(f"Accelerate is set up for {kind.replace('FSDP', 'FSDP1')}. Use DDP or FSDP2.")
    if splitting and splitting.non_data_parallel_size > 1:
        raise TrainerError("Accelerate is set up to split samples or layers. Set its tp, cp and sp_size to 1.")
    if accelerator.mixed_precision == "fp8":
        raise TrainerError("In fp8, a tensor's scale depends on which samples share a batch. Use bf16.")
    if trainer.is_model_parallel:
        raise TrainerError("The model's device_map spreads it over devices. Load it without one, and set fsdp=True.")
    if not any(
        isinstance(part, transformers.PreTrainedModel) and part.can_generate() for part in trainer.model.modules()
    ):
        raise TrainerError(
            f"{type(trainer.model).__name__} is not a causal language model. Write its loop with dcp.prepare."
        )
    if getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False):
        raise TrainerError("Prompt learning puts its tokens before a batch's row, not before each sample. Use LoRA.")


def warn_of_replaced(args: Any, tokens_per_step: int) -> None:
    if given := [f"{name}={getattr(args, name)}" for name, usual in _REPLACED.items() if getattr(args, name) != usual]:
        warnings.warn(
            f"Training does not use {', '.join(given)}. Each step is the mean over the labels of up to "
            f"tokens_per_step={tokens_per_step} shuffled tokens, on all ranks together.",
            stacklevel=3,
        )
