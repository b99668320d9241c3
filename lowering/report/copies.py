"""The whole arrays that a call copies: before its program runs, and in that program's kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cinn.lowering.ir.nodes import Load, Store, points
from cinn.lowering.ir.program import Buffer, Launch, Loop, Nested, Program
from cinn.prim.base.errors import Location
from cinn.prim.core.ir import ArrayType
from cinn.prim.symbolic.algebra import symbols
from cinn.prim.transforms.cotangents import rough_bytes


class Copy(NamedTuple):
    nbytes: int
    sentence: str
    location: Location | None = None


def copies(program: Program, names: Mapping[Buffer, str], arrays: Sequence[Any], target: str) -> list[Copy]:
    """`arrays` are the inputs of one call, and `names` says what they are."""
    found = []
    for buffer, array in zip(program.inputs, arrays):
        if buffer.shape and buffer.nbytes and (reason := _why_copied(array, target)):
            back = ", and what changes is copied back" * (buffer in program.donated)
            name = names[buffer]
            found.append(Copy(buffer.nbytes, f"{name[0].upper()}{name[1:]} is copied because {reason}{back}"))
    for buffer in (program.inputs[x.input] for x in program.donations.values() if x.is_backed_up):
        name = names[buffer]
        found.append(Copy(buffer.nbytes, f"{name[0].upper()}{name[1:]} is backed up, since a loop on it may fail"))
    return [*found, *_in_kernels(program, names, None)]


def _why_copied(array: Any, target: str) -> str | None:
    is_on_host = isinstance(array, np.ndarray)
    if is_on_host and target == "cuda":
        return "it is not on the device"
    if not array.flags.c_contiguous:
        return "it is not contiguous in C order"
    if not array.dtype.isnative:
        return "its bytes are in another order"
    return None if (array.flags.aligned if is_on_host else array.data.ptr % 16 == 0) else "it is not aligned"


def _in_kernels(program: Program, names: Mapping[Buffer, str], loop: Loop | None) -> Iterator[Copy]:
    for step in program.instructions:
        for body in step.bodies if isinstance(step, Nested) else ():
            yield from _in_kernels(body, {}, step if isinstance(step, Loop) else loop)
        for type_, location in step.copies if isinstance(step, Launch) else ():
            yield Copy(rough_bytes(type_), f"An array of {type_} is copied in each step of a loop", location)
        for source, target in _copied(step) if isinstance(step, Launch) else ():
            what = names.get(source) or f"an array of {ArrayType(source.shape, source.dtype)}"
            whither = (
                f" to {names[target]}" if target in names else " to a result" * (target.role == "output" and not loop)
            )
            sentence = f"{what[0].upper()}{what[1:]} is copied{whither}{' in each step of a loop' * bool(loop)}"
            yield Copy(source.nbytes, sentence, next(iter((*step.locations, *(loop.locations if loop else ()))), None))


def _copied(launch: Launch) -> Iterator[tuple[Buffer, Buffer]]:
    """Each array that the kernel fills with the elements of another, and that other one before it."""
    for store in launch.kernel.stores:
        load = store.value
        if type(store) is Store and isinstance(load, Load) and not load.operands and load.index == store.index:
            source, target = (launch.arguments[access.param.number].buffer for access in (load, store))
            if source.shape and source.nbytes == target.nbytes == points(symbols(load.index)) * load.dtype.itemsize:
                yield source, target
