"""Turns LAPACK's pivots into an order of rows on the device. Importing this registers the kernel."""

from __future__ import annotations

from math import prod
from pathlib import Path

from cinn.lowering.cuda.codegen.geometry import THREADS, ceil_div
from cinn.lowering.cuda.codegen.user_source import UserSource
from cinn.lowering.ir.program import LibraryCall
from cinn.lowering.library import registry
from cinn.prim.base import dtypes
from cinn.prim.routines.factorizations import ROW_ORDER


def _launch(call: LibraryCall) -> tuple[int, ...]:
    (pivots,), (order,) = call.inputs, call.outputs
    return ceil_div(prod(order.shape), THREADS), THREADS, prod(order.shape), order.shape[-1], pivots.shape[-1]


_SOURCE = Path(__file__).with_suffix(".cuh").read_text(encoding="utf-8")
registry.register(ROW_ORDER.name, ["cuda"], [dtypes.int32])(UserSource(ROW_ORDER.name, _SOURCE, _launch))
