"""Copies the repository's deploy/ files to a directory, and fills in the paths of this installation."""

import logging
import os
import re
import shlex
import sys
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path
from stat import S_IROTH, S_IXOTH

from .. import environment
from ..errors import BadInput
from ..output.messages import plain
from .ledger import Ledger

_log = logging.getLogger("ccld")

# The placeholders, as they appear in the repository's files.
_USUAL_HOME, _USUAL_COMMAND = "/opt/ccld", "/opt/ccld/bin/ccld"
_USUAL_RUNBOOK, _RUNBOOK = "file:///etc/prometheus/ccld-runbook.md", "prometheus/ccld-runbook.md"
_PROBE = "opt/ccld-probe"
_PLACES = {
    "agent": {
        "systemd/ccld-agent.service": "etc/systemd/system/ccld-agent.service",
        "systemd/run-ccld.mount": "etc/systemd/system/run-ccld.mount",
        "systemd/tmpfiles.conf": "etc/tmpfiles.d/ccld.conf",
        "systemd/agent.toml": "etc/ccld/agent.toml",
        "slurm/task-prolog": "etc/ccld/task-prolog",
        "slurm/health-check": "etc/ccld/health-check",
        # Installed even without enroot. Otherwise, if pyxis is added later, TaskProlog would fail all of its tasks.
        "slurm/enroot.fstab": "etc/enroot/mounts.d/50-ccld.fstab",
        "slurm/enroot-hook.sh": "etc/enroot/hooks.d/50-ccld.sh",
    },
    "analyzer": {
        "systemd/ccld-analyzer.service": "etc/systemd/system/ccld-analyzer.service",
        "systemd/sysusers.conf": "etc/sysusers.d/ccld.conf",
        "systemd/analyzer.toml": "etc/ccld/analyzer.toml",
    },
}


def deploy(directory: Path, roles: Collection[str], runbook_url: str | None = None) -> None:
    """Install the files of these roles under `directory` as the system root. With no role, copy all files there."""
    # The URL goes into YAML without quotes, inside a Go template, and an anchor is appended to it.
    if runbook_url is not None and not re.fullmatch(r"(https?|file)://[\w.~:/?=&%+@-]+", runbook_url, re.ASCII):
        raise BadInput("--runbook-url must be an http, https or file URL with no #. Percent-encode special characters.")
    runbook_url = runbook_url or (directory / _RUNBOOK).absolute().as_uri()
    command, source = _command(), _source()
    if roles:
        places = {name: place for role in sorted(roles) for name, place in _PLACES[role].items()}
    else:
        names = (file.relative_to(source) for file in sorted(source.rglob("*")) if file.is_file())
        places = {str(name): str(name) for name in names if "__pycache__" not in name.parts}
    contents = {place: _filled(source / name, command, runbook_url) for name, place in places.items()}
    try:
        ledger = Ledger(directory, "etc/ccld/.deployed.json" if roles else ".deployed.json")
        for place, content in contents.items():
            print(plain(ledger.write(place, content)))
    except OSError as error:
        cure = "Run it as root." if roles and isinstance(error, PermissionError) else "Choose another DIR."
        raise BadInput(f"cannot write {error.filename or directory}: {error.strerror}. {cure}") from error
    if "agent" in roles:
        print(plain(f"copied     the probe to {environment.install(directory / _PROBE)}"))
    if roles:
        for hazard in _hazards(command, roles):
            _log.warning("%s", hazard)
        print("\nCheck the settings in /etc/ccld, and then run:")
        if "analyzer" in roles:
            print("  systemd-sysusers ccld.conf")
        units = " ".join(f"ccld-{role}" for role in sorted(roles, reverse=True))
        print(f"  systemctl daemon-reload && systemctl enable {units} && systemctl restart {units}")


def _source() -> Path:
    """Return the deploy/ folder: the copy that setup.py packs into a wheel, or else the repository's own."""
    package = Path(__file__).parent
    return packed if (packed := package / "files").is_dir() else package.parents[2] / "deploy"


def _command() -> Path:
    """Return the path of the `ccld` executable, for the systemd units to run.

    Symbolic links are not resolved, so units that use a link to the current release keep working after an upgrade.
    """
    schemes = sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")
    for candidate in (sys.argv[0], *(os.path.join(sysconfig.get_path("scripts", one), "ccld") for one in schemes)):
        path = Path(os.path.abspath(candidate))
        if path.name == "ccld" and path.is_file():
            if not str(path).isprintable() or any(letter in str(path) for letter in "\"'\\"):
                raise BadInput(
                    f"systemd cannot run {path}. Install ccld at a path with no quote, backslash or control character."
                )
            return path
    raise BadInput("cannot find the ccld command for the units to run. Install ccld with pip, and run that one.")


def _filled(file: Path, command: Path, runbook_url: str) -> bytes:
    content = file.read_bytes()
    if file.suffix == ".service":
        values = {f"ExecStart={_USUAL_COMMAND}": command, f"RequiresMountsFor={_USUAL_HOME}": command.parents[1]}
        for usual, path in values.items():
            content = content.replace(usual.encode(), f"{usual.partition('=')[0]}={_for_systemd(path)}".encode())
    elif file.parent.name == "slurm":
        content = content.replace(_USUAL_COMMAND.encode(), shlex.quote(str(command)).encode())
    elif file.suffix == ".yml":
        content = content.replace(_USUAL_RUNBOOK.encode(), runbook_url.encode())
    return content


def _for_systemd(path: Path) -> str:
    """Quote a program's path for a systemd unit. systemd expands % there, but expands $ only in arguments."""
    text = str(path).replace("%", "%%")
    return f'"{text}"' if " " in text else text


def _hazards(command: Path, roles: Collection[str]) -> Iterator[str]:
    """Yield a warning for each reason why the services could not run this installation, or could not run it safely."""
    cure = f"Install ccld as root in {_USUAL_HOME}, with umask 022 and the system's Python, and deploy from there."
    code = [path.resolve() for path in (command, Path(sys.executable), Path(__file__))]
    needed = {step: step.stat() for path in code for step in (*reversed(path.parents), path)}
    if hidden := [path for path in (command, *code) if path.is_relative_to("/tmp") or path.is_relative_to("/var/tmp")]:
        yield f"the services have a private /tmp, and will not find {hidden[0]}. {cure}"
    closed = [path for path, status in needed.items() if not status.st_mode & (S_IXOTH if path.is_dir() else S_IROTH)]
    if "analyzer" in roles and closed:
        yield f"the analyzer runs as the user ccld, who cannot access {closed[0]}. {cure}"
    if "agent" in roles and (foreign := [path for path, status in needed.items() if status.st_uid]):
        yield f"the agent runs as root, so the owner of {foreign[0]} could run any code as root. {cure}"
