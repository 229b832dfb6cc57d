"""The agent's HTTP server, with clients that are slow or speak no HTTP."""

import contextlib
import socket
import threading

import pytest

from ccld_probe.agent.service import endpoint
from support.lab import TIMEOUT_S, wait_for

SCRAPE = b"GET /metrics?a HTTP/1.1\r\nHost: a\r\n\r\n"


def metrics(request, start_response):
    start_response("200 OK", [])
    return [b"up 1\n"]


@contextlib.contextmanager
def serving(host):
    """Yield a function that connects and sends the start of a request."""
    with contextlib.closing(endpoint.Endpoint(host, 0)) as server, contextlib.ExitStack() as clients:
        server.serve(metrics)

        def send(request):
            client = clients.enter_context(socket.create_connection((host, server.port), TIMEOUT_S))
            client.sendall(request)
            return client

        yield send


def answer(client):
    with client.makefile("rb") as file:
        return file.read()


def test_clients_that_stall_or_send_garbage_delay_others_briefly_and_are_not_logged(monkeypatch, capfd):
    monkeypatch.setattr(endpoint, "REQUEST_TIMEOUT_S", 0.3)
    threads = set(threading.enumerate())
    with serving("127.0.0.1") as send:
        bad = b"GET /metr", b"x" * 8192, b"\x16\x03\n\n", b"POST /metrics HTTP/1.1\r\n\r\n", b"GET / HTTP/1.0\n\n"
        clients = [send(request) for request in (*bad, SCRAPE)]
        assert [thread.name for thread in set(threading.enumerate()) - threads] == ["ccld-metrics"]
        answers = list(map(answer, clients))
    assert [text[9:12] for text in answers] == [b"", b"400", b"400", b"404", b"404", b"200"]
    assert answers[-1].endswith(b"\r\n\r\nup 1\n") and capfd.readouterr() == ("", "")


def test_head_gets_the_headers_of_get_and_no_body():
    with serving("127.0.0.1") as send:
        found, missing = (answer(send(b"HEAD %s HTTP/1.1\r\n\r\n" % path)) for path in (b"/metrics", b"/"))
    assert found[9:12] == b"200" and found.endswith(b"Content-Length: 5\r\n\r\n")
    assert missing[9:12] == b"404" and missing.endswith(b"\r\n\r\n")


def test_a_client_that_trickles_bytes_is_dropped(monkeypatch):
    monkeypatch.setattr(endpoint, "REQUEST_TIMEOUT_S", 0.3)
    with serving("127.0.0.1") as send:
        slow = send(b"GET /")
        with pytest.raises(ConnectionError):
            wait_for(lambda: slow.sendall(b"a"), every_s=0.05)
        assert answer(send(SCRAPE)).endswith(b"up 1\n")


def test_it_listens_on_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        pytest.skip(f"no IPv6 on loopback: {error}")
    with serving("::1") as send:
        assert answer(send(SCRAPE)).endswith(b"up 1\n")
