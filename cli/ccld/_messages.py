"""Warnings and errors as single lines on standard error. `ccld run` needs these before any library is loaded."""

import logging


def plain(value: object) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in str(value))


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return f"ccld: {level}{plain(record.message)}"


def log_to_stderr(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("ccld").setLevel(level)
