"""Accepts those of JAX's options that ask for what cinn always does, so that programs which set them still run."""

from __future__ import annotations

from typing import Any

from cinn.prim.base.errors import UnsupportedError

__all__ = ["update"]

_ALWAYS: dict[str, tuple[Any, ...]] = {
    "jax_enable_x64": (True,),
    "jax_default_matmul_precision": ("highest", "float32"),
    "jax_debug_nans": (False,),
    "jax_threefry_partitionable": (True,),
}


def update(name: str, val: Any) -> None:
    if val not in _ALWAYS.get(name, ()):
        accepted = ", ".join(f"{option}={values[0]!r}" for option, values in _ALWAYS.items())
        raise UnsupportedError(f"The option {name}={val!r} is not supported.", advice=f"cinn always has {accepted}.")


def __dir__() -> list[str]:
    return __all__
