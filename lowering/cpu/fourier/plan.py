"""Plans a Fourier transform as one pass over the array for each axis. A line's result depends on that line alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from cinn.lowering.cpu.fourier import operations
from cinn.lowering.cpu.fourier.operations import ADJACENT, APART, FIRST_SLOT, SINGLE, SLOT_BYTES, VECTOR_BYTES, WORDS
from cinn.lowering.cpu.llvm.routines import Routine, addresses
from cinn.lowering.cpu.schedule.work import NativeStep
from cinn.lowering.ir.program import Buffer, LibraryCall, Pointer, View
from cinn.prim.base import dtypes
from cinn.prim.symbolic.algebra import dense_strides

_WRITTEN_OUT = (8, 4, 2, 3, 5, 7)
_LARGEST_PRIME = 127  # The work on a point grows with the prime.
_LONGEST = 1 << 14  # complex points, whose slots take 1 MB
_LONGEST_ALONE = 1 << 11  # One or two lines leave most lanes idle, so the library does longer ones sooner.
Operation = tuple[Routine, Sequence[int | np.ndarray]]  # An array stands for its place in the plan.


def steps(call: LibraryCall) -> list[NativeStep] | None:
    """The native steps of an `fft`, unless a length is too great or has a large prime factor."""
    (x,), (y,), kind, (*others, last) = call.inputs, call.outputs, call.params["kind"], call.params["axes"]
    length = call.params["length"]
    is_paired = "r" in kind and length % 2 == 0
    lengths = {last: length // 2 if is_paired else length} | {axis: x.shape[axis] for axis in others}
    if ("r" in kind and length <= 2) or not all(_is_suited(n, x, axis) for axis, n in lengths.items()):
        return None
    is_inverse, between = kind.startswith("i"), y
    if kind == "irfftn":  # The input is not ours to change, and the result has too little room for it.
        spare = Buffer("internal", (*x.shape, 2), y.dtype)
        between = View(Pointer(spare), x.dtype, x.shape, dense_strides(x.shape))
    order = [*others, last] if kind == "irfftn" else [last, *others]
    arrays = [x, *[between] * len(others), y]
    made = [_step(a, b, axis, lengths[axis], is_inverse) for axis, a, b in zip(order, arrays, arrays[1:])]
    for step in made:
        step.origin = call
    return made


def _is_suited(length: int, x: View, axis: int) -> bool:
    longest = _LONGEST if math.prod(x.shape) > 2 * x.shape[axis] else _LONGEST_ALONE
    return length <= longest and math.prod(_radices(length)) == length


def _radices(length: int) -> list[int]:
    found = []
    for radix in (*_WRITTEN_OUT, *range(11, _LARGEST_PRIME + 1, 2)):
        while length % radix == 0 and not (radix == 8 and length % 32 == 16):  # Two of 4 are better than 8 and 2.
            found.append(radix)
            length //= radix
    return sorted(found, reverse=True)


def _step(x: View, y: View, axis: int, length: int, is_inverse: bool) -> NativeStep:
    real = dtypes.real_part(x.dtype)
    item, is_real = real.itemsize, x.dtype != y.dtype
    (load, *reading), (store, *writing) = _access(x, axis), _access(y, axis)
    slots, stages = _stages(length, real, is_inverse)
    if store == SINGLE:
        stages = [((operations.conjugates, (item,)), (length, slots)), *stages]
    elif is_real and load != SINGLE:
        turns = _turns(np.arange(length // 2 + 1), 2 * length, real) * -1j
        table = (slots, turns.conj()) if is_inverse else (np.arange(length + 1) * SLOT_BYTES, turns / 2)
        mirror = (operations.mirror, (item, is_inverse)), (length, *table)
        stages = [mirror, *stages] if is_inverse else [*stages, mirror]
    listed: list[Operation] = [
        ((operations.load, (item, load)), (*reading, slots)),
        *stages,
        ((operations.store, (item, store)), writing),
    ]
    batch = _batch(x, y, axis)
    lines = math.prod(size for size, _, _ in batch)
    function, *routines = addresses((operations.driver, (item,)), *(routine for routine, _ in listed))
    words = [lines, len(batch), len(listed), *(word for each in batch for word in each)]
    plan = _packed(words, [(address, *parameters) for address, (_, parameters) in zip(routines, listed)])
    units = -(-lines // (VECTOR_BYTES // item))
    return NativeStep(
        function=function,
        code=None,
        arguments=(Pointer(Buffer("constant", plan.shape, dtypes.int64, plan)), x.start, y.start),
        written=(False, False, True),
        units=units,
        unit_cost=100 + length * (10 + sum(_radices(length))),
        scratch_bytes=FIRST_SLOT + (length + _LARGEST_PRIME + 1) * SLOT_BYTES,
        footprint=lambda *_: None,
        share=Fraction(1, units),
        overwrites=x is y,
    )


def _access(x: View, axis: int) -> tuple[int, int, int, int]:
    """The form of a line's points, their number, and the bytes between them and between their parts."""
    count, stride = x.shape[axis], x.strides[axis] * x.dtype.itemsize
    if x.dtype in dtypes.COMPLEX or count % 2:
        return ADJACENT if x.dtype in dtypes.COMPLEX else SINGLE, count, stride, 0
    return ADJACENT if x.strides[axis] == 1 else APART, count // 2, 2 * stride, stride


def _batch(x: View, y: View, axis: int) -> list[tuple[int, int, int]]:
    """The other axes with their strides in bytes, in an order that makes the lines of a unit neighbours."""
    each = enumerate(zip(x.shape, x.strides, y.strides))
    axes = [(size, a * x.dtype.itemsize, b * y.dtype.itemsize) for n, (size, a, b) in each if n != axis and size > 1]
    return sorted(axes, key=lambda other: min(abs(other[1]), other[2])) or [(1, 0, 0)]


@functools.lru_cache(16)
def _stages(length: int, real: np.dtype, is_inverse: bool) -> tuple[np.ndarray, list[Operation]]:
    """The slot that each point starts in, which has the digits of its number reversed, and the stages."""
    radices, span, stages = _radices(length), 1, list[Operation]()
    for radix in radices:
        turns = _turns(np.outer(np.arange(span), np.arange(1, radix)), span * radix, real)
        routine: Routine = operations.stage, (real.itemsize, radix, span == 1)
        if radix not in _WRITTEN_OUT:
            routine = operations.prime_stage, (real.itemsize,)
            turns = np.concatenate([[radix], _turns(np.arange(radix), radix, real), turns.ravel()], dtype=turns.dtype)
        stages.append((routine, (span * SLOT_BYTES, length * SLOT_BYTES, is_inverse * VECTOR_BYTES, turns)))
        span *= radix
    return np.append(np.arange(length).reshape(radices[::-1]).T, length) * SLOT_BYTES, stages


def _turns(numbers: np.ndarray, whole: int, real: np.dtype) -> np.ndarray:
    """`exp(-2j * pi * numbers / whole)`, from angles within an eighth of a turn, which lose nothing to rounding."""
    quarters = (8 * numbers + whole) // (2 * whole)
    rest = np.exp(-0.5j * np.pi * ((4 * numbers - quarters * whole) / whole))
    return (rest * np.array([1, -1j, -1, 1j])[quarters % 4]).astype(np.result_type(real, np.complex64))


def _packed(words: list[int], records: Sequence[Sequence[int | np.ndarray]]) -> np.ndarray:
    """The words, then the records, and then the tables that those name."""
    tables, end = [], 8 * (len(words) + WORDS * len(records))
    for record in records:
        for word in (*record, *[0] * (WORDS - len(record))):
            words.append(end if isinstance(word, np.ndarray) else word)
            if isinstance(word, np.ndarray):
                tables.append(word.ravel().view(np.int64))
                end += word.nbytes
    return np.concatenate([np.array(words, np.int64), *tables])
