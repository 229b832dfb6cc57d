"""What the ranks of the trainer's tests do. Each function returns what its test looks at."""

import copy
import io
import json
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ccld_dcp as dcp
from support.trainer.dcp_models import (
    VOCABULARY,
    gradient_error,
    long_tailed,
    plain_backward,
    samples,
    seeded,
    train,
    wrapped,
)

PATIENCE_S = 300  # a call trains many models, on more ranks than there are cores
WRAPPERS = ("plain", "ddp", "fsdp", "fsdp_gathered")
# For each world, some steps: the first rank, size and recomputed layers of each pass. They have mixed sizes, uneven
# accumulation, a shared pass that is one member's last and not another's, and ranks with no work.
SCRIPTS = {
    1: [[(0, 1, 0), (0, 1, 2), (0, 1, 3)]],
    2: [[(0, 2, 1), (1, 1, 0), (1, 1, 3)], [(1, 1, 0)], [(0, 2, 3), (0, 2, 0)]],
    3: [[(0, 3, 2), (0, 2, 1), (0, 1, 0), (0, 1, 3)], [(0, 2, 0)], [(0, 3, 0), (2, 1, 1)]],
    4: [[(0, 4, 3), (0, 2, 1), (2, 2, 0), (2, 2, 2), (0, 1, 0)], [(2, 2, 1), (3, 1, 0)], [(0, 4, 0)]],
}


def on_ranks(lab, size, module, call):
    """What the call returns on each rank."""
    body = f"""
    import json, {module}, ccld_dcp._profiling.profiler
    ccld_dcp._profiling.profiler._REPEATS = 1  # times on a busy machine mean nothing anyway
    print(json.dumps({module}.{call}))
    dist.barrier()
    """
    ranks = lab.gloo_job(size, body, XDG_CACHE_HOME=lab.folder)
    ranks[0].wait(PATIENCE_S)
    return [json.loads(rank.finish().out) for rank in ranks]


def scripted(sample_ids, grids, costs, world_size, *, lockstep, turn):
    """Stands in for the planner, whose choices depend on how busy the machine was."""
    passes = SCRIPTS[world_size][turn % len(SCRIPTS[world_size])]
    placements, counts = [], [0] * world_size

    def sit_out(ranks, until):
        for rank in ranks if lockstep else ():
            placements.extend([dcp.Placement(range(rank, rank + 1), (), 0, 0, 0)] * (until - counts[rank]))
            counts[rank] = until + 1

    for number, (first, size, recomputed) in enumerate(passes):
        ranks, own = range(first, first + size), slice(number, None, len(passes))
        sit_out(ranks, max(counts[rank] for rank in ranks))
        placements.append(dcp.Placement(ranks, tuple(sample_ids[own]), int(grids[own].prod(1).sum()), recomputed, 0))
    sit_out(range(world_size), max(counts))
    return dcp.Plan(world_size, tuple(placements), lockstep)


def compare(run, model, reference, dataset, tokens_per_step, backward=plain_backward):
    """The worst errors of an epoch, in the gradients and in the loss."""
    worst = {"gradient": 0, "loss": 0, "ids": [], "most_tokens": 0}
    for step in run.steps(dataset, tokens_per_step=tokens_per_step):
        for batch in step:
            output = model(**batch.inputs)
            batch.backward(getattr(output, "loss", output))
            worst["most_tokens"] = max(worst["most_tokens"], batch.inputs["input_ids"].numel())
        worst["loss"] = max(worst["loss"], abs(backward(reference, dataset, step.sample_ids) - step.loss))
        worst["gradient"] = max(worst["gradient"], gradient_error(model, reference))
        worst["ids"] += step.sample_ids
        model.zero_grad()
        reference.zero_grad()
    return worst


def gradients():
    found = {}
    for how in WRAPPERS:
        model, reference = wrapped(seeded(), how), seeded()
        run = dcp.prepare(model, max_tokens_per_rank=-(-72 // dist.get_world_size()))
        found[f"{how} planned"] = compare(run, model, reference, samples(long_tailed(20, 72)), 90)
        with (
            mock.patch("ccld_dcp._data.loading.plan_step", scripted),
            mock.patch("ccld_dcp._training.run.profile_of") as profile_of,
        ):
            profile_of.return_value = run._profile
            dataset = samples([5, 9, 10, 7, 6, 10] * 4)
            dataset[0]["labels"][:] = -100
            with mock.patch("ccld_dcp._training.run.draw_steps", lambda *_: list(torch.arange(24).view(3, 8).numpy())):
                found[f"{how} scripted"] = compare(run, model, reference, dataset, 90)
    return found


def video():
    masks = ({"axis": 1}, {"axis": 0, "is_causal": True}, {"axis": -1, "window": 3})
    model, reference = wrapped(seeded(masks=masks), "ddp"), seeded(masks=masks)
    dataset = samples([(7, 9), (1, 5), (1, 5), (3, 5), (2, 9), (1, 9), (4, 2), (1, 5)])
    return compare(dcp.prepare(model, max_tokens_per_rank=32), model, reference, dataset, 100)


def curve(how):
    """The losses of one process, and of the ranks: in one go, and stopped and resumed within an epoch."""
    dataset = samples(long_tailed(75, 40))

    def start():
        model = wrapped(seeded(), how)
        return model, torch.optim.SGD(model.parameters(), lr=0.3), dcp.prepare(model, max_tokens_per_rank=24)

    def go(model, optimizer, run, until, workers=0):
        done = []
        for epoch in range(10):
            for step in run.steps(dataset, tokens_per_step=40, seed=3, epoch=epoch, num_workers=workers):
                train(model, step)
                optimizer.step()
                optimizer.zero_grad()
                done.append((step.loss, step.sample_ids))
                if step.number + 1 == until:
                    return done

    whole = go(*start(), until=50)
    model, optimizer, run = start()
    first = go(model, optimizer, run, until=23, workers=1)
    torch.save(run.state_dict(), saved := io.BytesIO())
    weights, (model, optimizer, run) = model.state_dict(), start()
    model.load_state_dict(weights)
    run.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    resumed = first + go(model, optimizer, run, until=50)

    reference, plain = seeded(), []
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.3)
    for _, sample_ids in whole:
        plain.append(plain_backward(reference, dataset, sample_ids))
        optimizer.step()
        optimizer.zero_grad()
    return {"plain": plain, "whole": whole, "resumed": resumed}


class Routed(nn.Module):
    """Three heads, of which a pass may leave some unused."""

    def __init__(self, head):
        super().__init__()
        self.experts = nn.ModuleList(copy.deepcopy(head) for _ in range(3))

    def forward(self, states):
        choices, logits = states[..., :3].argmax(-1), states.new_zeros(*states.shape[:2], VOCABULARY)
        for number in choices.unique().tolist():
            logits[choices == number] = self.experts[number](states[choices == number])
        return logits


def mishaps():
    """The gradient's error after a step that was left early, in a model whose passes leave parameters unused."""
    errors, dataset = {}, samples([2, 3, 2, 2, 3, 2, 2, 2], masked=0)
    for how in ("ddp", "fsdp", "fsdp_gathered"):
        model, reference = seeded(masks=[{}]), seeded(masks=[{}])
        model.head, reference.head = Routed(model.head), Routed(reference.head)
        model = DistributedDataParallel(model, find_unused_parameters=True) if how == "ddp" else wrapped(model, how)
        (step,) = dcp.prepare(model, max_tokens_per_rank=3).steps(dataset, tokens_per_step=99)
        for batch in step:
            batch.backward(model(**batch.inputs))
            break
        model.zero_grad()
        train(model, step)
        plain_backward(reference, dataset, step.sample_ids)
        errors[how] = gradient_error(model, reference)
    return errors


def disagreements():
    """What each rank is told when only rank 1 is wrong, then when DDP comes too late, and when replicas drift."""
    odd, said = dist.get_rank() == 1, []
    model, dataset = seeded(masks=[{}]), samples([5] * 6)
    run = dcp.prepare(model, max_tokens_per_rank=8)
    for data, seed in ((dataset[odd:], 0), ([dataset[0], "text"], 0), (dataset, int(odd))):
        try:
            for step in run.steps(data, tokens_per_step=10, seed=seed):
                train(model, step)
        except dcp.TrainerError as error:
            said.append(str(error))
    late = DistributedDataParallel(model)
    try:
        train(late, next(run.steps(dataset, tokens_per_step=99)))
    except dcp.TrainerError as error:
        said.append(str(error))
    odd_one = seeded(masks=[{}])
    run, optimizer = dcp.prepare(odd_one), torch.optim.SGD(odd_one.parameters(), lr=0.1 + odd / 10)
    silent = DistributedDataParallel(seeded(masks=[{}]))
    silent.require_backward_grad_sync = False
    for each, its_run in ((odd_one, run), (silent, dcp.prepare(silent))):
        try:
            for step in its_run.steps(dataset, tokens_per_step=10):
                train(each, step)
                optimizer.step()
                optimizer.zero_grad()
        except dcp.TrainerError as error:
            said.append(str(error))
    return said
