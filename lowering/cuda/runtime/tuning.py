"""A small search, on the device, over the launch choices that leave a kernel's bits alone."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from cinn.lowering.cache import disk_cache
from cinn.lowering.cuda.codegen import codegen
from cinn.lowering.cuda.codegen.geometry import Choice
from cinn.lowering.cuda.compile import binaries
from cinn.lowering.cuda.runtime import device
from cinn.lowering.cuda.runtime.commands import KernelCommand
from cinn.lowering.cuda.runtime.device import Device, checked
from cinn.lowering.cuda.schedule.steps import Grid
from cinn.lowering.ir.nodes import Scatter

MIN_BYTES = 2**24  # A smaller kernel takes about as long as its launch, whatever the choice.
_CHOICES = {
    "elementwise": (Choice(), Choice(128, 4), Choice(256, 1), Choice(256, 2), Choice(512, 2), Choice(1024, 1)),
    "row reduction": (Choice(), Choice(64), Choice(256), Choice(512)),
}
_TRIALS = 5
_WORTHWHILE = 0.98  # A smaller gain is noise.

_winners: binaries.Recent[bytes] = binaries.Recent()


def choices(grid: Grid) -> tuple[Choice, ...]:
    """None, unless the grid is one large kernel that gives the same result when it runs again."""
    if not grid.launches:
        return ()
    kernel = grid.launches[0].kernel
    if kernel.code:  # A search for each size would cost more than it gains.
        return ()
    if grid.form.partial:  # Its rows were cut to fit the usual blocks.
        return ()
    repeatable = not grid.overwrites and set(grid.reads).isdisjoint(grid.writes)
    if len(grid.launches) > 1 or not repeatable or any(isinstance(store, Scatter) for store in kernel.stores):
        return ()
    if sum(buffer.nbytes for buffer in {*grid.reads, *grid.writes}) < MIN_BYTES:
        return ()
    return _CHOICES.get(codegen.geometry(kernel).schedule, ())


def tuned(gpu: Device, grid: Grid, command: KernelCommand, stream: Any) -> KernelCommand:
    """The fastest variant of `command`. Its inputs must be queued on `stream`, for which a search waits."""
    kernel = grid.launches[0].kernel
    variants = list(dict.fromkeys(codegen.function(kernel, grid.form, choice) for choice in choices(grid)))

    def build(number: int) -> KernelCommand:
        variant = variants[number]
        cubin = binaries.cubins([variant], gpu.arch).code[variant.name]
        return KernelCommand(gpu, variant, cubin, command.addresses, command.numbers)

    def search() -> bytes:
        times = [_milliseconds(gpu, build(number), stream) for number in range(len(variants))]
        times[0] *= _WORTHWHILE
        disk_cache.store(key, winner := bytes([times.index(min(times))]))
        return winner

    key = repr(("launch choice", gpu.name, [variant.key for variant in variants]))
    return build(_winners.get_or_make(key, lambda: disk_cache.load(key) or search())[0])


def _milliseconds(gpu: Device, command: KernelCommand, stream: Any) -> float:
    cuda, marks = device.driver(), [gpu.event(timed=True) for _ in range(_TRIALS + 1)]
    for mark in marks:  # The first launch only warms up.
        command.enqueue(stream)
        checked(cuda.cuEventRecord(mark.handle, stream))
    checked(cuda.cuEventSynchronize(marks[-1].handle))
    return min(checked(cuda.cuEventElapsedTime(start.handle, end.handle)) for start, end in pairwise(marks))
