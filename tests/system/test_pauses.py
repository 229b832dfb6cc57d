"""Real jobs whose ranks pause again and again, and the accounts that ccld then gives."""

import json

from support.lab import GLOO, torchrun, verdict, wait_for

TRAINING = """
import threading
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)

def train(steps):
    for _ in range(steps):
        time.sleep(0.05)
        dist.all_reduce(torch.ones(4))
        optimizer.step()

def upload(seconds):
    threading.Event().wait(seconds)

def load_batch():
    time.sleep(600)

def rounds(steps, pauses):
    for who, seconds in pauses:
        train(steps)
        if rank == who:
            upload(seconds)
    train(steps)
"""


def told(analyzer, job):
    return [(*verdict(one), one["severity"]) for one in analyzer.diagnoses(f"job={job}")[::-1]]


def test_pauses_are_learned_by_their_place(lab):
    analyzer = lab.analyzer()
    lab.agent(analyzer)
    bodies = {
        "healthy": "rounds(20, [(0, 10), (1, 10), (0, 12)])",
        "overruns": "rounds(20, [(1, 10), (1, 600)])",
        "elsewhere": "rounds(1, [(0, 15)] * 3)\nif rank == 1: load_batch()\ntrain(1)",
    }
    jobs = {job: lab.ranks(2, lab.script(GLOO, TRAINING, body), CCLD_JOB=job) for job, body in bodies.items()}
    busy, stalled = (
        [(f"not_entered/{cause}", [rank], [], severity) for rank in range(2)]
        for cause, severity in (("busy", "info"), ("stalled", "warning"))
    )

    wait_for(lambda: told(analyzer, "overruns")[1:] == [busy[1]], lab.logs, 0.5)
    wait_for(lambda: told(analyzer, "overruns")[1:] == [stalled[1]], lab.logs, 0.5)
    for process in jobs["healthy"]:
        process.finish()
    wait_for(lambda: analyzer.jobs("job=healthy&state=ended"), lab.logs, 0.5)
    assert told(analyzer, "healthy") == [busy[0], busy[1], busy[0]]
    report = analyzer.get("/v1/jobs/healthy/report")
    assert (report["lost_gpu_hours"], report["fixes"]) == (0, [])
    assert not analyzer.diagnoses("job=healthy&host=node-a")

    wait_for(lambda: stalled[1] in told(analyzer, "elsewhere"), lab.logs, 0.5)
    stall = analyzer.diagnoses("job=elsewhere")[0]
    assert "the stall limit is 5 s" in stall["path"][0] and set(map(str, told(analyzer, "elsewhere")[:-1])) == {
        str(busy[0])
    }
    printed = lab.ccld("report", "--url", analyzer.url, "elsewhere").finish().out
    assert "the verdict on job elsewhere is not_entered/stalled" in printed and "worth fixing" not in printed


def test_a_run_that_crashes_ends_with_its_verdict(lab):
    body = """
    import random
    for step in range(60):
        time.sleep(random.uniform(0, 0.1))
        train(1)
    if rank == 1:
        raise KeyError("bad sample")
    train(1)
    """
    run = lab.ccld("run", "--report", "report.json", "--", *torchrun(2, lab.script(GLOO, TRAINING, body))).finish(1)
    ending = run.err.rpartition("ccld: ")[2]
    assert ending.startswith("the verdict on job") and "not_entered/exited" in ending and "Culprit: rank 1" in ending
    report = json.loads((lab.folder / "report.json").read_text())
    assert (report["time"]["halted_by"], report["time"]["fixes"]) == ([report["diagnoses"][0]["id"]], [])
    assert "where the time went" not in run.err
