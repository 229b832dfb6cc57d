"""On real ranks, whatever the plan, the trainer computes what one process does."""

import pytest

from support.trainer.dcp_ranks import WRAPPERS, on_ranks


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_gradients_are_those_of_one_process(lab, size):
    for found in on_ranks(lab, size, "support.trainer.dcp_ranks", "gradients()"):
        assert set(found) == {f"{how} {plans}" for how in WRAPPERS for plans in ("planned", "scripted")}
        for case, worst in found.items():
            assert worst["gradient"] < 1e-5 and worst["loss"] < 1e-5, case
            assert sorted(worst["ids"]) == list(range(20 if "planned" in case else 24)), case
            assert "scripted" in case or worst["most_tokens"] <= -(-72 // size), case


def test_video_attends_along_its_axes_across_ranks(lab):
    for worst in on_ranks(lab, 2, "support.trainer.dcp_ranks", "video()"):
        assert worst["gradient"] < 1e-5 and worst["most_tokens"] <= 32


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_a_loss_curve_matches_and_so_does_a_resumed_one(lab, how):
    found, other = on_ranks(lab, 2, "support.trainer.dcp_ranks", f"curve({how!r})")
    assert found == other
    (whole, ids), (resumed, resumed_ids) = (zip(*found[name], strict=True) for name in ("whole", "resumed"))
    assert len(whole) == 50 and whole[-1] < whole[0] / 2
    assert whole == pytest.approx(found["plain"], rel=1e-4)
    assert (resumed, resumed_ids) == (whole, ids)


def test_unused_experts_and_a_step_left_early_do_no_harm(lab):
    for errors in on_ranks(lab, 2, "support.trainer.dcp_ranks", "mishaps()"):
        assert len(errors) == 3 and max(errors.values()) < 1e-5, errors


def test_all_ranks_hear_of_one_ranks_mistake(lab):
    said, other = on_ranks(lab, 2, "support.trainer.dcp_ranks", "disagreements()")
    assert said == other
    expected = ("from 5 to 6 samples", "Sample 1 is a str", "different plans for step 0", "another model than prepare")
    expected += ("Ranks 0 and 1 have different weights", "Ranks 0 and 1 have different gradients")
    assert all(words in message for words, message in zip(expected, said, strict=True))
