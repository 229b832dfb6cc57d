"""`ccld_dcp.hf` against one process. The cases share three launches, since importing transformers takes seconds."""

import contextlib
import subprocess
import sys

import pytest

from support.lab import Lab
from support.trainer.dcp_ranks import on_ranks

EXACT = 1e-5


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """What each rank found, by the number of ranks. Three ranks resume from the checkpoints of two."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("hf"))) as lab:
        lab.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        trainer, options, on_three = (
            on_ranks(lab, size, "support.trainer.dcp_hf_trainer", f"launch('{name} on {size}')")
            for name, size in (("trainer", 2), ("options", 2), ("trainer", 3))
        )
        yield {2: [first | second for first, second in zip(trainer, options, strict=True)], 3: on_three}


def results(launches, size, case):
    return [found[case] for found in launches[size]]


def inexact(errors):
    return {name: error for name, error in errors.items() if not error < EXACT}


@pytest.mark.parametrize(("size", "how"), [(2, "ddp"), (2, "fsdp"), (2, "fully_shard"), (3, "ddp"), (3, "fsdp")])
def test_a_run_trains_logs_evaluates_and_saves_as_one_process(launches, size, how):
    for found in results(launches, size, how):
        assert not inexact(found["errors"])
        assert found["wrapper"] == ("DistributedDataParallel" if how == "ddp" else "FSDPLlamaForCausalLM")
        assert found["epoch_lengths"] == [5, 4, 4] and found["evaluated_at"] == [1, 2, 2.5]
        assert found["tokens"][0] == found["tokens"][1]


@pytest.mark.parametrize("case", ["resumed ddp", "resumed at an epoch's end", "resumed fully_shard", "resumed stream"])
def test_a_run_resumes_on_another_number_of_ranks(launches, case):
    for errors in results(launches, 3, case):
        assert not inexact(errors)


def test_a_checkpoint_from_within_a_step_repeats_that_step(launches):
    for errors in results(launches, 2, "interrupted"):
        assert not inexact(errors)


def test_resuming_with_other_steps_begins_the_epoch_again_only_if_told_to(launches):
    for found in results(launches, 2, "other steps"):
        assert "trained with tokens_per_step=56" in found["said"]
        assert found["steps"] == 7 and found["epoch"] < 1


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_adam_resumes_and_the_best_model_is_loaded(launches, how):
    for found in results(launches, 2, f"adam {how}"):
        assert found["difference"] < EXACT
        assert found["before"][0] == pytest.approx(found["before"][1], EXACT)
        assert found["at_end"] == pytest.approx(max(found["evaluations"]), EXACT) != found["evaluations"][-1]


def test_collators_losses_and_adapters_are_honoured(launches):
    for found in results(launches, 2, "variants"):
        assert not {case: errors for case, errors in found["errors"].items() if inexact(errors)}
        assert "per_device_train_batch_size=2, gradient_accumulation_steps=3" in " ".join(found["warnings"])


@pytest.mark.parametrize("case", ["stream", "images"])
def test_streams_and_images_are_trained_on(launches, case):
    for errors in results(launches, 2, case):
        assert not inexact(errors)


def test_metrics_and_predictions_are_of_whole_samples(launches):
    for found in results(launches, 2, "metrics"):
        for name, (ours, expected) in found.items():
            assert ours == pytest.approx(expected, abs=EXACT), name


@pytest.mark.parametrize(
    ("size", "case"), [(2, "truncated"), (2, "packing"), (2, "lora"), (2, "dft"), (3, "tied"), (3, "smoothed")]
)
def test_sft_matches_trl(launches, size, case):
    for errors in results(launches, size, f"sft {case}"):
        assert not inexact(errors)


def test_sft_runs_with_its_default_settings(launches):
    for found in results(launches, 2, "sft defaults"):
        assert found["epoch"] == 3 and found["dtypes"] == ["torch.bfloat16"]
        assert found["loss"][0] == pytest.approx(found["loss"][1], 0.02)  # the default rate hardly moves the weights


def test_what_would_change_the_result_is_refused(launches):
    expected = {
        "compute_loss": "OwnLoss overrides compute_loss",
        "mean loss": "divide by num_items_in_batch",
        "unshifted loss": "It must shift them",
        "neftune": "neftune_noise_alpha",
        "fsdp1": "FSDP1",
        "sequential": "shuffles every epoch",
        "lomo": "changes weights in the backward pass",
        "classifier": "not a causal language model",
        "prompt tuning": "Prompt learning",
        "labels on padding": "Item 12 of the data set: A sample has labels on its padding",
        "joining collator": "Join or cut the samples in the data set",
        "other checkpoint": "set ignore_data_skip=True",
        "balancing loss": "router_aux_loss_coef=0",
    }
    for said in results(launches, 2, "refusals"):
        assert not {case: said[case] for case, words in expected.items() if words not in said[case]}


def test_transformers_and_trl_are_imported_only_when_asked_for():
    script = """
import sys, ccld_dcp
assert "transformers" not in sys.modules
assert ccld_dcp.hf.Trainer and "trl" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
