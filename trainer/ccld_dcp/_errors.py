"""The trainer's exception, and the check of its integer settings."""

from numbers import Real


class TrainerError(ValueError):
    """The trainer cannot give exact gradients for this model, data or setting. The message says why, and the fix."""


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return a setting as an int, or raise if it is too small or not a whole number. A float such as 40e9 is fine."""
    whole = isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer()
    if not whole or (number := int(value)) < minimum:  # type: ignore[call-overload]
        raise TrainerError(f"{name} must be a whole number of at least {minimum}, and is {value!r}.")
    return int(number)
