"""Writes warnings and errors to standard error, one line each. `ccld run` needs this before it loads any library."""

import logging


def plain(value: object) -> str:
    """Return a value as text with "?" for control characters, so that a job's text cannot control the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(value))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return f"ccld: {level}{plain(record.message)}"


def log_to_stderr(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("ccld").setLevel(level)
