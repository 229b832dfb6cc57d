"""The options of `ccld run`. A bad flag is an error. A bad variable or file costs a warning, and the job starts."""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ccld_probe.agent.ring.location import DEFAULT_DIRECTORY

from .. import _config, _values
from .._errors import BadInput

SUMMARY = "Run a command, and watch every rank that it starts."


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    command: Sequence[str]
    analyzer: str | None = None  # with None, the watcher runs one of its own
    job: str | None = None
    report: Path | None = None
    hang_after: float | None = None
    on_hang: str = "report"
    ring_dir: Path | None = None
    host: str | None = None
    agent_token_file: Path | None = None
    tls_ca: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None


def _report_path(text: str) -> Path:
    # The report is replaced by renaming, which must not happen to a device such as /dev/stdout.
    is_stream = os.path.islink(text) and os.path.abspath(text).startswith(("/dev/", "/proc/"))
    if is_stream or (os.path.exists(text) and not os.path.isfile(text)):
        raise _values.BadValue(f"the report needs a regular file, and {text} is not one.")
    return Path(text)


def _on_hang(text: str) -> str:
    if text not in ("report", "stop"):
        raise _values.BadValue(f"{text!r} is neither report nor stop.")
    return text


class _Option(NamedTuple):
    parse: Callable[[str], Any]
    metavar: str
    meaning: str


_OPTIONS = {
    "analyzer": _Option(_values.address, "HOST:PORT", "The analyzer to report to. A job on several nodes needs one."),
    "job": _Option(_values.job_name, "NAME", "The job's key and name."),
    "report": _Option(_report_path, "FILE", "Keep the report in this file, as JSON."),
    "hang_after": _Option(_values.seconds, "SECONDS", "When a stall becomes critical. 300 unless given."),
    "on_hang": _Option(
        _on_hang, "report|stop", "With stop, a critical hang saves its evidence and ends the job with status 124."
    ),
    "ring_dir": _Option(Path, "DIR", f"Where ranks keep their rings. Usually {DEFAULT_DIRECTORY}."),
    "host": _Option(str, "NAME", "This node's name in verdicts, if the scheduler has another for it."),
    "agent_token_file": _Option(Path, "FILE", "The token that agents show to the analyzer."),
    "tls_ca": _Option(Path, "FILE", "Use TLS, and trust an analyzer that this CA has signed."),
    "client_cert": _Option(Path, "FILE", "The certificate to show, for mutual TLS."),
    "client_key": _Option(Path, "FILE", "That certificate's private key."),
}


def read(arguments: Sequence[str]) -> tuple[RunOptions, str | None]:
    """Return the options, and a warning if a variable or the TOML file could not be used."""
    parser = _parser()
    flags = vars(parser.parse_args(arguments))
    command = flags["command"][1:] if flags["command"][:1] == ["--"] else flags["command"]
    if not command:
        parser.error("Missing argument '-- COMMAND...'")
    file, problems, values = {}, [], {}
    if path := flags["config"] or os.environ.get("CCLD_CONFIG"):
        try:
            file = _config.read_config(Path(path))
        except BadInput as error:
            problems.append(str(error))
    for name, option in _OPTIONS.items():
        sources = (
            (_flag(name), flags[name]),
            (_variable(name), os.environ.get(_variable(name)) or None),
            (f"{name} in {path}", file.get(name)),
        )
        source, text = next((source for source in sources if source[1] is not None), ("", None))
        try:
            if text is not None:
                values[name] = option.parse(text)
        except _values.BadValue as error:
            if source == _flag(name):
                parser.error(f"Invalid value for {source!r}: {error}")
            problems.append(f"{source}: {error}")
    options = RunOptions(command=command, **values)
    if not problems:
        return options, None
    # The lost setting may be a longer hang_after, so a stop could come too soon.
    unstopped = ", and ccld will not stop it if it hangs" if options.on_hang == "stop" else ""
    return replace(options, on_hang="report"), f"{' '.join(problems)} The job starts without that setting{unstopped}."


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _variable(name: str) -> str:
    return "CCLD_" + name.upper()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message.rstrip('.')}. See `ccld run --help`.")


def _parser() -> _Parser:
    parser = _Parser(
        "ccld run",
        usage="%(prog)s [OPTIONS] -- COMMAND...",
        description=f"{SUMMARY}\nVerdicts go to standard error. Signals and the exit status are the command's.",
        epilog="Example:\n  ccld run --report ccld.json -- torchrun --nproc-per-node 8 train.py",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for name, option in (_OPTIONS | {"config": _Option(Path, "FILE", "A TOML file of options.")}).items():
        parser.add_argument(_flag(name), metavar=option.metavar, help=f"{option.meaning} [env var: {_variable(name)}]")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser
