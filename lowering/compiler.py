"""The compiler: holds graphs by key, and lowers and compiles each one once per target."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from cinn.lowering.cache import source_override
from cinn.lowering.growth import GrowingExecutable
from cinn.lowering.ir import printing
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.program import Instruction, Program
from cinn.lowering.ir.target import Executable
from cinn.lowering.ir.traffic import bytes_moved
from cinn.lowering.layouts import InAnyLayout, large_inputs
from cinn.lowering.memory.donation import with_donations
from cinn.lowering.pieces import PiecewiseExecutable, pieces_of
from cinn.lowering.pipeline import lower
from cinn.lowering.report.rows import Survey
from cinn.lowering.sized import SizedExecutable, Template, make_template
from cinn.lowering.targets import Target, find_target
from cinn.prim.base.garbage import collector_paused
from cinn.prim.base.locks import Lock
from cinn.prim.control.growing import has_capacities
from cinn.prim.core.graph import Graph
from cinn.prim.passes.simplify import decompose, simplify
from cinn.prim.transforms.specialise import specialise

RECENT_PROGRAMS = 256
RECENT_BYTES = 256 << 20  # of their constants
_Key = tuple[str, str, str | None]


class LoweredGraph:
    """A graph as kernels and library calls for one target. Nothing here needs a device.

    With symbolic sizes, `program` is that of the sizes which were traced, and `compile` gives one for all sizes.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target, self.target_name = graph, target, target.name
        self._compiled: dict[Hashable, Executable] = {}
        is_free = graph.sizes and not graph.sizes.conditions and not target.budget.on_gpu
        self._pieces = pieces_of(graph) if is_free and not has_capacities(graph) else []
        if not self._pieces:
            _ = self.program  # What cannot be lowered is refused now.

    @cached_property
    def template(self) -> Template | None:
        sizes = self._graph.sizes
        with collector_paused():
            return make_template(self._graph, sizes.values, self._target) if sizes else None

    @cached_property
    def program(self) -> Program:
        with collector_paused():
            if self.template and self._graph.sizes:
                return self.template.instance(self._graph.sizes.values, self._target)
            return lower(self._graph, self._target.budget)

    @property
    def graph_as_run(self) -> Graph:
        """The graph at the sizes of `program`."""
        return specialise(self._graph, self._graph.sizes.values) if self._graph.sizes else self._graph

    @property
    def size_notes(self) -> list[str]:
        """For each symbolic size, which other values share the trace and the kernels."""
        return self.template.notes(self._graph.sizes) if self.template and self._graph.sizes else []

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct kernels. Each has a `name`."""
        return self.program.kernels

    @property
    def instructions(self) -> list[Instruction]:
        """The kernel launches and library calls of one call, in a valid order."""
        return list(self.program.instructions)

    @cached_property
    def bytes_moved(self) -> int:
        """What the instructions read from and write to memory, counting an element once per instruction."""
        return bytes_moved(self.program)

    @cached_property
    def constant_bytes(self) -> int:
        buffers = {buffer for program in self.program.programs for buffer in program.buffers}
        return sum(buffer.nbytes for buffer in buffers if buffer.role == "constant")

    @cached_property
    def source(self) -> str:
        """CUDA C or LLVM IR."""
        return self._target.source(self.program)

    def as_text(self) -> str:
        """The primitive graph, the instructions, the kernels, and why values between kernels are stored."""
        sections = {
            "primitive graph": [str(simplify(decompose(self.graph_as_run)))],
            "symbolic sizes": self.size_notes,
            "instructions": printing.instruction_lines(self.program),
            "kernels": [f"kernel {kernel.name}{kernel.text}" for kernel in self.kernels],
            "not fused": self.program.refusals,
        }
        return "\n\n".join("\n".join([f"# {name}", *lines]) for name, lines in sections.items() if lines)

    def to_dot(self) -> str:
        """The instructions and their buffers as a Graphviz graph."""
        return printing.to_dot(self.program)

    def survey(self) -> Survey:
        return self._target.survey(self.program)

    def compile(self) -> Executable:
        edits = source_override.fingerprint()
        if edits not in self._compiled:
            executable, target = self._for_c_order(), self._target
            if large_inputs(self._graph):
                executable = InAnyLayout(
                    self._graph, executable, target.budget.on_gpu, lambda x: LoweredGraph(x, target)._for_c_order()
                )
            self._compiled.setdefault(edits, executable)
        return self._compiled[edits]

    def _for_c_order(self) -> Any:
        executable, target = self._executable(), self._target
        if has_capacities(self._graph):
            return GrowingExecutable(self._graph, executable, lambda x: LoweredGraph(x, target)._executable())
        return executable

    def _executable(self) -> Any:
        if self._pieces:
            return PiecewiseExecutable(self._graph, self._pieces, lambda x: LoweredGraph(x, self._target).compile())
        if self.template:
            return SizedExecutable(self._graph, self._target, self.template, collector_paused)
        with collector_paused():
            return with_donations(self._target.compile(self.program), self.program)


class Compiler:
    """Graphs that were added stay for as long as the compiler does; of the others it keeps the most recent."""

    def __init__(self) -> None:
        self._graphs: dict[str, Graph] = {}
        self._living: WeakValueDictionary[_Key, LoweredGraph] = WeakValueDictionary()
        self._named: dict[_Key, LoweredGraph] = {}
        self._recent: OrderedDict[_Key, LoweredGraph] = OrderedDict()
        self._recent_bytes = 0
        self._lock = Lock()

    def add_graph(self, graph: Graph) -> str:
        """Keeps `graph`, and gives a key that depends only on its structure."""
        self._graphs.setdefault(_checked(graph).key, graph)
        return graph.key

    def find_graph(self, key: str) -> Graph:
        if key not in self._graphs:
            raise KeyError(f"No graph with the key {key!r} has been added.")
        return self._graphs[key]

    def lower(self, key_or_graph: str | Graph, target: str = "cpu", arch: str | None = None) -> LoweredGraph:
        graph = self.find_graph(key_or_graph) if isinstance(key_or_graph, str) else _checked(key_or_graph)
        key, lowered = (graph.key, target, arch), self.lower_weakly(graph, target, arch)
        with self._lock:
            if graph.key in self._graphs:
                return self._named.setdefault(key, lowered)
            if key not in self._recent:
                self._recent[key] = lowered
                self._recent_bytes += lowered.constant_bytes
            self._recent.move_to_end(key)
            while len(self._recent) > RECENT_PROGRAMS or (self._recent_bytes > RECENT_BYTES and len(self._recent) > 1):
                old_key, old = self._recent.popitem(last=False)
                self._recent_bytes -= old.constant_bytes
                if old_key[0] in self._graphs:
                    self._named[old_key] = old
        return lowered

    def lower_weakly(self, graph: Graph, target: str, arch: str | None = None) -> LoweredGraph:
        """As `lower`, but the program lives, and is shared, only for as long as some caller holds on to the result."""
        key = (graph.key, target, arch)
        lowered = self._living.get(key) or LoweredGraph(graph, find_target(target, arch))
        with self._lock:
            return self._living.setdefault(key, lowered)

    def compile(self, key_or_graph: str | Graph, target: str = "cpu", arch: str | None = None) -> Executable:
        """The same graph and target give the same object. It takes the graph's inputs and gives a tuple."""
        return self.lower(key_or_graph, target, arch).compile()


def _checked(graph: Any) -> Graph:
    if not isinstance(graph, Graph):
        raise TypeError(f"Expected a Graph, as cinn.make_graph gives, not {type(graph).__name__}.")
    return graph
