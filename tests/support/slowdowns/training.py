"""The healthy part of a rank's script. Each trainer spends its computation through `compute(share of a step)`."""

import math

import torch
import torch.distributed as dist

from support.faults import training

FORWARD, BACKWARD = 1 / 3, 2 / 3


def trainer(shape, compute):
    """Its `train` does one step."""
    return {"flat": Flat, "ddp": Replicated, "fsdp": Sharded, "grid": Grid}[shape.layout.model](shape, compute)


def _floats(shape):
    return int(shape.megabytes * 2**20 / 4)


class Flat:
    def __init__(self, shape, compute):
        self._compute, self._values = compute, torch.zeros(_floats(shape))

    def train(self):
        self._compute(1)
        dist.all_reduce(self._values)


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(context, values, compute):
        context.compute = compute
        compute(FORWARD)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        context.compute(BACKWARD)
        return gradient, None


class _Layer(torch.nn.Linear):
    def __init__(self, width, compute):
        super().__init__(width, width, bias=False)
        self._compute = compute

    def forward(self, values):
        return _Computed.apply(super().forward(values), self._compute)


class _Layered:
    def __init__(self, shape, compute):
        self._width = math.isqrt(_floats(shape) // shape.parts)
        layers = [_Layer(self._width, lambda share: compute(share / shape.parts)) for _ in range(shape.parts)]
        self._model = self._distribute(torch.nn.Sequential(*layers))
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1e-4)

    def train(self):
        self._model(torch.randn(1, self._width)).square().mean().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


class Replicated(_Layered):
    """A bucket for each layer, reduced while the backward pass of the layer before it runs."""

    def _distribute(self, model):
        return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.9 * model[0].weight.nbytes / 2**20)


class Sharded(_Layered):
    def _distribute(self, model):
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        for layer in model:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)


class Grid(training.Grid):
    """GPipe's schedule: every microbatch forward, and then every one backward."""

    def __init__(self, shape, compute):
        super().__init__(shape.layout)
        self._compute, self._microbatches = compute, shape.parts
        self._share, self._gradients = shape.busy_share / shape.parts, torch.zeros(_floats(shape))

    def train(self):
        for share, source, target in ((FORWARD, self._before, self._after), (BACKWARD, self._after, self._before)):
            for _ in range(self._microbatches):
                self._weight.grad = self._stage(share, source, target)
        if self.replicas.size() > 1:
            dist.all_reduce(self._gradients, group=self.replicas)
        self._optimizer.step()

    def _stage(self, share, source, target):
        if source is not None:
            dist.recv(torch.ones(training.WIDTH), source)
        self._compute(share * self._share)
        return self._pass(None, target)
