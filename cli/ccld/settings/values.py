"""Parsers for option values. A value may come from the command line, a CCLD_* variable or the TOML file."""

import contextlib
import math
import re
import urllib.parse
from collections.abc import Callable

_MAX_JOB_NAME_BYTES = 200
_MAX_DAYS = 36500  # 100 years, which is still safe to subtract from today's date


class BadValue(Exception):
    """An invalid option value. The message says what is wrong, and the caller adds the option's name."""


def split_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    if match is None or int(match[3]) > 65535:
        raise BadValue(f"{text!r} is not HOST:PORT, such as 127.0.0.1:7770 or [::1]:7770.")
    return match[1] or match[2], int(match[3])


def address(text: str) -> str:
    split_address(text)
    return text


def url(text: str) -> str:
    """Validate an HTTP or HTTPS URL. The error does not repeat the URL, because it may contain a secret."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and re.fullmatch(r"[!-~]+", text):
            return text
    raise BadValue("this is not an address such as https://host/path. Percent-encode spaces and non-ASCII characters.")


def _number(text: str | float, is_valid: Callable[[float], bool], expected: str) -> float:
    with contextlib.suppress(ValueError):
        if is_valid(float(text)):
            return float(text)
    raise BadValue(f"{text!r} is not {expected}.")


def seconds(text: str | float) -> float:
    return _number(text, lambda value: 0 < value < math.inf, "a positive number of seconds, such as 300")


def delay(text: str | float) -> float:
    return _number(text, lambda value: 0 <= value < math.inf, "zero or a positive number of seconds, such as 20")


def days(text: str | float) -> float:
    return _number(text, lambda value: 0 < value <= _MAX_DAYS, f"a positive number of days up to {_MAX_DAYS}")


def job_name(text: str) -> str:
    if not 0 < len(text.encode(errors="replace")) <= _MAX_JOB_NAME_BYTES or "\0" in text:
        raise BadValue(f"a job's name must be 1 to {_MAX_JOB_NAME_BYTES} bytes of text.")
    return text
