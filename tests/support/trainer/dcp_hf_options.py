"""The options of `ccld_dcp.hf.Trainer` that it honours, and those that it refuses."""

import copy
import warnings

import peft
import torch
import torch.distributed as dist
import transformers
from torch.nn.functional import cross_entropy

import ccld_dcp as dcp
from support.trainer.dcp_hf_setup import (
    arguments,
    build,
    errors,
    lora,
    mean_loss,
    rows,
    steps_of,
    tokenizer,
    trainer_of,
)
from support.trainer.dcp_hf_sft import texts


def shifting_loss(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return cross_entropy(logits, labels, reduction="sum", label_smoothing=0.3) / num_items_in_batch


def variants():
    def smoothed(model, samples):
        return mean_loss(model, samples, 0.3)

    def against(name, samples, data=None, given=None, loss=mean_loss, model=None, **changes):
        model = model or build()
        reference = copy.deepcopy(model)
        return errors(trainer_of(name, model, data, given, **changes), reference, steps_of(samples), loss)

    plain, words = rows(masked=False), tokenizer()
    bare = [{"input_ids": row["input_ids"]} for row in plain]
    left = [
        {"input_ids": [0, 0, *row["input_ids"]], "labels": [-100] * 3 + row["labels"][1:]}
        | {"attention_mask": [0, 0] + [1] * len(row["labels"])}
        for row in rows()
    ]
    causal = transformers.DataCollatorForLanguageModeling(words, mlm=False, pad_to_multiple_of=16)
    flattening = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = {"batch sizes": against("sizes", rows(), gradient_accumulation_steps=3, per_device_train_batch_size=2)}
    found |= {
        "language modeling": against("causal", plain, bare, {"data_collator": causal}),
        "with padding": against("padding", plain, bare, {"processing_class": words}),
        "flattening": against("flat", rows(), None, {"data_collator": flattening}, dataloader_num_workers=1),
        "padded on the left": against("left", rows(), left),
        "label smoothing": against("smooth", rows(), loss=smoothed, label_smoothing_factor=0.3),
        "compute_loss_func": against("func", rows(), None, {"compute_loss_func": shifting_loss}, smoothed),
        "lora": against("lora", rows(), model=peft.get_peft_model(build(), lora())),
    }
    return {"errors": found, "warnings": [str(each.message) for each in caught]}


def metrics():
    def accuracy(prediction):
        labels = prediction.label_ids[:, 1:]
        return {"accuracy": (prediction.predictions[:, :-1].argmax(-1) == labels).sum() / (labels != -100).sum()}

    held_out, reference = rows([30, 4, 11, 7, 19]), build()
    given = {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer()), "compute_metrics": accuracy}
    trainer = trainer_of("metrics", None, None, given, per_device_eval_batch_size=2)
    found, predicted = trainer.evaluate({"a": held_out}), trainer.predict(held_out).predictions
    logits = [reference(input_ids=torch.tensor([row["input_ids"]])).logits[0] for row in held_out]
    guesses = torch.cat([each[:-1].argmax(-1) for each in logits])
    labels = torch.tensor([label for row in held_out for label in row["labels"][1:]])
    return {
        "loss": [found["eval_a_loss"], mean_loss(reference, held_out).item()],
        "accuracy": [found["eval_a_accuracy"], float((guesses == labels).sum() / (labels != -100).sum())],
        "logit": [float(predicted[4, 18, 7]), logits[4][18, 7].item()],
    }


def refusals():
    class OwnLoss(dcp.hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return 2 * super().compute_loss(model, inputs)

    def averaging(outputs, labels, num_items_in_batch):
        return cross_entropy(outputs.logits[0, :-1], labels[0, 1:])

    def unshifted(outputs, labels, num_items_in_batch):
        return cross_entropy(outputs.logits[0], labels[0], reduction="sum") / num_items_in_batch

    def with_sft(model=None, **changes):
        return trainer_of("no", model, texts("text"), {"processing_class": tokenizer()}, dcp.hf.SFTTrainer, **changes)

    def from_other_checkpoint():
        other = transformers.Trainer(
            build(), arguments("other", max_steps=1, save_strategy="steps"), None, rows([4] * 8)
        )
        other.remove_callback(transformers.PrinterCallback)
        other.train()
        dist.barrier()
        trainer_of("other").train(resume_from_checkpoint=True)

    padded = {"input_ids": [5, 6, 0], "labels": [5, 6, 0], "attention_mask": [1, 1, 0]}
    joining = transformers.DataCollatorWithFlattening(return_position_ids=False)
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    cases = {
        "compute_loss": lambda: trainer_of("no", kind=OwnLoss),
        "mean loss": lambda: trainer_of("no", given={"compute_loss_func": averaging}).train(),
        "unshifted loss": lambda: trainer_of("no", given={"compute_loss_func": unshifted}).train(),
        "neftune": lambda: trainer_of("no", neftune_noise_alpha=5),
        "fsdp1": lambda: trainer_of("no", fsdp=True, fsdp_config={"version": 1}),
        "sequential": lambda: trainer_of("no", train_sampling_strategy="sequential"),
        "lomo": lambda: trainer_of("no", optim="lomo"),
        "classifier": lambda: trainer_of("no", transformers.LlamaForSequenceClassification(build().config)),
        "prompt tuning": lambda: trainer_of("no", peft.get_peft_model(build(), prompts)),
        "labels on padding": lambda: trainer_of("no", data=[*rows(), padded]).train(),
        "joining collator": lambda: trainer_of("no", given={"data_collator": joining}).train(),
        "other checkpoint": from_other_checkpoint,
        "balancing loss": lambda: with_sft(build("mixtral")),
    }
    said = {}
    for name, case in cases.items():
        try:
            case()
            said[name] = "it was taken"
        except dcp.TrainerError as error:
            said[name] = str(error)
    return said
