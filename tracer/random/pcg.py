"""NumPy's default bit generator, PCG64, and the commonest of its distributions, on Values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.control.cond import cond
from cinn.prim.control.loop import while_loop
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import constant, full
from cinn.prim.ops.indexing import gather

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_HALF, _WORD = 2**32 - 1, 2**64 - 1


class PcgState(NamedTuple):
    low: Value
    high: Value
    increment_low: Value
    increment_high: Value
    has_spare: Value  # A draw of 32 bits keeps the other half for the next.
    spare: Value


Draw = Callable[[PcgState], tuple[PcgState, Value]]


def _bits(state: PcgState) -> tuple[PcgState, Value]:
    """A step of 128 bits, and the exclusive or of its halves rotated by its top six bits."""
    factor, a, b = _MULTIPLIER & _WORD, state.low & _HALF, state.low >> 32
    middle = b * (factor & _HALF) + (a * (factor & _HALF) >> 32)
    overflow = b * (factor >> 32) + (middle >> 32) + (a * (factor >> 32) + (middle & _HALF) >> 32)
    low = state.low * factor + state.increment_low
    carry = e.cast(low < state.increment_low, dtypes.uint64)
    high = state.high * factor + (state.low * (_MULTIPLIER >> 64) + overflow + state.increment_high + carry)
    mixed, turn = high ^ low, high >> 58
    return state._replace(low=low, high=high), (mixed >> turn) | (mixed << ((64 - turn) & 63))


def _as_float(bits: Value) -> Value:
    return e.cast(e.cast(bits, dtypes.int64), dtypes.float64)


def uniform(state: PcgState) -> tuple[PcgState, Value]:
    state, bits = _bits(state)
    return state, _as_float(bits >> 11) * 2.0**-53


def _either(
    flag: Value, if_true: Callable[[], Sequence[Value]], if_false: Callable[[], Sequence[Value]]
) -> list[Value]:
    return cond(flag, lambda: list(if_true()), lambda: list(if_false()))


def _until(attempt: Callable[[PcgState], Sequence[Value]], state: PcgState) -> tuple[PcgState, Value]:
    """`attempt` gives whether it has failed, the state and a number."""
    _, *rest = while_loop(lambda now: attempt(PcgState(*now[1:-1])), attempt(state), None)
    return PcgState(*rest[:-1]), rest[-1]


def _half(state: PcgState) -> tuple[PcgState, Value]:
    def fresh() -> list[Value]:
        after, bits = _bits(state)
        kept = after._replace(has_spare=full((), 1, dtypes.uint32), spare=e.cast(bits >> 32, dtypes.uint32))
        return [*kept, bits & _HALF]

    used = state._replace(has_spare=full((), 0, dtypes.uint32))
    *after, bits = _either(state.has_spare > 0, lambda: [*used, e.cast(state.spare, dtypes.uint64)], fresh)
    return PcgState(*after), bits


def below(count: Value, state: PcgState) -> tuple[PcgState, Value]:
    """Lemire's method, for a `count` under 2³². A choice of one draws nothing."""
    size = e.cast(e.maximum(count, 1), dtypes.uint64)

    def attempt(now: PcgState) -> list[Value]:
        now, bits = _half(now)
        rest = bits * size & _HALF
        (failed,) = _either(
            rest < size, lambda: [rest < e.rem(2**32 - size, size)], lambda: [full((), False, dtypes.bool_)]
        )
        return [failed, *now, e.cast(bits * size >> 32, dtypes.int64)]

    def drawn() -> list[Value]:
        after, number = _until(attempt, state)
        return [*after, number]

    *after, number = _either(count > 1, drawn, lambda: [*state, full((), 0, dtypes.int64)])
    return PcgState(*after), number


class _Ziggurat(NamedTuple):
    widths: np.ndarray  # of each layer, for one unit of a draw
    inside: np.ndarray  # A draw below this lies under the curve.
    heights: np.ndarray
    tail: float  # where that begins


@functools.cache
def _ziggurat(method: str) -> _Ziggurat:
    """NumPy's own layers. It shows the width of each when its next bits are made to ask for one unit of that."""
    generator, is_normal = np.random.default_rng(0), method == "standard_normal"
    state, widths = generator.bit_generator.state, np.empty(256)
    inverse, increment = pow(_MULTIPLIER, -1, 2**128), state["state"]["inc"]
    for layer in range(256):
        state["state"]["state"] = (
            ((layer | 1 << 9 if is_normal else (layer | 1 << 8) << 3) - increment) * inverse % 2**128
        )
        generator.bit_generator.state = state
        widths[layer] = getattr(generator, method)()
    units = 2.0 ** (52 if is_normal else 53)
    edges = widths * units
    inside = np.array([edges[-1] / edges[0], 0.0, *(edges[1:-1] / edges[2:])]) * units
    heights = np.array([1.0, *np.exp(-0.5 * edges[1:] ** 2 if is_normal else -edges[1:])])
    return _Ziggurat(widths, inside.astype(np.uint64), heights, float(edges[-1]))


def _entry(table: np.ndarray, layer: Value) -> Value:
    return gather(constant(table, table.dtype), [layer], [0])


def _layered(
    table: _Ziggurat, state: PcgState, layer: Value, units: Value, x: Value, density: Callable[[], Value], tail: Draw
) -> list[Value]:
    accepted = full((), False, dtypes.bool_)

    def in_the_tail() -> list[Value]:
        after, number = tail(state)
        return [accepted, *after, number]

    def at_the_edge() -> list[Value]:
        (after, u), height = uniform(state), _entry(table.heights, layer)
        return [~((_entry(table.heights, e.maximum(layer - 1, 0)) - height) * u + height < density()), *after, x]

    is_inside = units < _entry(table.inside, layer)
    return _either(is_inside, lambda: [accepted, *state, x], lambda: _either(layer < 1, in_the_tail, at_the_edge))


def normal(state: PcgState) -> tuple[PcgState, Value]:
    table = _ziggurat("standard_normal")

    def far_out(now: PcgState) -> list[Value]:
        now, u = uniform(now)
        now, v = uniform(now)
        x, y = -(1 / table.tail) * e.log1p(-u), -e.log1p(-v)
        return [~(y + y > x * x), *now, table.tail + x]

    def attempt(now: PcgState) -> list[Value]:
        now, bits = _bits(now)
        layer, units = e.cast(bits & 255, dtypes.int64), bits >> 9 & (2**52 - 1)
        size = _as_float(units) * _entry(table.widths, layer)
        x = e.select((bits >> 8 & 1) > 0, -size, size)

        def tail(before: PcgState) -> tuple[PcgState, Value]:
            after, far = _until(far_out, before)
            return after, e.select((units >> 8 & 1) > 0, -far, far)

        return _layered(table, now, layer, units, x, lambda: e.exp(-0.5 * x * x), tail)

    return _until(attempt, state)


def exponential(state: PcgState) -> tuple[PcgState, Value]:
    table = _ziggurat("standard_exponential")

    def tail(before: PcgState) -> tuple[PcgState, Value]:
        after, u = uniform(before)
        return after, table.tail - e.log1p(-u)

    def attempt(now: PcgState) -> list[Value]:
        now, bits = _bits(now)
        layer, units = e.cast(bits >> 3 & 255, dtypes.int64), bits >> 11
        x = _as_float(units) * _entry(table.widths, layer)
        return _layered(table, now, layer, units, x, lambda: e.exp(-x), tail)

    return _until(attempt, state)
