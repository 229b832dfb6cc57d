"""Over 30 minutes of healthy jobs: the tests' scripts, made longer, and the slowdowns' jobs with nothing wrong."""

import functools
import sys
import textwrap
from collections.abc import Callable

from slowdown_runs import Run, of_case

from support.faults.healthy import JOBS, LAUNCHED_SCENES, SCENES, start
from support.faults.layouts import flat as flat_layout
from support.faults.trial import SETTLE_S, prelude
from support.faults.watch import Watch
from support.lab import Cluster, Lab, free_port
from support.paths import SCRIPTS
from support.slowdowns.catalogue import healthy
from support.slowdowns.jobs import STEP_S, ddp, flat, fsdp, grid
from support.slowdowns.trial import Case
from support.slowdowns.truth import Truth

# A script with phases gets longer ones. Any other is repeated, unless its ranks leave.
PHASE_STEPS, ROUNDS = 400, 5
STEADY_S = 110
# Reached only when something is wrong.
PATIENCE_S = 600
SCRIPT_CORES = 0.25

ON_LOOPBACK = (
    *(ddp(4, buckets=6), ddp(3, 2, buckets=8), ddp(8), flat(2)),
    *(fsdp(4), fsdp(3, 1, layers=3), grid(2, 2, 2, microbatches=2), grid(1, 2, 3, microbatches=4)),
)
ON_A_NETWORK = (flat(3, 4), flat(6, 1), ddp(4, 2, buckets=4), fsdp(3, 2))


def healthy_runs() -> list[Run]:
    steady = [Case(healthy(network=job in ON_A_NETWORK), job, late=False) for job in (*ON_A_NETWORK, *ON_LOOPBACK)]
    scenes = {scene.__name__: scene for scene in SCENES + LAUNCHED_SCENES}
    return [
        *(of_case(case, STEADY_S) for case in steady),
        *(Run(name, SCRIPT_CORES, functools.partial(_lengthened, name)) for name in JOBS),
        Run("clocks_that_differ_and_jump", SCRIPT_CORES, _skewed),
        *(Run(name, SCRIPT_CORES, functools.partial(_scene, name, scene)) for name, scene in scenes.items()),
    ]


def _lengthened(name: str, lab: Lab, cluster: Cluster) -> tuple[Truth, Watch]:
    layout, _, body = JOBS[name]
    rounds = 1 if "PHASE" in body or "exit" in name else ROUNDS
    script = f"PHASE = {PHASE_STEPS}\n" + textwrap.dedent(body) * rounds
    processes = start(lab, layout, script, PACE_S=STEP_S, **cluster.admit())
    return Truth(name), _to_the_end(lab, cluster, processes)


def _skewed(lab: Lab, cluster: Cluster) -> tuple[Truth, Watch]:
    """One host's monotonic clock is seven minutes ahead, and its wall clock jumps."""
    ahead = ["unshare", "--time", "--monotonic", "420", "--boottime", "420", "--fork", sys.executable]
    node_b = {"CCLD_RING_DIR": lab.folder / "node-b"}
    agent = ["agent", "--analyzer", cluster.analyzer.grpc, "--host", "node-b"]
    lab.start([*ahead, SCRIPTS / "jumping_clock.py", *agent], **node_b).until("Agent ready")
    script = lab.script(prelude(flat_layout(3)), f"for step in steps({PHASE_STEPS}): job.train()")
    world = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "PACE_S": STEP_S}
    world |= cluster.admit()
    processes = [lab.forked(script, RANK=rank, **world) for rank in (0, 1)]
    processes.append(lab.probed([*ahead, script], RANK=2, **world | node_b))
    return Truth("clocks_that_differ_and_jump"), _to_the_end(lab, cluster, processes)


def _scene(name: str, test: Callable[[Lab, Cluster], None], lab: Lab, cluster: Cluster) -> tuple[Truth, Watch]:
    """The test runs as it is. An alarm that fails it is a result, to be recorded."""
    watch = Watch(cluster.analyzer.diagnoses)
    try:
        test(lab, cluster)
    except AssertionError:
        if Truth(name).is_right(watch.look()):
            raise
    watch.look()
    return Truth(name), watch


def _to_the_end(lab: Lab, cluster: Cluster, processes: list) -> Watch:
    watch = Watch(cluster.analyzer.diagnoses)
    assert watch.until(lambda _: None not in [process.poll() for process in processes], PATIENCE_S), lab.logs()
    for process in processes:
        process.finish()
    watch.keep_on(SETTLE_S)
    return watch
