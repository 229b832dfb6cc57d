"""Temporary changes to attributes of the user's objects."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overridden(target: object, name: str, value: object) -> Iterator[None]:
    """Set an instance attribute inside a `with` block. Afterwards the old value, or the class's, applies again."""
    own = vars(target)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)
