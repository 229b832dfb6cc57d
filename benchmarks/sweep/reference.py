"""Builds a small model and its samples, and runs the untouched model on each sample alone, without the trainer."""

import inspect
import itertools
import traceback
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto import modeling_auto

from . import images
from .configs import FIRST_WORD, small_config

FAMILIES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
MAX_PARAMETERS = 30_000_000
WEIGHT_NOISE = 0.08  # added to every weight, so that attention is uneven and no gate stays at zero
IGNORED, MASK_TOKEN, WORDS = -100, FIRST_WORD - 1, 150
# Each sample's tokens, and the sizes of its images. Images make a sample longer only if they do not fit.
SAMPLES = [(151, [(1, 2), (2, 2)]), (83, []), (41, [(2, 1)]), (23, [(1, 2)]), (13, []), (9, [])]
CAPTIONS = [(tokens, [(1, 1)]) for tokens, _ in SAMPLES]  # for models that take exactly one image


@dataclass(frozen=True)
class Reference:
    model: torch.nn.Module
    samples: list[dict]
    loss: float
    gradients: dict[str, torch.Tensor]


def build(family, model_type, options):
    torch.manual_seed(0)
    model = _model(family, model_type, options)
    if family != "image-text":
        return _run(model, family, [_sample(model, family, tokens) for tokens, _ in SAMPLES])
    errors = []
    for shapes, form in itertools.product([SAMPLES, CAPTIONS], images.forms_for(model)):
        try:
            samples = [_sample(model, family, tokens, form, sizes) for tokens, sizes in shapes]
            _require_sight(model, samples[0])
            return _run(model, family, samples)
        except Exception as error:
            traceback.print_exc()
            errors.append(error)
    raise errors[0] if errors else ValueError("The model takes no images in a form that the sweep can make.")


def gradients_of(model):
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}


def masked_loss(model, inputs):
    logits = model(**{name: each for name, each in inputs.items() if name != "labels"}).logits
    return F.cross_entropy(logits[0, : inputs["labels"].shape[1]], inputs["labels"][0], reduction="sum")


def _model(family, model_type, options):
    kind = getattr(transformers, FAMILIES[family][model_type])
    config = small_config(model_type, options)
    if family == "causal" and not isinstance(config, kind.config_class):  # as AutoModelForCausalLM does
        config = config.get_text_config(decoder=True)
    if family == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    with torch.device("meta"):
        sizes = {name: each.numel() for name, each in kind(config).named_parameters()}
    if sum(sizes.values()) > MAX_PARAMETERS:
        raise ValueError(f"It still has {sum(sizes.values()):,} parameters, most in {max(sizes, key=sizes.get)}.")
    model = kind(config).float().train()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.add_(WEIGHT_NOISE * torch.randn_like(weight))
    return model


def _sample(model, family, tokens, form=None, sizes=()):
    config, named = model.config, inspect.signature(model.forward).parameters
    ids, pictured = FIRST_WORD + torch.randint(WORDS, (tokens,)), torch.tensor([], dtype=torch.long)
    mark = _first(config, "image_token_id", "image_token_index", "image_patch_id")
    if sizes and (mark := mark or _first(getattr(model.base_model, "vocabulary_mapping", None), "image_token_id")):
        before, after = (_first(config, f"vision_{end}_token_id", f"image_{end}_token_id") for end in ("start", "end"))
        spans = [before + mark * _image_tokens(model, form([size])) + after for size in sizes]
        # The last image lies in the middle, where two ranks cut the sample.
        head = [FIRST_WORD, *(token for span in spans[:-1] for token in (*span, FIRST_WORD))]
        head += ids[len(head) : (tokens - len(spans[-1])) // 2].tolist() + spans[-1]
        ids = torch.cat([torch.tensor(head), ids[min(len(head), tokens - 4) :]])
        pictured = torch.tensor(mark)
    hidden = torch.rand(len(ids)) < 0.3
    hidden[2], hidden[-1] = True, False
    if family == "masked":
        sample = {"input_ids": ids.masked_fill(hidden, MASK_TOKEN), "labels": ids.masked_fill(~hidden, IGNORED)}
    else:
        sample = {"input_ids": ids, "labels": ids.masked_fill(hidden | (ids < FIRST_WORD), IGNORED)}
    second_part = (torch.arange(len(ids)) > 2 * len(ids) // 3).long()
    if family == "image-text":
        for name in {"token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"} & set(named):
            sample[name] = torch.isin(ids, pictured).long()
        if "paligemma" in config.model_type:  # its types tell the prompt from the answer
            sample["token_type_ids"] = second_part
            sample["labels"][second_part == 0] = IGNORED
        if sizes and "cross_attention_mask" in named:
            sample["cross_attention_mask"] = torch.ones(1, len(ids), len(sizes), 4, dtype=torch.long)
        if sizes and "image_attention_mask" in named:
            sample["image_attention_mask"] = torch.ones(1, len(ids), len(sizes), dtype=torch.bool)
        if sizes and "image_embeds_position_mask" in named:
            sample["image_embeds_position_mask"] = (torch.arange(len(ids)) < config.latent_query_num).long()
    elif "token_type_ids" in named and not hasattr(config, "type_vocab_sizes") and not hasattr(config, "vision_config"):
        sample["token_type_ids"] = second_part * (getattr(config, "type_vocab_size", 2) > 1)
    return sample | (form(sizes) if sizes else {})


def _first(config, *names):
    """Return a list of the first of these settings that the config has, or an empty one."""
    return [value for name in names if (value := getattr(config, name, None)) is not None][:1]


@torch.no_grad()
def _image_tokens(model, image):
    owner = model if hasattr(model, "get_image_features") else model.model
    if not hasattr(owner, "get_image_features"):  # it attends to the image from one token
        return 1
    output = owner.get_image_features(**image, return_dict=True)
    features = output.pooler_output
    if features is None:
        features = output.deepstack_features[0][1] if "deepstack_features" in output else output.last_hidden_state
    features = features if isinstance(features, torch.Tensor) else torch.cat(list(features))
    return features.numel() // features.shape[-1]


def _batched(sample):
    return {name: each[None] if _is_by_token(name) else each for name, each in sample.items()}


def _is_by_token(name):
    return name in ("input_ids", "labels", "image_embeds_position_mask") or name.endswith("token_type_ids")


@torch.no_grad()
def _require_sight(model, sample):
    other = {name: torch.rand_like(each) if each.is_floating_point() else each for name, each in sample.items()}
    if _next_token_loss(model, _batched(sample))[0] == _next_token_loss(model, _batched(other))[0]:
        raise ValueError("The images do not change the loss.")


def _next_token_loss(model, inputs):
    """Return the model's own loss as a sum, with any auxiliary terms, and the number of labels."""
    labels = inputs["labels"][0]
    output, count = model(**inputs, use_cache=False), int((labels[1:] != IGNORED).sum())
    logits = output.logits[0]
    aligned = len(logits) == len(labels) and not getattr(model.config, "is_encoder_decoder", False)
    if aligned and (output.loss is None or torch.isclose(output.loss, F.cross_entropy(logits, labels), rtol=1e-6)):
        # Decoders such as BART's leave the shift to the caller.
        return F.cross_entropy(logits[:-1], labels[1:], reduction="sum"), count
    return output.loss * count, count


def _run(model, family, samples):
    model.zero_grad()
    total, labels = 0.0, 0
    for inputs in map(_batched, samples):
        if family == "masked":
            loss, count = masked_loss(model, inputs), int((inputs["labels"] != IGNORED).sum())
        else:
            loss, count = _next_token_loss(model, inputs)
        loss.backward()
        total, labels = total + loss.item(), labels + count
    gradients = {name: each / labels for name, each in gradients_of(model).items()}
    if not all(each.isfinite().all() for each in gradients.values()):
        raise ValueError("The untouched model's gradient is not finite.")
    model.zero_grad()
    return Reference(model, samples, total / labels, gradients)
