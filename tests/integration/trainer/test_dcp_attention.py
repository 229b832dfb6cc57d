"""Attention on one rank, against a mask that is written out."""

import pytest
import torch

import ccld_dcp as dcp
from support.trainer.dcp_models import dense_attention


def tensors(tokens, rows=1, value_width=8):
    torch.manual_seed(0)
    shapes = [(4, tokens, 8), (2, tokens, 8), (2, tokens, value_width)]
    return [torch.randn(rows, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("tokens", "value_width", "mask"),
    [
        (300, 8, {}),
        (300, 5, {}),
        (1, 8, {"window": 4}),
        *((300, 8, {"window": window}) for window in (1, 7, 128, 129, 299, 300)),
        *((60, 8, {"grid": (3, 4, 5), "axis": axis, "window": 3}) for axis in (0, 1, -1)),
    ],
)
def test_results_and_gradients_are_those_of_the_dense_mask(tokens, value_width, mask, is_causal):
    inputs, found = tensors(tokens, 2, value_width), []
    for attend in (dcp.attention, dense_attention):
        result = attend(*inputs, is_causal=is_causal, enable_gqa=True, **mask)
        found.append((result, *torch.autograd.grad(result.square().sum(), inputs)))
    torch.testing.assert_close(*found)


def test_dropout_has_the_gradient_of_the_weights_that_it_kept():
    query, key, value = tensors(300)
    result = dcp.attention(query, key, value, dropout_p=0.5, is_causal=True, enable_gqa=True)
    assert not torch.allclose(result, dense_attention(query, key, value, is_causal=True, enable_gqa=True))
    # The result is linear in the values, under one draw.
    torch.testing.assert_close((torch.autograd.grad(result.sum(), value)[0] * value).sum(), result.sum())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"enable_gqa": False}, "enable_gqa=True"),
        ({"window": 0}, "window must be a whole number of at least 1"),
        ({"axis": 1}, "no axis 1"),
        ({"axis": 1, "grid": (2, 2)}, "do not fill the grid"),
    ],
)
def test_a_mistaken_call_is_told_why(options, words):
    with pytest.raises(dcp.TrainerError, match=words):
        dcp.attention(*tensors(6), **{"enable_gqa": True} | options)
