"""With no token, the analyzer's doors admit only its own user and root."""

import contextlib
import os
import socket
import struct
import sys
import tempfile

import httpx
import pytest

from ccld_analyzer.access import Access, AccessPolicy
from ccld_analyzer.service.server import Address, Server
from ccld_analyzer.socket_owner import client_uid, plain_ip
from ccld_analyzer.store.store import Store
from support.credentials import TLS, access
from support.lab import CCLD, TIMEOUT_S, free_port
from support.served import ANYWHERE, get

OWNER, STRANGER = 24241, 24242
LOOPBACK = plain_ip("127.0.0.1")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="a second user needs root")


def as_user(uid, *command):
    """The user may read any file, since this Python may be in root's home."""
    reading = "--inh-caps", "+dac_read_search", "--ambient-caps", "+dac_read_search"
    return ["setpriv", "--reuid", uid, "--regid", uid, "--clear-groups", *reading, *command]


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def start_analyzer(lab, *options):
    agents, readers = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    command = "analyzer", "--grpc", agents, "--http", readers, "--db", "sqlite://", *options
    lab.start(as_user(OWNER, *CCLD, *command)).until("Analyzer ready")
    return agents, f"http://{readers}"


# Prints the answer to a Stream, a Watch, /v1/jobs, /metrics and /healthz.
KNOCK = """
import contextlib, http.client, ssl, sys, grpc
agents, readers, ca, token = sys.argv[1:]
options = [("grpc.enable_http_proxy", 0)]
if ca:
    channel = grpc.secure_channel(agents, grpc.ssl_channel_credentials(open(ca, "rb").read()), options)
    tls = ssl.create_default_context(cafile=ca)
    tls.verify_flags = ssl.VERIFY_DEFAULT
else:
    channel = grpc.insecure_channel(agents, options)
for method in ("Stream", "Watch"):
    call = channel.stream_stream("/ccld.v1.Analyzer/" + method)(iter(()))
    with contextlib.suppress(grpc.RpcError):
        list(call)
    print(call.code().name)
for path in ("/v1/jobs", "/metrics", "/healthz"):
    reader = http.client.HTTPSConnection(readers, context=tls) if ca else http.client.HTTPConnection(readers)
    reader.request("GET", path, headers={"Authorization": "Bearer " + token})
    print(reader.getresponse().status)
"""
ADMITTED, REFUSED = "OK OK 200 200 200", "UNAUTHENTICATED UNAUTHENTICATED 403 403 200"


def knock(lab, uid, agents, readers, ca="", token=""):
    return " ".join(
        lab.start(as_user(uid, sys.executable, "-c", KNOCK, agents, readers, ca, token)).finish().out.split()
    )


@as_root
def test_another_user_is_refused_and_each_command_tells_the_cure(lab):
    agents, url = start_analyzer(lab)
    assert [knock(lab, uid, agents, url[7:]) for uid in (OWNER, 0, STRANGER)] == [ADMITTED, ADMITTED, REFUSED]
    cause = rf"admits only root and its own user \(uid {OWNER}\), and the caller is uid {STRANGER}"
    status = lab.start(as_user(STRANGER, *CCLD, "status", "--url", url))
    status.finish(2).until(cause + ".*--reader-token-file.*--insecure")
    rings = lab.closing(tempfile.TemporaryDirectory())
    os.chown(rings, STRANGER, STRANGER)
    for command in (
        ("agent", "--analyzer", agents, "--ring-dir", rings),
        ("run", "--analyzer", agents, "--", "sleep", TIMEOUT_S),
        ("simulate", "--analyzer", agents, "--ranks", 16),
    ):
        client = lab.start(as_user(STRANGER, *CCLD, *command), CCLD_RING_DIR=rings)
        client.until(cause + ".*--agent-token-file.*--insecure")
        client.end()
    assert httpx.get(f"{url}/v1/jobs", trust_env=False).json()["jobs"] == []


@as_root
def test_insecure_admits_every_user_and_any_host_name(lab):
    agents, url = start_analyzer(lab, "--insecure")
    assert knock(lab, STRANGER, agents, url[7:]) == ADMITTED
    assert httpx.get(f"{url}/v1/jobs", headers={"Host": "proxy.example"}, trust_env=False).status_code == 200


@as_root
@pytest.mark.parametrize(
    ("listened", "called", "options"),
    [
        ("::1", "::1", {}),
        ("127.0.0.2", "::ffff:127.0.0.2", {}),
        ("localhost", "localhost", {}),
        ("127.0.0.1", "127.0.0.1", TLS),
    ],
)
def test_each_kind_of_loopback_address_tells_users_apart(lab, files, listened, called, options):
    if ":" in called and not has_ipv6():
        pytest.skip("no IPv6")
    address = Address(listened, 0)
    doors = access(files, options, str(address), str(address))
    with contextlib.closing(Server(address, address, Store("sqlite://"), access=doors)) as server:
        ends = [Address(called, one.port) for one in (server.grpc_address, server.http_address)]
        ca = files / "ca.crt" if options else ""
        assert [knock(lab, uid, *ends, ca) for uid in (0, STRANGER)] == [ADMITTED, REFUSED]


@as_root
def test_the_token_in_a_jobs_log_does_not_open_its_page_to_another_user(lab):
    doors = Access(AccessPolicy("agents"), AccessPolicy("readers"))
    with contextlib.closing(Server(ANYWHERE, ANYWHERE, Store("sqlite://"), access=doors, private=True)) as server:
        answers = [knock(lab, uid, server.grpc_address, server.http_address, token="readers") for uid in (0, STRANGER)]
        assert [answer.split()[2] for answer in answers] == ["200", "403"]
        assert get(server, "/v1/jobs").status_code == 401


def test_a_web_page_cannot_read_the_analyzer_under_a_name_of_its_own(files):
    server = Server(
        ANYWHERE, ANYWHERE, Store("sqlite://"), access=access(files, {}), public_url="https://Head.example/x"
    )
    with contextlib.closing(server), httpx.Client(base_url=f"http://{server.http_address}", trust_env=False) as client:
        own = (
            "localhost:9999",
            "LOCALHOST.",
            "127.0.0.1:8080",
            "[::1]:80",
            "[::1]",
            "head.example",
            socket.gethostname(),
        )
        foreign = "rebind.example", "localhost.rebind.example:7771", "127.0.0.1.rebind.example", "x@localhost", "[", ""
        answers = {host: client.get("/v1/jobs", headers={"Host": host}) for host in own + foreign}
        statuses = {host: answer.status_code for host, answer in answers.items()}
        assert statuses == dict.fromkeys(own, 200) | dict.fromkeys(foreign, 403)
        assert "--public-url" in answers["rebind.example"].text
        assert client.get("/healthz", headers={"Host": "rebind.example"}).status_code == 200


@pytest.mark.parametrize("ending", ["closed", "time_wait", "reset"])
def test_a_connection_that_its_client_has_closed_belongs_to_nobody(ending):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as client:
        accepted, (_, port) = listener.accept()
        ends = LOOPBACK, port, LOOPBACK, listener.getsockname()[1]
        with accepted, contextlib.ExitStack() as stack:
            assert client_uid(*ends) == os.geteuid()
            if ending == "reset":
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            else:
                client.shutdown(socket.SHUT_WR)  # as `nc -N` does, and still reads
                assert client_uid(*ends) == os.geteuid()
            client.close()
            if ending == "time_wait":
                accepted.close()
            if ending == "reset":
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            assert client_uid(*ends) is None
