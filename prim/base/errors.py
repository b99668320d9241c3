"""The errors that cinn raises, and the source locations that they point at."""

from __future__ import annotations

import linecache
import os
from typing import NamedTuple

import numpy as np


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class BackwardLocation(Location):
    """The same line, for an operation of its backward pass."""

    __slots__ = ()


class CinnError(Exception):
    """The base of every error of ours. It says what went wrong, where, and what to do about it."""

    def __init__(self, problem: str, location: Location | None = None, advice: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.location = location
        self.advice = advice

    def __str__(self) -> str:
        where = self.location and f"  {self.location}    {self.location.text}".rstrip()
        return "\n".join(part for part in (self.problem, where, self.advice) if part)


class ConcretizationError(CinnError, TypeError):
    """Python needs a value that is not known until the compiled function runs."""


class UnsupportedError(CinnError, NotImplementedError):
    """The program is valid, but cinn cannot reproduce it exactly."""


class CompileError(CinnError):
    """A kernel's source could not be read or compiled."""


class TargetError(CinnError):
    """The target is unknown, or something that it needs is missing."""


class DisagreementError(CinnError, RuntimeError):
    """The ranks of a job have not reached the same collective with the same shapes and dtypes."""


class ShapeError(CinnError, ValueError):
    """Shapes or axes do not fit the operation."""


class DTypeError(CinnError, TypeError):
    """A dtype, or the type of an argument, does not fit the operation."""


class IndexingError(CinnError, IndexError):
    """An index is malformed or out of range."""


class LinAlgError(ShapeError, np.linalg.LinAlgError):
    """A matrix is singular, not square, or otherwise unfit for a routine of linear algebra."""


class FixedSizeWarning(UserWarning):
    """A function needs the value of a dynamic size, and so is traced again for each one."""
