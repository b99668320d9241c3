"""The rules of the hashes beneath JAX's random numbers. JAX's own functions make keys and draws from them."""

from __future__ import annotations

import math
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.composites.bitwise import high_product, reinterpret
from cinn.prim.composites.threefry import threefry
from cinn.prim.core.ir import Value, current_location
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, full_like, iota
from cinn.prim.ops.elementwise import cast
from cinn.tracer.jaxpr.moving import stacked
from cinn.tracer.jaxpr.table import Equation, rule

_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


@rule("threefry2x32")
def _threefry(q: Equation, *words: Value) -> Any:
    return [layout.broadcast_to(y, q.shape) for y in threefry(*words)]


@rule("iota_2x32_shape")
def _positions(q: Equation) -> list[Value]:
    size = math.prod(q.shape)
    position = layout.reshape(iota((size,)), q.shape)
    return [cast(position >> 32, q.dtype) if size > 2**32 else full(q.shape, 0, q.dtype), cast(position, q.dtype)]


def _halves(x: Value) -> list[Value]:
    return [cast(x, dtypes.uint32), cast(x >> 32, dtypes.uint32)]


def _philox(key: list[Value], words: list[Value]) -> list[Value]:
    """Salmon and others' Philox-4x32 with 10 rounds."""
    for _ in range(10):
        (a, b, c, d), (first, second) = words, (full_like(words[0], m) for m in _MULTIPLIERS)
        words = [high_product(c, second) ^ b ^ key[0], c * second, high_product(a, first) ^ d ^ key[1], a * first]
        key = [word + step for word, step in zip(key, _KEY_STEPS)]
    return words


@rule("rng_bit_generator")
def _bit_generator(q: Equation, state: Value) -> list[Value]:
    """The stream of XLA's CPU. The first half of the state is the key, and the whole of it counts the blocks."""
    if "THREE_FRY" in q.params["algorithm"].name:
        raise UnsupportedError("JAX's primitive `rng_bit_generator` supports only Philox.", current_location.get())
    shape, dtype = q.types[1]
    pair = state if state.dtype == dtypes.uint64 else reinterpret(layout.reshape(state, (2, 2)), dtypes.uint64)
    key, count = (layout.reshape(layout.slice_axis(pair, 0, n, 1), ()) for n in (0, 1))
    size, is_wide = math.prod(shape), dtype == dtypes.uint64
    blocks = -(-size // (2 if is_wide else 4))
    low = count + cast(iota((blocks,)), dtypes.uint64)
    words = stacked(_philox(_halves(key), [*_halves(low), *_halves(key + cast(low < count, dtypes.uint64))]), 1)
    words = reinterpret(layout.reshape(words, (2 * blocks, 2)), dtype) if is_wide else words
    bits = layout.slice_axis(layout.reshape(words, (words.size,)), 0, 0, size)
    after = stacked([key, count + blocks], 0)
    return [layout.reshape(reinterpret(after, state.dtype), state.shape), cast(layout.reshape(bits, shape), dtype)]
