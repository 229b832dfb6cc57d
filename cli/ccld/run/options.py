"""The options of `ccld run`, parsed with argparse so that the job starts quickly.

A bad flag is an error. A bad variable or TOML file only causes a warning, and the job still starts.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ccld_probe.agent.ring.location import DEFAULT_DIRECTORY

from ..errors import BadInput
from ..settings import config, values

SUMMARY = "Run a command, and watch every rank that it starts."


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    command: Sequence[str]
    analyzer: str | None = None  # if None, the watcher starts its own analyzer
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
        raise values.BadValue(f"the report needs a regular file, and {text} is not one.")
    return Path(text)


def _on_hang(text: str) -> str:
    if text not in ("report", "stop"):
        raise values.BadValue(f"{text!r} is neither report nor stop.")
    return text


class _Option(NamedTuple):
    parse: Callable[[str], Any]
    metavar: str
    help: str


OPTIONS = {
    "analyzer": _Option(values.address, "HOST:PORT", "The analyzer to report to. A job on several nodes needs one."),
    "job": _Option(values.job_name, "NAME", "The job's name. Use the same one on all of its nodes."),
    "report": _Option(_report_path, "FILE", "Write the report to this file as JSON, and keep it up to date."),
    "hang_after": _Option(values.seconds, "SECONDS", "How long a stall lasts before it is critical. Default: 300."),
    "on_hang": _Option(
        _on_hang, "report|stop", "With stop, ccld ends the job on a critical hang, saves evidence, and exits with 124."
    ),
    "ring_dir": _Option(Path, "DIR", f"The directory for the ranks' ring files. Usually {DEFAULT_DIRECTORY}."),
    "host": _Option(str, "NAME", "This node's name in diagnoses, if it is not the hostname."),
    "agent_token_file": _Option(Path, "FILE", "A file with the token that agents send to the analyzer."),
    "tls_ca": _Option(Path, "FILE", "Use TLS, and verify the analyzer's certificate with this CA."),
    "client_cert": _Option(Path, "FILE", "The client certificate, for mutual TLS."),
    "client_key": _Option(Path, "FILE", "The private key of --client-cert."),
}


def read(arguments: Sequence[str]) -> tuple[RunOptions, str | None]:
    """Return the options, and a warning if a variable or the TOML file could not be used."""
    parser = _parser()
    flags = vars(parser.parse_args(arguments))
    command = flags["command"][1:] if flags["command"][:1] == ["--"] else flags["command"]
    if not command:
        parser.error("Missing argument '-- COMMAND...'")
    file, problems, parsed = {}, [], {}
    if path := flags["config"] or os.environ.get("CCLD_CONFIG"):
        try:
            file = config.read_config(Path(path))
        except BadInput as error:
            problems.append(str(error))
    for name, option in OPTIONS.items():
        sources = (
            (_flag(name), flags[name]),
            (_variable(name), os.environ.get(_variable(name)) or None),
            (f"{name} in {path}", file.get(name)),
        )
        source, text = next((source for source in sources if source[1] is not None), ("", None))
        try:
            if text is not None:
                parsed[name] = option.parse(text)
        except values.BadValue as error:
            if source == _flag(name):
                parser.error(f"Invalid value for {source!r}: {error}")
            problems.append(f"{source}: {error}")
    options = RunOptions(command=command, **parsed)
    if not problems:
        return options, None
    # The ignored setting may have been a longer hang_after, so a stop could come too soon.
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
        description=f"{SUMMARY}\nDiagnoses go to standard error.\n"
        "ccld forwards signals to the command, and exits with the command's status.",
        epilog="Example:\n  ccld run --report ccld.json -- torchrun --nproc-per-node 8 train.py",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for name, option in (OPTIONS | {"config": _Option(Path, "FILE", "A TOML file of options.")}).items():
        parser.add_argument(_flag(name), metavar=option.metavar, help=f"{option.help} [env var: {_variable(name)}]")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser
