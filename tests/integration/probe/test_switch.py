"""The file that turns a node's probes off."""

import os
import sys

import pytest

from ccld_probe.agent.ring.location import off_switch
from support.faults.trial import PATIENCE_S, SETTLE_S
from support.faults.watch import Watch, ranks

OPENS_A_RING = "from ccld_probe.hook import _library; _library.open_ring(0, 1, b'test')"


def switch_off(directory):
    directory.mkdir()
    (directory / "off").touch()
    return directory / "off"


@pytest.mark.skipif(os.geteuid(), reason="only root can make another user's file")
@pytest.mark.parametrize(("owner", "obeyed"), [(0, True), (12345, False)])
def test_it_outranks_the_detail_level_unless_another_user_made_it(lab, owner, obeyed):
    os.chown(switch_off(lab.rings), owner, owner)
    lab.probed([sys.executable, "-c", OPENS_A_RING], CCLD_DETAIL="links").finish()
    assert len(list(lab.rings.glob("*.ring"))) == (not obeyed) == (off_switch(lab.rings) is None)


def test_ccld_run_says_so_and_leaves_torch_alone(lab):
    switch = switch_off(lab.rings)
    script = """
        import sys, _ccld_autoload
        _ccld_autoload.load()
        print("_ccld_hook" in sys.modules)
    """
    run = lab.ccld("run", "--ring-dir", lab.rings, "--", sys.executable, lab.script(script)).finish()
    assert run.out == "False\n"
    assert run.said == [f"ccld: warning: {switch} turns the probe off on this node, so its ranks run unwatched."]


def test_a_rank_of_such_a_node_is_not_taken_for_one_that_never_joined(lab, cluster):
    """Rank 1 is late, and rank 2 waits for it with no ring, though the file has since been removed."""
    switch = switch_off(lab.rings)
    lab.agent(cluster.analyzer, host="node-b")
    job = cluster.admit() | {"LOCAL_WORLD_SIZE": 1}
    script = """
        import os, time
        time.sleep(600 * (os.environ["RANK"] == "1"))
        import torch.distributed as dist
        print("imported", flush=True)
        dist.init_process_group("gloo")
    """
    processes = lab.ranks(
        3, lab.script(script), each=lambda rank: {"CCLD_RING_DIR": lab.rings} if rank == 2 else {}, fresh=True, **job
    )
    processes[2].until("imported")
    switch.unlink()
    watch = Watch(lambda: cluster.analyzer.diagnoses(f"job={job['CCLD_JOB']}"))
    assert watch.until(lambda found: ranks(found, "culprits"), PATIENCE_S + 30), lab.logs()
    watch.keep_on(SETTLE_S)
    assert ranks(watch.ever, "culprits") == [1], str(watch)
