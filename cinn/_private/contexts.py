"""JAX's context managers. All but `disable_jit` ask for a label or for what always holds, and so change nothing."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Sets CINN_DISABLE_JIT for a while, and so for every thread."""
    before = os.environ.get("CINN_DISABLE_JIT")
    os.environ["CINN_DISABLE_JIT"] = str(int(bool(disable)))
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("CINN_DISABLE_JIT", None)
        else:
            os.environ["CINN_DISABLE_JIT"] = before


@contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Reports name a kernel by its source lines instead."""
    yield


def named_call(fun: Callable[..., Any], *, name: str | None = None) -> Callable[..., Any]:
    """Reports name a kernel by its source lines instead."""
    return fun


@contextmanager
def default_matmul_precision(new_val: str | None) -> Iterator[None]:
    """Products always have the full precision of their dtype."""
    yield


@contextmanager
def ensure_compile_time_eval() -> Iterator[None]:
    """What does not depend on an array argument is always known while tracing."""
    yield
