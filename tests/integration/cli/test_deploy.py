"""`ccld deploy`, and the units that it writes."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ccld.deploy import install
from ccld.errors import BadInput
from ccld.main import main
from support.lab import TIMEOUT_S, free_port
from support.paths import ROOT
from support.programs import needs

SOURCE = ROOT / "deploy"
CCLD = Path(sys.executable).with_name("ccld")
BOTH = {"agent", "analyzer"}


def deploy_as(command, directory, roles=BOTH):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(command)])
        install.deploy(directory, roles)


def link_to_ccld(home):
    (home / "bin").mkdir(parents=True)
    (home / "bin/ccld").symlink_to(CCLD)
    return home / "bin/ccld"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Installed by a ccld whose path systemd could misread, under a umask that would hide the files from jobs."""
    folder, mask = tmp_path_factory.mktemp("deploy"), os.umask(0o077)
    try:
        deploy_as(link_to_ccld(folder / "my 100%n ${HOME}"), folder / "root")
    finally:
        os.umask(mask)
    return folder / "root"


def unit(root, role):
    return root / f"etc/systemd/system/ccld-{role}.service"


def settings(path, name):
    return re.findall(rf"^{name}=(.*)", path.read_text(), re.MULTILINE)


@pytest.mark.parametrize("url", [None, "https://wiki.example/ccld?page=runbook"])
def test_alerts_link_to_the_written_runbook_or_to_the_given_one(ccld, tmp_path, monkeypatch, url):
    (source := tmp_path / "source/prometheus").mkdir(parents=True)
    (source / "ccld-runbook.md").write_text("# Runbook")
    (source / "rules.yml").write_text("runbook_url: file:///etc/prometheus/ccld-runbook.md#stalled")
    monkeypatch.setattr(install, "_source", lambda: source.parent)
    assert ccld("deploy", "my files", *(["--runbook-url", url] if url else []))[0] == 0
    folder = tmp_path / "my files/prometheus"
    links = {link for file in folder.glob("*.yml") for link in re.findall(r"runbook_url: (\S+)#", file.read_text())}
    assert links == {url or (folder / "ccld-runbook.md").as_uri()} and (folder / "ccld-runbook.md").read_text()


@pytest.mark.parametrize("url", ["wiki/page", "https://wiki/a b", "https://wiki/a#b", "https://wiki/{{.}}"])
def test_a_runbook_url_that_would_break_the_alerts_is_refused(ccld, tmp_path, url):
    status, _, err = ccld("deploy", "out", "--runbook-url", url)
    assert status == 2 and "--runbook-url" in err and not (tmp_path / "out").exists()


def test_systemd_accepts_the_units(root):
    units = sorted((root / "etc/systemd/system").iterdir())
    done = subprocess.run([needs("systemd-analyze"), "verify", *units], capture_output=True, text=True)
    assert (len(units), done.returncode) == (3, 0), done.stderr
    assert "ccld" not in done.stderr  # it only warns of a setting that it does not know


@pytest.mark.parametrize("role", sorted(BOTH))
def test_each_unit_is_rated_5_or_better(root, role):
    command = [needs("systemd-analyze"), "security", "--offline=true", unit(root, role)]
    rating = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", rating)[1]) <= 5


def test_systemd_makes_the_user_and_the_link(root):
    (root / "dev/shm/ccld").mkdir(parents=True)  # as a job that came before the agent leaves it
    subprocess.run([needs("systemd-tmpfiles"), f"--root={root}", "--create", "ccld.conf"], check=True)
    assert [str((root / "dev/shm/ccld").readlink())] == settings(root / "etc/systemd/system/run-ccld.mount", "Where")
    command = [needs("systemd-sysusers"), f"--root={root}", "--dry-run", "ccld.conf"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert f"Creating user '{settings(unit(root, 'analyzer'), 'User')[0]}'" in said


@pytest.mark.parametrize("role", sorted(BOTH))
def test_each_units_command_line_notifies_systemd(root, lab, role):
    """The unit's own words and variables, with its system paths moved under `root` and its ports made free ones."""

    def moved(word):
        return re.sub(r"^/(?=etc/|run/|var/lib$)", f"{root}/", word)

    program, *arguments = shlex.split(settings(unit(root, role), "ExecStart")[0].replace("%%", "%"))
    variables = dict(line.replace("%l", "node-a").split("=") for line in settings(unit(root, role), "Environment"))
    variables = {name: moved(value) for name, value in variables.items()}
    variables |= {name: f"127.0.0.1:{free_port()}" for name in ("CCLD_ANALYZER", "CCLD_GRPC", "CCLD_HTTP")}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        name = f"ccld-test-{role}-{os.getpid()}"
        address = {"agent": f"@{name}", "analyzer": f"/tmp/{name}"}[role]  # systemd uses either kind
        systemd.bind(address.replace("@", "\0"))
        systemd.settimeout(TIMEOUT_S)
        try:
            service = lab.start([program, *map(moved, arguments)], NOTIFY_SOCKET=address, **variables)
            assert [systemd.recv(64) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"], service.err
            service.send_signal(signal.SIGTERM)
            while (told := systemd.recv(64)) == b"WATCHDOG=1":
                pass
        finally:
            Path("/tmp", name).unlink(missing_ok=True)
    assert told == b"STOPPING=1"
    service.finish()
    assert "as host node-a" in service.err if role == "agent" else (root / "var/lib/ccld/ccld.db").exists()


@pytest.mark.parametrize("role", sorted(BOTH))
def test_each_setting_in_the_samples_is_an_option(role, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ccld", role, "--help"])
    with pytest.raises(SystemExit):
        main()
    options = set(re.findall(r"--([\w-]+)", capsys.readouterr().out))
    keys = re.findall(r"^#?(\w+) = ", (SOURCE / f"systemd/{role}.toml").read_text(), re.MULTILINE)
    assert keys and {key.replace("_", "-") for key in keys} <= options


def test_every_user_can_read_what_jobs_need(root):
    paths = [root / "etc", root / "etc/ccld", *(root / "etc/enroot").rglob("*"), *(root / "opt").rglob("*")]
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o644, 0o755}
    assert (root / "etc/ccld/task-prolog").stat().st_mode & 0o777 == 0o755


def test_all_files_are_written_out(tmp_path):
    command = link_to_ccld(tmp_path / "my $HOME")
    deploy_as(command, tmp_path / "out", roles=())
    written = {path.relative_to(tmp_path / "out") for path in (tmp_path / "out").glob("*/**/*")}
    assert written == {path.relative_to(SOURCE) for path in SOURCE.glob("*/**/*") if "__pycache__" not in path.parts}
    assert {"systemd", "slurm", "prometheus", "grafana"} == {path.parts[0] for path in written}
    assert shlex.split(settings(tmp_path / "out/slurm/requeue.sbatch", "ccld")[0]) == [str(command)]
    assert shlex.split(settings(tmp_path / "out/slurm/health-check", "ccld")[0]) == [str(command)]


def test_a_new_release_replaces_only_what_was_not_edited(tmp_path, capsys):
    root = tmp_path / "root"
    deploy_as(link_to_ccld(tmp_path / "old"), root)
    edited = {path: path.read_text() + "# mine\n" for path in (unit(root, "agent"), root / "etc/ccld/agent.toml")}
    for path, text in edited.items():
        path.write_text(text)
    capsys.readouterr()
    deploy_as(link_to_ccld(tmp_path / "new"), root)
    assert {path: path.read_text() for path in edited} == edited
    assert "/new/bin/ccld" in unit(root, "analyzer").read_text()
    (offered,) = root.rglob("*.new")
    assert "/new/bin/ccld agent" in offered.read_text() and f"Merge {offered.name}" in capsys.readouterr().out


def test_files_that_it_did_not_write_are_kept(tmp_path):
    unit(tmp_path, "analyzer").parent.mkdir(parents=True)
    unit(tmp_path, "analyzer").symlink_to(os.devnull)  # masked
    (tmp_path / "etc/ccld").mkdir()
    for name in ("analyzer.toml", ".deployed.json"):
        (tmp_path / "etc/ccld" / name).write_text("keep_days = 3")
    deploy_as(CCLD, tmp_path, {"analyzer"})
    assert unit(tmp_path, "analyzer").is_symlink()
    assert (tmp_path / "etc/ccld/analyzer.toml").read_text() == "keep_days = 3"


def test_it_warns_of_an_installation_that_the_analyzers_user_cannot_reach(tmp_path):
    (tmp_path / "home").mkdir(mode=0o700)
    (tmp_path / "home/ccld").touch()
    assert any("cannot access" in hazard for hazard in install._hazards(tmp_path / "home/ccld", {"analyzer"}))
    assert not any("cannot access" in hazard for hazard in install._hazards(tmp_path / "home/ccld", {"agent"}))


def test_bad_places_are_refused(tmp_path):
    with pytest.raises(BadInput, match="no quote"):
        deploy_as(link_to_ccld(tmp_path / "it's"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match=r"Not a directory\. Choose another DIR"):
        deploy_as(CCLD, tmp_path / "file")
