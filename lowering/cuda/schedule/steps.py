"""Turns a program's instructions into the launches and library calls that a device runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

from cinn.lowering.cuda.codegen import codegen
from cinn.lowering.cuda.codegen.codegen import CudaFunction, Form
from cinn.lowering.cuda.codegen.geometry import RESIDENT_THREADS, ceil_div
from cinn.lowering.cuda.codegen.user_source import UserSource
from cinn.lowering.cuda.schedule import numbers
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.program import Buffer, Launch, LibraryCall, Nested, Pointer, Program
from cinn.lowering.ir.statements import LoopKernel
from cinn.lowering.library import registry
from cinn.lowering.memory import workspace

MAX_POINTERS = 500  # Older toolchains allow 4 KB of arguments, which these share with the numbers.
_MAX_KERNELS = 16
# Kernels side by side all get the registers of the hungriest, so a large one joins only if it needs few.
_LIGHT_SCALARS = 128


@dataclass(eq=False)
class Grid:
    """One launch of `function`, which does the work of all `launches`. The first of those has the `form`."""

    function: CudaFunction
    launches: Sequence[Launch]
    form: Form

    @property
    def integers(self) -> list[int]:
        """The arguments after the pointers."""
        return [_blocks(self.launches[0]).start] if self.form.partial else []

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
    def ordered(self) -> bool:
        return any(launch.ordered for launch in self.launches)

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


Step: TypeAlias = Grid | LibraryCall | workspace.Placed


def plan(program: Program, nested: bool = False) -> list[Step]:
    """The steps, in an order that is valid to run. Independent small launches share a grid."""
    alone, together = cache(codegen.function), cache(codegen.side_by_side)
    slots = {} if nested else numbers.slots(program)
    number_bytes = numbers.block_bytes(len(slots))

    def grid(group: dict[Kernel, list[Launch]]) -> Grid:
        launches = [launch for run in group.values() for launch in run]
        in_place = any(not set(launch.reads).isdisjoint(launch.writes) for launch in launches)
        forms = []
        for run in group.values():
            given = frozenset(n for launch in run for n, at in enumerate(launch.arguments) if at.buffer in slots)
            forms.append(Form(in_place, given, number_bytes * bool(given), run[0].rows is not None))
        if len(launches) > 1:
            return Grid(together(tuple(zip(group, forms, map(len, group.values())))), launches, forms[0])
        function = alone(launches[0].kernel, forms[0])
        if forms[0].partial:
            function = replace(function, blocks=len(_blocks(launches[0])))
        return Grid(function, launches, forms[0])

    steps: list[Step] = []
    for wave in workspace.waves(program.instructions):
        instructions = list(program.instructions[wave.start : wave.stop])
        # A check that ends the program stays there, and so does not cut the work before it in two.
        last = [instructions.pop()] if isinstance(instructions[-1], LibraryCall) and instructions[-1].ordered else []
        steps += [step for call in instructions if isinstance(call, LibraryCall) for step in _called(call)]
        steps += [workspace.Placed(step, _plan_body) for step in instructions if isinstance(step, Nested)]
        launches = [launch for launch in instructions if isinstance(launch, Launch)]
        steps += map(grid, _groups(launches, MAX_POINTERS - number_bytes // 8))
        steps += [step for call in last if isinstance(call, LibraryCall) for step in _called(call)]
    return steps


def _plan_body(program: Program) -> list[Step]:
    return plan(program, nested=True)


def _blocks(launch: Launch) -> range:
    """Those that do the launch's rows."""
    assert launch.rows is not None
    shape = codegen.geometry(launch.kernel)
    first, last = launch.rows.start // shape.unit_rows, ceil_div(launch.rows.stop, shape.unit_rows)
    return range(first * shape.unit_blocks, last * shape.unit_blocks)


def _called(call: LibraryCall) -> list[Step]:
    views = (*call.inputs, *call.outputs)
    source = views and registry.get(call.op, "cuda", views[0].dtype)
    if not isinstance(source, UserSource):
        return [call]
    function = source.function(call)
    return [UserGrid(function, (), Form(), call)] if function.blocks else []


def _at_any_depth(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies if isinstance(step, workspace.Placed) else ():
            yield from _at_any_depth(body.steps)


def functions(steps: Sequence[Step]) -> list[CudaFunction]:
    """The distinct functions, in order of first use."""
    grids = (step for step in _at_any_depth(steps) if isinstance(step, Grid))
    return list({grid.function.name: grid.function for grid in grids}.values())


def routines(steps: Sequence[Step], target: str) -> dict[LibraryCall, registry.Routine]:
    calls = [step for step in _at_any_depth(steps) if isinstance(step, LibraryCall)]
    return {call: registry.find(call.op, target, (*call.inputs, *call.outputs)[0].dtype) for call in calls}


def _groups(launches: Sequence[Launch], most_pointers: int) -> Iterator[dict[Kernel, list[Launch]]]:
    kinds: dict[Kernel | int, dict[Kernel, list[Launch]]] = defaultdict(lambda: defaultdict(list))
    for launch in launches:
        # The code of a shared launch has each member's number of blocks in it.
        if launch.kernel.code or isinstance(launch.kernel, LoopKernel) or launch.rows is not None:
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
                if group and (crowded or pointers + len(launch.arguments) > most_pointers):
                    yield group
                    group, pointers = {}, 0
                group.setdefault(kernel, []).append(launch)
                pointers += len(launch.arguments)
        yield group
