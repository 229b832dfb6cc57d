"""Which of a sample's fields reach the model, and how."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ccld_dcp as dcp
from ccld_dcp._data.layout import Layout
from ccld_dcp._planning.costs import Rates
from ccld_dcp._profiling.profiler import Profiler
from support.trainer.dcp_models import Tiny, peak_bytes, samples, seeded, train

IMAGE = 9
TEXT = Layout(transformers=True, causal_lm=True, arguments=frozenset({"token_type_ids", "encoder_hidden_states"}))
PICTURES = Layout(frozenset(), True, True, frozenset({"pixel_values", "image_grid_thw"}), (IMAGE,), (3, 4, 4))
IDS = {"input_ids": [1, 2, 3, 4]}


@pytest.mark.parametrize(
    ("item", "fields"),
    [
        ({"text": "unused", "length": 4, "labels": None, "position_ids": [0, 1, 2, 3]}, {}),
        ({"completion_mask": [0, 0, 1, 1]}, {"labels": [-100, 3, 4, -100]}),
        ({"labels": [1, 2, 3, -100], "assistant_masks": [0, 0, 1, 1]}, {"labels": [-100, 3, -100, -100]}),
        ({"loss_mask": [1.0, 1.0, 0.0, 1.0]}, {"labels": [2, -100, 4, -100]}),
        ({"shift_labels": [5, 6, 7, 8]}, {"labels": [5, 6, 7, 8]}),
        ({"token_type_ids": [0, 0, 1, 1], "seq_lengths": [4]}, {"token_type_ids": [0, 0, 1, 1]}),
        ({"position_ids": [5, 6, 7, 8]}, {"position_ids": [5, 6, 7, 8]}),
    ],
)
def test_a_key_that_changes_the_result_is_carried(item, fields):
    found = {name: field.tolist() for name, field in TEXT.read(IDS | item).fields.items()}
    assert found == IDS | {"labels": [2, 3, 4, -100]} | fields


@pytest.mark.parametrize(
    ("layout", "item", "words"),
    [
        (TEXT, {"position_ids": [0, 1, 0, 1]}, "several documents, by its position_ids"),
        (TEXT, {"seq_lengths": [2, 2]}, "several documents, by its seq_lengths"),
        (TEXT, {"attention_mask": [1, 1, 2, 2]}, "several documents, by its attention_mask"),
        (TEXT, {"loss_mask": [0.5, 1, 1, 1]}, "loss_mask of torch.float32"),
        (TEXT, {"encoder_hidden_states": torch.ones(7, 2)}, "'encoder_hidden_states', which the model reads"),
        (Layout(transformers=True), {"attention_mask": [1, 1, 1, 0]}, "is padded"),
        (PICTURES, {"input_ids": [1, IMAGE], "image": "cat.png"}, "image tokens, but no pixel_values"),
        (PICTURES, {"pixel_values": torch.ones(3, 4, 4)}, "none of the tokens"),
        (Layout(), {"caption": [1, 2]}, "in prepare's per_sample"),
        (Layout(frozenset({"caption"})), {}, "has no 'caption'"),
    ],
)
def test_or_else_it_is_refused(layout, item, words):
    with pytest.raises(dcp.TrainerError, match=words):
        layout.read(IDS | item)


class Captioned(Tiny):
    def __init__(self, attend=dcp.cross_attention, **options):
        super().__init__(masks=[{}], **options)
        self.attend, self.words = attend, nn.Sequential(nn.Linear(4, 256), nn.GELU(), nn.Linear(256, 24))

    def forward(self, caption, **inputs):
        def add(module, arguments, states):
            words = self.words(caption)[:, None]
            return states + self.attend(states[:, None], words, words)[:, 0]

        with self.embedding.register_forward_hook(add):
            return super().forward(**inputs)


def captioned(lengths, rows=100):
    return [sample | {"caption": torch.randn(rows, 4)} for sample in samples(lengths)]


def test_many_short_samples_with_long_captions_stay_within_the_limit():
    model, room = seeded(Captioned), 2_000_000
    standing = 4 * sum(parameter.nbytes for parameter in model.parameters())
    run = dcp.prepare(model, per_sample=["caption"], memory_limit=standing + room)
    (step,) = run.steps(captioned([300] + [2] * 40), tokens_per_step=400)
    train(model, step)
    assert room / 3 < peak_bytes(lambda: train(model, step)) <= room


def test_the_probe_hears_of_the_time_that_captions_take(monkeypatch):
    model, told = seeded(Captioned), []
    monkeypatch.setattr(Profiler, "_fit_rates", lambda _: (Rates(0, 0.01, (0,), sample_seconds=1), Rates(0, 0, (0,))))
    monkeypatch.setattr("ccld_dcp._training.reporting._tell", lambda *values: told.append(values))
    train(model, next(dcp.prepare(model, per_sample=["caption"]).steps(captioned([5, 9, 6]), tokens_per_step=20)))
    assert told[0][:3] == ("planned", 0, pytest.approx(20 * 0.01 + 3))


@pytest.mark.parametrize(
    ("attend", "dataset", "words"),
    [
        (F.scaled_dot_product_attention, captioned([5, 9, 7]), "got 3 rows"),
        (lambda query, key, value: dcp.cross_attention(query, key[:1], value[:1]), captioned([5, 9]), "row for each"),
        (lambda query, key, value: dcp.cross_attention(query[0], key, value), captioned([5, 9]), "takes a query of"),
        (
            dcp.cross_attention,
            captioned([5] * 40) + captioned([3], rows=7) + captioned([5] * 3),
            "Pad them all to one shape",
        ),
    ],
)
def test_a_caption_that_would_reach_the_wrong_tokens_is_refused(attend, dataset, words):
    with pytest.raises(dcp.TrainerError, match=words):
        dcp.prepare(seeded(Captioned, attend=attend), per_sample=["caption"]).steps(dataset, tokens_per_step=30)


def test_outside_a_batch_each_row_is_a_sample():
    query, key = torch.randn(3, 2, 5, 4), torch.randn(3, 2, 7, 4)
    assert torch.equal(dcp.cross_attention(query, key, key), F.scaled_dot_product_attention(query, key, key))
    assert (torch.zeros(3, 5) + dcp.spread(torch.arange(3))).tolist() == [[0] * 5, [1] * 5, [2] * 5]
