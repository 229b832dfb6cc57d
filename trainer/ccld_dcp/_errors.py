"""What the trainer refuses."""

from numbers import Real


class TrainerError(ValueError):
    """The model, the data or a setting cannot be trained exactly. The message names the cause and the cure."""


def check_count(name: str, value: object, least: int = 1) -> int:
    """A setting that has to be a whole number. It may be written as a float, such as 40e9."""
    whole = isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer()
    if not whole or (number := int(value)) < least:  # type: ignore[call-overload]
        raise TrainerError(f"{name} must be a whole number of at least {least}, and is {value!r}.")
    return int(number)
