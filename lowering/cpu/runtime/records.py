"""The records of the table that `table.py` writes and the native runtime reads. Every field is 8 bytes wide.

The order of the fields is stated here alone. In the runtime's files, `%Name` is the type of a record, `$Name.field` is
the position of one of its fields, and `$Opcode.NAME` is an opcode.

The table holds no address that changes between calls: such an address is an offset from one of the call's slots.
"""

import enum
import re
from typing import NamedTuple, NewType

Address = NewType("Address", int)
NULL = Address(0)


class TableHead(NamedTuple):
    """The start of the table."""

    inputs: Address  # their Specs
    input_count: int
    outputs: Address
    output_count: int
    arena: Address  # its Spec, or null if it is on the stack
    stack_bytes: int
    scratch_offset: int  # where in the arena the threads' scratch starts
    scratch_bytes: int  # for each thread
    commands: Address
    handler: Address  # the capsule of the memory handler to allocate with, or null for NumPy's own
    releases_gil: int
    lends_memory: int  # whether Python is given views of the call's arrays
    has_donors: int


class Spec(NamedTuple):
    """An array that the program takes or makes. At rank 0, a scalar of one of the two types will also do."""

    dtype: Address
    rank: int
    shape: Address
    numpy_type: Address
    python_type: Address
    nbytes: int
    donor: int  # For an input that is updated in place, and for the result that it holds: 1 + the input's number.


class Opcode(enum.IntEnum):
    SKIP_IF_ZERO = -1  # Skips the next command if the word at the operand, a SlotOffset, is zero.
    STOP = 0
    REGION = 1  # Runs the ParallelRegion at the operand.
    CALLBACK = 2  # Calls Python with the operand.
    LOOP = 3  # These two run the Bodies at the operand.
    BRANCH = 4


class Operation(NamedTuple):
    opcode: int
    operand: int


class SlotOffset(NamedTuple):
    slot: int  # or -1 for the thread's scratch
    offset: int


class Invocation(NamedTuple):
    """One call of a kernel's function, on the units from `first` up to `last`."""

    function: Address
    places: Address
    length: int
    first: int
    last: int
    scratch_offset: int


class Batch(NamedTuple):
    """The Invocations that a thread takes at once."""

    start: Address
    end: Address
    task: int  # that they all belong to, or 0
    listens: int  # whether to look for Ctrl-C first


class ParallelRegion(NamedTuple):
    """Batches that may run at the same time."""

    batches: Address
    length: int
    threads: int
    cursors: Address  # each thread's share, as `end << 32 | next`


class Move(NamedTuple):
    slot: int
    stride: int  # the bytes that it advances by after each step


class Swap(NamedTuple):
    """The slots of a carry before and after a step."""

    before: int
    after: int
    nbytes: int


class Bodies(NamedTuple):
    """A branch, or with the fields that have defaults a loop."""

    places: Address  # one for each slot from the workspace's on
    length: int
    commands: Address  # the address of each body's
    most_steps: int = 0
    conditional: int = 0  # whether the loop also ends when its first input is false
    moves: Address = NULL
    moves_end: Address = NULL
    swaps: Address = NULL
    swaps_end: Address = NULL
    step_cycles: int = 0  # or 0 if Python need not be called


_RECORDS = (TableHead, Spec, Operation, SlotOffset, Invocation, Batch, ParallelRegion, Move, Swap, Bodies)


def declarations() -> str:
    """The LLVM type of each record."""
    lines = []
    for record in _RECORDS:
        fields = ("ptr" if kind is Address else "i64" for kind in record.__annotations__.values())
        lines.append(f"%{record.__name__} = type {{ {', '.join(fields)} }}")
    return "\n".join(lines)


def resolved(text: str) -> str:
    """LLVM IR with a number in place of each `$Name.field`."""
    numbers = {f"{record.__name__}.{name}": n for record in _RECORDS for n, name in enumerate(record._fields)}
    numbers |= {f"Opcode.{opcode.name}": opcode.value for opcode in Opcode}
    return re.sub(r"\$(\w+\.\w+)", lambda found: str(numbers[found[1]]), text)
