"""Reads TCP connections and interfaces by netlink, which covers the network namespace of the calling thread."""

import ctypes
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from .connections import ESTABLISHED, MAX_SOCKETS, Connection, Counters, Sent, format_address

_T = TypeVar("_T")

_TIMEOUT_S = 2.0
_ADDRESS_BYTES: dict[int, int] = {socket.AF_INET: 4, socket.AF_INET6: 16}
_CLONE_NEWNET = 0x40000000
SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _INET_DIAG_INFO = 4, 20, 2
_RTM_GETADDR, _IFA_ADDRESS, _IFA_LOCAL = 22, 1, 2
_NLMSG_ERROR, _NLMSG_DONE, _DUMP_REQUEST = 2, 3, 0x301

_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_ATTRIBUTE = struct.Struct("=HH")  # rtattr: length, type
_DIAG_REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2: family, protocol, extensions, states
DIAG_ENDS = struct.Struct("!4xHH16s16s")  # inet_diag_msg: sport, dport, src, dst
DIAG_QUEUES = struct.Struct("=52xIII4xI")  # inet_diag_msg: expires, rqueue, wqueue, inode
# tcp_info as of Linux 4.6: retransmits, probes, rto, last_ack_recv, bytes_acked, bytes_received, data_segs_in and _out
_TCP_INFO = struct.Struct("=2xBB4xI44xI60xQQ16xII")
_TCP_TIMES = struct.Struct("=168xQQ")  # tcp_info as of Linux 4.10: busy_time, rwnd_limited
_ADDRESS = struct.Struct("=4xI")  # ifaddrmsg: index

_libc = ctypes.CDLL(None, use_errno=True)


def in_namespace_of(pid: int, read: Callable[[], _T]) -> _T:
    """Call `read` in the network namespace of `pid`. If that is not the caller's own, it needs CAP_SYS_ADMIN."""
    with open(f"/proc/{pid}/ns/net", "rb") as namespace:
        if os.path.samestat(os.fstat(namespace.fileno()), os.stat("/proc/thread-self/ns/net")):
            return read()

        answer: Future[_T] = Future()

        def enter_and_read() -> None:
            try:
                if _libc.setns(namespace.fileno(), _CLONE_NEWNET) != 0:
                    raise OSError(ctypes.get_errno(), "setns")
                answer.set_result(read())
            except Exception as error:
                answer.set_exception(error)

        # Use a short-lived thread: one that stayed would keep the job's namespace and NICs from being freed.
        threading.Thread(target=enter_and_read, name="ccld netns", daemon=True).start()
        return answer.result()


def dump_connections(states: int = 1 << ESTABLISHED) -> Iterator[tuple[int, bytes]]:
    """Yield the inode and the raw sock_diag message of each connection whose state is in the mask `states`."""
    for family in _ADDRESS_BYTES:
        request = _DIAG_REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
        for message in _dump(SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, request):
            yield DIAG_QUEUES.unpack_from(message)[-1], message


def tcp_info(message: bytes) -> bytes:
    return _attribute(message, DIAG_QUEUES.size, _INET_DIAG_INFO)


def parse_connection(message: bytes, earlier: Connection | None = None) -> Connection:
    """Parse a sock_diag message. To save time, return `earlier` if no data has moved since, as is usual."""
    info = tcp_info(message)
    if len(info) < _TCP_INFO.size:
        raise OSError("this kernel's sock_diag has no byte counters")
    retransmissions, probes, timeout_us, since_ack_ms, acked, received, *segments = _TCP_INFO.unpack_from(info)
    totals = acked + received, sum(segments)
    if earlier and earlier.counters and earlier.counters[:2] == totals:
        return earlier
    timer_left_ms, unread, queued, _ = DIAG_QUEUES.unpack_from(message)
    counters = Counters(*totals, since_ack_ms, timeout_us // 1000, timer_left_ms)
    sent = Sent(acked, *_TCP_TIMES.unpack_from(info)) if len(info) >= _TCP_TIMES.size else None
    port, peer_port, address, peer_address = DIAG_ENDS.unpack_from(message)
    size = _ADDRESS_BYTES[message[0]]
    ends = format_address(address[:size]), port, format_address(peer_address[:size]), peer_port
    return Connection(*ends, queued, unread, retransmissions, probes, counters, sent)


def read_interfaces() -> dict[str, str]:
    """Return interface names by address. psutil could hold the GIL while a hung NIC driver blocks it."""
    names = {}
    for message in _dump(socket.NETLINK_ROUTE, _RTM_GETADDR, bytes(_ADDRESS.size)):
        address = _attribute(message, _ADDRESS.size, _IFA_LOCAL) or _attribute(message, _ADDRESS.size, _IFA_ADDRESS)
        if len(address) in (4, 16):
            name = socket.if_indextoname(_ADDRESS.unpack_from(message)[0])
            names[format_address(address)] = os.fsencode(name).decode(errors="replace")
    return names


def _dump(protocol: int, kind: int, request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        kernel.settimeout(_TIMEOUT_S)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), kind, _DUMP_REQUEST) + request)
        data, at = b"", 0
        for _ in range(MAX_SOCKETS):
            if at >= len(data):
                data, at = kernel.recv(1 << 16), 0
            length, answer, _flags = _HEADER.unpack_from(data, at)
            message = data[at + _HEADER.size : at + length]
            if answer in (_NLMSG_ERROR, _NLMSG_DONE):
                if code := -struct.unpack_from("=i", message.ljust(4, b"\0"))[0]:
                    raise OSError(code, os.strerror(code))
                return
            yield message
            at += (length + 3) & ~3


def _attribute(message: bytes, at: int, wanted: int) -> bytes:
    """Return a netlink attribute's payload, searching from offset `at`, or b"" if there is none."""
    last = len(message) - _ATTRIBUTE.size
    while at <= last:
        length, kind = _ATTRIBUTE.unpack_from(message, at)
        if kind == wanted:
            return message[at + _ATTRIBUTE.size : at + length]
        at += (length + 3) & ~3 or _ATTRIBUTE.size
    return b""
