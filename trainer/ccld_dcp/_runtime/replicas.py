"""Averages gradients across ranks: with the trainer's own all-reduce for a plain model, or through DDP or FSDP2."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._errors import TrainerError
from .._world import World
from .overrides import overridden
from .stopwatch import Stopwatch

_OPTIMIZER_MOMENTS = 2  # Adam keeps two moments, each as large as the weights
# The FSDP2 methods that wait for other ranks. If a release lacks one, only the measured compute time is less exact.
_FSDP_WAITS = ("unshard", "wait_for_unshard", "post_backward")


class Replicas:
    """Gradient averaging for a plain model, of which each rank has a full copy. Subclasses handle DDP and FSDP2."""

    lockstep = False  # every rank must run the same number of passes
    reduces_in_backward = False  # the last pass reduces the gradients, so every rank must run one
    remembers_passes = False  # the wrapper keeps state from each pass until a pass reduces the gradients
    hides_gradients = False  # the parameters show no gradients until a pass reduces them
    reduces_in_16_bits = False
    ddp: DistributedDataParallel | None = None

    def __init__(self, model: nn.Module, world: World) -> None:
        self._model, self._world = model, world
        self._enclosing: nn.Module | None = None

    def step(self) -> contextlib.AbstractContextManager[None]:
        # Lightning runs the whole training step inside DDP's forward pass, where DDP reduces nothing.
        self._enclosing = DistributedDataParallel._get_active_ddp_module() or self._enclosing
        return contextlib.nullcontext()

    def one_pass(self, last: bool, stopwatch: Stopwatch) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def rest(self) -> None:
        """Put the parameters in the state that they have between steps."""

    def check_route(self, ddp: nn.Module | None) -> None:
        """Raise unless `ddp`, the DDP wrapper that a forward pass went through or None, is what `prepare` got."""
        if ddp is not self.ddp and not self._enclosing and not getattr(self.ddp, "_use_python_reducer", False):
            raise TrainerError(
                "The loop calls another model than prepare() got. Wrap the model in DDP first, and use that in both."
            )

    def reduce(self) -> None:
        """Average the gradients after a step's passes, unless the last backward pass has already done so."""
        if (self.reduces_in_backward and not self._enclosing) or self._world.size == 1:
            return
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        users = self._world.sum(torch.tensor([parameter.grad is not None for parameter in trained], dtype=torch.int32))
        pending = []
        for parameter, used in zip(trained, users.tolist(), strict=True):
            if used:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                parameter.grad = gradient.div_(self._world.size)
                pending.append(dist.all_reduce(parameter.grad, async_op=True))
        for work in pending:
            work.wait()

    def standing_bytes(self) -> int:
        """Return the memory that a rank holds between passes: weights, buffers, gradients and optimizer state."""
        everything = [*self._model.parameters(), *self._model.buffers()]
        return (
            sum(local_part(tensor).nbytes for tensor in everything) + (1 + _OPTIMIZER_MOMENTS) * self._trained_bytes()
        )

    def _trained_bytes(self) -> int:
        return sum(local_part(parameter).nbytes for parameter in self._model.parameters() if parameter.requires_grad)


class _Ddp(Replicas):
    reduces_in_backward = True
    ddp: DistributedDataParallel

    def __init__(self, model: nn.Module, world: World, wrapper: DistributedDataParallel) -> None:
        super().__init__(model, world)
        self.ddp, self.remembers_passes = wrapper, wrapper.find_unused_parameters
        _check_spans_world("DDP", wrapper.process_group.size(), world)
        if wrapper.static_graph:
            raise TrainerError("The graph changes from batch to batch. Leave static_graph out of DDP's arguments.")

    def one_pass(self, last: bool, stopwatch: Stopwatch) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if last else self.ddp.no_sync()

    def standing_bytes(self) -> int:
        buckets = 0 if self.ddp.gradient_as_bucket_view else self._trained_bytes()
        return super().standing_bytes() + buckets


class _Fsdp(Replicas):
    """Gradient averaging under FSDP2. It gathers weights in each pass, or once a step without reshard_after_forward."""

    reduces_in_backward = hides_gradients = True

    def __init__(self, model: nn.Module, world: World, units: list[Any]) -> None:
        super().__init__(model, world)
        self._units = units
        self._groups = [group for unit in units for group in _parameter_groups(unit)]
        for group in self._groups:
            _check_spans_world("FSDP", group.mesh_info.mesh.size(), world)
        self.rest()
        if stray := [name for name, each in model.named_parameters() if each.requires_grad and not _is_sharded(each)]:
            raise TrainerError(f"FSDP would not reduce the gradient of {stray[0]}. Call fully_shard on the model too.")
        self.lockstep = any(group.post_forward_mesh_info is not None for group in self._groups)
        types = (each for group in self._groups for each in (group.mp_policy.reduce_dtype, group.mp_policy.param_dtype))
        self.reduces_in_16_bits = any(each and each.itemsize < 4 for each in types)
        for unit in units if world.device.type == "cpu" else ():
            # In torch 2.8, gloo's reduce_scatter sums where it is asked to average.
            unit.set_force_sum_reduction_for_comms(True)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self.rest()  # weights that an evaluation left gathered may be older than the optimizer's last step
        if not self.lockstep:
            self._units[0]._get_fsdp_state()._lazy_init()  # FSDP does this only in the first forward pass
            for unit in self._units:
                unit.unshard()
        try:
            yield
        finally:
            self._drop_unreduced()
            self._set_reducing(True)
            self.rest()

    @contextlib.contextmanager
    def one_pass(self, last: bool, stopwatch: Stopwatch) -> Iterator[None]:
        self._set_reducing(last or self.lockstep)
        with contextlib.ExitStack() as changes:
            for group in self._groups:
                # Otherwise ranks whose tokens reach different experts would reduce different parameters.
                changes.enter_context(overridden(group, "reduce_scatter_unused_params", True))
                for name in (name for name in _FSDP_WAITS if hasattr(group, name)):
                    changes.enter_context(overridden(group, name, stopwatch.paused()(getattr(group, name))))
            yield

    def standing_bytes(self) -> int:
        self.rest()
        gathered = sum(
            each.numel() * each.element_size() * (1 + each.requires_grad) for each in self._model.parameters()
        )
        return super().standing_bytes() + (0 if self.lockstep else gathered)

    def _drop_unreduced(self) -> None:
        """Drop the gradients that an abandoned step leaves on the gathered weights, which `zero_grad` misses."""
        for parameter in (parameter for group in self._groups for parameter in group.fsdp_params):
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None

    def _set_reducing(self, reducing: bool) -> None:
        for unit in self._units:
            unit.set_requires_gradient_sync(reducing, recurse=False)
            unit.set_reshard_after_backward(reducing, recurse=False)

    def rest(self) -> None:
        for unit in self._units:
            unit.reshard()


def replicas_of(model: nn.Module, world: World) -> Replicas:
    """Return the gradient averaging that suits the model's wrapper. A plain model gets rank 0's weights, as in DDP."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    modules = list(model.modules())
    if fsdp and any(isinstance(module, fsdp.FullyShardedDataParallel) for module in modules):
        raise TrainerError("The model is wrapped in FSDP1. Use FSDP2: torch.distributed.fsdp.fully_shard.")
    if units := [module for module in modules if fsdp and isinstance(module, fsdp.FSDPModule)]:
        return _Fsdp(model, world, units)
    if wrappers := [module for module in modules if isinstance(module, DistributedDataParallel)]:
        return _Ddp(model, world, wrappers[0])
    if any(map(_is_sharded, model.parameters())):
        raise TrainerError("The model is tensor parallel. The trainer takes a plain model, DDP or FSDP2.")
    if world.size > 1:
        for tensor in (*model.parameters(), *model.buffers()):
            dist.broadcast(tensor.detach(), src=0)
    return Replicas(model, world)


def device_of(model: nn.Module) -> torch.device:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise TrainerError("The model has no parameter to train.")
    parameter: Any = next(model.parameters())
    # FSDP may keep its shards on the host.
    kind = parameter.device_mesh.device_type if _is_sharded(parameter) else parameter.device.type
    if kind not in ("cpu", "cuda"):
        raise TrainerError(f"The model is on the device {kind}. Move it to a CUDA device or the CPU first.")
    device: torch.device = parameter.device
    return device if device.type == kind else torch.device(kind, torch.cuda.current_device())


def _check_spans_world(wrapper: str, ranks: int, world: World) -> None:
    if ranks != world.size:
        raise TrainerError(
            f"{wrapper} spans {ranks} of the {world.size} ranks. The trainer places samples on all of them, "
            "and does not combine with tensor or pipeline parallelism."
        )


def _parameter_groups(unit: Any) -> list[Any]:
    """Return an FSDP2 unit's parameter groups, for which there is no public API. Older releases have at most one."""
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group]


def _is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def shard_name(tensor: Any) -> tuple[int, ...]:
    """Return which part of a tensor this rank holds. It is the same on ranks that hold copies."""
    if not _is_sharded(tensor):
        return ()
    places = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    return tuple(place for place, placement in places if not placement.is_replicate())


def local_part(tensor: Any) -> torch.Tensor:
    part: torch.Tensor = tensor.detach().to_local() if _is_sharded(tensor) else tensor.detach()
    return part
