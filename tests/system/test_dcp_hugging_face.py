"""Unchanged transformers models. They are imported in the ranks alone, since that takes seconds."""

from support.trainer.dcp_ranks import on_ranks


def test_models_are_trained_exactly_or_refused(lab):
    for found in on_ranks(lab, 2, "support.trainer.dcp_hugging_face", "everything()"):
        assert set(found["trained"]) == {
            "llama ddp",
            "llama fsdp",
            "qwen2 fsdp_gathered",
            "gpt2 ddp",
            "gemma4_text ddp",
        }
        for case, worst in found["trained"].items():
            assert worst["gradient"] < 1e-5 and worst["loss"] < 1e-5 and worst["most_tokens"] <= 24, case
            assert worst["as_before"], case
        assert set(found["pictures"]) == {"llava ddp", "qwen2_vl fsdp", "projector plain"}
        for case, worst in found["pictures"].items():
            assert worst["gradient"] < 1e-5 and worst["loss"] < 1e-5 and worst["most_tokens"] <= 20, case
        expected = {
            "gemma2": "soft-capped scores",
            "lfm2": "mix tokens outside",
            "mixtral": "output_router_logits = False",
            "bloom": "applies its attention mask itself",
            "roberta": "positions do not count from 0",
            "habitual call": "without the batch's position_ids",
            "too long": "has no position past 32",
            "long rope": "changes its rotary embedding (longrope)",
            "esm": "token_dropout",
            "masked roberta": "positions do not count from 0",
            "usual shift": "do not shift the batch's labels",
            "activated lora": "Activated LoRA",
            "padded": "Sample 0 is padded",
        }
        assert {case: words in found["refused"][case] for case, words in expected.items()} == dict.fromkeys(
            expected, True
        )
