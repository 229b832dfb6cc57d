"""Changes to the user's objects, which last for one pass."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overridden(target: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of the instance itself. Afterwards it has its old one, or again that of its class."""
    own = vars(target)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)
