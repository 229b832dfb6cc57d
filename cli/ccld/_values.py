"""Parses option values, wherever they come from: the command line, a CCLD_* variable or the TOML file."""

import contextlib
import math
import re
import urllib.parse

LONGEST_JOB_NAME_BYTES = 200
_MOST_DAYS = 36500  # a century, which dates can still be counted back over


class BadValue(Exception):
    """Says what is wrong with a value. The caller adds which option had it."""


def split_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    if match is None or int(match[3]) > 65535:
        raise BadValue(f"{text!r} is not HOST:PORT, such as 127.0.0.1:7770 or [::1]:7770.")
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
    raise BadValue("that is not an address such as https://host/path. Percent-encode spaces and non-ASCII.")


def seconds(text: str | float) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise BadValue(f"{text!r} is not a positive number of seconds, such as 300.")


def delay(text: str | float) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise BadValue(f"{text!r} is not a number of seconds from 0, such as 20.")


def days(text: str | float) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MOST_DAYS:
            return float(text)
    raise BadValue(f"{text!r} is not a positive number of days up to {_MOST_DAYS}, such as 30.")


def job_name(text: str) -> str:
    if not 0 < len(text.encode(errors="replace")) <= LONGEST_JOB_NAME_BYTES or "\0" in text:
        raise BadValue(f"a job's name has 1 to {LONGEST_JOB_NAME_BYTES} bytes of text.")
    return text
