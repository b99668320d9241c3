"""The primitives with no inputs."""

from __future__ import annotations

import hashlib
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError
from cinn.prim.core.ir import ArrayType, Keyed, Primitive, Shape, Tangent, Value


class Literal(Keyed):
    """A private, read-only copy of an array, which equals another only in dtype, shape and every bit."""

    def __init__(self, array: Any, dtype: DType | None = None) -> None:
        self.array: np.ndarray = np.array(array, dtype, order="C")
        if not self.array.dtype.isnative:
            self.array = self.array.astype(self.array.dtype.newbyteorder())
        if self.array.dtype not in dtypes.ALL:
            raise DTypeError(f"Arrays of dtype {self.array.dtype} cannot be compiled.")
        self.array.flags.writeable = False

    @cached_property
    def key(self) -> tuple[DType, Shape, bytes]:
        bits = self.array.tobytes()
        return self.array.dtype, self.array.shape, bits if len(bits) <= 32 else hashlib.sha256(bits).digest()

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self.key == other.key

    def __repr__(self) -> str:
        return str(self.array.tolist()) if self.array.ndim and self.array.size <= 6 else self._summary()

    def _summary(self) -> str:
        return f"<{self.array.size} numbers>" if self.array.ndim else str(self.array[()])


class Full(Primitive):
    """One number everywhere."""

    name = "full"

    def infer(self, shape: Shape, value: Literal) -> ArrayType:
        return ArrayType(shape, value.array.dtype)

    def evaluate(self, shape: Shape, value: Literal) -> Any:
        return np.broadcast_to(value.array, shape)


class Constant(Primitive):
    name = "constant"

    def infer(self, value: Literal) -> ArrayType:
        return ArrayType(value.array.shape, value.array.dtype)

    def evaluate(self, value: Literal) -> Any:
        return value.array

    def fold(self, value: Literal) -> Value | None:
        array = value.array
        bits = array.reshape(-1).view(np.uint8).reshape(array.size, array.itemsize)
        uniform = array.size and (bits[-1] == bits[0]).all() and (bits == bits[0]).all()
        return repeated(array.shape, array.flat[0], array.dtype) if uniform else None


class Iota(Primitive):
    """Each element's int64 position along `axis`."""

    name = "iota"

    def infer(self, shape: Shape, axis: int) -> ArrayType:
        return ArrayType(shape, dtypes.int64)

    def evaluate(self, shape: Shape, axis: int) -> Any:
        positions = np.arange(shape[axis], dtype=np.int64)
        return np.broadcast_to(positions.reshape(shape[axis], *[1] * (len(shape) - axis - 1)), shape)


FULL, CONSTANT, IOTA = Full(), Constant(), Iota()


def _literal(value: Any, dtype: DType) -> Literal:
    with np.errstate(over="ignore", under="ignore"):
        return Literal(value, dtype)


_common_literal = lru_cache(1024, typed=True)(_literal)


def repeated(shape: Shape, number: Any, dtype: DType) -> Value:
    """An array of one plain number. `constants.full` also takes a symbolic size."""
    # Zeros are not looked up, because 0.0 and -0.0 would share an entry.
    make = _common_literal if type(number) is int or (type(number) is float and number) else _literal
    return FULL.bind(shape=tuple(shape), value=make(number, dtype))


class Unset(Literal):
    """A zero that stands for a value which nothing will read, so that it need not be stored."""

    @cached_property
    def key(self) -> tuple[DType, Shape, bytes]:
        return self.array.dtype, (), b"unset"


def unset(like: Value | ArrayType) -> Value:
    return FULL.bind(shape=like.shape, value=Unset(0, like.dtype))


def uniform_value(x: Value) -> Any:
    """The NumPy scalar that fills `x`, or None if it is not known to be one."""
    node = x.made_by(FULL)
    return node.params["value"].array[()] if node else None


def refilled(x: Value, shape: Shape) -> Value | None:
    """The number that fills `x` at another shape, or None if it is not known to be one."""
    node = x.made_by(FULL)
    return FULL.bind(shape=shape, value=node.params["value"]) if node else None


def instantiate(tangent: Tangent, like: Value | ArrayType) -> Value:
    """`tangent`, with a symbolic zero made real."""
    return repeated(like.shape, 0, like.dtype) if tangent is None else tangent
