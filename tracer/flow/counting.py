"""How many steps a loop takes, whether it is better unrolled, and what is known of its results without running it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cinn.prim.base import dtypes
from cinn.prim.control.bodies import dependent_outputs, pick, quiet
from cinn.prim.control.indices import difference
from cinn.prim.control.loop import LOOP, loop
from cinn.prim.control.ranges import value_range
from cinn.prim.control.stepping import INDEX, Steps
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, ancestors, subgraphs
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.literals import FULL
from cinn.prim.symbolic.sizes import Size, is_symbolic, typical
from cinn.tracer.core.frames import active_frame, concrete, is_known
from cinn.tracer.core.scalars import PythonScalar
from cinn.tracer.flow.attempts import UNKNOWN_STEPS
from cinn.tracer.flow.regions import Region

FEW_STEPS = 4  # These are unrolled without a look at them.
_LONGEST_BOUND = 2**24  # A looser one, such as the range of an int32, says nothing of the real count.
_MOST_UNROLLED, _SMALL = 32, 64
_SCALAR_NODES, _ARRAY_NODES = 160, 640  # that unrolling may make
_MOST_EVALUATED = 20_000  # steps, of a loop on numbers whose result Python may ask for


class Count(NamedTuple):
    steps: Steps
    about: int  # in this call, or a guess
    is_positive: bool = False
    is_bounded: bool = False  # by `about`
    is_static: bool = False  # whether unrolling would be cheap to guard

    @staticmethod
    def of(count: Any, done: int) -> Count:
        """For the steps after the first `done`. `count` is None if only a test ends the loop."""
        if count is None:
            return Count(Steps(), UNKNOWN_STEPS, True)
        if type(count) is int:
            return Count(Steps(count - done), count - done, count > done, True, True)
        if type(count) is Size:
            return Count(Steps(count - done), max(2 * count.value, UNKNOWN_STEPS), bool(count > done))
        value = count.read() - done if done else count.read()
        if isinstance(scalar := count.weak, PythonScalar):
            trace = active_frame().trace
            about = trace.outside.decide(lambda: scalar.number - done)
            return Count(Steps(None, value), max(2 * about, UNKNOWN_STEPS), bool(count > done))
        high = value_range(value)[1]
        if is_symbolic(high) or high > _LONGEST_BOUND:
            return Count(Steps(None, value), UNKNOWN_STEPS)
        return Count(Steps(max(high, 0), value), max(high, 0), False, True)


def _nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        if "label" not in node.params:
            yield from (inner for each in subgraphs(node) for inner in _nodes(each))


class LoopBody:
    """`graph` takes the index, the carries and the `captured`. If it `exits`, the first carry says whether to go on."""

    def __init__(self, graph: Graph, first: list[Value], captured: list[Value], count: Count, exits: bool) -> None:
        self.graph, self.first, self.captured, self.count, self.exits = graph, first, captured, count, exits

    def _apart(self, guard: bool) -> list[bool]:
        """Which carries are numbers that follow from known ones alone."""
        flags = [bool(x.shape) or not is_known(x, guard) for x in (*self.first, *self.captured)]
        while True:
            found = dependent_outputs(self.graph, [False, *flags])
            merged = [a or b for a, b in zip(flags, found)]
            if merged == flags[: len(merged)]:
                return [not flag for flag in merged]
            flags[: len(merged)] = merged

    def _only(self, chosen: Sequence[bool]) -> tuple[Graph, list[Value]]:
        """The graph of those carries without its effects, and what that needs of the `captured`."""
        count, outputs = len(self.first), tuple(pick(self.graph.outputs, chosen))
        nodes, sources = ancestors(outputs)
        needed = [x in sources for x in self.graph.inputs[1 + count :]]
        inputs = (
            self.graph.inputs[0],
            *pick(self.graph.inputs[1:], chosen),
            *pick(self.graph.inputs[1 + count :], needed),
        )
        if not set(inputs).issuperset(sources):
            return self.graph, []
        return quiet(Graph(inputs, tuple(nodes), outputs)), pick(self.captured, needed)

    def short_length(self, region: Region, begins: Any) -> int | None:
        """How many steps Python should run, if that is better: its kernels then fuse, and its numbers stay known."""
        nodes = list(_nodes(self.graph))
        values = [*self.first, *self.captured, *(y for node in nodes for y in node.outputs)]
        is_python = not any(x.shape for x in values) and all(is_known(x, False) for x in (*self.first, *self.captured))
        steps = self._known_steps(_MOST_EVALUATED // 100 if is_python else _MOST_UNROLLED)
        if steps is None or any(node.primitive is LOOP for node in nodes):
            return None
        if is_python and not self.graph.has_effects:
            return steps if steps <= _MOST_EVALUATED // 10 else None
        is_small = all(
            typical(x.size) <= _SMALL for node in nodes for x in node.outputs if node.primitive.name != "scatter"
        )
        is_indexed = any(self.graph.inputs[0] in node.inputs for node in self.graph.nodes)
        most = _MOST_UNROLLED // 4 if is_indexed else _MOST_UNROLLED
        fits = steps <= most and steps * len(nodes) <= (_SCALAR_NODES if is_small else _ARRAY_NODES)
        return steps if fits or steps <= 1 or (region.calls_python and steps <= _MOST_UNROLLED) else None

    def _known_steps(self, most: int) -> int | None:
        if not self.exits:
            return self.count.about if self.count.is_static else None
        if self.count.steps.count is not None or is_symbolic(self.count.steps.length):
            return None
        apart = self._apart(guard=False)
        graph, captured = self._only(apart)
        if not apart[0] or graph is self.graph or any(node.primitive is LOOP for node in _nodes(graph)):
            return None
        state, given = ([concrete(x, "") for x in group] for group in (pick(self.first, apart), captured))
        for step in range(min(most, self.count.about) + 1):
            if not state[0] or step == self.count.steps.length:
                return step
            try:
                state = evaluate(graph, dtypes.int64.type(step), *state, *given)
            except Exception:  # Python will find the same fault.
                return step + 1
        return None

    def _run(self, graph: Graph, first: list[Value], captured: list[Value]) -> list[Value]:
        steps = self.count.steps._replace(exits=self.exits)
        return loop(lambda index, state, _: graph(index, *state, *captured), first, [], steps)

    def results(self, region: Region, has_a_step: bool) -> list[Value]:
        """Counters do not wait for the arrays, so that they can be known, and give a shape or the length of a list."""
        graph, trace, steps = self.graph, region.trace, self.count.steps
        results = self._run(graph, self.first, self.captured)
        has_arrays = any(x.shape for x in (*self.first, *self.captured))
        if not trace.eager and (has_arrays or (self.count.is_static and self.count.about > _MOST_EVALUATED)):
            for y in (y for y in results if y.made_by(LOOP) and y.serial > region.start):
                trace.obstacles[0][y] = trace.obstacles[1][y] = y  # NumPy would take far too long to compute it.
                trace.names[y] = "the result of a loop"
        outside = dict(zip(graph.inputs[1 + len(self.first) :], self.captured))
        pending = []
        for number, (x, y) in enumerate(zip(graph.inputs[1:], graph.outputs)):
            if has_a_step and (y in outside or y.made_by(FULL)):
                results[number] = outside.get(y, y)
            elif x.type == INDEX and not self.exits and (stride := difference(y, x)) is not None:
                results[number] = self.first[number] + steps.most() * stride
            elif not x.shape and x.dtype in dtypes.INTEGER:
                pending.append(number)
        is_short = self.count.about <= _MOST_EVALUATED and (steps.count is None or is_known(steps.count))
        if pending and has_arrays and is_short and not region.parent:
            apart = self._apart(guard=True)
            part, captured = self._only(apart)
            if (apart[0] or not self.exits) and part is not graph and any(apart[number] for number in pending):
                found = dict(zip(pick(range(len(apart)), apart), self._run(part, pick(self.first, apart), captured)))
                results = [found.get(number, y) if number in pending else y for number, y in enumerate(results)]
        return results
