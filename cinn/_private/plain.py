"""The last resort: a function that cannot be captured is called as it is."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from cinn.prim.base.errors import CinnError, ConcretizationError, UnsupportedError
from cinn.tracer.core.locations import user_location


def run_plainly(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], failure: BaseException
) -> Any:
    """Makes a call whose trace ended in `failure`. If Python finds the same fault, our own account of it is raised."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        is_refusal = isinstance(failure, ConcretizationError | UnsupportedError)
        if (
            not isinstance(failure, CinnError)
            or is_refusal
            or isinstance(error, CinnError)
            or not isinstance(failure, type(error))
        ):
            raise
    raise failure


def warn_of_python(function: Any, trouble: CinnError) -> None:
    name = getattr(function, "__name__", type(function).__name__)
    where = trouble.location or user_location()
    parts = f"`{name}` runs as plain Python, because of {where}:", trouble.problem, trouble.advice
    warnings.warn_explicit(" ".join(filter(None, parts)), UserWarning, *(where or (__file__, 0)))
