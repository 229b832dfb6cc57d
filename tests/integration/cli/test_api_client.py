"""The REST client of `ccld status` and `ccld report`, against servers on loopback that misbehave."""

import socketserver
import threading

import pytest

from ccld.client import api
from ccld.errors import BadInput
from support.lab import free_port


def response(status, body="", headers=""):
    return f"HTTP/1.1 {status}\r\n{headers}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


NO_JOBS = response("200 OK", '{"jobs": []}')


@pytest.fixture
def serve():
    """Start a server that sends these replies in turn, or none for None. Return its URL and the requests it gets."""
    requests, replies, done = [], [], threading.Event()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            if (reply := replies.pop(0)) is None:
                done.wait()
            self.wfile.write(reply or b"")

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield lambda *given: replies.extend(given) or (f"http://127.0.0.1:{server.server_address[1]}", requests)
        done.set()
        server.shutdown()


def jobs(url):
    return api.Api(url, None, None, None, None).items("jobs")


def test_a_redirect_is_followed_without_the_token(serve):
    url, requests = serve(response("302 Found", headers="Location: /elsewhere\r\n"), NO_JOBS)
    assert jobs(f"{url}/#token=secret") == []
    assert "Bearer secret" in requests[0] and requests[1].startswith("GET /elsewhere") and "secret" not in requests[1]


def test_a_space_after_a_pasted_token_is_dropped(serve):
    url, requests = serve(NO_JOBS)
    assert jobs(f"{url}/#token=secret ") == [] and "Bearer secret\r\n" in requests[0]


def test_proxy_variables_are_ignored(serve, monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    assert jobs(serve(NO_JOBS)[0]) == []


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (b"", "closed the connection.*https://"),
        (b"\0\0\0\4\0\0\0\0\0", "no analyzer answers.*--http"),  # as from the gRPC port
        (None, "no analyzer answers.*timed out"),
        (response("200 OK", "<html>"), "no analyzer answers"),
        (response("200 OK", "{}"), "has no jobs"),
        (response("403 Forbidden", '{"detail": "Ask root."}'), "403 Forbidden. Ask root.$"),
        (response("403 Forbidden", "<html>"), "403 Forbidden. Check --client-cert"),
        (response("502 Bad Gateway"), "502 Bad Gateway. Check --url"),
    ],
)
def test_a_failed_request_names_the_cause_and_the_fix(serve, monkeypatch, reply, message):
    if reply is None:
        monkeypatch.setattr(api, "_TIMEOUT_S", 0.1)
    with pytest.raises(BadInput, match=message):
        jobs(serve(reply)[0])


def test_a_job_named_with_dots_is_not_taken_for_a_relative_path(serve, ccld):
    url, requests = serve(response("200 OK", '{"jobs": [{"attempt": 0}]}'), response("200 OK", '{"fixes": []}'))
    assert ccld("report", "--url", url, "--json", "..")[0] == 0
    assert requests[1].startswith("GET /v1/jobs/%2E%2E/report?")
