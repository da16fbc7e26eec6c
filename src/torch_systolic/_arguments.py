"""Calls whose arguments mix arrays with other values."""

from collections.abc import Iterable
from typing import Any


def filled(values: Iterable[Any], kind: type, replacements: Iterable[Any]) -> list[Any]:
    """`values`, with the next of `replacements` in place of each that is of `kind`."""
    rest = iter(replacements)
    return [next(rest) if isinstance(each, kind) else each for each in values]
