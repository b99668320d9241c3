"""Conditions that are tested when a program runs, and raise in its caller."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import CinnError, DTypeError, IndexingError, Location, ShapeError
from cinn.prim.core.ir import ArrayType, Primitive, Tangent, Value, current_location
from cinn.prim.ops.elementwise import cast
from cinn.prim.ops.layout import all_batched
from cinn.prim.ops.literals import uniform_value
from cinn.prim.symbolic.sizes import Dim


@dataclass(frozen=True)
class Complaint:
    """What a failed check raises. A `{}` in the message stands for the fault, read as an int64.

    A `{size}` stands for `size`, which is kept apart so that a symbolic one gets its value.
    """

    error: type[CinnError]
    message: str
    location: Location | None
    advice: str | None = None
    size: Dim = 0

    def about(self, fault: int) -> CinnError:
        signed = fault - (fault >> 63 << 64)
        message = self.message.replace("{}", str(signed)).replace("{size}", str(self.size))
        return self.error(message, self.location, self.advice)

    def __str__(self) -> str:
        return self.error.__name__


class Check(Primitive):
    """Raises unless the uint64 array `fault` is all zeros.

    A compiled program may run on past a failed check and raise at its end, so what follows must be safe regardless.
    """

    name = "check"
    multiple = True

    def infer(self, fault: ArrayType, complaint: Complaint) -> list[ArrayType]:
        if fault.dtype != dtypes.uint64:
            raise DTypeError(f"A fault must be uint64, not {fault}.")
        return []

    def evaluate(self, fault: Any, complaint: Complaint) -> list[Any]:
        if fault.any():
            raise complaint.about(int(fault.max()))
        return []

    def fold(self, fault: Value, complaint: Complaint) -> list[Value] | None:
        return [] if 0 in fault.shape or uniform_value(fault) == 0 else None

    def has_effects(self, params: dict[str, Any]) -> bool:
        return True

    def batch(self, size: Dim, batched: Any, fault: Value, complaint: Complaint) -> list[Value]:
        return self.bind(fault, complaint=complaint)


class Provided(Primitive):
    """`x`, with a check that is made only if something uses the result."""

    name = "provided"
    needs_valid_inputs = True

    def infer(self, x: ArrayType, fault: ArrayType, complaint: Complaint) -> ArrayType:
        return x

    def evaluate(self, x: Any, fault: Any, complaint: Complaint) -> Any:
        CHECK.evaluate(fault, complaint)
        return x

    def tangent(self, tangents: Any, result: Value, x: Value, fault: Value, complaint: Complaint) -> Tangent:
        return self.bind(tangents[0], fault, complaint=complaint)

    def transpose(self, cotangent: Value, linear: Any, x: Value, fault: Value, complaint: Complaint) -> list[Tangent]:
        return [self.bind(cotangent, fault, complaint=complaint), None]

    def batch(self, size: Dim, batched: Any, x: Value, fault: Value, complaint: Complaint) -> Value:
        return self.bind(all_batched(size, batched, [x])[0], fault, complaint=complaint)


CHECK, PROVIDED = Check(), Provided()


def check(
    fault: Value, message: str, error: type[CinnError] = IndexingError, advice: str | None = None, size: Dim = 0
) -> None:
    CHECK.bind(fault, complaint=Complaint(error, message, current_location.get(), advice, size))


def require(ok: Value, message: str, error: type[CinnError] = ShapeError, advice: str | None = None) -> None:
    """Raises, when the program runs, unless the bools `ok` are all true."""
    check(cast(~ok, dtypes.uint64), message, error, advice)


def provided(x: Value, ok: Value, message: str, error: type[CinnError], advice: str | None = None) -> Value:
    complaint = Complaint(error, message, current_location.get(), advice)
    return PROVIDED.bind(x, cast(~ok, dtypes.uint64), complaint=complaint)
