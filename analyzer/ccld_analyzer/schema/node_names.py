"""Which host names are safe to put in a scheduler's command. Host names come from agents, and can be any text."""

import re

# However they are quoted, Slurm reads ALL, commas and brackets as several nodes, and a name with a slash as a file.
_NODE_NAME = re.compile(r"(?!(?i:all)\Z)[A-Za-z0-9][A-Za-z0-9_.-]*")


def is_node_name(text: str) -> bool:
    """Return whether Slurm and a shell read `text` as the name of exactly one node."""
    return bool(_NODE_NAME.fullmatch(text))
