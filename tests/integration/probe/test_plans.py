"""A script's plans, on their way through the ring, the agent and gRPC to REST and the metrics."""

import ctypes
import sys
from types import SimpleNamespace

import pytest

from ccld.environment import install
from ccld_probe.agent.ring import layout
from ccld_probe.hook import _plans
from support.lab import wait_for
from support.system.scraping import promtool, samples, value

PLANNING = """
from ccld_probe.hook import _plans
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])

def plan(step, seconds=0.01 * (rank + 1)):
    _plans.planned(step, seconds=seconds, parallel_size=2, passes=rank + 1, recomputed_layers=1, layers=4, tokens=512)

def train(step, loading_s=0):
    time.sleep(loading_s)
    dist.all_reduce(torch.ones(1))
    plan(step)
    time.sleep(0.01 * (rank + 1))
    dist.all_reduce(torch.ones(1024))
    optimizer.step()
    _plans.measured(step, 0.015 * (rank + 1))
"""


def job(lab, size, body, **options):
    return lab.gloo_job(size, PLANNING + body, **options)


def test_plans_are_served_filtered_paged_and_scraped(lab, cluster):
    body = """
for step in range(1000, 1030): train(step, loading_s=0.02 * rank)
plan(1030)
time.sleep(1000)
"""
    job(lab, 2, body, **(variables := cluster.admit()))
    name, analyzer = variables["CCLD_JOB"], cluster.analyzer

    def plans(query):
        page = analyzer.get(f"/v1/jobs/{name}/plans?{query}")
        return [(plan["step"], plan["rank"]) for plan in page["plans"]], page["next"]

    wait_for(lambda: analyzer.jobs(f"job={name}") and len(plans("step=1030")[0]) == 2, lab.logs)
    first, cursor = plans("limit=3")
    assert first == [(1030, 0), (1030, 1), (1029, 0)] and plans(f"limit=1&cursor={cursor}")[0] == [(1029, 1)]
    assert plans("state=planned") == (first[:2], None) and plans("host=node-b") == ([], None)
    assert plans("rank=1&rank=7&host=node-a&state=measured")[0] == [(step, 1) for step in range(1029, 999, -1)]
    (plan,) = analyzer.get(f"/v1/jobs/{name}/plans?step=1020&rank=1")["plans"]
    assert plan.pop("step_seconds") > plan.pop("opening_seconds") >= 0.02
    assert plan == {
        **{"step": 1020, "rank": 1, "host": "node-a", "parallel_size": 2, "passes": 2, "tokens": 512, "layers": 4},
        **{"recomputed_layers": 1, "planned_seconds": 0.02, "measured_seconds": 0.03, "expected_seconds": 0.03},
    }
    assert [rank["plan_ratio"] for rank in analyzer.get(f"/v1/jobs/{name}/ranks")["ranks"]] == [1, 1]
    found = samples(text := analyzer.text("/metrics"))
    names = "planned_seconds", "measured_seconds", "plan_passes", "plan_parallel_size", "plan_recomputed_ratio"
    figures = [value(found, f"ccld_job_{one}", job_name=name, of=of) for one in names for of in ("mean", "highest")]
    assert figures == pytest.approx([0.015, 0.02, 0.0225, 0.03, 1.5, 2, 2, 2, 0.25, 0.25])
    assert promtool("check", "metrics", text=text) == ""


def test_the_ring_keeps_the_latest_whole_plans_whatever_it_is_told(lab):
    body = """
for step in range(100): plan(step); _plans.measured(step, 2.0)
plan(100, float("nan")); plan(-1); plan("x"); plan(101, None); _plans.measured(7, 1.0); _plans.measured(100, "x")
_plans.planned(101, seconds=1, parallel_size=-3, passes=10**6, recomputed_layers=0, layers=0, tokens=-1)
"""
    job(lab, 1, body)[0].finish()
    rows = lab.read_rings()[0].plans.rows
    assert rows["step"].tolist() == rows["sequence"].tolist() == list(range(102 - layout.PLAN_COUNT, 102))
    assert (rows["elapsed_s"] > 0).tolist() == [True] * (layout.PLAN_COUNT - 2) + [False] * 2
    assert rows[-1][["parallel_size", "passes", "tokens"]].tolist() == (0, 2**16 - 1, 0)
    (path,) = lab.rings.iterdir()
    with path.open("r+b") as ring:
        ring.seek(layout.HEADER.fields["plan_log"][1] + 101 % layout.PLAN_COUNT * layout.PLAN.itemsize + 16)
        ring.write(b"torn")
    assert lab.read_rings()[0].plans.rows["step"][-1] == 100


def test_plans_reach_the_ring_of_a_relocated_hook(lab):
    copy = install(lab.folder / "probe")
    body = "train(5)\nassert open('/proc/self/maps').read().count(os.path.dirname(_plans.__file__) + '/libccld') == 0"
    job(lab, 1, body, PYTHONPATH=copy / "site", NCCL_PROFILER_PLUGIN=copy / "libccld.so")[0].finish()
    assert lab.read_rings()[0].plans.rows["step"].tolist() == [5]


@pytest.mark.parametrize("active", [None, SimpleNamespace()], ids=["no hook", "an older hook"])
def test_with_no_hook_that_takes_plans_no_library_is_loaded(monkeypatch, active):
    monkeypatch.setitem(sys.modules, "_ccld_hook._library", active)
    for loader in ("CDLL", "PyDLL"):
        monkeypatch.setattr(ctypes, loader, lambda *_: pytest.fail("a library was loaded"))
    before = set(sys.modules)
    _plans.planned(0, seconds=1, parallel_size=1, passes=1, recomputed_layers=0, layers=1, tokens=1)
    _plans.measured(0, 1)
    assert set(sys.modules) == before


def test_a_slow_loader_is_named_though_the_passes_keep_to_their_plans(lab, cluster):
    job(lab, 2, "for step in range(10**6): train(step, loading_s=0.08 * (rank == 0))", **(variables := cluster.admit()))
    (found,) = cluster.analyzer.until_diagnosed(f"job={variables['CCLD_JOB']}")
    assert [named["rank"] for named in found["culprits"]] == [0] and "late for each step" in found["summary"]
