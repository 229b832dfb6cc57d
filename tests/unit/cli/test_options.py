"""Help, and where options come from: flags, variables and the TOML file."""

import pytest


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
