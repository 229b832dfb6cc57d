"""Runs deploy/slurm's scripts as Slurm and enroot do. Slurm's own commands are stand-ins that note their arguments."""

import os
import subprocess
from pathlib import Path

import pytest

from ccld import environment
from support.paths import ROOT

SOURCE = ROOT / "deploy/slurm"
SCONTROL = """#!/bin/sh
case $1 in
  show) echo "$3" | tr , '\\n' ;;
  requeue) echo "$*" >>told; kill $PPID ;;
  update) echo "$*" >>told; exit "${UPDATE-0}" ;;
esac
"""


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def node(tmp_path):
    """The scripts' system paths lead here."""
    environment.install(tmp_path / "opt/ccld-probe")
    (tmp_path / "run/ccld").mkdir(parents=True)
    (tmp_path / "etc/ccld").mkdir(parents=True)
    for name in ("task-prolog", "enroot-hook.sh", "requeue.sbatch"):
        script(tmp_path / "etc/ccld" / name, (SOURCE / name).read_text().replace("=/", f"={tmp_path}/"))
    return tmp_path


def after_prolog(node, shell="/bin/sh", **variables):
    done = subprocess.run([shell, node / "etc/ccld/task-prolog"], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return variables | dict(line.removeprefix("export ").split("=", 1) for line in done.stdout.splitlines())


def probed(node):
    probe = node / "opt/ccld-probe"
    plain = {"PYTHONPATH": str(probe / "site"), "CCLD_RING_DIR": str(node / "run/ccld")}
    return plain | environment.nccl_variables(probe, {})


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_the_prolog_sets_what_ccld_env_would_and_only_once(node, shell):
    harsh = {"PATH": "/nowhere", "SHELLOPTS": "errexit:nounset"}
    batch = after_prolog(node, shell, **harsh)
    assert batch == harsh | probed(node) == after_prolog(node, shell, **batch)


def test_the_prolog_keeps_the_users_settings(node):
    theirs = {"NCCL_PROFILER_PLUGIN": "none", "NCCL_ALLGATHERV_ENABLE": "1", "CCLD_RING_DIR": "/mine"}
    path = r"/a b::*/site:$(x)\n%s"
    expected = theirs | {"PYTHONPATH": f"{path}:{node}/opt/ccld-probe/site"}
    assert after_prolog(node, PYTHONPATH=path, **theirs) == expected
    assert after_prolog(node, PYTHONPATH="a\nb")["PYTHONPATH"] == "a\nb"


def test_the_users_profiler_goes_behind_ccld_s_however_often_the_variables_are_set(node):
    moved = after_prolog(node, NCCL_PROFILER_PLUGIN="inspector.so")
    assert moved == probed(node) | {"CCLD_NEXT_PROFILER": "inspector.so"} == after_prolog(node, **moved)
    assert environment.with_probes(moved)["CCLD_NEXT_PROFILER"] == "inspector.so"
    assert after_enroot_hook(node, "NCCL_PROFILER_PLUGIN=inspector.so\n") == moved


@pytest.mark.parametrize("missing", ["opt", "run"])
def test_a_node_without_ccld_leaves_nccl_and_python_alone(node, missing):
    (node / missing).rename(node / "gone")
    assert set(after_prolog(node)) <= {"CCLD_RING_DIR"}


def test_the_hook_and_the_plugin_come_from_one_copy_of_the_probe(node, monkeypatch):
    def copies(variables):
        return Path(variables["PYTHONPATH"].split(":")[0]).parent, Path(variables["NCCL_PROFILER_PLUGIN"]).parent

    ours = environment.PROBE, environment.PROBE
    under_run = environment.with_probes(probed(node))
    assert copies(under_run) == copies(after_prolog(node, **under_run)) == ours
    monkeypatch.setattr(os, "environ", probed(node))
    lines = [*environment.export_lines(environment.PROBE, None), "env"]
    shown = subprocess.run(["/bin/sh", "-c", "\n".join(lines)], env=probed(node), capture_output=True, text=True).stdout
    assert copies(dict(line.split("=", 1) for line in shown.splitlines())) == ours


def after_enroot_hook(node, image, **variables):
    (file := node / "environment").write_text(image)
    host = {"PATH": os.defpath, "ENROOT_ENVIRON": str(file), "PYTHONPATH": "/host"} | variables
    subprocess.run([node / "etc/ccld/enroot-hook.sh"], env=host, check=True)
    return dict(line.split("=", 1) for line in file.read_text().splitlines() if line)  # the last wins


def test_enroots_containers_get_the_probe_and_the_jobs_name(node):
    variables = after_enroot_hook(node, "PYTHONPATH=/image\n", SLURM_JOB_ID="7", SLURM_STEP_ID="0")
    assert variables == probed(node) | {"PYTHONPATH": f"/image:{node}/opt/ccld-probe/site", "CCLD_JOB": "slurm-7.0"}
    assert after_enroot_hook(node, "", PYXIS_RUNTIME_PATH="/run/pyxis") == {}
    (node / "etc/ccld/task-prolog").unlink()
    assert after_enroot_hook(node, "A=1\n") == {"A": "1"}


def test_enroot_mounts_all_that_the_prolog_names():
    rows = [line.split() for line in (SOURCE / "enroot.fstab").read_text().splitlines() if not line.startswith("#")]
    assert len(rows) == 3
    for source, target, _, options in rows:
        assert source == target and f"={source}\n" in (SOURCE / "task-prolog").read_text()
        assert "nofail" in options.split(",")


@pytest.fixture
def submit(node):
    """Runs the job script once, with srun doing `step`. Returns its status, its words and what scontrol was told."""
    (programs := node / "opt/ccld/bin").mkdir(parents=True)
    script(programs / "srun", '#!/bin/sh\nevidence=${9%/*}/ccld-evidence-1; shift 10; eval "$1"')
    script(programs / "scontrol", SCONTROL)
    script(programs / "squeue", '#!/bin/sh\ncase $* in *%x) echo old1 ;; esac; exit "${SQUEUE-0}"')
    script(programs / "sinfo", "#!/bin/sh\nprintf '%s\\n' bad1 bad2 good old1")
    script(
        programs / "ccld", '#!/bin/sh\n[ "$*" = "status --exclude" ] && [ "$CCLD_URL" = up ] && echo bad1,bad2,sim-1'
    )
    (folder := node / "my [job]").mkdir()
    job = node / "etc/ccld/requeue.sbatch"
    job.write_text(job.read_text().replace("grace_s=60", "grace_s=1"))

    def run(*step, **variables):
        (folder / "told").write_text("")
        variables |= {"PATH": f"{programs}:{os.defpath}", "SLURM_JOB_ID": "7"}
        done = subprocess.run([job, *step], env=variables, cwd=folder, capture_output=True, text=True)
        return done.returncode, done.stderr, (folder / "told").read_text().splitlines()

    return run


def test_a_hang_is_requeued_up_to_the_cap_which_preemptions_do_not_use(submit):
    runs = [submit("exit 124", CCLD_MAX_REQUEUES="2", SLURM_RESTART_COUNT=str(count)) for count in (5, 6, 9)]
    assert [(status, told) for status, _, told in runs] == [(124, ["requeue 7"]), (124, ["requeue 7"]), (124, [])]
    assert "CCLD_MAX_REQUEUES is 2" in runs[-1][1]


@pytest.mark.parametrize("status", [0, 1, 137])
def test_any_other_end_is_passed_on(submit, status):
    assert submit(f"exit {status}") == (status, "", [])


@pytest.mark.parametrize("end", ["exit 137", "exec >&- 2>&-; while [ -e told -a ! -s told ]; do sleep 0.2; done"])
def test_a_node_that_is_killed_or_stuck_does_not_hide_the_stop(submit, end):
    assert submit(f'mkdir "$evidence"; {end}')[::2] == (124, ["requeue 7"])


def test_the_requeued_job_avoids_convicted_hosts_if_the_analyzer_answers(submit):
    assert submit("exit 124", CCLD_URL="up")[2] == ["requeue 7", "update JobId=7 ExcNodeList=old1,bad1,bad2"]
    assert submit("exit 124", CCLD_URL="down")[2] == ["requeue 7"]


@pytest.mark.parametrize("failing", ["UPDATE", "SQUEUE"])
def test_no_host_is_said_to_be_avoided_if_slurm_fails(submit, failing):
    status, said, told = submit("exit 124", CCLD_URL="up", **{failing: "1"})
    assert (status, told[0]) == (124, "requeue 7") and "may run on bad1,bad2 again" in said and "avoiding" not in said


def test_bad_submissions_are_refused(submit):
    runs = submit(), submit("true", CCLD_MAX_REQUEUES="many"), submit("true", SLURM_JOB_NUM_NODES="2")
    for (status, said, _), cause in zip(runs, ("no command", "not a count", "needs an analyzer"), strict=True):
        assert status == 2 and cause in said
