"""The parsers of `_values`, in the form that Typer's options take."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import typer

from . import _values

_Value = TypeVar("_Value")


def _for_typer(parse: Callable[[Any], _Value]) -> Callable[[Any], _Value]:
    @functools.wraps(parse)
    def parser(text: Any) -> _Value:
        try:
            return parse(text)
        except _values.BadValue as error:
            raise typer.BadParameter(str(error)) from error

    return parser


address = _for_typer(_values.address)
split_address = _for_typer(_values.split_address)
url = _for_typer(_values.url)
seconds = _for_typer(_values.seconds)
delay = _for_typer(_values.delay)
days = _for_typer(_values.days)
job_name = _for_typer(_values.job_name)
