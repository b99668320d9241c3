"""Hands JAX's arrays to compiled code and back, with no copy."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import config
from jax._src.lib import _jax

from cinn.prim.base import dlpack
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.core.ir import ArrayType
from cinn.tracer.core.locations import user_location
from cinn.tracer.jaxpr.types import as_jax_sees, host_array, key_shape, type_of

put = _jax.batched_device_put  # Unlike DLPack, it keeps a weak type. Memory that is aligned to 64 bytes is not copied.


class Placement(NamedTuple):
    """Where a call's results go. Those of arrays that are committed to a device are so too."""

    device: Any
    is_committed: bool

    @property
    def on_gpu(self) -> bool:
        return bool(self.device.platform == "gpu")


def placement_of(leaves: Sequence[Any]) -> Placement:
    devices = {device for x in leaves if isinstance(x, jax.Array) and x.committed for device in x.devices()}
    if len(devices) > 1:
        problem = f"The arguments lie on {len(devices)} devices, and `cinn.jax.jit` runs on one."
        raise UnsupportedError(problem, user_location(), "Move them to one with jax.device_put.")
    default = config.default_device.value
    default = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    return Placement(devices.pop(), True) if devices else Placement(default, False)


def as_input(x: Any, type_: ArrayType, on_gpu: bool) -> Any:
    """A NumPy array, or if the program runs on the GPU and `x` is there, a CuPy array."""
    words = x._base_array if key_shape(x) is not None else x
    if on_gpu and isinstance(words, jax.Array) and dlpack.is_on_gpu(words):
        return dlpack.borrow(words)
    return host_array(x, type_)


def as_result(array: Any, aval: Any, placement: Placement) -> Any:
    """One of JAX's arrays, in the memory of `array`, which nothing else may hold."""
    if aval.dtype == jax.dtypes.float0:
        return as_jax_sees(array, aval)
    if key_shape(aval) is not None:
        return as_jax_sees(as_result(array, jax.core.ShapedArray(*type_of(aval)), placement), aval)
    sharding = jax.sharding.make_single_device_sharding(placement.device)
    source = np.asarray(array) if isinstance(array, np.ndarray | np.generic) else jax.dlpack.from_dlpack(array)
    return put(aval, sharding, [source], [placement.device], placement.is_committed, enable_x64=True)


def take_over(inputs: list[Any], donors: Sequence[tuple[int, Any]]) -> None:
    """Deletes the donated arrays. Each of their `inputs` becomes writable if nothing else can now reach its memory.

    JAX holds the NumPy array that we gave it for as long as any array, view or computation uses that memory.
    """
    for _, x in donors:
        if not x.is_deleted():
            x.delete()
        x._npy_value = ()  # JAX leaves it in place, and does not take None.
    _jax.collect_garbage()
    for number, _ in donors:
        is_own = type(inputs[number]) is np.ndarray and inputs[number].flags.owndata
        if is_own and sys.getrefcount(inputs[number]) == _HELD_BY_A_LIST:
            inputs[number].flags.writeable = True


def _held_by_a_list() -> int:
    arrays = [np.empty(0)]
    return sys.getrefcount(arrays[0])


_HELD_BY_A_LIST = _held_by_a_list()
