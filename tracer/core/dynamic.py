"""Dynamic axes: which sizes of a call's arguments are symbols, and how the script reads and guards them."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

from cinn.prim.base.errors import CinnError, FixedSizeWarning, Location, ShapeError
from cinn.prim.core.ir import Shape
from cinn.prim.symbolic.formulas import evaluate
from cinn.prim.symbolic.sizes import Size, Sizes
from cinn.tracer.core.locations import user_location
from cinn.tracer.core.script import Script

Axes: TypeAlias = Mapping[int, str]  # The name of each dynamic axis.


class DynamicSizes:
    """The symbols of one attempt at tracing. Those in `fixed` are plain ints, and without `clamps` slices guard."""

    def __init__(self, script: Script, fixed: frozenset[str] = frozenset(), clamps: bool = True) -> None:
        self.script, self.fixed = script, fixed
        self.sizes = Sizes()
        self.sizes.clamps, self.sizes.on_pin = clamps, self._note_pin
        self.axes: Axes = {}  # of the argument that is being read
        self.pins: dict[str, Location | None] = {}
        self._first: dict[str, tuple[Any, int, str, str]] = {}  # size, value, its name in the script, where it is from
        self.chosen: dict[
            tuple[Hashable, int], Size
        ] = {}  # the symbols that nobody asked for, by their keys and values
        self._met: dict[str, Size] = {}  # the sizes that a new one may equal, by their texts
        self._guarded = 0  # how many of the conditions

    def shape(self, shape: tuple[int, ...], source: str, about: str) -> Shape:
        """The shape that the trace sees for an array of the present argument."""
        result: list[Any] = list(shape)
        for axis, name in self.axes.items():
            if not -len(shape) <= axis < len(shape):
                raise ShapeError(f"dynamic_axes names axis {axis} of {about}, which has the shape {shape}.")
            if sum(other % len(shape) == axis % len(shape) for other in self.axes) > 1:
                raise ShapeError(f"dynamic_axes names axis {axis % len(shape)} of {about} twice.")
            value, variable, where = shape[axis], self.script.let(f"{source}.shape[{axis}]"), f"axis {axis} of {about}"
            if name not in self._first:
                self._first[name] = value if name in self.fixed else self.sizes.add(name, value), value, variable, where
            result[axis], expected, first, origin = self._first[name]
            if value != expected:
                raise ShapeError(f"The size `{name}` is {expected} in {origin}, but {value} in {where}.")
            self.meet([result[axis]])  # type: ignore[arg-type]
            if variable != first:
                self.script.require(f"{variable} == {first}", f"the size `{name}`")
        return tuple(result)

    def meet(self, shape: Shape) -> None:
        self._met |= {size.text: size for size in shape if type(size) is Size}

    def like(self, value: int) -> str | None:
        """The text of the latest size that was met with this value."""
        return next((text for text, size in reversed(self._met.items()) if size.value == value), None)

    def symbol(self, key: Hashable, value: int, variable: str, like: str | None) -> Size:
        """A size for the script's `variable`. Lengths that are equal now share one, since two would never fit."""
        if like is None:
            name = next(name for n in itertools.count(len(self._first) + 1) if (name := f"n{n}") not in self._first)
            self._first[name] = self.sizes.add(name, value), value, variable, ""
            self.meet([self._first[name][0]])  # type: ignore[arg-type]
        size = self.chosen[key, value] = self._met[like or name]
        if like is not None:
            self.script.require(f"{variable} == {self.variable(size)}", "which lengths are equal")
        return size

    @property
    def has_names(self) -> bool:
        return any(origin for *_, origin in self._first.values())

    @property
    def named(self) -> set[str]:
        """The symbols of `dynamic_axes`, and those that hold for one value alone by now."""
        return {name for name, (*_, origin) in self._first.items() if origin} | self.sizes.pinned

    @property
    def pinned(self) -> frozenset[tuple[Hashable, int]]:
        """Those of the `chosen` that hold for one value alone."""
        return frozenset(key for key, size in self.chosen.items() if size.text in self.sizes.pinned)

    def variable(self, size: Size) -> str:
        """The script's name for the value of a formula."""
        if size.text in self._first:
            return self.variable_of(size.text)
        return self.script.let(f"{self.script.pin(functools.partial(evaluate, size.formula))}({self._values()})")

    def variable_of(self, name: str) -> str:
        return self._first[name][2]

    def _values(self) -> str:
        text = f"{{{', '.join(f'{name!r}: {self._first[name][2]}' for name in self.sizes.values)}}}"
        return text if self.script.in_stages else self.script.let(text)

    def _note_pin(self, name: str) -> None:
        self.pins.setdefault(name, user_location())

    def guard(self) -> None:
        """Guards the conditions that the trace has relied on since the last time."""
        new = Sizes()
        new.conditions = dict(list(self.sizes.conditions.items())[self._guarded :])
        self._guarded += len(new.conditions)
        if conditions := list(new.conditions):
            about = f"the sizes that were traced for, which meet `{'`, `'.join(conditions[:4])}`"
            about += " and more" * (len(conditions) > 4)
            self.script.require(f"{self.script.pin(new.allow)}({self._values()})", about)

    def close(self) -> None:
        self.sizes.close()
        self.sizes.on_pin = self.sizes.before_pin = _ignore
        self._warn()

    def again(self, script: Script) -> DynamicSizes:
        return self._next(script, self.fixed, self.sizes.clamps)

    def after(self, error: Exception, script: Script) -> DynamicSizes | None:
        """What to try after an error, if it may be the fault of the symbols; plain ints have the last word."""
        sizes = self.sizes
        if isinstance(error, ShapeError) and sizes.has_clamped:  # `max(n - 1, 0) + 1` is `n` only under a condition.
            return self._next(script, self.fixed, False)
        refused = isinstance(error, ShapeError | IndexError) and isinstance(error, CinnError)
        # A rule for shapes may have had no case for an empty axis, which ints never reach.
        blamed = sizes.equated or {name for name, value in sizes.values.items() if not refused or value == 0}
        if not refused and not sizes.equated:
            self.pins = dict.fromkeys(blamed, getattr(error, "location", None)) | self.pins
        return self._next(script, self.fixed | blamed, sizes.clamps) if blamed else None

    def _next(self, script: Script, fixed: frozenset[str], clamps: bool) -> DynamicSizes:
        attempt = DynamicSizes(script, fixed, clamps)
        attempt.pins = {name: where for name, where in self.pins.items() if name in fixed}
        return attempt

    def _warn(self) -> None:
        """Says where a size lost its freedom. Code that treats 0 or 1 apart costs only one more trace."""
        for name, where in self.pins.items():
            if name in self._first and self._first[name][1] > 1 and self._first[name][3]:
                message = f"This needs the value of the dynamic size `{name}`, so each value of it is traced anew."
                warnings.warn_explicit(message, FixedSizeWarning, *(where or ("<unknown>", 0)))


def _ignore(_: Any) -> None:
    """A closed trace must not keep its script alive through its sizes."""
