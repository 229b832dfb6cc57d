"""A real Slurm of four nodes, n1 to n4, in namespaces of its own, with no network and no cgroups."""

import os
import secrets
import subprocess

from support.lab import TIMEOUT_S, wait_for

PROGRAMS = "slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip"
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool-%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/linear
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
# A requeued job waits this long.
AuthInfo=cred_expire=5
NodeName=n[1-3] NodeHostname=head NodeAddr=127.0.0.1 Port=[7001-7003]
NodeName=n4 NodeHostname=head NodeAddr=127.0.0.1 Port=7004 Features=large
PartitionName=all Nodes=n[1-4] Default=YES State=UP
"""
# The shell is the namespace's first process, so everything ends when its input is closed.
_START = """
set -e
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs -o ro tmpfs /sys/fs/cgroup
hostname head
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # getaddrinfo takes a host with only 127.0.0.1 for one without IPv4
mkdir /run/munge /run/state
munged --force --key-file "$PWD/munge.key" --log-file /run/munged.log --seed-file /run/munged.seed
slurmctld -D &
for node in n1 n2 n3 n4; do slurmd -D -N $node & done
echo started >started
read -r _
"""


class Slurm:
    def __init__(self, folder, settings=""):
        self.folder = folder
        (folder / "slurm.conf").write_text(_CONFIGURATION + settings)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # version 2 would look for systemd
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "munge.key").chmod(0o600)
        self._environment = {"PATH": os.environ["PATH"], "SLURM_CONF": str(folder / "slurm.conf")}
        with open(folder / "slurm.log", "w") as log:
            files = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self._holder = subprocess.Popen([*UNSHARE, "sh", "-c", _START], cwd=folder, env=self._environment, **files)

    def wait_until_idle(self):
        wait_for((self.folder / "started").exists, self.log)
        wait_for(lambda: self.run("sinfo -hN -o %T", check=False).split() == ["idle"] * 4, self.log, every_s=0.3)

    def run(self, line, check=True, **variables):
        """Runs a shell's line on the head node, and returns what it printed."""
        spaces = f"/proc/{self._holder.pid}/ns"
        inside = [f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--uts={spaces}/uts", f"--ipc={spaces}/ipc"]
        command = ["nsenter", *inside, f"--pid={spaces}/pid_for_children", "env", "-C", self.folder, "bash", "-c", line]
        environment = self._environment | variables
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S)
        assert not (check and done.returncode), done.stderr + self.log()
        return done.stdout.strip()

    def log(self):
        return (self.folder / "slurm.log").read_text()

    def close(self):
        self._holder.stdin.close()
        self._holder.wait(TIMEOUT_S)
