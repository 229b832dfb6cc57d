"""Finds which user owns the client's end of a TCP connection on this host. See sock_diag(7)."""

import ipaddress
import socket
import struct

Ip = ipaddress.IPv4Address | ipaddress.IPv6Address

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY_STATE = _NO_COOKIE = 0xFFFFFFFF
# Naming the interface also finds a client that is bound to it, as with `curl --interface lo`.
_LOOPBACK_INTERFACE = 1
_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_ENDS = struct.Struct("!HH16s16s")  # inet_diag_sockid: sport, dport, src, dst
_REQUEST = struct.Struct("=BB2xI36sIII")  # inet_diag_req_v2: family, protocol, states, ends, interface, cookie
_ANSWER = struct.Struct("=4x4s56xII")  # inet_diag_msg: both ports, uid, inode


def plain_ip(text: str) -> Ip:
    """Parse an IP address, and turn ::ffff:127.0.0.1 into the IPv4 address that it stands for."""
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address


def client_uid(client: Ip, client_port: int, server: Ip, server_port: int) -> int | None:
    """Return the uid that owns the client's socket, or None if it is not on this host or the kernel does not say.

    This is one lookup in the kernel's hash table, however many connections the host has.
    """
    family = socket.AF_INET if client.version == 4 else socket.AF_INET6
    ends = _ENDS.pack(client_port, server_port, client.packed, server.packed)
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE, ends, _LOOPBACK_INTERFACE, _NO_COOKIE, _NO_COOKIE)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request)
            answer = kernel.recv(8192, socket.MSG_DONTWAIT)  # the kernel answers before send() returns
    except OSError:
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    ports, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # A socket that its process has closed has no inode, and may show uid 0. And where the connection is gone, the
    # kernel answers with any listener on the client's port.
    return int(uid) if inode and ports == ends[:4] else None
