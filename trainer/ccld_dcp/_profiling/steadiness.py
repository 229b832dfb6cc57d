"""Takes the randomness out of a model for a while, and leaves it in training mode as far as it can."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .. import _randomness
from .._runtime.overrides import overridden

_aten = torch.ops.aten
_FRACTIONS = (_aten.rand, _aten.rand_like, _aten.randn, _aten.randn_like, _aten.normal, _aten.normal_, _aten.uniform_)
_INTEGERS = (_aten.randint, _aten.randint_like)


def reseed(device: torch.device) -> None:
    """Start each pass from one state, so that what a model draws from Python or numpy is the same in all."""
    _randomness.reseed("check", device=device)


@contextlib.contextmanager
def steadied(model: nn.Module, device: torch.device, run: Callable[[], object]) -> Iterator[None]:
    """Put the modules that draw random numbers in `run` into eval mode. If some still draw, give them a constant."""
    with contextlib.ExitStack() as changes:
        drawing = _drawing(model, device, run)
        for module in drawing:
            changes.enter_context(overridden(module, "training", False))
        if drawing and _drawing(model, device, run):
            changes.enter_context(_ConstantNoise())  # type: ignore[no-untyped-call]
        yield


def _drawing(model: nn.Module, device: torch.device, run: Callable[[], object]) -> set[nn.Module]:
    """Return the modules whose own code draws from torch's generators."""
    running, found = [model], set[nn.Module]()

    def states() -> list[bytes]:
        return [generator.get_state().numpy().tobytes() for generator in _randomness.generators(device)]

    reseed(device)
    before = states()

    def note(entered: nn.Module | None) -> None:
        nonlocal before
        if before != (before := states()):
            found.add(running[-1])
        running[:] = [*running, entered] if entered is not None else running[:-1] or [model]

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: note(module)))
            hooks.enter_context(module.register_forward_hook(lambda *_: note(None)))
        run()
    note(None)
    return found


class _ConstantNoise(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _INTEGERS:
            return result.fill_(max(each for each in args if isinstance(each, int)) - 1)
        return result.fill_(0.5) if func.overloadpacket in _FRACTIONS else result
