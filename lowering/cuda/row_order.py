"""Turns LAPACK's pivots into an order of rows on the device. Importing this registers the kernel."""

from __future__ import annotations

from math import prod
from pathlib import Path

from cinn.lowering import registry
from cinn.lowering.cuda.geometry import THREADS, ceil_div
from cinn.lowering.cuda.user_source import UserSource
from cinn.lowering.program import LibraryCall
from cinn.prim import dtypes
from cinn.prim.factorizations import ROW_ORDER


def _launch(call: LibraryCall) -> tuple[int, ...]:
    (pivots,), (order,) = call.inputs, call.outputs
    return ceil_div(prod(order.shape), THREADS), THREADS, prod(order.shape), order.shape[-1], pivots.shape[-1]


_SOURCE = Path(__file__).with_suffix(".cuh").read_text(encoding="utf-8")
registry.register(ROW_ORDER.name, ["cuda"], [dtypes.int32])(UserSource(ROW_ORDER.name, _SOURCE, _launch))
