"""Functions `(key, shape, dtype)` that draw a layer's first weights, as JAX's do."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import cinn.numpy as xp
from cinn import random
from cinn.prim.base.errors import ShapeError
from cinn.tracer.dispatch.entries import MissingError

__all__ = [
    "Initializer",
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]
Initializer = Callable[..., Any]
_TRUNCATED_DEVIATION = 0.8796256610342398  # of a standard normal variable that is kept within ±2


def _initializer(draw: Callable[[Any, tuple[int, ...], Any], Any], usual: Any) -> Initializer:
    return lambda key, shape, dtype=usual: draw(key, tuple(shape), float if dtype is None else dtype)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    raise MissingError(f"`cinn.nn.initializers.{name}` is not supported.")


def constant(value: Any, dtype: Any = None) -> Initializer:
    return _initializer(lambda _, shape, dtype: xp.full(shape, value, dtype), dtype)


zeros, ones = constant(0), constant(1)


def uniform(scale: Any = 1e-2, dtype: Any = None) -> Initializer:
    return _initializer(lambda key, shape, dtype: random.uniform(key, shape, dtype) * xp.asarray(scale, dtype), dtype)


def normal(stddev: Any = 1e-2, dtype: Any = None) -> Initializer:
    return _initializer(lambda key, shape, dtype: random.normal(key, shape, dtype) * xp.asarray(stddev, dtype), dtype)


def truncated_normal(stddev: Any = 1e-2, dtype: Any = None, lower: Any = -2.0, upper: Any = 2.0) -> Initializer:
    def draw(key: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        return random.truncated_normal(key, lower, upper, shape, dtype) * xp.asarray(stddev, dtype)

    return _initializer(draw, dtype)


def _size(shape: tuple[int, ...], axes: int | Sequence[int]) -> int:
    return shape[axes] if isinstance(axes, int) else math.prod(shape[axis] for axis in axes)


def variance_scaling(
    scale: float,
    mode: str,
    distribution: str,
    in_axis: int | Sequence[int] = -2,
    out_axis: int | Sequence[int] = -1,
    batch_axis: int | Sequence[int] = (),
    dtype: Any = None,
) -> Initializer:
    """Weights of variance `scale` over the number of a unit's inputs or outputs, or over a mean of the two."""

    def draw(key: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        if len(shape) < 2 and in_axis == -2:
            raise ShapeError(f"Weights of shape {shape} have no axes for inputs and outputs.")
        rest = math.prod(shape) / _size(shape, batch_axis)
        inputs, outputs = rest / _size(shape, out_axis), rest / _size(shape, in_axis)
        fans = {"in": inputs, "out": outputs, "avg": (inputs + outputs) / 2, "geo_avg": math.sqrt(inputs * outputs)}
        if not mode.startswith("fan_") or mode[4:] not in fans:
            raise ShapeError(f"`mode` must be 'fan_in', 'fan_out', 'fan_avg' or 'fan_geo_avg', not {mode!r}.")
        deviation = (scale / fans[mode[4:]]) ** 0.5
        if distribution == "uniform":
            return random.uniform(key, shape, dtype, -1) * xp.asarray(math.sqrt(3) * deviation, dtype)
        if distribution == "normal":
            return normal(deviation)(key, shape, dtype)
        if distribution == "truncated_normal":
            return truncated_normal(deviation / _TRUNCATED_DEVIATION)(key, shape, dtype)
        raise ShapeError(f"`distribution` must be 'uniform', 'normal' or 'truncated_normal', not {distribution!r}.")

    return _initializer(draw, dtype)


glorot_uniform = xavier_uniform = functools.partial(variance_scaling, 1.0, "fan_avg", "uniform")
glorot_normal = xavier_normal = functools.partial(variance_scaling, 1.0, "fan_avg", "truncated_normal")
lecun_uniform = functools.partial(variance_scaling, 1.0, "fan_in", "uniform")
lecun_normal = functools.partial(variance_scaling, 1.0, "fan_in", "truncated_normal")
he_uniform = kaiming_uniform = functools.partial(variance_scaling, 2.0, "fan_in", "uniform")
he_normal = kaiming_normal = functools.partial(variance_scaling, 2.0, "fan_in", "truncated_normal")


def orthogonal(scale: Any = 1.0, column_axis: int = -1, dtype: Any = None) -> Initializer:
    def draw(key: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        if len(shape) < 2:
            raise ShapeError(f"Orthogonal weights need at least two axes, not the shape {shape}.")
        rest = [size for axis, size in enumerate(shape) if axis != column_axis % len(shape)]
        matrix = random.orthogonal(key, math.prod(rest), (), dtype, shape[column_axis])
        return xp.asarray(scale, dtype) * xp.moveaxis(matrix.reshape(*rest, shape[column_axis]), -1, column_axis)

    return _initializer(draw, dtype)
