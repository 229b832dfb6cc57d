"""Parses option values, wherever they come from: the command line, a CCLD_* variable or the TOML file."""

import codecs
import contextlib
import difflib
import math
import re
import tomllib
import urllib.parse
from collections.abc import Collection
from pathlib import Path

import typer

from ._errors import BadInput

LONGEST_JOB_NAME_BYTES = 200
_LARGEST_FILE_BYTES = 1 << 20
_MOST_DAYS = 36500  # a century, which dates can still be counted back over


def split_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    if match is None or int(match[3]) > 65535:
        raise typer.BadParameter(f"{text!r} is not HOST:PORT, such as 127.0.0.1:7770 or [::1]:7770.")
    return match[1] or match[2], int(match[3])


def address(text: str) -> str:
    split_address(text)
    return text


def url(text: str) -> str:
    """The message does not repeat it, since it may hold a secret."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and re.fullmatch(r"[!-~]+", text):
            return text
    raise typer.BadParameter("that is not an address such as https://host/path. Percent-encode spaces and non-ASCII.")


def seconds(text: str | float) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not a positive number of seconds, such as 300.")


def delay(text: str | float) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise typer.BadParameter(f"{text!r} is not a number of seconds from 0, such as 20.")


def days(text: str | float) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MOST_DAYS:
            return float(text)
    raise typer.BadParameter(f"{text!r} is not a positive number of days up to {_MOST_DAYS}, such as 30.")


def job_name(text: str) -> str:
    if not 0 < len(text.encode(errors="replace")) <= LONGEST_JOB_NAME_BYTES or "\0" in text:
        raise typer.BadParameter(f"a job's name has 1 to {LONGEST_JOB_NAME_BYTES} bytes of text.")
    return text


def read_text(path: Path) -> str:
    """UTF-8, or whatever a byte order mark says."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE_BYTES + 1)
        if len(data) > _LARGEST_FILE_BYTES:
            raise BadInput(f"{path} is larger than 1 MiB. Check that it is the right file.")
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def read_config(path: Path, known: Collection[str]) -> dict[str, str]:
    """Values as text, so that each goes through its option's own parser."""
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f'{path} is not TOML: {error}. Write lines such as analyzer = "node-a:7770".') from error
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if not isinstance(value, str | int | float):
            raise BadInput(f"{path}: {key!r} must be a string, a number or a boolean, and there are no sections.")
        if name not in known:
            choices = difflib.get_close_matches(name, known, 1) or sorted(known)
            raise BadInput(f"{path}: no option is called {key!r}. Use {', '.join(choices)}.")
        values[name] = str(value)
    return values
