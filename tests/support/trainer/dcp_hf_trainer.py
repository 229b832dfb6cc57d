"""What the ranks of test_dcp_hf_trainer.py do. Each case returns what its test looks at."""

import copy
import math
import os
import signal
import warnings
from functools import partial
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from torch.nn.functional import cross_entropy

import ccld_dcp as dcp
from ccld_dcp._data.order import draw_steps
from support.trainer.dcp_models import wrapped

WORDS = ["<pad>", "<eos>", "user", "assistant", *(f"w{number}" for number in range(28))]
LENGTHS = [40, 3, 17, 9, 2, 26, 12, 5, 21, 8, 14, 6]  # the longest fits on no single rank
TOKENS_PER_STEP, SEED, RATE, MAX_NORM = 56, 1, 0.2, 1.0
LIMITS = {"tokens_per_step": TOKENS_PER_STEP, "max_tokens_per_rank": 24}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }} <eos> "
    "{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
)
FOLDER = Path(os.environ["XDG_CACHE_HOME"])
datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()


def tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", chat_template=TEMPLATE
    )


def build(kind="llama", **changes):
    torch.manual_seed(0)
    shape = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    shape |= {"vocab_size": len(WORDS), "intermediate_size": 32, "initializer_range": 0.2}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **shape | tokens | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()  # as from_pretrained leaves it


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False)


def rows(lengths=LENGTHS, masked=True):
    generator = torch.Generator().manual_seed(len(lengths))
    made = [torch.randint(4, len(WORDS), (length,), generator=generator).tolist() for length in lengths]
    prompts = [len(ids) // 3 * masked for ids in made]
    return [{"input_ids": ids, "labels": [-100] * cut + ids[cut:]} for ids, cut in zip(made, prompts, strict=True)]


def arguments(name, kind=transformers.TrainingArguments, **changes):
    usual = {"output_dir": str(FOLDER / f"{name}-{dist.get_world_size()}"), "use_cpu": True, "bf16": False}
    usual |= {"optim": "sgd", "learning_rate": RATE, "max_grad_norm": MAX_NORM, "warmup_steps": 1, "seed": SEED}
    usual |= {"num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    return kind(**usual | changes)


def trainer_of(name, model=None, data=None, given=None, kind=None, **changes):
    kind = kind or dcp.hf.Trainer
    args = arguments(
        name, trl.SFTConfig if issubclass(kind, trl.SFTTrainer) else transformers.TrainingArguments, **changes
    )
    made = kind(model or build(), args, train_dataset=rows() if data is None else data, **LIMITS | (given or {}))
    made.remove_callback(transformers.PrinterCallback)
    return made


def mean_loss(model, samples, smoothing=0.0):
    """Each sample alone, through the untouched model."""
    logits = torch.cat([model(input_ids=torch.tensor([each["input_ids"]])).logits[0, :-1] for each in samples])
    labels = torch.tensor([label for each in samples for label in each["labels"][1:]])
    return cross_entropy(logits, labels, label_smoothing=smoothing)


def steps_of(samples, epochs=1):
    lengths = torch.tensor([len(each["input_ids"]) for each in samples]).numpy()
    drawn = [draw_steps(lengths, TOKENS_PER_STEP, SEED, epoch) for epoch in range(math.ceil(epochs))]
    drawn[-1] = drawn[-1][: math.ceil((epochs % 1 or 1) * len(drawn[-1]))]
    return [[samples[at] for at in step] for epoch in drawn for step in epoch]


def weights(model):
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    return torch.cat([each.detach().flatten() for each in whole])


def plainly(model, steps, loss=mean_loss):
    """Train in one process with a loop of plain PyTorch, and return what a Trainer would log."""
    optimizer, logs = torch.optim.SGD(model.parameters(), RATE), []
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, len(steps))
    for samples in steps:
        (value := loss(model.train(), samples)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        logs.append({"loss": value.item(), "grad_norm": norm.item(), "learning_rate": scheduler.get_last_lr()[0]})
        optimizer.step()
        scheduler.step()
        model.zero_grad()
    return logs


def errors(trainer, reference, steps, loss=mean_loss, resume=None):
    """Train both. The error in the weights is relative to how far they moved."""
    start = weights(reference)
    trainer.train(resume_from_checkpoint=resume)
    expected, logs = plainly(reference, steps, loss), [log for log in trainer.state.log_history if "loss" in log]
    pairs = list(zip(expected, logs, strict=True))
    found = {
        name: max(abs(log[name] - plain[name]) / (plain[name] or 1) for plain, log in pairs) for name in expected[0]
    }
    return found | {
        "weights": float((weights(trainer.model) - weights(reference)).norm() / (weights(reference) - start).norm())
    }


def sharded(model):
    return wrapped(model, "fsdp", model.model.layers)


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


LAUNCHES = {
    "trainer on 2": {
        **{how: partial(whole_run, how) for how in ("ddp", "fsdp", "fully_shard")},
        **{f"adam {how}": partial(resumed_with_adam, how) for how in ("ddp", "fsdp")},
        "stream": streamed,
        "interrupted": interrupted,
        "other steps": with_other_steps,
        "metrics": metrics,
    },
    "options on 2": {
        "variants": variants,
        "images": with_images,
        "refusals": refusals,
        "sft defaults": sft_defaults,
        "sft truncated": partial(sft, "completion", max_length=30),
        "sft packing": partial(sft, "text", packing=True, max_length=44),
        "sft lora": partial(
            sft, "messages", adapter=True, assistant_only_loss=True, padding_free=True, max_length=None
        ),
        "sft dft": partial(sft, "text", fsdp=True, loss_type="dft"),
    },
    "trainer on 3": {
        **{how: partial(whole_run, how) for how in ("ddp", "fsdp")},
        "resumed ddp": partial(resumed, "ddp", 2),
        "resumed at an epoch's end": partial(resumed, "ddp", len(steps_of(rows()))),
        "resumed fully_shard": partial(resumed, "fully_shard", 6),
        "resumed stream": partial(streamed, resume=True),
        "sft tied": partial(sft, "text", fsdp=True, tied=True, fsdp_config={"reshard_after_forward": False}),
        "sft smoothed": partial(sft, "completion", label_smoothing_factor=0.2),
    },
}


def launch(name):
    found = {}
    for case, run in LAUNCHES[name].items():
        found[case] = run()
        os.environ.pop("ACCELERATE_USE_FSDP", None)  # accelerate leaves it set
    return found
