"""Jobs, agents and an analyzer as separate processes, read through REST."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.faults.layouts import grid
from support.faults.trial import prelude
from support.lab import GLOO, free_port, torchrun, verdict, wait_for

STEPS = """
for step in range(10**6):
    while os.path.exists(f"stall-{os.environ.get('CCLD_JOB')}-{rank}"):
        time.sleep(0.05)
    time.sleep(0.05)
    dist.all_reduce(torch.ones(4))
"""


def series(analyzer, name):
    families = text_string_to_metric_families(analyzer.text("/metrics"))
    return [sample.labels for family in families for sample in family.samples if sample.name == name]


def attempts(analyzer):
    return sorted((job["job"], job["attempt"], job["ranks_seen"], job["state"]) for job in analyzer.jobs())


def test_a_job_on_two_nodes_is_one_its_restart_is_a_new_attempt_and_its_neighbour_stays_apart(lab):
    analyzer, port = lab.analyzer(), free_port()
    for node in "ab":
        lab.agent(analyzer, lab.folder / node, f"node-{node}")

    def launch():
        on_node = lambda rank: {"CCLD_RING_DIR": lab.folder / "aabb"[rank]}  # noqa: E731
        return lab.gloo_job(4, STEPS, port=port, each=on_node, CCLD_JOB="big")

    first = launch()
    lab.gloo_job(2, STEPS, CCLD_JOB="small", CCLD_RING_DIR=lab.folder / "b")
    wait_for(lambda: attempts(analyzer) == [("big", 0, 4, "running"), ("small", 0, 2, "running")], lab.logs)
    wait_for(lambda: all(job["operations"] for job in analyzer.jobs()), lab.logs)

    (lab.folder / "stall-big-3").touch()
    (stall,) = analyzer.until_diagnosed()
    assert (stall["job"], verdict(stall), stall["waiting"]) == ("big", ("not_entered/stalled", [3], []), [0, 1, 2])
    assert (stall["culprits"][0]["host"], stall["culprits"][0]["pid"]) == ("node-b", first[3].pid)
    labels = {"job_name": "big", "class": "not_entered", "cause": "stalled"}
    assert series(analyzer, "ccld_culprit") == [{**labels, "rank": "3", "host": "node-b"}]
    assert series(analyzer, "ccld_diagnosis_open") == [{**labels, "id": stall["id"], "severity": "warning"}]
    status = lab.ccld("status", "--url", analyzer.url).finish().out
    assert "not_entered/stalled rank 3 (open)" in status and "Culprit: rank 3 on node-b" in status

    for process in first:
        process.end()
    (lab.folder / "stall-big-3").unlink()
    launch()
    expected = [("big", 0, 4, "ended"), ("big", 1, 4, "running"), ("small", 0, 2, "running")]
    wait_for(lambda: attempts(analyzer) == expected, lab.logs)
    (kept,) = json.loads(lab.ccld("status", "--url", analyzer.url, "--json", "big").finish().out)["diagnoses"]
    assert (kept["id"], kept["attempt"], kept["resolution"]) == (stall["id"], 0, "job_ended")
    assert verdict(kept) == verdict(stall)
    assert not series(analyzer, "ccld_culprit") and len(analyzer.diagnoses()) == 1


@pytest.mark.xdist_group("imports")
def test_an_elastic_restart_is_a_new_attempt_even_to_an_agent_that_comes_afterwards(lab):
    body = "dist.barrier()\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': os._exit(1)\ndist.barrier()"
    # Each attempt meets under its own prefix, or gloo may read the previous one's addresses.
    prelude = GLOO.replace(
        'dist.init_process_group("gloo")',
        'store, rank, size = next(dist.rendezvous("env://"))\n'
        'store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)\n'
        'dist.init_process_group("gloo", store=store, rank=rank, world_size=size)',
    )
    lab.probed(torchrun(2, "--max-restarts", 1, lab.script(prelude, body)), SLURM_JOB_ID=8841, SLURM_STEP_ID=0).finish()
    analyzer = lab.analyzer()
    lab.agent(analyzer)
    expected = [("slurm-8841.0", 0, 2, "ended"), ("slurm-8841.0", 1, 2, "ended")]
    wait_for(lambda: attempts(analyzer) == expected, lambda: attempts(analyzer))
    assert [job["operations"] for job in analyzer.jobs()] == [4, 2]
    assert not analyzer.diagnoses()


def test_across_groups_only_the_slow_rank_is_named(lab, cluster):
    body = """
        for step in steps():
            if rank == 2: compute(2)
            job.train()
    """
    variables = cluster.admit()
    lab.ranks(4, lab.script(prelude(grid(2, 2)), body), **variables)
    diagnoses = cluster.analyzer.until_diagnosed(f"job={variables['CCLD_JOB']}")
    assert [verdict(diagnosis) for diagnosis in diagnoses] == [("computation_slow/straggler", [2], [])]
