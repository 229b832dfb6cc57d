"""Real jobs whose collectives match, or whose ranks are split evenly, and healthy jobs that look like them."""

import re
import textwrap

import pytest

from support.faults import silent
from support.faults.silent import STEP, start
from support.faults.watch import Watch
from support.lab import TIMEOUT_S, free_port, verdict

GROUPS = ("SKIPPED_STEPS", "SKIPPED_BATCHES", "TIES", "HEALTHY_STEPS", "HEALTHY_BATCHES")


def inconsistencies(diagnoses):
    return [diagnosis for diagnosis in diagnoses if diagnosis["class"] == "inconsistent"]


def is_right(scene, diagnoses):
    found = inconsistencies(diagnoses)
    words = "".join(f"{one['summary']} {one['action']}" for one in found)
    return [verdict(one) for one in found] == [scene.expected] and re.search(scene.says, words)


@pytest.mark.parametrize("group", GROUPS)
def test_exactly_the_faulty_ranks_are_named_in(lab, cluster, group):
    scenes = getattr(silent, group)
    jobs = {name: start(lab, cluster, one.size, one.setup, textwrap.dedent(one.script)) for name, one in scenes.items()}
    for name, scene in scenes.items():
        query, watch = jobs[name]
        if scene.expected:
            assert watch.until(lambda found, scene=scene: is_right(scene, found), TIMEOUT_S), f"{name}:\n{watch}"
            named = {one["rank"] for diagnosis in inconsistencies(watch.ever) for one in diagnosis["culprits"]}
            assert named == set(scene.expected[1]), f"{name}:\n{watch}"
            continue

        def has_ended(_, query=query):
            return [job["state"] for job in cluster.analyzer.jobs(query)] == ["ended"]

        assert watch.until(has_ended, TIMEOUT_S), f"{name}:\n{lab.logs()}"
        # A crash would be `exited`. So many ranks on few cores may rightly be late.
        faults = [
            one for one in watch.look() + watch.ever if one["class"] == "inconsistent" or one["cause"] == "exited"
        ]
        assert not faults, f"{name}:\n{watch}\n{lab.logs()}"
    assert "partly watched" not in lab.logs()


ON_NCCL = """
import time, torch, torch.distributed as dist
dist.init_process_group("nccl")
rank, size, device = dist.get_rank(), dist.get_world_size(), torch.device("cuda:0")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16).to(device))
optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(4, 16).to(device)
for step in range(1, 10_000):
    sent = [16 + 16 * (peer == 1 and step >= 40) for peer in range(size)]
    received = [sent[rank]] * size
    tokens, back = x.new_empty(sum(received), 16), x.new_zeros(sum(sent), 16)
    dist.all_to_all_single(tokens, back, received, sent)
    time.sleep(len(tokens) / 400)
    dist.all_to_all_single(back, tokens, sent, received)
    loss = model(x).square().mean()
    loss.backward()
    if (rank, step) != (0, 20): optimizer.step()
    optimizer.zero_grad()
    loss.item()
"""


def test_a_skipped_step_and_a_hot_expert_are_found_on_nccl(lab, cluster, stand_in):
    variables = cluster.admit() | {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    script = lab.script(ON_NCCL)
    for rank in range(3):
        lab.probed([*stand_in, "python", script], RANK=rank, **variables)
    watch = Watch(lambda: cluster.analyzer.diagnoses(f"job={variables['CCLD_JOB']}"))
    for expected in ((STEP, [0], []), ("computation_slow/workload_imbalance", [], [1])):
        found = watch.until(lambda found, expected=expected: expected in map(verdict, found), TIMEOUT_S)
        assert found, f"{watch}\n{lab.logs()}"
    assert ("computation_slow/straggler", [1], []) not in map(verdict, watch.ever), str(watch)
