"""Hosts on a private network whose links can be cut or capped.

    with Network(4) as network:
        lab.probed(network.inside(2, command), **network.variables)
        network.cut(2)

Each host is a network namespace, joined by a veth pair to a bridge in one more namespace. Nothing touches the machine's
own interfaces, and there is no route out. The namespaces have no names that could clash or be left behind: each is held
by a process that ends when this one closes its pipe, or dies.
"""

import functools
import shutil
import subprocess

INTERFACE = "ccld0"
_NOBODYS_MAC = "02:00:00:00:ff:ff"


@functools.cache
def unavailable():
    """Why no network can be made here, or None if one can."""
    for tool, package in {"ip": "iproute2", "tc": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}.items():
        if not shutil.which(tool):
            return f"network namespaces need {tool}, from {package}"
    try:
        Network(1).close()
    except OSError as error:
        return f"this user may not make network namespaces: {error}"
    return None


class Network:
    """Hosts are numbered from 0."""

    def __init__(self, hosts):
        self._holders = {}
        try:
            self._build(range(hosts))
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """A host's namespace lasts until the processes inside it have ended too."""
        while self._holders:
            self._holders.popitem()[1].communicate()

    def address(self, host):
        return f"10.77.0.{host + 1}"

    @property
    def variables(self):
        """For a job with rank 0 on host 0."""
        return {"MASTER_ADDR": self.address(0), "GLOO_SOCKET_IFNAME": INTERFACE, "NCCL_SOCKET_IFNAME": f"={INTERFACE}"}

    def namespace(self, host):
        return f"/proc/{self._holders[host].pid}/ns/net"

    def inside(self, host, command):
        """The command that runs `command` on a host, with no process in between."""
        return ["nsenter", f"--net={self.namespace(host)}", *command]

    def cut(self, host):
        """Drops everything to and from a host. Its interface stays up, so no socket gets an error."""
        self._run("switch", "ip", f"link set port{host} nomaster")

    def mend(self, host):
        self._run("switch", "ip", f"link set port{host} master bridge0")

    def cut_between(self, one, other):
        """Drops everything between two hosts, and nothing else."""
        for source, target in ((one, other), (other, one)):
            self._run(source, "ip", self._neighbour(target, _NOBODYS_MAC))

    def cap(self, host, megabits_per_s, *, inbound=False):
        """Limits what a host sends, or else what it receives."""
        place, device = ("switch", f"port{host}") if inbound else (host, INTERFACE)
        self._run(place, "tc", f"qdisc replace dev {device} root tbf rate {megabits_per_s}mbit burst 32kb latency 50ms")

    def uncap(self, host, *, inbound=False):
        place, device = ("switch", f"port{host}") if inbound else (host, INTERFACE)
        self._run(place, "tc", f"qdisc delete dev {device} root")

    def _build(self, hosts):
        for place in ("switch", *hosts):
            self._hold(place)
        self._run("switch", "ip", "link add bridge0 up type bridge")
        for host in hosts:
            far_end = f"name {INTERFACE} address {_mac(host)} netns {self._holders[host].pid}"
            self._run("switch", "ip", f"link add port{host} up master bridge0 type veth peer {far_end}")
            # Without ARP, whose failure would tell the sender that a link is dead.
            neighbours = [self._neighbour(other, _mac(other)) for other in hosts if other != host]
            address = f"address add {self.address(host)}/24 dev {INTERFACE}"
            self._run(host, "ip", "link set lo up", address, f"link set {INTERFACE} up", *neighbours)

    def _hold(self, place):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo made; exec cat"], text=True, **pipes)
        # Until it has spoken, its namespace may still be the machine's own.
        if not holder.stdout.readline():
            raise OSError(holder.communicate()[1].strip())
        self._holders[place] = holder

    def _neighbour(self, host, mac):
        return f"neighbour replace {self.address(host)} lladdr {mac} dev {INTERFACE} nud permanent"

    def _run(self, place, tool, *lines):
        command = self.inside(place, [tool, "-batch", "-"])
        done = subprocess.run(command, input="\n".join(lines) + "\n", capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"{tool}: {done.stderr.strip()}")


def _mac(host):
    return f"02:00:00:00:00:{host + 1:02x}"
