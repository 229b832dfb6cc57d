"""Ray Train, which runs each rank's loop on a thread of an actor. Start it only as `catalogue` does.

Faults: a rank blocks as it loads a batch, or raises once so that Ray tries again.
"""

import os
import socket
import sys
from pathlib import Path

if [name for _, name in socket.if_nameindex()] != ["lo"] or not (Path.home() / "ray_bootstrap_config.yaml").exists():
    sys.exit("Ray would contact cloud metadata addresses. Start this job with support.frameworks.catalogue.")

import ray
import ray.train.torch
import torch

from support.frameworks import script

STEPS_BETWEEN_REPORTS = 50


def load_batch(rank, step):
    if script.strikes("blocks", rank, step):
        script.NEVER.wait()
    if script.strikes("raises", rank, step) and not (raised := script.FOLDER / "raised").exists():
        raised.touch()
        raise ValueError("corrupt sample")
    return script.batch(rank, step)


def train():
    rank = ray.train.get_context().get_world_rank()
    model = ray.train.torch.prepare_model(script.network())
    optimizer = torch.optim.AdamW(model.parameters())
    script.began()
    for step in range(script.STEPS):
        script.compute()
        loss = model(load_batch(rank, step)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % STEPS_BETWEEN_REPORTS == 0:
            ray.train.report({"loss": loss.item()})
    script.leave_digest(rank, model.parameters())


ray.init(
    address="local",
    num_cpus=script.RANKS,
    num_gpus=0,
    include_dashboard=False,
    object_store_memory=100 * 2**20,
    _node_ip_address="127.0.0.1",
    _temp_dir=os.environ["HOME"],
)
retry_once = ray.train.FailureConfig(max_failures=1)
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=script.RANKS),
    run_config=ray.train.RunConfig(storage_path=str(script.FOLDER / "results"), failure_config=retry_once),
).fit()
ray.shutdown()
