"""Whole runs of `ccld_dcp.hf.Trainer`: saved, resumed, streamed and with images."""

import signal

import datasets
import torch
import torch.distributed as dist
import transformers

import ccld_dcp as dcp
from ccld_dcp._data.order import draw_steps
from support.trainer.dcp_hf_setup import (
    FOLDER,
    LENGTHS,
    SEED,
    TOKENS_PER_STEP,
    build,
    errors,
    mean_loss,
    rows,
    sharded,
    steps_of,
    tokenizer,
    trainer_of,
    weights,
)


def whole_run(how):
    """Two and a half epochs of unequal length, with evaluations and checkpoints."""
    reference, held_out = build(), rows([30, 4, 11, 7, 19])
    trainer = trainer_of(
        how,
        sharded(build()) if how == "fully_shard" else build(),
        datasets.Dataset.from_list([row | {"text": "unused"} for row in rows()]),
        {
            "eval_dataset": held_out,
            "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer(), pad_to_multiple_of=8),
        },
        fsdp=how == "fsdp" or None,
        num_train_epochs=2.5,
        eval_strategy="epoch",
        save_strategy="steps",
        save_steps=1,
        include_num_input_tokens_seen="all",
        activation_checkpointing=how == "ddp",
    )
    steps = steps_of(rows(), 2.5)
    found = errors(trainer, reference, steps)
    history = trainer.state.log_history
    evaluated = [log for log in history if "eval_loss" in log]
    found["eval_loss"] = abs(evaluated[-1]["eval_loss"] / mean_loss(reference, held_out).item() - 1)
    dist.barrier()  # rank 0 may still be saving
    saved = transformers.AutoModelForCausalLM.from_pretrained(f"{trainer.args.output_dir}/checkpoint-{len(steps)}")
    return {
        "errors": found | {"saved": float((weights(saved) - weights(trainer.model)).abs().max())},
        "wrapper": type(trainer.model_wrapped).__name__,
        "evaluated_at": [log["epoch"] for log in evaluated],
        "epoch_lengths": [len(draw_steps(torch.tensor(LENGTHS).numpy(), TOKENS_PER_STEP, SEED, at)) for at in range(3)],
        "tokens": [trainer.state.num_input_tokens_seen, sum(len(row["input_ids"]) for step in steps for row in step)],
    }


def resumed(how, step):
    """From a checkpoint of `whole_run` on 2 ranks."""
    model = sharded(build()) if how == "fully_shard" else build()
    trainer = trainer_of(
        "resumed", model, fsdp=how == "fsdp" or None, num_train_epochs=2.5, activation_checkpointing=True
    )
    return errors(trainer, build(), steps_of(rows(), 2.5), resume=str(FOLDER / f"{how}-2" / f"checkpoint-{step}"))


def resumed_with_adam(how):
    """The greatest difference in a weight from a run that was not interrupted, and from the best checkpoint."""
    options = {"optim": "adamw_torch", "learning_rate": 0.05, "max_steps": 5, "fsdp": how == "fsdp" or None}
    options |= {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}  # so that the last is not the best
    given = {"eval_dataset": rows([30, 4, 11, 7, 19])}
    whole = trainer_of(f"adam-{how}", None, None, given, **options)
    whole.train()
    dist.barrier()  # rank 0 may still be saving
    again = trainer_of(f"adam-{how}-again", None, None, given, load_best_model_at_end=True, **options)
    before = again.evaluate()["eval_loss"]
    again.train(f"{whole.args.output_dir}/checkpoint-2")
    dist.barrier()
    last = transformers.AutoModelForCausalLM.from_pretrained(f"{again.args.output_dir}/checkpoint-5")
    losses = [log["eval_loss"] for log in again.state.log_history if "eval_loss" in log]
    return {
        "difference": float((weights(last) - weights(whole.model)).abs().max()),
        "before": [before, mean_loss(build(), given["eval_dataset"]).item()],
        "evaluations": losses,
        "at_end": again.evaluate()["eval_loss"],
    }


def interrupted():
    """With a loss scale, from a checkpoint of just before the optimizer's step, as transformers takes on SIGTERM."""

    class Interrupting(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 2:
                first._save_checkpoint(first.model, None)
                control.should_training_stop = True

    first = trainer_of("interrupted", given={"callbacks": [Interrupting()]}, enable_jit_checkpoint=True)
    first.train()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    dist.barrier()
    second, scaler = trainer_of("interrupted"), torch.amp.GradScaler("cpu")
    second.accelerator.scaler = scaler  # accelerate makes and unscales one only on a GPU
    second.accelerator.unscale_gradients = lambda: scaler.unscale_(second.optimizer.optimizer)
    return errors(second, build(), steps_of(rows()), resume=True)


def with_other_steps():
    """What resuming with another size of step says, and how far it gets with ignore_data_skip."""
    checkpoint, said = str(FOLDER / "ddp-2" / "checkpoint-5"), "it was taken"
    trainer = trainer_of("resized", given={"tokens_per_step": 30}, max_steps=7)
    try:
        trainer.train(checkpoint)
    except dcp.TrainerError as error:
        said = str(error)
    trainer.args.ignore_data_skip = True
    return {"said": said, "steps": trainer.train(checkpoint).global_step, "epoch": trainer.state.epoch}


def streamed(resume=False):
    """An epoch and a half of a stream. Its steps are the samples that fit, in its own order."""
    samples, steps = rows(), [[]]
    for sample in samples:
        if sum(len(each["input_ids"]) for each in (*steps[-1], sample)) > TOKENS_PER_STEP:
            steps.append([])
        steps[-1].append(sample)
    stream, reference = datasets.Dataset.from_list(samples).to_iterable_dataset(), build()
    trainer = trainer_of("stream", None, stream, max_steps=len(steps) + 3, save_strategy="steps", save_steps=1)
    checkpoint = str(FOLDER / "stream-2" / f"checkpoint-{len(steps) + 1}") if resume else None
    found = errors(trainer, reference, steps + steps[:3], resume=checkpoint)
    return found | {"eval_loss": abs(trainer.evaluate(stream)["eval_loss"] / mean_loss(reference, samples).item() - 1)}


def with_images():
    """LLaVA, where one sample in the middle has an image, which the collator makes. It is resumed."""

    def llava():
        vision = {"model_type": "clip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "image_size": 4, "patch_size": 2}
        config = transformers.LlavaConfig(
            text_config=build().config, vision_config=vision, image_token_id=2, vision_feature_layer=-1
        )
        return transformers.LlavaForConditionalGeneration(config)

    def collator(items):
        batch = transformers.default_data_collator([{name: item[name] for name in samples[0]} for item in items])
        return batch | ({"pixel_values": items[0]["image"][None].sin()} if "image" in items[0] else {})

    def loss(model, step):
        batches = [collator([item]) for item in step]
        count = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)
        return sum(model(**batch, num_items_in_batch=count).loss for batch in batches)

    samples = rows([7, 3, 5, 4] * 5)
    samples[4]["input_ids"][1:5], samples[4]["labels"][1:5] = [2] * 4, [-100] * 4
    samples[4]["image"] = torch.arange(48.0).view(3, 4, 4)
    options = {"remove_unused_columns": False, "save_strategy": "steps", "save_steps": 2}
    first, second = (trainer_of("images", llava(), samples, {"data_collator": collator}, **options) for _ in range(2))
    first.train()
    return errors(second, llava(), steps_of(samples), loss, resume=f"{first.args.output_dir}/checkpoint-2")
