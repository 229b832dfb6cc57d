"""Help, options and the errors that bad ones get."""

import socket

import pytest

from support.lab import free_port


@pytest.mark.parametrize(
    "command",
    ["run", "analyzer", "agent", "env", "check", "status", "report", "diagnose", "deploy", "simulate", "demo"],
)
def test_each_command_has_help_with_an_example(ccld, command):
    status, out, _ = ccld(command, "--help")
    assert status == 0 and f"ccld {command}" in out.partition("Example:")[2]


def test_the_version_is_printed(ccld):
    status, out, _ = ccld("--version")
    assert status == 0 and out.startswith("ccld 0.")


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_flag_beats_a_variable_which_beats_the_file(ccld, monkeypatch, tmp_path, encoding):
    (tmp_path / "ccld.toml").write_text('ring-dir = "/from/file"\r\nhang_after = 60\r\n', encoding)
    monkeypatch.setenv("CCLD_CONFIG", "ccld.toml")
    assert "CCLD_RING_DIR=/from/file" in ccld("env")[1]
    monkeypatch.setenv("CCLD_RING_DIR", "/from/variable")
    assert "CCLD_RING_DIR=/from/variable" in ccld("env")[1]
    assert "CCLD_RING_DIR=/from/flag" in ccld("env", "--ring-dir", "/from/flag")[1]


@pytest.mark.parametrize(
    ("text", "cause"), [("ringdir = 'x'", "Use ring_dir"), ("[agent]\nhost = 'x'", "no sections"), ("a b", "line 1")]
)
def test_a_bad_file_is_refused(ccld, tmp_path, text, cause):
    (tmp_path / "ccld.toml").write_text(text)
    status, _, err = ccld("env", "--config", "ccld.toml")
    assert status == 2 and cause in err


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_that_is_not_utf_8_is_refused_with_the_fix(ccld, tmp_path, encoding):
    (tmp_path / "ccld.toml").write_text('host = "caf\xe9"', encoding)
    status, _, err = ccld("env", "--config", "ccld.toml")
    assert status == 2 and "ccld.toml is not UTF-8" in err and "Save it as UTF-8" in err


def test_the_only_nccl_variable_is_the_plugins_and_the_users_own_profiler_is_kept(ccld, monkeypatch, caplog):
    ours = [line for line in ccld("env")[1].splitlines() if "PYTHONPATH" not in line]
    assert [line.split("=")[0] for line in ours] == ["export NCCL_PROFILER_PLUGIN"]
    monkeypatch.setenv("NCCL_PROFILER_PLUGIN", "inspector")
    assert ccld("env")[1].splitlines()[1:] == [*ours, "export CCLD_NEXT_PROFILER=inspector"] and not caplog.messages
    monkeypatch.setenv("NCCL_PROFILER_PLUGIN", "None")
    assert "PROFILER" not in ccld("env")[1] and len(caplog.messages) == 1
