"""Steps through a loop or a branch on the host. Only a predicate or an index is ever waited for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeVar

from cinn.lowering.cuda.schedule.addresses import Place
from cinn.lowering.ir.program import Loop, Nested
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType

Address = TypeVar("Address", int, Place)


def run_nested(
    nested: Nested,
    starts: Sequence[Address],
    run: Callable[[int, Sequence[Address]], None],
    read: Callable[[Address, DType], int] | None,
    copy: Callable[[Address, Address, int], object],
) -> None:
    """`starts` has the address of each binding.

    `run(number, addresses)` runs a body, `read(address, dtype)` gives a scalar, and `copy` is `memcpy`. A loop of a
    fixed length reads nothing.
    """
    if not isinstance(nested, Loop):
        assert read is not None
        run(read(starts[0], dtypes.int64), starts)
        return
    addresses, body = list(starts), nested.bodies[0]
    moves = [(number, binding.stride) for number, binding in enumerate(nested.bindings) if binding.stride]
    swaps = [(number, len(body.inputs) + number) for number in nested.swaps]
    for _ in count() if nested.length is None else range(nested.length):
        if nested.conditional and read and not read(addresses[0], dtypes.bool_):
            break
        run(0, addresses)
        for number, stride in moves:
            addresses[number] += stride
        for old, new in swaps:
            addresses[old], addresses[new] = addresses[new], addresses[old]
    for old, _ in swaps:
        if addresses[old] != starts[old]:
            copy(starts[old], addresses[old], body.inputs[old].nbytes)
