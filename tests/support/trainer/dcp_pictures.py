"""Vision-language models, on samples with none, one and two images."""

import torch
import transformers

import ccld_dcp as dcp
from support.trainer.dcp_models import VOCABULARY, seeded, wrapped
from support.trainer.dcp_ranks import compare

IMAGE, START, END = range(VOCABULARY, VOCABULARY + 3)
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SHAPE | {"vocab_size": END + 2, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 0}
# For each sample: the lengths of its text before, between and after the images, and each image's patches.
SAMPLES = [([3, 28], [(4, 6)]), ([9], []), ([0, 1, 6], [(2, 4), (4, 4)]), ([30], []), ([2, 0], [(6, 2)]), ([5], [])]


def llava():
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SHAPE)
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        # LLaVA does not use the first, and the second has no gradient but rounding errors.
        parameter.requires_grad_("post_layernorm" not in name and "k_proj.bias" not in name)
    return model, [*model.model.vision_tower.encoder.layers, *model.model.language_model.layers]


def projector():
    """LLaVA's first stage, in which text alone has no gradient."""
    model, blocks = llava()
    model.requires_grad_(False).model.multi_modal_projector.requires_grad_(True)
    return model, blocks


def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 32, "patch_size": 2, "temporal_patch_size": 1}
    tokens = {"image_token_id": IMAGE, "video_token_id": END + 1, "vision_start_token_id": START}
    config = transformers.Qwen2VLConfig(text_config=TEXT | {"rope_parameters": rope}, vision_config=vision, **tokens)
    model = transformers.Qwen2VLForConditionalGeneration(config)
    return model, [*model.model.visual.blocks, *model.model.language_model.layers]


def sample(make, texts, images):
    ids = torch.randint(VOCABULARY, (texts[0],)).tolist()
    for text, (height, width) in zip(texts[1:], images, strict=True):
        tokens = 4 if make is not qwen2_vl else height * width // 4
        ids += [START, *[IMAGE] * tokens, END, *torch.randint(VOCABULARY, (text,)).tolist()]
    ids = torch.tensor(ids)
    made = {"input_ids": ids, "labels": ids.masked_fill(ids == IMAGE, -100)}
    if make is not qwen2_vl:
        return made | ({"pixel_values": torch.randn(len(images), 3, 8, 8)} if images else {})
    patches = torch.randn(sum(height * width for height, width in images), 12)
    pictures = {"pixel_values": patches, "image_grid_thw": torch.tensor([(1, *image) for image in images])}
    return made | (pictures | {"mm_token_type_ids": (ids == IMAGE).long()} if images else {})


def plain_backward(model, dataset, sample_ids):
    chosen = [dataset[index] for index in sample_ids]
    counts = [int((each["labels"][1:] != -100).sum()) for each in chosen]
    batches = [{name: field[None] if field.ndim == 1 else field for name, field in each.items()} for each in chosen]
    loss = sum(model(**batch).loss * count for batch, count in zip(batches, counts, strict=True)) / sum(counts)
    loss.backward()
    return loss.item()


def trained(make, how):
    (model, blocks), (reference, _) = seeded(make), seeded(make)
    dataset, model = [sample(make, *each) for each in SAMPLES], wrapped(model, how, blocks)
    return compare(dcp.prepare(model, max_tokens_per_rank=20), model, reference, dataset, 200, plain_backward)
