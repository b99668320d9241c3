"""Transfers between ranks on the host, through MPI."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cinn.lowering.library import registry
from cinn.lowering.library.routines import HOSTS
from cinn.prim.base import dtypes
from cinn.prim.distributed.transfers import TRANSFER, Route, through_mpi


@registry.register(TRANSFER.name, HOSTS, dtypes.ALL)
def _on_host(inputs: Sequence[Any], outputs: Sequence[Any], route: Route) -> None:
    through_mpi(inputs[0], outputs[0], route)
