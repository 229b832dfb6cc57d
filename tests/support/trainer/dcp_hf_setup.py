"""A tiny model, its data and its trainers, and the same training in plain PyTorch."""

import math
import os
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
