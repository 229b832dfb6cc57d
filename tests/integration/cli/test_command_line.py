"""The errors that bad options get."""

import socket

import pytest

from support.lab import free_port


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run", "Missing argument"),
        ("run --hang-after nan -- true", "positive number"),
        ("run --on-hang explode -- true", "explode"),
        ("run --analyzer head -- true", "HOST:PORT"),
        ("run --report . -- true", "regular file"),
        ("run --report /proc/self/fd/1 -- true", "regular file"),
        ("run -- no-such-program", "no-such-program"),
        ("agent", "--analyzer"),
        ("agent --analyzer 127.0.0.1:1 --ring-dir /proc/ccld", "--ring-dir"),
        ("analyzer --grpc 0.0.0.0:7770", "--insecure"),
        ("analyzer --db nonsense", "SQLAlchemy URL"),
        ("analyzer --db sqlite:////proc/ccld.db", "unable to open"),
        ("env --install /proc/ccld", "cannot copy"),
        ("env --install a:b", "colon"),
        ("env --config missing.toml", "missing.toml"),
        ("status --url ftp://127.0.0.1", "HTTP"),
        (f"status --url 127.0.0.1:{free_port()}", "ccld analyzer"),
    ],
    ids=lambda value: value.partition(":")[0],
)
def test_bad_input_gets_one_line_that_names_the_cause(lab, arguments, cause):
    (line,) = lab.ccld(*arguments.split()).finish(2).err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("analyzer --keep-days 0", "positive number of days"),
        ("analyzer --http 0.0.0.0:7771", "--reader-token-file"),
        ("agent --analyzer 127.0.0.1:1 --client-cert agent.crt", "--client-key"),
        ("agent --analyzer 127.0.0.1:1 --client-cert agent.crt --client-key agent.key", "--tls-ca"),
        ("agent --analyzer 127.0.0.1:1 --agent-token-file missing.token", "missing.token"),
        ("simulate --analyzer 127.0.0.1:1 --ranks 8 --tls-ca missing.crt", "missing.crt"),
        ("simulate --analyzer 127.0.0.1:1 --ranks 8 --after -1", "seconds"),
        ("analyzer --webhook file:///etc/passwd", "not an address"),
        ("analyzer --public-url http://head:port", "not an address"),
        ("status --exclude --json", "--hosts"),
        ("status --hosts job", "Leave JOB out"),
        ("status --token-file missing.token", "missing.token"),
    ],
)
def test_a_bad_option_is_refused_before_anything_starts(ccld, arguments, cause):
    status, _, err = ccld(*arguments.split())
    (line,) = err.splitlines()
    assert status == 2 and cause in line


def test_a_port_or_a_ring_directory_that_is_taken_is_refused(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        refused = lab.ccld("analyzer", "--grpc", address, "--http", "127.0.0.1:0", "--db", "sqlite://").finish(2)
    assert len(refused.err.splitlines()) == 1 and "already in use" in refused.err
    agent = ["agent", "--analyzer", address, "--ring-dir", lab.rings]
    first = lab.ccld(*agent)
    first.until("ready")
    assert "another agent" in lab.ccld(*agent).finish(2).err
    first.terminate()
    first.finish()
