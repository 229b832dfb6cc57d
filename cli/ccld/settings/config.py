"""Reads the TOML file of options that `--config` names."""

import difflib
import tomllib
from pathlib import Path

from ..errors import BadInput
from ..files import read_text

_KEYS = (
    *("analyzer", "db", "grpc", "hang_after", "host", "http", "insecure", "job", "on_hang", "report"),
    *("ring_dir", "url", "keep_days", "ranks", "fault", "culprit", "after", "seconds", "seed"),
    *("metrics", "webhook", "public_url", "days", "passive"),
    *("agent_token_file", "reader_token_file", "token_file"),
    *("tls_cert", "tls_key", "agent_ca", "reader_ca", "tls_ca", "client_cert", "client_key"),
)


def read_config(path: Path) -> dict[str, str]:
    """Return the file's options by name. The values are strings, so that each goes through its option's own parser."""
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f'{path} is not valid TOML: {error}. Write lines such as analyzer = "node-a:7770".') from error
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if not isinstance(value, str | int | float):
            raise BadInput(f"{path}: {key!r} must be a string, a number or a boolean. The file has no sections.")
        if name not in _KEYS:
            choices = difflib.get_close_matches(name, _KEYS, 1) or sorted(_KEYS)
            raise BadInput(f"{path}: there is no option {key!r}. Use {', '.join(choices)}.")
        values[name] = str(value)
    return values
