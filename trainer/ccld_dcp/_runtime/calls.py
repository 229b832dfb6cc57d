"""Watches the calls of a model, to tell whether a loss is simply the one that it returned for a batch's inputs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn


def loss_in(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)


class Calls:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._inputs: dict[str, tuple[int, int]] = {}
        self._as_given = False
        self._sources: list[Any] = []  # the autograd node of each loss that came from just the batch's inputs

    @contextlib.contextmanager
    def watching(self, inputs: dict[str, Any]) -> Iterator[None]:
        self._inputs, kept = _identities(inputs), list(inputs.values())  # kept alive, so that no id is reused
        with (
            self._model.register_forward_pre_hook(self._entering, with_kwargs=True, prepend=True),
            self._model.register_forward_hook(self._leaving),
        ):
            yield
        self._sources.clear()
        kept.clear()

    def returned(self, loss: torch.Tensor, scaled: bool = False) -> bool:
        node: Any = loss.grad_fn
        source = node.next_functions[0][0] if scaled else node
        return any(each is source for each in self._sources)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _entering(self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._as_given = not arguments and _identities(keywords) == self._inputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leaving(self, module: nn.Module, arguments: Any, output: Any) -> None:
        if self._as_given:
            self._sources.append(getattr(loss_in(output), "grad_fn", None))


def _identities(inputs: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Return what changes when an input is replaced, or written to."""
    return {name: (id(value), getattr(value, "_version", 0)) for name, value in inputs.items()}
