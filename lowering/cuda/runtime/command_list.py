"""The commands of a program, or of the body of a loop or branch, and how they are gathered into graphs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from cinn.lowering.cuda.runtime import cublas, device, staging
from cinn.lowering.cuda.runtime.commands import (
    Command,
    CopyCommand,
    KernelCommand,
    ProductCommand,
    Replayable,
    RoutineCommand,
    TransferCommand,
)
from cinn.lowering.cuda.runtime.device import Device
from cinn.lowering.cuda.runtime.replay import GraphNode, Replay
from cinn.lowering.cuda.runtime.staging import HostRegion, Staging
from cinn.lowering.cuda.schedule.addresses import AddressTable, Place
from cinn.lowering.cuda.schedule.nested import run_nested
from cinn.lowering.cuda.schedule.numbers import Block
from cinn.lowering.cuda.schedule.steps import Grid, Step
from cinn.lowering.ir.program import Buffer, LibraryCall, Loop, Pointer
from cinn.lowering.library import registry
from cinn.lowering.memory.workspace import Body, Placed
from cinn.prim.base.dtypes import DType
from cinn.prim.distributed.transfers import TRANSFER

MOST_UNROLLED = 2048  # nodes that one loop adds to a graph
_LAP_NODES = 512  # of the graph that a longer loop launches again and again
_SHORTEST_LAP = 8  # steps; rows too large for that keep the device busy anyway

Ends = frozenset[int]  # the nodes that later work must wait for


@dataclass
class Resources:
    """What a program has on one device. `constants` has the address of each, and `graphs` says whether to use any."""

    gpu: Device
    cubins: Mapping[str, bytes]
    routines: Mapping[LibraryCall, registry.Routine]
    constants: Mapping[Buffer, int]
    numbers: Block
    graphs: bool = True


class CommandList:
    """Its bases are the addresses of the inputs, the outputs, the workspace and cuBLAS's workspace.

    It is `steady` unless a loop around it moves some of them on at each step.
    """

    def __init__(self, body: Body, resources: Resources, steady: bool = True) -> None:
        self._resources, self._after = resources, body.plan.after
        self._places = _places(body, resources)
        self.table = AddressTable(self._places)
        self.commands = [_command(step, row, resources, steady) for step, row in zip(body.steps, self.table.rows)]
        self.sizes = list(map(_size, self.commands))
        self._base_count = len(body.program.inputs) + len(body.program.outputs) + 2

    def enqueue(self, bases: Sequence[int], stream: Any) -> None:
        """Queues one command after another."""
        self.table.bind(bases)
        for command in self.commands:
            command.enqueue(stream)

    def replay(self, bases: Sequence[int], stream: Any) -> None:
        """Queues the same work, with a graph for each run of commands that needs no help from the host."""
        for part in self.parts:
            if isinstance(part, Replay):
                part.enqueue(bases, stream)
            else:
                self.table.bind(bases)
                part.enqueue(stream)

    @cached_property
    def parts(self) -> list[Replay | Command]:
        parts: list[Replay | Command] = []
        bases = list(map(Place, range(self._base_count)))
        for by_host, run in itertools.groupby(range(len(self.sizes)), lambda number: self.sizes[number] is None):
            numbers, nodes = list(run), list[GraphNode]()
            if not by_host:
                self.add_nodes(nodes, numbers, bases, frozenset())
            if len(nodes) > 1:
                parts.append(Replay(self._resources.gpu, nodes, self._resources.numbers))
            else:
                parts += [self.commands[number] for number in numbers]
        return parts

    def add_nodes(self, nodes: list[GraphNode], numbers: Iterable[int], bases: Sequence[Place], before: Ends) -> Ends:
        """Adds the commands of those numbers to a graph, after the nodes `before`."""
        ends: dict[int, Ends] = {}
        followed: set[int] = set()
        for number in numbers:
            command, places = self.commands[number], [place.within(bases) for place in self._places[number]]
            earlier = self._after[number] & ends.keys()
            followed |= earlier
            after = frozenset().union(*(ends[step] for step in earlier)) if earlier else before
            if isinstance(command, NestedCommand):
                ends[number] = command.add_nodes(nodes, places, after)
            else:
                assert isinstance(command, Replayable)
                ends[number] = _added(nodes, GraphNode(command, places, after))
        return frozenset().union(*(ends[number] for number in ends.keys() - followed)) if ends else before


def _size(command: Command) -> int | None:
    """How many nodes a command makes in a graph, or None if the host must run it."""
    if isinstance(command, NestedCommand):
        return command.size
    return 1 if isinstance(command, Replayable) else None


def _added(nodes: list[GraphNode], node: GraphNode) -> Ends:
    nodes.append(node)
    return frozenset([len(nodes) - 1])


def _places(body: Body, resources: Resources) -> list[list[Place]]:
    """The words that each step takes."""
    program, offsets = body.program, body.plan.offsets
    bases = {buffer: number for number, buffer in enumerate((*program.inputs, *program.outputs))}
    workspace = len(program.inputs) + len(program.outputs)

    def place(pointer: Pointer) -> Place:
        buffer, offset = pointer
        if buffer.role == "constant":
            return Place(None, resources.constants[buffer] + offset)
        return Place(bases.get(buffer, workspace), offsets.get(buffer, 0) + offset)

    def words(step: Step) -> list[Place]:
        if isinstance(step, Grid):
            return [*map(place, step.arguments), *(Place(None, integer) for integer in step.integers)]
        if isinstance(step, Placed):
            return [*map(place, step.arguments), Place(workspace + 1)]
        views = [place(view.start) for view in (*step.inputs, *step.outputs)]
        return [*views, Place(workspace + 1)] if resources.routines[step] is cublas.matmul else views

    return list(map(words, body.steps))


def _command(step: Step, table: np.ndarray, resources: Resources, steady: bool) -> Command:
    if isinstance(step, Grid):
        cubin = resources.cubins[step.function.name]
        return KernelCommand(resources.gpu, step.function, cubin, table, resources.numbers)
    if isinstance(step, Placed):
        return NestedCommand(step, table, resources, steady)
    if resources.routines[step] is cublas.matmul:
        return ProductCommand(resources.gpu, step, table)
    command = TransferCommand if step.op == TRANSFER.name else RoutineCommand
    return command(resources.gpu, step, resources.routines[step], table)


class NestedCommand:
    """A loop or a branch, on CuPy's current stream. `addresses` ends with its workspace and that of cuBLAS.

    A loop of a fixed length whose body needs no help from the host is written out in a graph, as `size` nodes. If it
    is too long for that, it runs in laps: one graph of several steps, launched again and again.
    """

    def __init__(self, step: Placed, addresses: np.ndarray, resources: Resources, steady: bool) -> None:
        nested = self._nested = step.nested
        self._resources, self.addresses = resources, addresses
        self._steady = steady and not any(binding.stride for binding in nested.bindings)
        self.bodies = [CommandList(body, resources, self._steady) for body in step.bodies]
        self.size: int | None = None
        self._lap_steps = 0
        sizes = self.bodies[0].sizes
        if isinstance(nested, Loop) and nested.length is not None and not nested.conditional and None not in sizes:
            self._plan(nested, nested.length, sum(filter(None, sizes)))

    def _plan(self, loop: Loop, length: int, step_nodes: int) -> None:
        if length * step_nodes <= MOST_UNROLLED:
            self.size = length * step_nodes
            return
        row_bytes = sum(abs(binding.stride) for binding in loop.bindings)
        longest = max(_LAP_NODES // step_nodes, 2)
        if row_bytes and (fitting := staging.MOST_BYTES // row_bytes) < longest:
            longest = fitting * (fitting >= _SHORTEST_LAP)
        if longest:  # After an even number of steps, the carries are back in their places.
            self._lap_steps = length // -(-length // longest) // 2 * 2

    def add_nodes(
        self, nodes: list[GraphNode], places: Sequence[Place], before: Ends, loop: Loop | None = None
    ) -> Ends:
        """Writes out the loop, or another that has the same body."""
        *starts, workspace, for_cublas = places
        body, ends = self.bodies[0], before

        def run(_: int, bases: Sequence[Place]) -> None:
            nonlocal ends
            ends = body.add_nodes(nodes, range(len(body.commands)), [*bases, workspace, for_cublas], ends)

        def copy(target: Place, source: Place, nbytes: int) -> None:
            nonlocal ends
            ends = _added(nodes, GraphNode(CopyCommand(nbytes), (target, source), ends))

        run_nested(loop or self._nested, starts, run, None, copy)
        return ends

    def enqueue(self, stream: Any) -> None:
        *starts, workspace, for_cublas = self.addresses.tolist()
        nested, graphs = self._nested, self._resources.graphs
        if graphs and self._lap_steps:
            assert isinstance(nested, Loop) and nested.length is not None
            laps, rest = divmod(nested.length, self._lap_steps)
            starts = self._run_laps(laps, starts, [workspace, for_cublas], stream)
            nested = replace(nested, length=rest)
        replays = graphs and self._steady and self.size is None and not self._lap_steps

        def run(number: int, addresses: Sequence[int]) -> None:
            body = self.bodies[number]
            (body.replay if replays else body.enqueue)([*addresses, workspace, for_cublas], stream)

        run_nested(nested, starts, run, self._read, partial(device.copy_bytes, stream=stream))

    @cached_property
    def _lap(self) -> tuple[Replay, Staging, list[int]]:
        """The graph, the places of the rows that it scans, and how far each binding starts into its lap's rows."""
        loop, steps = self._nested, self._lap_steps
        assert isinstance(loop, Loop)
        leads = [max(-binding.stride, 0) * (steps - 1) for binding in loop.bindings]
        nodes: list[GraphNode] = []
        places = [Place(base, lead) for base, lead in enumerate([*leads, 0, 0])]
        self.add_nodes(nodes, places, frozenset(), replace(loop, length=steps))
        rows = {
            n: HostRegion(abs(stride) * steps, written)
            for n, (_, written, stride) in enumerate(loop.bindings)
            if stride
        }
        return Replay(self._resources.gpu, nodes, self._resources.numbers), Staging(rows), leads

    def _run_laps(self, laps: int, starts: list[int], workspaces: list[int], stream: Any) -> list[int]:
        """Gives the addresses at which the next step would start."""
        replay, rows, leads = self._lap
        block = device.cupy().cuda.alloc(rows.nbytes)
        for _ in range(laps):
            bases = [*(start - lead for start, lead in zip(starts, leads)), *workspaces]
            replay.enqueue(rows.copy_in(bases, block.ptr, stream), stream)
            rows.copy_out(bases, block.ptr, stream)
            starts = [start + at.stride * self._lap_steps for start, at in zip(starts, self._nested.bindings)]
        return starts

    def _read(self, address: int, dtype: DType) -> int:
        cupy = device.cupy()
        memory = cupy.cuda.UnownedMemory(address, dtype.itemsize, None, self._resources.gpu.number)
        return int(cupy.ndarray((), dtype, cupy.cuda.MemoryPointer(memory, 0)).get())
