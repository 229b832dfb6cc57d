"""Reads the small files that options name, and the TOML file of options."""

import codecs
import difflib
import tomllib
from pathlib import Path

from ._errors import BadInput

_LARGEST_FILE_BYTES = 1 << 20
_KEYS = (
    *("analyzer", "db", "grpc", "hang_after", "host", "http", "insecure", "job", "on_hang", "report"),
    *("ring_dir", "url", "keep_days", "ranks", "fault", "culprit", "after", "seconds", "seed"),
    *("metrics", "webhook", "public_url", "days", "passive"),
    *("agent_token_file", "reader_token_file", "token_file"),
    *("tls_cert", "tls_key", "agent_ca", "reader_ca", "tls_ca", "client_cert", "client_key"),
)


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


def read_config(path: Path) -> dict[str, str]:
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
        if name not in _KEYS:
            choices = difflib.get_close_matches(name, _KEYS, 1) or sorted(_KEYS)
            raise BadInput(f"{path}: no option is called {key!r}. Use {', '.join(choices)}.")
        values[name] = str(value)
    return values
