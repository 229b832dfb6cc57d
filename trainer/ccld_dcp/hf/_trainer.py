"""`Trainer`: transformers' own loop, in which each batch of its data loader is one planned step."""

import collections
import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import nn
from torch.nn.functional import pad
from transformers.trainer import SCHEDULER_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from .._data.samples import IGNORED
from .._data.stream import is_stream
from .._errors import TrainerError, check_count
from .._runtime.overrides import overridden
from .._training.run import Run, prepare
from .._training.step import Step
from .._world import World
from ._arguments import check_arguments, check_class, check_setup, warn_of_replaced
from ._datasets import Indexed, Streamed
from ._position import Epoch, load_position, save_position
from ._sharding import is_sharded_by_user, is_stateless, load_schedule, switch_to_fsdp2

Sums = dict[str, torch.Tensor]  # over a batch's labels: the loss, and any metrics


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` for causal language models, whose steps hold up to `tokens_per_step` on all ranks.

    It takes the arguments of `transformers.Trainer`. The other keywords are those of `ccld_dcp.prepare`.
    """

    def __init__(
        self,
        *arguments: Any,
        tokens_per_step: int,
        memory_limit: int | None = None,
        max_tokens_per_rank: int | None = None,
        max_parallel_size: int = 32,
        blocks: Sequence[nn.Module] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> None:
        check_class(type(self))
        self.tokens_per_step = check_count("tokens_per_step", tokens_per_step)
        self._settings: dict[str, Any] = {
            "memory_limit": memory_limit,
            "max_tokens_per_rank": max_tokens_per_rank,
            "max_parallel_size": max_parallel_size,
            "blocks": blocks,
            "cache_dir": cache_dir,
        }
        self._runs: dict[nn.Module, Run] = {}  # of the model as it is wrapped now
        self._eval_datasets: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by data loader
        self._epoch, self._samples_seen = Epoch(0, 0, None), 0
        self._resumed: dict[str, Any] | None = None
        self._before_step: tuple[int, dict[str, Any]] | None = None
        super().__init__(*arguments, **keywords)
        check_setup(self)
        warn_of_replaced(self.args, self.tokens_per_step)

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        check_arguments(self.args)
        super().create_accelerator_and_postprocess()
        self._sharded_by_user = is_sharded_by_user(self.model)
        if not self.is_fsdp_enabled and (self._sharded_by_user or self.args.fsdp_plugin_args):
            switch_to_fsdp2(self.accelerator, self.args.fsdp_plugin_args)
            self.is_fsdp_enabled = True

    def _validate_args(self) -> None:
        # Transformers refuses `optimizers` under FSDP, for fear that they hold the weights from before sharding.
        with overridden(self, "is_fsdp_enabled", self.is_fsdp_enabled and not self._sharded_by_user):
            super()._validate_args()

    def _run_of(self, model: nn.Module) -> Run:
        if model not in self._runs:
            run = prepare(model, loss=lambda inputs: self._forward(model, inputs)["loss"], **self._settings)
            self._runs = {model: run}
        return self._runs[model]

    # Data

    def _get_dataloader(self, dataset: Any, *arguments: Any, is_training: bool = False, **keywords: Any) -> Any:
        if is_training:
            return self._samples(dataset, "Training")
        loader = super()._get_dataloader(dataset, *arguments, **keywords)
        self._eval_datasets[loader] = dataset
        return loader

    def _samples(self, dataset: Any, description: str) -> Indexed | Streamed:
        collator = self._get_collator_with_removed_columns(self.data_collator, description)
        if is_stream(dataset):
            return Streamed(dataset, collator)
        if hasattr(dataset, "remove_columns"):  # a transform of a `datasets.Dataset` may add columns for the collator
            dataset, collator = self._remove_unused_columns(dataset, description), self.data_collator
        return Indexed(dataset, collator, World(self.args.device))

    @property
    def _seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def _steps(self, model: nn.Module, samples: Indexed | Streamed, epoch: int = 0) -> Iterable[Step]:
        run, workers = self._run_of(model), self.args.dataloader_num_workers
        lengths = samples.lengths if isinstance(samples, Indexed) and samples.alike else None
        try:
            return run.steps(
                samples,
                tokens_per_step=self.tokens_per_step,
                seed=self._seed,
                epoch=epoch,
                lengths=lengths,
                num_workers=workers,
            )
        except TrainerError as error:
            if not self.compute_loss_func or "loss" not in str(error):
                raise
            raise TrainerError(
                f"{error} Here the loss is compute_loss_func, whose labels are not shifted yet. "
                "It must shift them, sum over tokens, and divide by num_items_in_batch."
            ) from None

    # Training

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        check_arguments(args)  # they may have been changed since
        self._train_samples = dataloader
        if not isinstance(dataloader, Indexed):
            return super().set_initial_training_values(args, dataloader)
        epochs, steps = dataloader.schedule(self.tokens_per_step, self._seed, args.num_train_epochs, args.max_steps)
        samples, first = len(dataloader), dataloader.count_steps(self.tokens_per_step, self._seed, 0)
        return epochs, first, samples, steps * samples // first, samples // first, first, steps

    def _run_epoch(self, *, model: nn.Module, epoch: int, train_dataloader: Any, **loop: Any) -> None:  # type: ignore[override]
        if self._resumed:
            self._run_of(model).load_state_dict(self._resumed)
            self._resumed = None
        done = loop["steps_trained_in_current_epoch"] if epoch == loop["epochs_trained"] else 0
        count = None
        if isinstance(train_dataloader, Indexed):
            count = train_dataloader.count_steps(self.tokens_per_step, self._seed, epoch)
            # Ask for one more, so that the steps come to their end and stop their workers.
            loop |= {"steps_in_epoch": count, "num_update_steps_per_epoch": count + 1}
        self._epoch = Epoch(epoch, self.state.global_step - done, count)
        train_dataloader.set_epoch(epoch)
        model.train()  # the profile is of the mode that the model is in
        steps = self._steps(model, train_dataloader, epoch)
        with overridden(self.args, "gradient_accumulation_steps", 1):
            super()._run_epoch(model=model, epoch=epoch, train_dataloader=steps, **loop)  # type: ignore[no-untyped-call]

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list[Step], None]:
        step = next(epoch_iterator, None)
        return [] if step is None else [step], None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Run all of this rank's batches of the step `inputs`, and return the mean loss over all ranks' labels."""
        if self.args.enable_jit_checkpoint:  # which may save between this and the optimizer's step
            self._before_step = self.state.global_step, self._run_of(model).state_dict()
        model.train()
        if callable(train := getattr(self.optimizer, "train", None)):
            train()
        sums = self._run_step(model, inputs)
        self._note(sums, training=True)
        self._samples_seen += len(inputs.sample_ids)
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            torch.cuda.empty_cache()
        return torch.tensor(sums["loss"] / max(1, sums["labels"]), device=self.args.device)

    def floating_point_ops(self, inputs: Any) -> int:
        share = torch.empty(_tokens(inputs) // self.args.world_size, device="meta")
        return super().floating_point_ops({"input_ids": share})

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self.args.include_num_input_tokens_seen != "no":
            self.state.num_input_tokens_seen += _tokens(inputs)

    def _finalize_training(self, trial: Any, num_train_samples: float, start_time: float) -> Any:
        # Transformers takes the share of these samples that the steps of this call are of the whole schedule.
        samples = self._samples_seen * self.state.max_steps / max(1, self.state.global_step - self._initial_global_step)
        return super()._finalize_training(trial, samples, start_time)  # type: ignore[no-untyped-call]

    # The loss

    def _run_step(self, model: nn.Module, step: Step) -> dict[str, float]:
        """Run a step's batches, and return their sums over all ranks, with the counts of labels and tokens."""
        names = ["loss", *self._metric_names()]
        totals = torch.zeros(len(names), dtype=torch.float64, device=self.args.device)
        scaler = self.accelerator.scaler
        for batch in step:
            sums = self._forward(model, batch.inputs)
            batch.backward(scaler.scale(sums["loss"]) if scaler and torch.is_grad_enabled() else sums["loss"])
            if batch.sample_ids:
                totals += torch.stack([sums[name].detach().reshape(()).double() for name in names])
        found = dict(zip(names, World(self.args.device).sum(totals).tolist(), strict=True))
        return found | {"labels": step.label_count, "tokens": _tokens(step)}

    def _forward(self, model: nn.Module, inputs: dict[str, Any]) -> Sums:
        # Accelerate sets the precision of every model but one that came sharded.
        autocast = self.accelerator.autocast() if self._sharded_by_user else contextlib.nullcontext()
        with autocast, self.compute_loss_context_manager():
            return self._sums(model, inputs)

    def _sums(self, model: nn.Module, inputs: dict[str, Any]) -> Sums:
        if self.compute_loss_func is None and self.label_smoother is None:
            outputs = model(**inputs)
            return {"loss": outputs["loss"] if isinstance(outputs, dict) else outputs[0]}
        return {"loss": self._loss_of_logits(self._outputs(model, inputs), inputs["shift_labels"])}

    def _outputs(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        return model(**{name: value for name, value in inputs.items() if name not in ("labels", "shift_labels")})

    def _loss_of_logits(self, outputs: Any, shifted: torch.Tensor) -> torch.Tensor:
        one = torch.ones((), dtype=torch.int64, device=shifted.device)  # the loss is divided by it, and so is a sum
        function = cast("Callable[..., torch.Tensor]", self.compute_loss_func or self.label_smoother)
        if self.compute_loss_func is None:
            return function(outputs, shifted, num_items_in_batch=one)
        # The function shifts the labels, which drops the first of them and the last row of logits.
        outputs = copy.copy(outputs)
        outputs["logits"] = pad(outputs["logits"], (0, 0, 0, 1))
        return function(outputs, pad(shifted, (1, 0), value=IGNORED), num_items_in_batch=one)

    def _metric_names(self) -> list[str]:
        """Return the names of what `_sums` gives besides the loss."""
        return []

    def _note(self, sums: dict[str, float], training: bool) -> None:
        """Take the sums of a training step, or of a whole evaluation, for the next log."""

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Compute the mean loss over all labels in planned steps. Predictions come from transformers' own batches."""
        options = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if description == "Prediction":
            return super().evaluation_loop(dataloader, *options)
        # With no batches, transformers still prepares the model and the optimizer.
        batches: Any = [] if prediction_loss_only or self.args.prediction_loss_only else dataloader
        output = super().evaluation_loop(batches, *options)
        model, count, totals = self.model_wrapped, 0, collections.Counter[str]()
        model.eval()
        with torch.no_grad():
            steps = self._steps(model, self._samples(self._eval_datasets[dataloader], description))
            self.callback_handler.eval_dataloader = None if batches is dataloader else steps
            for step in steps:
                totals.update(self._run_step(model, step))
                count += len(step.sample_ids)
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        if not totals["labels"]:
            raise TrainerError(f"The evaluation has no loss: all of its labels are {IGNORED}.")
        self._note(dict(totals), training=False)
        metrics = {**(output.metrics or {}), f"{metric_key_prefix}_loss": totals["loss"] / totals["labels"]}
        return output._replace(metrics=metrics, num_samples=count)

    # Checkpoints

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        number = self.state.global_step
        if self.args.should_save:
            before = self._before_step
            run = before[1] if before and before[0] == number else self._run_of(self.model_wrapped).state_dict()
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{number}")
            save_position(folder, self._order(), *self._epoch.next_after(number), run)
        with contextlib.ExitStack() as changes:
            if isinstance(self.model, transformers.PreTrainedModel):
                # Otherwise it renames some models' weights, such as Qwen2-VL's, and resuming does not rename them back.
                saving = functools.partial(self.model.save_pretrained, save_original_format=False)
                changes.enter_context(overridden(self.model, "save_pretrained", saving))
            super()._save_checkpoint(model, trial)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if load_result.missing_keys and load_result.unexpected_keys:
            raise TrainerError(
                f"The checkpoint has {load_result.unexpected_keys[0]}, and lacks {load_result.missing_keys[0]}, so "
                "training would go on without its weights. Load it with from_pretrained, and train from there."
            )
        super()._issue_warnings_after_load(load_result)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: Any,
        trial: Any,
    ) -> tuple[int, int]:
        """Return the epoch to begin with, and how many of its steps are done."""
        super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        self._runs, self._resumed, self._before_step, self._samples_seen = {}, None, None, 0
        if resume_from_checkpoint is None:
            return 0, 0
        samples, steps = self._train_samples, self.state.global_step
        if not self.args.ignore_data_skip:
            epoch, done, self._resumed = load_position(Path(resume_from_checkpoint), self._order())
        elif isinstance(samples, Indexed):
            epoch, done = samples.schedule(self.tokens_per_step, self._seed, 0, steps + 1)[0] - 1, 0
        else:
            epoch, done = int(self.state.epoch or 0), 0
        return (epoch, done) if steps < max_steps else (num_train_epochs, 0)

    def _order(self) -> dict[str, int | None]:
        """Return what the steps' samples, and so the length of the schedule, depend on."""
        samples = len(self._train_samples) if isinstance(self._train_samples, Indexed) else None
        return {"tokens_per_step": self.tokens_per_step, "seed": self._seed, "samples": samples}

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if self.is_fsdp_enabled and is_stateless(self.optimizer):
            load_schedule(self.lr_scheduler, Path(checkpoint, SCHEDULER_NAME))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # the run skips the finished steps, without reading them


def _tokens(step: Step) -> int:
    return sum(placement.tokens for placement in step.plan.placements if placement.sample_ids)
