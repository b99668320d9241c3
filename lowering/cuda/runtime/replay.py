"""Runs many commands with one call to the driver, as a CUDA graph.

A graph owns no memory, and has the addresses of its commands built in. A loop such as `w = step(w)` goes round a few
sets of addresses, so a few graphs are kept, each under the bases that it was last given.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import itemgetter, ne
from typing import Any, NamedTuple

from cinn.lowering.cuda.runtime import cublas, device
from cinn.lowering.cuda.runtime.commands import KernelCommand, ProductCommand, Replayable
from cinn.lowering.cuda.runtime.device import Device, DriverError, Owned, checked
from cinn.lowering.cuda.schedule.addresses import AddressTable, Place
from cinn.lowering.cuda.schedule.numbers import Block

MOST_GRAPHS = 8
_MOST_NODES = 16_384  # in all graphs of one Replay, since each node takes some device memory
_FEW_UPDATES = 8
_IDLE_CALLS = 32  # A graph that has been unused for so long may make way for another.


class GraphNode(NamedTuple):
    """A command, the words that it takes, and the numbers of the nodes that it depends on."""

    command: Replayable
    places: Sequence[Place]
    after: frozenset[int]


class Replay:
    """`costly` has the bases that are slow to change: many nodes use them, or one that has to be captured again."""

    def __init__(self, gpu: Device, nodes: Sequence[GraphNode], numbers: Block) -> None:
        self._gpu, self._numbers = gpu, numbers
        self._table = AddressTable([node.places for node in nodes])
        self._commands = [node.command.at(row) for node, row in zip(nodes, self._table.rows)]
        self._after = [node.after for node in nodes]
        self._users: dict[int, set[int]] = defaultdict(set)
        for number, node in enumerate(nodes):
            for place in node.places:
                if place.base is not None:
                    self._users[place.base].add(number)
        kernels = {n: command for n, command in enumerate(self._commands) if isinstance(command, KernelCommand)}
        self._params = {number: _describe(command) for number, command in kernels.items()}
        self._with_numbers = [number for number, command in kernels.items() if command.function.takes_numbers]
        self.costly = {
            base for base, users in self._users.items() if len(users) > _FEW_UPDATES or not kernels.keys() >= users
        }
        self._key = itemgetter(*self._users, -1)  # The last base keeps the key a tuple.
        self._graphs: OrderedDict[tuple[int, ...], _Graph] = OrderedDict()
        self._capacity = min(max(_MOST_NODES // len(nodes), 2), MOST_GRAPHS)
        self._refused = False
        self._missed: deque[tuple[int, ...]] = deque(maxlen=MOST_GRAPHS)
        self._calls = self.costly_misses = 0

    def enqueue(self, bases: Sequence[int], stream: Any) -> None:
        key = self._key(bases)
        graph = self._graphs.get(key)
        if graph is None and not self._refused:
            graph = self._adapted(key, bases)
        if graph is None:
            self._table.bind(bases)
            for command in self._commands:
                command.enqueue(stream)
            return
        self._graphs.move_to_end(key)
        graph.last_call = self._calls = self._calls + 1
        if self._with_numbers and (numbers := self._numbers.bytes.tobytes()) != graph.numbers:
            self._table.bind(bases)
            graph.numbers = b""  # They stay unknown if the update is interrupted.
            graph.update(self._with_numbers)
            graph.numbers = numbers
        graph.enqueue(stream)

    def _adapted(self, key: tuple[int, ...], bases: Sequence[int]) -> _Graph | None:
        self._table.bind(bases)
        chosen = self._to_update(key)
        if chosen is not None:
            graph = self._graphs.pop(chosen)  # It is dropped if the update is refused or interrupted.
            if graph.numbers != self._numbers.bytes.tobytes():  # Some nodes are about to have the new ones.
                graph.numbers = b""
            try:
                graph.update(self._stale(chosen, key))
            except (DriverError, _OtherKernels):
                pass
            else:
                return self._graphs.setdefault(key, graph)
        try:
            graph = _Graph(self._gpu, self._commands, self._params, self._after)
        except DriverError:  # cuBLAS may launch something that a child graph cannot hold.
            self._refused = True
            return None
        graph.numbers = self._numbers.bytes.tobytes()
        return self._graphs.setdefault(key, graph)

    def _to_update(self, key: tuple[int, ...]) -> tuple[int, ...] | None:
        """The key of the graph that should take this one, or None if a new graph should.

        Cheap updates serve addresses that come once, such as that of a loss which is kept. Any others get a graph of
        their own, in place of the one that has been unused for longest.
        """
        cheap = [other for other in self._graphs if self._differs_cheaply(other, key)]
        oldest = next(iter(self._graphs)) if len(self._graphs) >= self._capacity else None
        has_room = oldest is None or self._calls - self._graphs[oldest].last_call > _IDLE_CALLS
        recurs = key in self._missed
        self._missed.append(key)
        if cheap and not (recurs and has_room):
            return min(cheap, key=lambda other: sum(map(ne, other, key)))
        self.costly_misses += not cheap
        return oldest

    def _differs_cheaply(self, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
        return self.costly.isdisjoint(compress(self._users, map(ne, old, new)))

    def _stale(self, old: tuple[int, ...], new: tuple[int, ...]) -> set[int]:
        return set().union(*(users for users, a, b in zip(self._users.values(), old, new) if a != b))


class _OtherKernels(Exception):
    """At other addresses cuBLAS has chosen kernels that an update cannot safely put in place of the old ones."""


class _Graph:
    """An executable graph, made and updated from the commands' present addresses. `numbers` are those that it has."""

    def __init__(
        self, gpu: Device, commands: Sequence[Replayable], params: dict[int, Any], after: Sequence[frozenset[int]]
    ) -> None:
        cuda = self._cuda = device.driver()
        self._gpu, self._commands, self._params = gpu, commands, params
        # Updates name their nodes by this graph, so it must live as long as the executable one.
        self._graph = Owned(checked(cuda.cuGraphCreate(0)), cuda.cuGraphDestroy)
        self._nodes: list[Any] = []
        self._clusters: dict[int, list[tuple[int, ...]]] = {}
        last_child: set[int] = set()
        for number, earlier in enumerate(after):
            if number in params:
                before = [self._nodes[step] for step in sorted(earlier)]
                node = cuda.cuGraphAddKernelNode(self._graph.handle, before, len(before), params[number])
            else:  # Products share cuBLAS's workspace, so they run one after another.
                before, child = [self._nodes[step] for step in sorted(earlier | last_child)], self._capture(number)
                node = cuda.cuGraphAddChildGraphNode(self._graph.handle, before, len(before), child.handle)
                self._clusters[number], last_child = _clusters(child), {number}
            self._nodes.append(checked(node))
        self._executable = Owned(checked(cuda.cuGraphInstantiate(self._graph.handle, 0)), cuda.cuGraphExecDestroy)
        self.numbers, self.last_call = b"", 0

    def update(self, stale: Iterable[int]) -> None:
        """Launches that are already queued keep their arguments."""
        cuda, executable = self._cuda, self._executable.handle
        for number in stale:
            if number in self._params:
                checked(cuda.cuGraphExecKernelNodeSetParams(executable, self._nodes[number], self._params[number]))
                continue
            child = self._capture(number)
            if _clusters(child) != self._clusters[number]:  # The driver may accept that, and keep the old shape.
                raise _OtherKernels
            checked(cuda.cuGraphExecChildGraphNodeSetParams(executable, self._nodes[number], child.handle))

    def enqueue(self, stream: Any) -> None:
        checked(self._cuda.cuGraphLaunch(self._executable.handle, stream))

    def _capture(self, number: int) -> Owned:
        """The graph of what a command queues. The caller's stream may be the default one, which cannot be captured."""
        cuda, (stream,) = self._cuda, self._gpu.side_streams(1)
        command = self._commands[number]
        if isinstance(command, ProductCommand):
            cublas.prepare(self._gpu)
        with self._gpu.capture_lock:
            try:
                checked(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
                command.enqueue(stream)
            finally:  # A stream that was left capturing would swallow the work of later calls.
                ended = cuda.cuStreamEndCapture(stream)
        return Owned(checked(ended), cuda.cuGraphDestroy)


def _describe(command: KernelCommand) -> Any:
    params = device.driver().CUDA_KERNEL_NODE_PARAMS()
    params.func, params.kernelParams = command.handle, command.arguments
    params.gridDimX, params.blockDimX = command.function.blocks, command.function.threads
    params.gridDimY = params.gridDimZ = params.blockDimY = params.blockDimZ = 1
    return params


def _clusters(graph: Owned) -> list[tuple[int, ...]]:
    """The cluster shape of each kernel in a graph. It is empty where the device has no clusters."""
    cuda = device.driver()
    status, _, count = cuda.cuGraphGetNodes(graph.handle, 0)
    checked((status,))
    shapes: list[tuple[int, ...]] = []
    for node in checked(cuda.cuGraphGetNodes(graph.handle, count)) if count else ():
        if checked(cuda.cuGraphNodeGetType(node)) == cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
            wanted = cuda.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            status, value = cuda.cuGraphKernelNodeGetAttribute(node, wanted)
            shapes.append(() if status else (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z))
    return shapes
