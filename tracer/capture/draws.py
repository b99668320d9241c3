"""Random numbers with hidden state, from `np.random` and `random`. Only a trace that is used once may draw them."""

from __future__ import annotations

import copy
import random
import sys
from typing import Any

import numpy as np

from cinn.tracer.core.frames import current_frame, refuse, runs_once
from cinn.tracer.core.locations import located
from cinn.tracer.core.scalars import identical
from cinn.tracer.dispatch.fallback import untraceable

_WAY_OUT = "Draw them outside and pass them in, or use cinn.random with a key."


def generator_classes() -> tuple[type, ...]:
    """NumPy loads its `random` on first use, and until then nothing can be of its classes."""
    if "numpy.random" not in sys.modules:
        return (random.Random,)
    return np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence, random.Random


def is_generator(thing: Any) -> bool:
    return issubclass(type(thing), generator_classes()) or type(thing).__module__.startswith("cupy.random")


def _check_may_draw() -> None:
    frame, what = current_frame.get(), "Random numbers from `np.random` or `random`"
    if frame and not frame.trace.eager:
        refuse(f"{what} would be drawn once, while tracing, and repeat on every call.", _WAY_OUT)
    if frame and not runs_once(frame):
        refuse(f"{what} would be drawn once for all of `{frame.kind}`.", _WAY_OUT)


class Generator:
    """A random generator, which the script calls `source`. It may be passed around in any trace."""

    def __init__(self, real: Any, source: str) -> None:
        self.real, self.source = real, source

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "real":
            raise AttributeError(name)
        if callable(found := getattr(self.real, name)):
            return RandomFunction(found)
        _check_may_draw()
        return found

    def __deepcopy__(self, _: Any) -> Any:
        return RandomFunction(copy.deepcopy)(self)


class RandomFunction:
    """A function, method or class that draws, or makes a generator."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @located
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _check_may_draw()
        args, kwargs = tuple(map(_real, args)), {name: _real(x) for name, x in kwargs.items()}
        result = untraceable(f"random.{self.__wrapped__.__name__}", self.__wrapped__)(*args, **kwargs)
        frame = current_frame.get()
        return Generator(result, frame.trace.script.pin(result)) if frame and is_generator(result) else result


def _real(thing: Any) -> Any:
    return thing.real if type(thing) is Generator else thing


def hidden_state() -> Any:
    """The states of the two global generators, which a library may draw from unseen."""
    numpys = np.random.get_state(legacy=False) if "numpy.random" in sys.modules else None
    return numpys, hash(random.getstate()[1])


def has_drawn(before: Any) -> bool:
    numpys, pythons = hidden_state()
    return pythons != before[1] or (before[0] is not None and not identical(numpys, before[0]))
