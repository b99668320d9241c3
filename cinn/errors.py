"""The errors that cinn raises. Those for a shape, a type or an index are also the built-in that NumPy raises."""

from cinn.prim.base.errors import (
    CinnError,
    CompileError,
    ConcretizationError,
    DisagreementError,
    FixedSizeWarning,
    TargetError,
    UnsupportedError,
)

__all__ = [
    "CinnError",
    "CompileError",
    "ConcretizationError",
    "DisagreementError",
    "FixedSizeWarning",
    "TargetError",
    "UnsupportedError",
]


def __dir__() -> list[str]:
    return __all__
