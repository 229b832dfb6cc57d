"""Takes the randomness out of a model for a while, and leaves it in training mode as far as it can."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .. import _randomness
from .._runtime.overrides import overridden

_FRACTIONS = ("rand", "rand_like", "randn", "randn_like", "normal", "normal_", "uniform_", "exponential_")
# The constant that replaces each operator's random numbers. None is the largest that it could draw.
_NOISE = {**dict.fromkeys(_FRACTIONS, 0.5), "randint": None, "randint_like": None}
_CHOICES = {"bernoulli": 1, "bernoulli_": 1, "multinomial": 0}


def reseed(device: torch.device) -> None:
    """Start each pass from one state, so that what a model draws from Python or numpy is the same in all."""
    _randomness.reseed("check", device=device)


@contextlib.contextmanager
def steadied(model: nn.Module, device: torch.device, run: Callable[[], object]) -> Iterator[None]:
    """Put the modules that apply dropout in `run` into eval mode, and replace any other noise by a constant."""
    with contextlib.ExitStack() as changes:
        if _drawing(model, device, run):
            with _ConstantNoise(device, _NOISE):
                dropping = _drawing(model, device, run)
            for module in dropping:
                changes.enter_context(overridden(module, "training", False))
            if _drawing(model, device, run):
                changes.enter_context(_ConstantNoise(device, _NOISE | _CHOICES))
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
    def __init__(self, device: torch.device, constants: Mapping[str, float | None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._constants = device, constants

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := func.overloadpacket.__name__) not in self._constants:
            return func(*args, **(kwargs or {}))
        with _randomness.preserved(self._device):
            result = func(*args, **(kwargs or {}))
        constant = self._constants[name]
        return result.fill_(max(each for each in args if isinstance(each, int)) - 1 if constant is None else constant)
