"""A lowered program: buffers, and the instructions that read and write them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from cinn.lowering.ir.kernel import Kernel
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import Location
from cinn.prim.core.ir import ArrayType


@dataclass(eq=False)
class Buffer:
    """A dense array in C order.

    An input is the caller's, and is only read unless it is donated. An output is fresh on every call. An internal
    buffer lives in the program's workspace, and a constant holds `data`.
    """

    role: Literal["input", "output", "internal", "constant"]
    shape: tuple[int, ...]
    dtype: DType
    data: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Pointer(NamedTuple):
    """The address `offset` bytes into a buffer. In a `Launch` the offset is a multiple of 16."""

    buffer: Buffer
    offset: int = 0


class View(NamedTuple):
    """A strided array inside a buffer. Strides count elements, and may be 0 or negative."""

    start: Pointer
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class LoopNote(NamedTuple):
    """How one of the user's loops runs, and why."""

    how: str
    why: str
    location: Location | None


@dataclass(eq=False)
class Launch:
    """Runs a kernel on one pointer per parameter. Launches of equal kernels share one `Kernel` object.

    Several launches may each fill a part of one buffer. One that `overwrites` updates a buffer in place, and may take
    it both as a parameter that it reads and as one that it writes. With `rows`, it runs only those of the kernel.
    """

    kernel: Kernel
    arguments: tuple[Pointer, ...]
    locations: tuple[Location, ...] = ()
    overwrites: bool = False
    rows: range | None = None
    ordered: bool = False  # Ctrl-C may end it, so it keeps its order among the calls that may fail.
    notes: tuple[LoopNote, ...] = ()
    copies: tuple[tuple[ArrayType, Location | None], ...] = ()  # the arrays that a loop kernel copies in each step

    @property
    def reads(self) -> list[Buffer]:
        return [pointer.buffer for param, pointer in zip(self.kernel.params, self.arguments) if not param.written]

    @property
    def writes(self) -> list[Buffer]:
        return [pointer.buffer for param, pointer in zip(self.kernel.params, self.arguments) if param.written]


@dataclass(eq=False)
class LibraryCall:
    """Runs the routine that the registry holds for the primitive `op`. Its outputs are dense.

    `matmul` takes `[*batch, m, k]` and `[*batch, k, n]` of one float dtype, with no size 0, and with no negative
    stride; of each operand's last two strides, one is 1 and the other at least the size of the axis of stride 1.
    On CUDA it may have the parameter `accumulate`, and then adds the product to what its output holds.
    """

    op: str
    params: Mapping[str, Any]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    locations: tuple[Location, ...] = ()
    ordered: bool = False  # It has effects or may fail, and keeps its order among such calls.
    overwrites = False

    @property
    def reads(self) -> list[Buffer]:
        views = (*self.inputs, *self.outputs) if self.params.get("accumulate") is True else self.inputs
        return [view.start.buffer for view in views]

    @property
    def writes(self) -> list[Buffer]:
        return [view.start.buffer for view in self.outputs]


class Binding(NamedTuple):
    """Where an input or output of a nested program is. In a loop it moves on by `stride` bytes after each step."""

    start: Pointer
    written: bool
    stride: int = 0


@dataclass(eq=False)
class Nested:
    """Runs programs of its own, whose inputs and then outputs are at `bindings`.

    Such a program updates a value in place by having one buffer as both an input and an output.
    """

    bodies: tuple[Program, ...]
    bindings: tuple[Binding, ...]
    locations: tuple[Location, ...]
    ordered: bool
    overwrites = True

    @property
    def reads(self) -> list[Buffer]:
        return [binding.start.buffer for binding in self.bindings[: len(self.bodies[0].inputs)]]

    @property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(binding.start.buffer for binding in self.bindings if binding.written))


@dataclass(eq=False)
class Branch(Nested):
    """Runs the body that its first input, an int64, selects."""


@dataclass(eq=False)
class Loop(Nested):
    """Runs its body `length` times, or with None for ever; if `conditional`, only while its first input is true.

    The input and the output of each number in `swaps` change places after a step. At the end, the last value is
    where the input began.
    """

    length: int | None
    conditional: bool
    swaps: tuple[int, ...]
    notes: tuple[LoopNote, ...] = ()


Instruction: TypeAlias = Launch | LibraryCall | Branch | Loop


class Donation(NamedTuple):
    """An input that holds a result. If that `is_write`, it must reach the caller's array, and not just a copy of it."""

    input: int
    is_write: bool
    is_partial: bool  # Only some of the elements are stored to.
    is_backed_up: bool = False  # whether a call may fail after it has begun to store


@dataclass(eq=False)
class Program:
    """Instructions in an order that is valid to run. The outputs are distinct buffers.

    An output that is also an input is updated in place. In the outermost program, `donations` then takes its place.

    `refusals` says why values that might have been fused were stored.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    instructions: tuple[Instruction, ...]
    refusals: list[str] = field(default_factory=list)
    # For each result of the graph that is computed in place, and so is not among the outputs, the input that holds it.
    donations: Mapping[int, Donation] = field(default_factory=dict)

    @cached_property
    def donated(self) -> frozenset[Buffer]:
        """The inputs that it updates in place."""
        return frozenset(self.inputs[donation.input] for donation in self.donations.values())

    @property
    def results(self) -> list[Buffer]:
        """Where each result of the graph is: in an output, or in an input that was donated."""
        fresh, numbers = iter(self.outputs), range(len(self.outputs) + len(self.donations))
        return [self.inputs[self.donations[n].input] if n in self.donations else next(fresh) for n in numbers]

    @property
    def programs(self) -> list[Program]:
        """This program, and those nested in it at any depth."""
        nested = (body for step in self.instructions if isinstance(step, Nested) for body in step.bodies)
        return [self, *(program for body in nested for program in body.programs)]

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct kernels, in order of first use, and then those of nested programs."""
        steps = (step for program in self.programs for step in program.instructions)
        return list(dict.fromkeys(step.kernel for step in steps if isinstance(step, Launch)))

    @property
    def notes(self) -> list[LoopNote]:
        steps = (step for program in self.programs for step in program.instructions)
        return [note for step in steps if isinstance(step, Launch | Loop) for note in step.notes]

    @property
    def buffers(self) -> list[Buffer]:
        used = (buffer for step in self.instructions for buffer in (*step.reads, *step.writes))
        return list(dict.fromkeys((*self.inputs, *self.outputs, *used)))
