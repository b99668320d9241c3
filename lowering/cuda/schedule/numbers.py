"""Scalar inputs from the host, which travel as arguments of a launch and are never copied to the device.

Each has a slot in one block of numbers. A kernel that reads one takes the whole block, and in place of the scalar's
address it is given the slot's offset (see `located` in prelude.cuh). A scalar on the device is passed by its address.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cinn.lowering.ir.program import Buffer, Launch, Pointer, Program
from cinn.lowering.memory import in_place, workspace

SLOT_BYTES = 16
_CAPACITIES = (4, 16, 64)  # Few sizes of the block make few versions of a kernel.
_MOST_WAVES = 2  # Each launch that takes the block must be updated in a graph when a number changes.


def slots(program: Program) -> dict[Buffer, int]:
    """The offset of each input that has a slot."""
    scalars = [buffer for buffer in program.inputs if not buffer.shape and buffer not in program.donated]
    return {buffer: SLOT_BYTES * number for number, buffer in enumerate(scalars[: _CAPACITIES[-1]])}


def block_bytes(count: int) -> int:
    return next(SLOT_BYTES * capacity for capacity in (0, *_CAPACITIES) if capacity >= count)


class Block:
    """The numbers of a call. `cells` has an array of rank 0 for each slot."""

    def __init__(self, slots: Mapping[Buffer, int]) -> None:
        self.bytes = np.zeros(block_bytes(len(slots)), np.uint8)
        self.address: int = self.bytes.ctypes.data
        self.cells = [np.ndarray((), buffer.dtype, self.bytes.data, offset) for buffer, offset in slots.items()]


def with_numbers_stored(program: Program) -> Program:
    """First writes to the workspace each scalar that anything but a few launches reads, such as a loop or a routine."""
    given, readers = slots(program), Counter[Buffer]()
    for wave in workspace.waves(program.instructions) if given else ():
        steps = program.instructions[wave.start : wave.stop]
        readers.update({buffer for step in steps for buffer in step.reads})
        readers.update({b: _MOST_WAVES for step in steps if not isinstance(step, Launch) for b in step.reads})
    places = {b: Pointer(Buffer("internal", (), b.dtype)) for b in given if readers[b] > _MOST_WAVES}
    if not places:
        return program
    stores = [step for buffer, place in places.items() for step in in_place.copy(Pointer(buffer), place.buffer)]
    return replace(program, instructions=(*stores, *(in_place.renamed(step, places) for step in program.instructions)))
