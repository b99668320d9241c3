"""Turns a program's instructions into the launches and library calls that a device runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from cinn.lowering import memory, registry
from cinn.lowering.cuda import codegen
from cinn.lowering.cuda.codegen import Function
from cinn.lowering.cuda.geometry import RESIDENT_THREADS
from cinn.lowering.cuda.user_source import UserSource
from cinn.lowering.kernel import Kernel, Prebuilt
from cinn.lowering.program import Buffer, Launch, LibraryCall, Nested, Pointer, Program

MAX_POINTERS = 500  # Older toolchains allow 4 KB of arguments.
_MAX_KERNELS = 16
# Kernels side by side all get the registers of the hungriest, so a large one joins only if it needs few.
_LIGHT_SCALARS = 128


@dataclass(eq=False)
class Grid:
    """One launch of `function`, which does the work of all `launches`."""

    function: Function
    launches: Sequence[Launch]

    @property
    def arguments(self) -> list[Pointer]:
        return [pointer for launch in self.launches for pointer in launch.arguments]

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for launch in self.launches for buffer in launch.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for launch in self.launches for buffer in launch.writes]

    @property
    def overwrites(self) -> bool:
        return any(launch.overwrites for launch in self.launches)


@dataclass(eq=False)
class UserGrid(Grid):
    """The launch of a user's own kernel, which has no `launches`."""

    call: LibraryCall

    @property
    def arguments(self) -> list[Pointer]:
        return [view.start for view in (*self.call.inputs, *self.call.outputs)]

    @property
    def reads(self) -> list[Buffer]:
        return self.call.reads

    @property
    def writes(self) -> list[Buffer]:
        return self.call.writes


Step: TypeAlias = Grid | LibraryCall | memory.Placed


def plan(program: Program) -> list[Step]:
    """The steps, in an order that is valid to run. Independent small launches share a grid."""
    alone, together = cache(codegen.function), cache(codegen.side_by_side)
    steps: list[Step] = []
    for wave in memory.waves(program.instructions):
        instructions = program.instructions[wave.start : wave.stop]
        steps += [step for call in instructions if isinstance(call, LibraryCall) for step in _called(call)]
        steps += [memory.Placed(nested, plan) for nested in instructions if isinstance(nested, Nested)]
        for group in _groups([launch for launch in instructions if isinstance(launch, Launch)]):
            launches = [launch for run in group.values() for launch in run]
            in_place = any(not set(launch.reads).isdisjoint(launch.writes) for launch in launches)
            if len(launches) == 1:
                function = alone(launches[0].kernel, in_place)
            else:
                function = together(tuple((kernel, len(run)) for kernel, run in group.items()), in_place)
            steps.append(Grid(function, launches))
    return steps


def _called(call: LibraryCall) -> list[Step]:
    views = (*call.inputs, *call.outputs)
    source = views and registry.get(call.op, "cuda", views[0].dtype)
    if not isinstance(source, UserSource):
        return [call]
    function = source.function(call)
    return [UserGrid(function, (), call)] if function.blocks else []


def _at_any_depth(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies if isinstance(step, memory.Placed) else ():
            yield from _at_any_depth(body.steps)


def functions(steps: Sequence[Step]) -> list[Function]:
    """The distinct functions, in order of first use."""
    grids = (step for step in _at_any_depth(steps) if isinstance(step, Grid))
    return list({grid.function.name: grid.function for grid in grids}.values())


def routines(steps: Sequence[Step], target: str) -> dict[LibraryCall, registry.Routine]:
    calls = [step for step in _at_any_depth(steps) if isinstance(step, LibraryCall)]
    return {call: registry.find(call.op, target, (*call.inputs, *call.outputs)[0].dtype) for call in calls}


def _groups(launches: Sequence[Launch]) -> Iterator[dict[Kernel, list[Launch]]]:
    kinds: dict[Kernel | int, dict[Kernel, list[Launch]]] = defaultdict(lambda: defaultdict(list))
    for launch in launches:
        if isinstance(launch.kernel, Prebuilt):  # The code of a shared launch has each member's number of blocks in it.
            yield {launch.kernel: [launch]}
            continue
        kernel, shape = launch.kernel, codegen.geometry(launch.kernel)
        light = shape.schedule == "elementwise" and len(kernel.scalars) <= _LIGHT_SCALARS
        mixes = not shape.tile_bytes and (light or shape.blocks * shape.threads <= RESIDENT_THREADS)
        kinds[shape.threads if mixes else kernel][kernel].append(launch)
    for kind in kinds.values():
        group: dict[Kernel, list[Launch]] = {}
        pointers = 0
        for kernel, run in kind.items():
            for launch in run:
                crowded = kernel not in group and len(group) == _MAX_KERNELS
                if group and (crowded or pointers + len(launch.arguments) > MAX_POINTERS):
                    yield group
                    group, pointers = {}, 0
                group.setdefault(kernel, []).append(launch)
                pointers += len(launch.arguments)
        yield group
