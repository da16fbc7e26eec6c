"""What the device has done, and what the TPU compiler says of it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch_systolic import _C


def stats() -> dict[str, Any]:
    """Counts since the process began. docs/reference.md lists the keys."""
    return _C.stats()


@dataclasses.dataclass(frozen=True)
class Compile:
    """One program that was compiled, and why."""

    line: str
    """The user's line that needed the program."""
    reason: str
    """What differed from the nearest earlier program."""
    operators: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.line}: {self.reason} [{self.operators} operators, {self.seconds:.2f} s]"


class _Compiles(list[Compile]):
    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "Nothing has been compiled."


def explain_compiles() -> list[Compile]:
    """Why each program was compiled, oldest first. Printing the list gives a line for each."""
    return _Compiles(Compile(*fields) for fields in _C.explanations())


@dataclasses.dataclass(frozen=True)
class ProgramReport:
    """The TPU compiler's figures for one program on one chip."""

    flops: float
    bytes_accessed: float
    argument_bytes: int
    temporary_bytes: int
    peak_bytes: int


@contextlib.contextmanager
def verify(topology: str) -> Iterator[list[ProgramReport]]:
    """Does for a block what SYSTOLIC_VERIFY does for a process: also compiles its programs for `topology`.

    Gives a list that, once the block is over, has a report for each program that it launched.
    """
    _C.cut()
    _C.begin_verification(topology)
    reports: list[ProgramReport] = []
    try:
        yield reports
        _C.cut()
    finally:
        reports.extend(ProgramReport(*fields) for fields in _C.end_verification())
