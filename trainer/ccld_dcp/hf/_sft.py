"""`SFTTrainer`: TRL prepares the data and the model, and `Trainer` runs the steps."""

from typing import Any

import torch
from torch import nn
from trl.trainer import sft_trainer

from .._errors import TrainerError
from ._trainer import Sums, Trainer

_METRICS = ["entropy", "mean_token_accuracy"]


class SFTTrainer(Trainer, sft_trainer.SFTTrainer):
    """A `trl.SFTTrainer` that also takes `tokens_per_step`, and the other keywords of `ccld_dcp.hf.Trainer`."""

    args: Any  # an SFTConfig

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.aux_loss_enabled:
            raise TrainerError(
                "The router's balancing loss depends on which samples share a batch, so it would change with the "
                "plan. Set router_aux_loss_coef=0."
            )
        if self.args.activation_offloading:
            raise TrainerError("The plan recomputes layers to make a pass fit. Leave activation_offloading out.")

    def _sums(self, model: nn.Module, inputs: dict[str, Any]) -> Sums:
        """Return the loss and the metrics as TRL defines them, since its `compute_loss` needs ranks in lockstep."""
        labels = inputs["shift_labels"]
        if self.compute_loss_func or (self.label_smoother and self.args.loss_type == "nll"):
            outputs = self._outputs(model, inputs)
            logits = outputs["logits"].detach()[labels >= 0].float()
            entropy, hits = torch.special.entr(logits.softmax(-1)), logits.argmax(-1) == labels[labels >= 0]
            loss = self._loss_of_logits(outputs, labels)
        else:
            outputs = model(**inputs, fused_lm_head=True)
            entropy, hits = outputs.entropy.detach(), outputs.is_top1
            weights = outputs.log_probs.detach().exp() if self.args.loss_type == "dft" else 1
            loss = -(weights * outputs.log_probs).sum()
        return {"loss": loss, "entropy": entropy.sum(), "mean_token_accuracy": hits.sum()}

    def _metric_names(self) -> list[str]:
        return _METRICS

    def _note(self, sums: dict[str, float], training: bool) -> None:
        metrics = self._metrics["train" if training else "eval"]
        if training:
            self._total_train_tokens += int(sums["tokens"])
        else:
            metrics.clear()  # of the batches that `compute_metrics` got
        for name in _METRICS:
            metrics[name].append(sums[name] / max(1, sums["labels"]))
        metrics["num_tokens"] = [self._total_train_tokens]
