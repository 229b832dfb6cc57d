"""What the ranks of test_dcp_hugging_face.py do."""

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

import ccld_dcp as dcp
from support.trainer import dcp_pictures
from support.trainer.dcp_models import VOCABULARY, samples, wrapped
from support.trainer.dcp_ranks import compare

SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 6}
SHAPE |= {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 32}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
LONG_ROPE = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 32}
LONG_ROPE |= {"short_factor": [1.0] * 2, "long_factor": [4.0] * 2}
MODELS = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "qwen2": GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "gemma2": GROUPED | {"head_dim": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    "roberta": {"is_decoder": True, "intermediate_size": 32},
    "mixtral": GROUPED | {"output_router_logits": True},
    "gemma4_text": GROUPED
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    | {
        "head_dim": 8,
        "global_head_dim": 8,
        "sliding_window": 5,
        "hidden_size_per_layer_input": 0,
        "initializer_range": 0.02,
    },
    "gemma3_text": GROUPED
    | {"head_dim": 4, "layer_types": ["sliding_attention", "full_attention"], "max_position_embeddings": 128}
    | {"rope_parameters": {"sliding_attention": ROPE, "full_attention": ROPE | LONG_ROPE}},
    "esm": {"intermediate_size": 32, "token_dropout": True, "mask_token_id": 1, "pad_token_id": 0},
}


def build(name, auto=AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    return auto.from_config(AutoConfig.for_model(name, **SHAPE | MODELS[name] | changes))


def dataset():
    """Some are lists, and one has no labels."""
    made = samples([40, 3, 17, 9, 1, 26, 12, 5])
    return [{"input_ids": made[0]["input_ids"].tolist(), "text": "unused"}, *made[1:]]


def plain_backward(model, data, sample_ids):
    rows = [
        [torch.as_tensor(data[at].get(name, data[at]["input_ids"]))[None] for name in ("input_ids", "labels")]
        for at in sample_ids
    ]
    count = sum(int((labels[:, 1:] != -100).sum()) for _, labels in rows)
    loss = sum(model(input_ids=ids, labels=labels, num_items_in_batch=count).loss for ids, labels in rows)
    loss.backward()
    return loss.item()


def trained(name, how):
    inner, reference = build(name), build(name)
    inner.gradient_checkpointing_enable()
    model = wrapped(inner, how, blocks=how != "ddp" and inner.model.layers)
    worst = compare(dcp.prepare(model, max_tokens_per_rank=24), model, reference, dataset(), 60, plain_backward)
    padded = {"input_ids": torch.arange(8).view(2, 4), "attention_mask": torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])}
    with torch.no_grad():
        same = torch.allclose(inner(**padded).logits, reference(**padded).logits, atol=1e-5)
    return worst | {"as_before": same and inner.is_gradient_checkpointing}


def summed(model, shift=0):
    def loss(inputs):
        logits = model(inputs["input_ids"], position_ids=inputs["position_ids"]).logits[0]
        labels = inputs["labels"][0, shift:]
        return torch.nn.functional.cross_entropy(logits[: len(labels)], labels, reduction="sum")

    return {"loss": loss}


def refusal(model, data, **options):
    try:
        for batch in next(dcp.prepare(model, **options).steps(data, tokens_per_step=60)):
            model(input_ids=batch.inputs["input_ids"], labels=batch.inputs["labels"])
    except dcp.TrainerError as error:
        return str(error)
    return "it was taken"


def everything():
    cases = ("llama ddp", "llama fsdp", "qwen2 fsdp_gathered", "gpt2 ddp", "gemma4_text ddp")
    refused = {name: refusal(build(name), dataset()) for name in ("gemma2", "lfm2", "mixtral", "bloom", "roberta")}
    refused["too long"] = refusal(build("gpt2", n_positions=32), dataset())
    refused["padded"] = refusal(build("llama"), [{"input_ids": [1, 0], "attention_mask": [1, 0]}])
    refused["habitual call"] = refusal(build("llama"), samples([5, 5]))
    refused["long rope"] = refusal(build("gemma3_text"), dataset())
    refused["esm"] = refusal(build("esm", AutoModelForMaskedLM), samples([9, 5]))
    model = build("roberta", AutoModelForMaskedLM, is_decoder=False)
    refused["masked roberta"] = refusal(model, samples([9, 5]), **summed(model))
    model = build("llama")
    refused["usual shift"] = refusal(model, dataset(), **summed(model, shift=1))
    dcp.prepare(model, **summed(model)).steps(dataset(), tokens_per_step=60)
    activated = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3])
    refused["activated lora"] = refusal(peft.get_peft_model(model, activated), dataset())
    pictures = {
        f"{make.__name__} {how}": dcp_pictures.trained(make, how)
        for make, how in (
            (dcp_pictures.llava, "ddp"),
            (dcp_pictures.qwen2_vl, "fsdp"),
            (dcp_pictures.projector, "plain"),
        )
    }
    return {"trained": {case: trained(*case.split()) for case in cases}, "pictures": pictures, "refused": refused}
