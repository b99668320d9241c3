"""What `jit(f).lower(...)` and its `.compile()` give."""

from __future__ import annotations

from typing import Any, NamedTuple

from cinn.prim.base.errors import DTypeError
from cinn.tracer.core.locations import user_location
from cinn.tracer.core.script import MISS
from cinn.tracer.staging.calls import TracedCall


class Statics(NamedTuple):
    """The static arguments of a call that was lowered, by position or name, and the form of that call."""

    given: dict[int | str, Any]
    positions: int
    names: list[str]

    def restored(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call with those that it leaves out, as JAX's compiled functions do."""
        if len(args) + sum(isinstance(key, int) for key in self.given) == self.positions:
            rest = iter(args)
            args = tuple(self.given[n] if n in self.given else next(rest) for n in range(self.positions))
        present = (name for name in self.names if name in kwargs or name in self.given)
        return args, {name: self.given.get(name) for name in present} | kwargs


class Lowered:
    """A program before it is compiled: `.as_text()`, `.to_dot()`, `.source`, `.kernels`, `.instructions` and more."""

    def __init__(self, traced: TracedCall, lowered: Any, statics: Statics) -> None:
        self._traced, self._lowered, self._statics = traced, lowered, statics

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lowered, name)

    def __dir__(self) -> list[str]:
        return dir(self._lowered)

    def compile(self) -> Compiled:
        return Compiled(self._traced, self._lowered.compile(), self._statics)


class Compiled:
    """Takes the arguments that were given to `lower`, or others of the same kind. Static ones may be left out."""

    def __init__(self, traced: TracedCall, executable: Any, statics: Statics) -> None:
        self._traced, self._executable, self._statics = traced, executable, statics
        self._run = traced.runner(executable)

    @property
    def binary(self) -> bytes:
        return self._executable.binary

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._statics.given:
            args, kwargs = self._statics.restored(args, kwargs)
        result = self._run(args, kwargs)
        if result is MISS:
            problem = f"This call differs from the one that was compiled, in {self._traced.difference(args, kwargs)}."
            raise DTypeError(problem, user_location())
        return result


class LoweredStages:
    """The same for a function with call-outs, whose compiled stages are the `parts`."""

    def __init__(self, parts: list[Any], function: Any) -> None:
        self.parts, self._function = parts, function
        self.kernels = list(dict.fromkeys(kernel for part in parts for kernel in part.kernels))
        self.instructions = [instruction for part in parts for instruction in part.instructions]
        self.bytes_moved = sum(part.bytes_moved for part in parts)

    @property
    def source(self) -> str:
        return "\n".join(part.source for part in self.parts)

    def as_text(self) -> str:
        return "\n\n".join(f"# stage {number}\n\n{part.as_text()}" for number, part in enumerate(self.parts, 1))

    def to_dot(self) -> str:
        return "\n".join(part.to_dot() for part in self.parts)

    def compile(self) -> Any:
        """A jitted function, which compiles each stage when a call first reaches it."""
        return self._function
