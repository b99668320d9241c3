"""Moving arrays between the host and the GPU, and waiting for the GPU."""

from __future__ import annotations

import os
import sys
from typing import Any

from cinn.prim.base.errors import TargetError
from cinn.tracer.core import pytrees
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.operands import host_array, is_array, is_cupy_array, plain_array


def block_until_ready(x: Any) -> Any:
    """Waits for the current stream of each GPU that holds an array of the tree `x`, and gives the tree back."""
    for device in {leaf.device.id: leaf.device for leaf in pytrees.flatten(x)[0] if is_cupy_array(leaf)}.values():
        with device:
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
    return x


def device_put(x: Any, device: str | None = None) -> Any:
    """The tree `x` with its arrays where the target `device` wants them: CuPy's for "cuda", and otherwise NumPy's.

    By default CINN_TARGET decides, and without it each array stays where it is.
    """
    target = device or os.environ.get("CINN_TARGET")
    if target not in (None, "", "cpu", "cuda", "cuda-sim"):
        raise TargetError(f"There is no target {target!r}.", advice="Choose one of 'cpu', 'cuda', 'cuda-sim'.")
    if current_frame.get() is not None:
        return x

    def put(leaf: Any) -> Any:
        leaf = plain_array(leaf) if is_array(leaf) else leaf
        if target == "cuda":
            return _to_gpu(leaf)
        return leaf if not target and is_cupy_array(leaf) else host_array(leaf)

    return pytrees.tree_map(put, x)


def _to_gpu(leaf: Any) -> Any:
    from cinn.lowering.cuda.runtime import device

    device.current()  # It says what is missing, if anything is.
    return device.cupy().asarray(leaf)


def device_get(x: Any) -> Any:
    """The tree `x` with NumPy's arrays in place of any others."""
    return pytrees.tree_map(lambda leaf: host_array(leaf) if is_array(leaf) else leaf, x)
