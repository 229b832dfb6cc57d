"""deploy/slurm's scripts on a real Slurm. `ccld` is a stand-in that says what each test needs."""

import contextlib
import re
import subprocess

import pytest

from support.lab import wait_for
from support.paths import ROOT
from support.programs import needs
from support.system.slurm import PROGRAMS, UNSHARE, Slurm

pytestmark = pytest.mark.xdist_group("slurm")

CCLD = """#!/bin/sh
case $1 in
  run) shift 6; exec "$@" ;;
  status) echo "$CONVICTED" ;;
  check) . "${0%/*}/health-$SLURMD_NODENAME" ;;
esac
"""
# The members of an array that HANGS names, or a plain job, hang in their first attempt.
JOB = """#!/bin/sh
echo "$SLURMD_NODENAME" >>"ran-$SLURM_JOB_NAME$SLURM_ARRAY_TASK_ID"
[ -n "$SLURM_RESTART_COUNT" ] || [ "$SLURM_ARRAY_TASK_ID" != "$HANGS" ] || exit 124
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    for program in PROGRAMS:
        needs(program)
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    folder = tmp_path_factory.mktemp("slurm")
    scripts = {name: (ROOT / "deploy/slurm" / name).read_text() for name in ("requeue.sbatch", "health-check")}
    for name, text in (scripts | {"ccld": CCLD, "job": JOB}).items():
        (folder / name).write_text(text.replace("=/opt/ccld/bin/", f"={folder}/"))
        (folder / name).chmod(0o755)
    with contextlib.closing(Slurm(folder, f"Prolog={folder}/health-check\n")) as slurm:
        slurm.wait_until_idle()
        yield slurm


def submit(slurm, name, options="", **variables):
    slurm.run(f"sbatch -J {name} -o {name}.out {options} requeue.sbatch ./job", CCLD_URL="set", **variables)


def wait_until_done(slurm):
    wait_for(lambda: not slurm.run("squeue -h"), lambda: slurm.run("squeue; tail *.out"), every_s=0.5)


def nodes_of(slurm, name):
    return (slurm.folder / f"ran-{name}").read_text().split()


def test_only_the_hung_job_is_requeued_away_from_the_hosts_that_slurm_knows_and_is_never_held(slurm):
    submit(slurm, "avoids", "--exclude n2", CONVICTED="n1,n3,sim-7")
    submit(slurm, "array", "--array 0-1", HANGS="1")  # its last member has the array's own id
    submit(slurm, "cornered", CONVICTED="n1,n2,n3,n4")
    submit(slurm, "pinned", "--nodelist n4", CONVICTED="n4")
    submit(slurm, "choosy", "--constraint large", CONVICTED="n4")
    submit(slurm, "unknown", CONVICTED="sim-7")
    wait_until_done(slurm)
    assert nodes_of(slurm, "avoids") == ["n1", "n4"]
    attempts = {"array0": 1, "array1": 2, "cornered": 2, "pinned": 2, "choosy": 2, "unknown": 2}
    assert {name: len(nodes_of(slurm, name)) for name in attempts} == attempts
    avoided = re.findall(r"(\w+)\.out:.*avoiding (\S+)\.", slurm.run("grep avoiding *.out"))
    assert avoided == [("avoids", "n1,n3")]


@pytest.mark.parametrize(("convicted", "excluded"), [("n1,n3,sim-7", "n[1,3]"), ("sim-7", ""), ("", "")])
def test_the_exclude_example_drops_the_names_that_slurm_does_not_know(slurm, ccld, convicted, excluded):
    (example,) = re.findall(r"bad=.*", ccld("status", "--help")[1])
    line = f'PATH=$PWD:$PATH; {example}; sbatch --parsable --hold --exclude="$bad" job'
    job = slurm.run(line, CONVICTED=convicted)
    assert slurm.run(f"squeue -h -j {job} -o %x; scancel {job}") == excluded


def test_a_node_is_drained_only_for_a_fault_of_its_hardware(slurm):
    answers = {"n1": "echo Traceback >&2; exit 1", "n2": "kill -SEGV $$", "n3": "echo 'FAULT: GPU 0 is lost.'; exit 1"}
    for node, answer in answers.items():
        (slurm.folder / f"health-{node}").write_text(answer)
    for node in answers:
        slurm.run(f"sbatch -w {node} --no-requeue -o /dev/null --wrap true")
    wait_until_done(slurm)
    reasons = ["none", "none", "ccld: GPU 0 is lost.", "none"]
    assert slurm.run("sinfo -hN -o %E").splitlines() == reasons
    slurm.run("scontrol update NodeName=n3 State=DRAIN Reason=mine; ! SLURMD_NODENAME=n3 ./health-check")
    assert slurm.run("sinfo -hN -n n3 -o %E; scontrol update NodeName=n3 State=RESUME") == "mine"


def test_without_ccld_the_job_runs_and_no_node_is_drained(slurm):
    (ccld := slurm.folder / "ccld").rename(slurm.folder / "away")
    try:
        submit(slurm, "alone", HANGS="none")
        wait_until_done(slurm)
    finally:
        (slurm.folder / "away").rename(ccld)
    assert len(nodes_of(slurm, "alone")) == 1 and "runs unwatched" in (slurm.folder / "alone.out").read_text()
    assert slurm.run("sinfo -hN -t drain") == ""
