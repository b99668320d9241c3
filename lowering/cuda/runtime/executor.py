"""A compiled program for a GPU: takes a call's arguments from wherever they are, and hands them to `loaded.py`."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from cinn.lowering.cuda.codegen.sweep import VECTOR_BYTES
from cinn.lowering.cuda.compile import binaries, nvrtc
from cinn.lowering.cuda.runtime import device, mirrors
from cinn.lowering.cuda.runtime.commands import Command
from cinn.lowering.cuda.runtime.device import Device
from cinn.lowering.cuda.runtime.loaded import Code, Given, LoadedProgram
from cinn.lowering.cuda.schedule import arguments, numbers, steps
from cinn.lowering.ir.program import Buffer, Program
from cinn.lowering.memory.donation import store_back
from cinn.prim.base import dlpack, dtypes
from cinn.prim.base.errors import DTypeError, TargetError

_DTYPES_OF_NUMBERS: dict[type, Any] = {float: dtypes.float64, int: dtypes.int64, bool: dtypes.bool_}


class DeviceProgram:
    """CuPy arrays give CuPy results, without waiting. NumPy arrays alone give NumPy results."""

    handles_donors = False

    def __init__(self, program: Program, arch: str | None) -> None:
        self.program, self.steps = program, steps.plan(program)
        routines, functions = steps.routines(self.steps, "cuda"), steps.functions(self.steps)
        edited, arch = binaries.exchange_source(functions), arch or _usual_arch()
        cubins, self.kernels_compiled = binaries.cubins(functions, arch, edited)
        self._code = Code(program, self.steps, routines, functions, edited, arch, cubins)
        self._loaded: dict[Device, LoadedProgram] = {}
        slots = numbers.slots(program)
        # For each input: its shape and dtype, and the number of its slot if it may go by value.
        self._inputs = [
            (b.shape, b.dtype, slots[b] // numbers.SLOT_BYTES if b in slots else None) for b in program.inputs
        ]
        self._mirrors: list[mirrors.Mirror] = []  # those of the latest call

    @cached_property
    def binary(self) -> bytes:
        return binaries.joint_cubin(self._code.functions, self._code.arch, self._code.edited)

    def try_call(self, *arrays: Any) -> tuple[Any, ...] | None:
        gpu = device.current()
        call = self._as_given(gpu, arrays) if len(arrays) == len(self._inputs) else None
        return self._run(gpu, call) if call and len(call.numbers) < len(arrays) else None

    def _as_given(self, gpu: Device, arrays: Sequence[Any]) -> Given | None:
        """None unless each argument is a scalar from the host, or an array that kernels can read where it is."""
        array_type, gpu_number = device.cupy().ndarray, gpu.number
        bases, given = [], []
        for x, (shape, dtype, slot) in zip(arrays, self._inputs):
            if type(x) is array_type:
                data = x.data
                address = data.ptr
                # CuPy's `flags` would cost more than all the rest.
                if address % VECTOR_BYTES or not x._c_contiguous or data.device_id != gpu_number:
                    return None
            elif slot is not None and type(x) is np.ndarray:
                address = slot * numbers.SLOT_BYTES
                given.append((slot, x))
            elif slot is not None and type(x) in _DTYPES_OF_NUMBERS and _DTYPES_OF_NUMBERS[type(x)] == dtype:
                bases.append(slot * numbers.SLOT_BYTES)
                given.append((slot, x))
                continue
            else:
                return None
            if x.shape != shape or (x.dtype is not dtype and x.dtype != dtype):
                return None
            bases.append(address)
        return Given(arrays, bases, given)

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        cupy = device.cupy()
        given = [as_array(cupy, array) for array in arrays]
        arguments.check(self.program.inputs, given)
        devices = {array.data.device_id for array in given if isinstance(array, cupy.ndarray)}
        if len(devices) > 1:
            problem = f"The arguments lie on different devices: {', '.join(map(str, sorted(devices)))}."
            raise TargetError(problem, advice="Copy them to one device.")
        with cupy.cuda.Device(*devices):
            gpu = device.current()
            hosted = {d: given[d.input] for d in self.program.donations.values() if type(given[d.input]) is np.ndarray}
            for donation in hosted:
                if donation.is_partial:  # What is uploaded must stay as it is, to compare with.
                    given[donation.input] = given[donation.input].copy()
            ready = self._ready(gpu, given)
            results = self.run(gpu, ready)
            for donation, array in hosted.items():
                store_back(array, donation, given[donation.input], ready[donation.input].get())
            return results if devices else tuple(x.get() if x.ndim else x.get()[()] for x in results)

    def _ready(self, gpu: Device, given: Sequence[Any]) -> list[Any]:
        """The arguments as `run` takes them."""
        cupy = device.cupy()
        user = gpu.number, cupy.cuda.get_current_stream().ptr, threading.get_ident()
        ready, used = [], []
        for x, buffer, (_, _, slot) in zip(given, self.program.inputs, self._inputs):
            if not isinstance(x, np.ndarray) or buffer in self.program.donated:
                ready.append(on_device(cupy, x, buffer))
            elif slot is not None:
                ready.append(np.asarray(x, buffer.dtype))
            else:
                used.append(mirrors.mirror(x, user))
                ready.append(used[-1].on_device(x, partial(on_device, cupy, buffer=buffer)))
        self._mirrors = used
        return ready

    def run(self, gpu: Device, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """On arguments that need no copy."""
        call = self._as_given(gpu, arrays)
        assert call is not None
        return self._run(gpu, call)

    def _run(self, gpu: Device, call: Given) -> tuple[Any, ...]:
        gpu.enter()
        stream = device.cupy().cuda.get_current_stream().ptr
        capturing = device.is_capturing(stream)
        if (loaded := self._loaded.get(gpu)) is None:
            if not capturing:
                gpu.release_retired()
            loaded = self._loaded.setdefault(gpu, LoadedProgram(self._code, gpu))
        elif loaded.running_on == threading.get_ident():  # A callback has called its own program, whose table is busy.
            loaded = LoadedProgram(self._code, gpu)
        return loaded.run_in_capture(call, stream) if capturing else loaded.run(call, stream)

    def serial_commands(self, gpu: Device) -> list[Command]:
        """The command of each step, after a first call. Later calls queue whatever this list then holds, in order."""
        return self._loaded[gpu].serialised()


def _usual_arch() -> str:
    try:
        return device.current().arch
    except TargetError:
        return nvrtc.DEFAULT_ARCH


def as_array(cupy: Any, x: Any) -> Any:
    if isinstance(x, cupy.ndarray):
        return x
    return dlpack.borrow(x) if dlpack.is_on_gpu(x) else np.asarray(x)


def on_device(cupy: Any, array: Any, buffer: Buffer) -> Any:
    """The array itself if kernels can read it, and else a dense, aligned copy."""
    if not isinstance(array, cupy.ndarray):
        return device.upload(np.asarray(array, buffer.dtype))
    if array.dtype != buffer.dtype:
        raise DTypeError(f"An array on the device must be in native byte order, not {array.dtype.str}.")
    if type(array) is not cupy.ndarray:
        array = array.view(type=cupy.ndarray)
    if not array.flags.c_contiguous:
        return cupy.ascontiguousarray(array)
    return dense_copy(cupy, array) if array.data.ptr % VECTOR_BYTES else array


def dense_copy(cupy: Any, array: Any) -> Any:
    """A copy of an array that is dense already."""
    copy = cupy.ndarray(array.shape, array.dtype)
    copy.data.copy_from_device_async(array.data, array.nbytes)
    return copy
