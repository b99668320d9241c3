"""Compiles programs that are written for JAX itself. It needs the `jax` extra."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from cinn.jax._jit import JaxJitted

__all__ = ["jit"]


def jit(
    fun: Callable[..., Any] | None = None,
    *,
    target: str | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Iterable[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    keep_unused: bool = False,
    inline: bool = False,
) -> Any:
    """Takes the place of `jax.jit`: JAX traces `fun`, and cinn compiles it for `target` and runs it.

    The target is "cpu", "cuda" or "cuda-sim". By default CINN_TARGET decides, or else the device of the arrays.
    The other options mean what they do in JAX.
    """
    options = {
        "static_argnums": static_argnums,
        "static_argnames": static_argnames,
        "donate_argnums": donate_argnums,
        "donate_argnames": donate_argnames,
        "keep_unused": keep_unused,
        "inline": inline,
    }
    return (lambda function: JaxJitted(function, target, options)) if fun is None else JaxJitted(fun, target, options)
