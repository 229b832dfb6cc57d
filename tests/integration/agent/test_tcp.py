"""The TCP collector on real sockets: on loopback, and across network namespaces whose links are cut."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys

import pytest

from ccld_probe.agent.collectors.connections import Connection, Counters, read_proc
from ccld_probe.agent.collectors.tcp_sockets import TcpSockets, _is_stuck, _path_silences_ms, sockets_by_pid
from ccld_proto.v1 import telemetry_pb2 as wire
from support.lab import TIMEOUT_S, wait_for
from support.system import network

# One end of a connection. As root it becomes nobody, so that a reader without privileges may look at it.
END = """
import ctypes, os, socket, sys, encodings.idna
act, address, port = sys.argv[1:]
if os.getuid() == 0:
    os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, which setuid clears
if act == "receive":
    listener = socket.create_server((address, 0))
    print(listener.getsockname()[1], flush=True)
    end = listener.accept()[0]
    while end.recv(1 << 20):
        pass
else:
    end = socket.create_connection((address, int(port)))
    print(end.getsockname()[1], flush=True)
    while act == "flood":
        end.sendall(bytes(1 << 16))
    for line in sys.stdin:
        end.sendall(bytes(int(line)))
"""
COLLECTOR = TcpSockets()
# For each line of input, what a user with no privileges sees of those pids.
NOBODY = """
import os, pickle, sys, encodings.ascii
from ccld_probe.agent.collectors.tcp_sockets import TcpSockets
collector = TcpSockets()
os.setuid(65534)
for line in sys.stdin:
    readings = collector.collect([int(pid) for pid in line.split()]).sockets
    pickle.dump({pid: (r.sockets.SerializeToString(), r.moved_at) for pid, r in readings.items()}, sys.stdout.buffer)
    sys.stdout.flush()
"""


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(command):
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def connect(hosts, start):
    def end(host, *arguments):
        process = start(hosts.inside(host, [sys.executable, "-S", "-c", END, *map(str, arguments)]))
        process.port = int(process.stdout.readline())
        return process

    def connect(source, target, act):
        receiver = end(target, "receive", hosts.address(target), 0)
        sender = end(source, act, hosts.address(target), receiver.port)
        sender.peer = receiver
        return sender

    return connect


def tell(process, *words):
    process.stdin.write(" ".join(map(str, words)).encode() + b"\n")
    process.stdin.flush()


def configure(hosts, place, command):
    subprocess.run(hosts.inside(place, command.split()), check=True, timeout=TIMEOUT_S)


@contextlib.contextmanager
def pair(family=socket.AF_INET, listen_on="127.0.0.1", connect_to="127.0.0.1"):
    with (
        socket.create_server((listen_on, 0), family=family, dualstack_ipv6=family == socket.AF_INET6) as listener,
        socket.create_connection((connect_to, listener.getsockname()[1]), TIMEOUT_S) as near,
        listener.accept()[0] as far,
    ):
        yield near, far


def read_sockets(pids):
    return COLLECTOR.collect(pids).sockets


def mine():
    return read_sockets([os.getpid()])[os.getpid()]


def ends(sockets):
    return {(endpoints.address, port) for endpoints in sockets.local for port in endpoints.ports}


@pytest.mark.parametrize(("listen_on", "address"), [("::ffff:127.0.0.1", "127.0.0.1"), ("::1", "::1")])
def test_both_ends_spell_an_address_alike(listen_on, address):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        pytest.skip(f"no IPv6 on loopback: {error}")
    with pair(socket.AF_INET6, listen_on, address) as both:
        expected = {(address, end.getsockname()[1]) for end in both}
        assert expected <= ends(mine().sockets)
        (inodes,) = sockets_by_pid([os.getpid()]).values()
        assert expected <= {found[:2] for found in read_proc(os.getpid(), inodes).values()}


def test_a_process_has_only_its_own_connections_and_a_dead_one_is_left_out(start):
    receiver = start([sys.executable, "-S", "-c", END, "receive", "127.0.0.1", "0"])
    port = int(receiver.stdout.readline())
    assert read_sockets([receiver.pid])[receiver.pid].sockets == wire.Sockets()  # it only listens
    with socket.create_connection(("127.0.0.1", port)), pair():
        assert wait_for(lambda: ends(read_sockets([receiver.pid])[receiver.pid].sockets)) == {("127.0.0.1", port)}
    os.waitid(os.P_PID, receiver.pid, os.WEXITED | os.WNOWAIT)
    assert read_sockets([receiver.pid, os.getpid()]).keys() == {os.getpid()}


def test_payload_is_traffic_and_any_number_of_heartbeats_is_not():
    with pair() as (near, far):
        before = mine().moved_at
        for _ in range(2000):
            near.sendall(bytes(60))
            far.sendall(far.recv(60))
            near.recv(60)
        assert mine().moved_at == before
        near.sendall(bytes(8192))
        far.recv(8192, socket.MSG_WAITALL)
        assert mine().moved_at != before


def test_retransmissions_are_not_stuck_if_they_are_answered_or_payload_passes_beside_them():
    def stuck(since_ack_ms, *beside):
        counters = Counters(0, 0, since_ack_ms, timeout_ms=12_800, timer_left_ms=2800)
        retrying = Connection("10.0.0.1", 1, "10.0.0.2", 2, 4096, 0, retransmissions=6, probes=0, counters=counters)
        return _is_stuck(retrying, _path_silences_ms([retrying, *beside], []))

    def flowing(peer, segment_bytes):
        return Connection("10.0.0.1", 3, peer, 4, 0, 0, 0, 0, Counters(1000 * segment_bytes, 1000, 5, 200, 0))

    assert not stuck(10_000)
    assert not stuck(22_600, flowing("10.0.0.2", 1448))
    assert stuck(22_600, flowing("10.0.0.2", 60), flowing("10.0.0.3", 1448))


def test_dead_links_are_stuck_and_frozen_slow_and_idle_peers_are_not(hosts, connect):
    frozen = connect(0, 5, "flood")
    frozen.peer.send_signal(signal.SIGSTOP)
    configure(hosts, "switch", "tc qdisc replace dev port6 root tbf rate 2mbit burst 4kb limit 12kb")  # which drops
    slow = connect(5, 6, "flood")
    idle = connect(1, 0, "send")
    dead = {host: connect(host, 0, "send") for host in (1, 2, 3)}
    hosts.cap(4, 20)
    dead[4] = connect(4, 0, "flood")

    hosts.cut(1)
    configure(hosts, "switch", "ip link set port2 down")
    configure(hosts, 3, f"ip link set {network.INTERFACE} down")
    configure(hosts, "switch", "tc qdisc replace dev port4 root pfifo limit 0")  # data arrives, but no answer does
    for host in (1, 2, 3):
        tell(dead[host], 48)

    innocent = [frozen, slow, idle, *(sender.peer for sender in (frozen, slow, idle, *dead.values()))]
    namespace = os.readlink("/proc/thread-self/ns/net")

    def retried(times):
        readings = read_sockets([process.pid for process in (*innocent, *dead.values())])
        assert [stuck for process in innocent for stuck in readings[process.pid].sockets.stuck] == []
        stuck = [connection for sender in dead.values() for connection in readings[sender.pid].sockets.stuck]
        return len(stuck) == len(dead) and all(connection.retries >= times for connection in stuck) and readings

    first, second = wait_for(lambda: retried(3)), wait_for(lambda: retried(4))
    for host, sender in dead.items():
        (stuck,) = second[sender.pid].sockets.stuck
        assert (stuck.address, stuck.port, stuck.interface) == (hosts.address(host), sender.port, network.INTERFACE)
        assert (stuck.peer_address, stuck.peer_port) == (hosts.address(0), sender.peer.port)
        assert stuck.queued_bytes == 48 or host == 4
        assert first[sender.pid].moved_at == second[sender.pid].moved_at
    for process in (slow, slow.peer):
        assert first[process.pid].moved_at != second[process.pid].moved_at
    assert os.readlink("/proc/thread-self/ns/net") == namespace


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_a_user_without_privileges_reads_their_own_process_in_another_namespace(hosts, connect, start):
    nobody = start([sys.executable, "-c", NOBODY])
    hosts.cap(2, 2)
    dead, slow = connect(1, 0, "send"), connect(2, 0, "flood")
    hosts.cut(1)
    tell(dead, 48)
    traffic = {dead.pid: set(), slow.pid: set()}

    def look():
        tell(nobody, dead.pid, slow.pid, os.getpid())
        readings = pickle.load(nobody.stdout)
        assert readings.keys() == traffic.keys()
        assert not wire.Sockets.FromString(readings[slow.pid][0]).stuck
        for pid, values in traffic.items():
            values.add(readings[pid][1])
        return len(traffic[slow.pid]) > 1 and wire.Sockets.FromString(readings[dead.pid][0]).stuck

    (stuck,) = wait_for(look)
    assert (stuck.address, stuck.peer_port, stuck.queued_bytes) == (hosts.address(1), dead.peer.port, 48)
    assert len(traffic[dead.pid]) == 1
