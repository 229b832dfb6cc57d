"""Jobs, agents and an analyzer as separate processes, read through REST."""

import json
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lab import GLOO, free_port, torchrun, verdict, wait_for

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


def test_a_diagnosis_keeps_its_id_when_the_analyzer_and_the_agent_are_killed(lab):
    analyzer = lab.analyzer()
    agent = lab.agent(analyzer)
    (lab.folder / "stall-j-0").touch()
    lab.gloo_job(2, STEPS, CCLD_JOB="j", CCLD_HANG_AFTER=12)
    (before,) = analyzer.until_diagnosed()
    agent.end()
    analyzer.process.end()
    assert [diagnosis["id"] for diagnosis in analyzer.start().diagnoses()] == [before["id"]]
    lab.agent(analyzer)
    wait_for(lambda: analyzer.diagnoses()[0]["severity"] == "critical", lab.logs)
    (lab.folder / "stall-j-0").unlink()
    (after,) = analyzer.until_diagnosed("state=resolved")
    assert (after["id"], after["resolution"], verdict(after)) == (before["id"], "recovered", verdict(before))
    assert analyzer.get(f"/v1/diagnoses/{after['id']}") == after
    assert attempts(analyzer) == [("j", 0, 2, "running")] and len(analyzer.diagnoses()) == 1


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


GRID = """
rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
columns = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
for step in range(10**6):
    time.sleep(0.05)
    if step >= 5 and rank == {culprit}:
        {fault}
    dist.all_reduce(torch.ones(4), group=rows)
    dist.all_reduce(torch.ones(4), group=columns)
"""
FAULTS = {
    "stalls": (3, "time.sleep(600)", "not_entered/stalled"),
    "is stopped": (0, f"os.kill(os.getpid(), {signal.SIGSTOP})", "not_entered/frozen"),
    "posts a receive and stalls": (1, "held = dist.irecv(torch.ones(1), 0); time.sleep(600)", "not_entered/stalled"),
    "is slow": (2, "time.sleep(0.1)", "computation_slow/straggler"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_across_groups_only_the_rank_is_named_that(lab, fault):
    culprit, code, kind = FAULTS[fault]
    analyzer = lab.analyzer()
    lab.agent(analyzer)
    lab.gloo_job(4, GRID.format(culprit=culprit, fault=code))
    assert [verdict(diagnosis) for diagnosis in analyzer.until_diagnosed()] == [(kind, [culprit], [])]


@pytest.mark.parametrize(
    ("odd_call", "cause"),
    [("dist.barrier()", "op_mismatch"), ("dist.all_reduce(torch.ones(4096))", "size_mismatch")],
)
def test_the_minority_of_a_mismatch_is_named_even_if_it_is_rank_0(lab, odd_call, cause):
    analyzer = lab.analyzer()
    lab.agent(analyzer)
    lab.gloo_job(3, f"dist.all_reduce(torch.ones(4))\ndist.all_reduce(torch.ones(1024)) if rank else {odd_call}")
    (diagnosis,) = analyzer.until_diagnosed()
    assert verdict(diagnosis) == (f"inconsistent/{cause}", [0], [])
    assert (diagnosis["severity"], diagnosis["remedy"]) == ("critical", "fix_code")
    assert "call 2 of default_pg" in diagnosis["summary"]
