"""`ccld_dcp.hf.SFTTrainer` against TRL's own loss."""

import datasets
import torch
import transformers
import trl

import ccld_dcp as dcp
from support.trainer.dcp_hf_setup import (
    FOLDER,
    LIMITS,
    WORDS,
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


def texts(form):
    def item(ids):
        prompt, answer = (" ".join(WORDS[at] for at in part) for part in (ids[: len(ids) // 2], ids[len(ids) // 2 :]))
        return {
            "text": {"text": f"{prompt} {answer} "},
            "completion": {"prompt": f"{prompt} ", "completion": f"{answer} "},
            "messages": {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]},
        }[form]

    return datasets.Dataset.from_list([item(row["input_ids"]) for row in rows()])


def sft(form, adapter=False, fsdp=None, tied=False, **changes):
    """The errors against TRL's own loss and metrics, on batches that its collator makes of each step's samples."""

    def given():
        return {"processing_class": tokenizer(), "peft_config": lora() if adapter else None}

    theirs = trl.SFTTrainer(
        build(tie_word_embeddings=tied),
        arguments("trl", trl.SFTConfig, **changes),
        train_dataset=texts(form),
        **given(),
    )
    samples = []
    for row in theirs.train_dataset:
        start = 0
        for length in row.get("seq_lengths", [len(row["input_ids"])]):
            samples.append({name: row[name][start : start + length] for name in ("input_ids", "labels")})
            start += length

    def loss(model, step):
        return theirs.compute_loss(model, theirs.data_collator(step))

    ours = trainer_of(
        "sft", build(tie_word_embeddings=tied), texts(form), given(), dcp.hf.SFTTrainer, fsdp=fsdp, **changes
    )
    found = errors(ours, theirs.model, steps_of(samples), loss)
    logs, expected = [log for log in ours.state.log_history if "loss" in log], theirs._metrics["train"]
    for name in ("entropy", "mean_token_accuracy"):
        found[name] = max(abs(log[name] - value) for log, value in zip(logs, expected[name], strict=True))
    if not changes.get("packing"):
        with torch.no_grad():
            found["eval_loss"] = abs(ours.evaluate(texts(form))["eval_loss"] / loss(theirs.model, samples).item() - 1)
    return found


def sft_defaults():
    """They include bfloat16, AdamW and checkpointed layers."""
    seen, model = set(), build()
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: seen.add(str(output.dtype)))
    args = trl.SFTConfig(str(FOLDER / "defaults"), use_cpu=True, disable_tqdm=True)
    trainer = dcp.hf.SFTTrainer(model, args, train_dataset=texts("text"), processing_class=tokenizer(), **LIMITS)
    trainer.remove_callback(transformers.PrinterCallback)
    expected = mean_loss(build(), list(trainer.train_dataset)).item()
    return {"loss": [trainer.train().training_loss, expected], "epoch": trainer.state.epoch, "dtypes": sorted(seen)}
