"""What NVRTC and the disassembler say of the CUDA kernels at a GPU's scale. It needs no GPU."""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import Any

import numpy as np
import optree

import cinn
from bench.machine import Machine
from bench.programs import workloads
from bench.report import Report
from bench.speed import NEAR_COPY_SPEED
from cinn.lowering.cuda.compile import nvrtc


def global_loads(image: bytes) -> list[str]:
    from cuda.pathfinder import find_nvidia_binary_utility

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        listing = subprocess.check_output([str(find_nvidia_binary_utility("nvdisasm")), "-c", file.name], text=True)
    return re.findall(r"\bLDG[\w.]*", listing)


def _nbytes(tree: Any) -> int:
    return sum(int(np.prod(x.shape)) * x.dtype.itemsize for x in optree.tree_leaves(tree))


def cuda_code(machine: Machine, report: Report) -> None:
    spills, ratios = 0, []
    for name in NEAR_COPY_SPEED:
        function, args = getattr(workloads, name)(cinn, 32)
        lowered = cinn.jit(function).lower(*args, target="cuda", arch="sm_90")
        cubin = nvrtc.compile_cubin(lowered.source, "sm_90", report=True)
        loads = global_loads(cubin.image)
        graph = cinn.make_graph(function)(*args)
        ratios.append(lowered.bytes_moved / _nbytes((graph.inputs, graph.outputs)))
        spills += cubin.spilled_bytes
        cells = {
            "Program": f"`{name}`",
            "Kernels": str(len(lowered.kernels)),
            "Spilled bytes": str(cubin.spilled_bytes),
        }
        cells["128-bit loads"] = f"{sum('.128' in load for load in loads)} of {len(loads)}"
        report.row("CUDA code for sm_90 at scale 32, not run", cells | {"Bytes moved": f"{ratios[-1]:.3f}×"})
    measured = f"{spills} bytes spilled, at most {max(ratios):.3f}×"
    met = not spills and max(ratios) <= 1.1
    report.bar("CUDA code, without a GPU", "no spills; bytes moved ≤ 1.1× inputs and outputs", measured, met)
