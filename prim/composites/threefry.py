"""Salmon and others' Threefry-2x32 generator with 20 rounds, laid out as JAX's default streams are.

A key is two uint32 words. Each element is a hash of the key and its own position, so a draw fuses like any arithmetic.
"""

from __future__ import annotations

import math

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.composites.composite import composite
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import cast

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _hashed(key: Value, x: Value, y: Value) -> tuple[Value, Value]:
    first, second = (layout.reshape(layout.slice_axis(key, 0, number, 1), ()) for number in (0, 1))
    return threefry(first, second, x, y)


def threefry(first: Value, second: Value, x: Value, y: Value) -> tuple[Value, Value]:
    """The hash of the words `x` and `y` under the two words of a key."""
    words = [first, second, first ^ second ^ _PARITY]
    x, y = x + words[0], y + words[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            x = x + y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x, y = x + words[block % 3], y + (words[(block + 1) % 3] + block)
    return x, y


def _hashed_positions(key: Value, shape: Shape) -> tuple[Value, Value]:
    size = math.prod(shape)
    position = layout.reshape(iota((size,)), shape)
    high = full(shape, 0, dtypes.int64) if type(size) is int and size <= 2**32 else position >> 32
    return _hashed(key, cast(high, dtypes.uint32), cast(position, dtypes.uint32))


def as_keys(first: Value, second: Value) -> Value:
    return layout.concatenate([layout.reshape(word, (*word.shape, 1)) for word in (first, second)], first.ndim)


@composite
def random_split(key: Value, *, sizes: Shape) -> Value:
    return as_keys(*_hashed_positions(key, sizes))


@composite
def random_fold_in(key: Value, data: Value) -> Value:
    return as_keys(*_hashed(key, full((), 0, dtypes.uint32), data))


@composite
def random_bits(key: Value, *, sizes: Shape, dtype: DType) -> Value:
    x, y = _hashed_positions(key, sizes)
    return cast(x, dtype) << 32 | cast(y, dtype) if dtype == dtypes.uint64 else cast(x ^ y, dtype)
