"""Guards small results that NumPy computes from a call's inputs, as in `if np.sqrt(rate) > 1` or `if W[0] > 0`.

The trace then serves other values of those inputs too, and keeps no copy of them.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn.prim.composites.composite import CALL
from cinn.prim.core.evaluator import evaluate_value, unknown_inputs
from cinn.prim.core.graph import ancestors
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.elementwise import Elementwise
from cinn.prim.ops.indexing import GATHER
from cinn.prim.ops.layout import BROADCAST, RESHAPE, SLICE, TRANSPOSE
from cinn.prim.ops.reductions import ARG_REDUCE, REDUCE
from cinn.tracer.core.script import Script

if TYPE_CHECKING:
    from cinn.tracer.core.frames import Input

_VIEWS = (BROADCAST, RESHAPE, SLICE, TRANSPOSE)
SMALL_BYTES = 4096  # An array up to this size is compared sooner than anything is computed from it.
_MOST_NODES, _MOST_PASSES = 64, 4  # of all that a call may have to compute from arrays


class Outcomes:
    def __init__(self) -> None:
        self._results: dict[Value, bytes] = {}
        self._sources: dict[Value, str] = {}  # the inputs that they need, each with its expression in the script
        self._aliases: dict[Value, Value] = {}
        self._known: dict[Value, Any] = {}
        self._nodes = 0
        self._passed: list[bytes] | None = None  # the latest inputs that gave the same results, if they are small

    def add(self, value: Value, inputs: Mapping[Value, Input], aliases: Mapping[Value, Value]) -> np.ndarray | None:
        """The array of `value`, or None if it is better to guard its inputs."""
        needed = _needed([value], aliases, self._known)
        sources = [x for x in needed if x.node is None and x not in aliases]
        if any(x not in inputs or inputs[x].held is None for x in sources):
            return None
        if any(x.shape for x in (*sources, *self._sources)):
            self._nodes += len(needed)
            if self._nodes > _MOST_NODES or not _is_cheap(needed, sources):
                return None
        self._known |= {x: np.asarray(inputs[x].held, x.dtype) for x in sources}
        self._sources |= {x: inputs[x].expression for x in sources}
        self._aliases |= {x: aliases[x] for x in needed if x in aliases}
        result = np.asarray(_evaluated(value, self._known, self._aliases))
        self._results[value] = result.tobytes()
        return result

    def close(self, script: Script, names: Mapping[Value, str]) -> None:
        if self._results:
            if all(self._known[source].nbytes <= SMALL_BYTES for source in self._sources):
                self._passed = [self._known[source].tobytes() for source in self._sources]
            subject = "content" if any(source.shape for source in self._sources) else "value"
            about = f"the {subject} of {' or '.join(dict.fromkeys(names[source] for source in self._sources))}"
            script.require(f"{script.pin(self._hold)}({', '.join(self._sources.values())})", about)
        self._known.clear()

    def _hold(self, *arrays: np.ndarray) -> bool:
        """An array of another shape or dtype may pass here, but not when the compiled code is called."""
        bits = None if self._passed is None else [array.tobytes() for array in arrays]
        if bits is None or bits != self._passed:
            if any(array.shape != source.shape for source, array in zip(self._sources, arrays)):
                return False
            known = {source: np.asarray(array, source.dtype) for source, array in zip(self._sources, arrays)}
            if any(np.asarray(_evaluated(x, known, self._aliases)).tobytes() != y for x, y in self._results.items()):
                return False
            self._passed = bits
        return True


def is_worth_guarding(value: Value, aliases: Mapping[Value, Value], known: Container[Value]) -> bool:
    """Whether `value` is far smaller than an array that it comes from, and that is not `known` yet."""
    if value.size * value.dtype.itemsize > SMALL_BYTES:
        return False
    sources = (x for x in _needed([value], aliases, known) if x.node is None and x not in known)
    return any(x.size * x.dtype.itemsize > 4 * SMALL_BYTES for x in sources)


def _needed(values: list[Value], aliases: Mapping[Value, Value], known: Container[Value]) -> list[Value]:
    """What `values` are made from, as far back as what is `known`."""
    found: list[Value] = []
    while values:
        nodes, sources = ancestors(values, stop=known)
        found += [*sources, *(y for node in nodes for y in node.outputs)]
        values = [aliases[x] for x in sources if x in aliases and x not in known]
    return list(dict.fromkeys(found))


def _is_cheap(needed: list[Value], sources: list[Value]) -> bool:
    computed = [x for x in needed if x.node and x.node.inputs]
    if not all(x.node and _is_one_pass(x.node) for x in computed):
        return False
    passes = (x.size for x in computed if x.node and x.node.primitive not in _VIEWS)
    return bool(sum(passes) <= max(_MOST_PASSES * sum(x.size for x in sources), SMALL_BYTES))


def _is_one_pass(node: Node) -> bool:
    if node.primitive is CALL:
        return all(map(_is_one_pass, node.params["body"].nodes))
    return (
        not node.inputs
        or isinstance(node.primitive, Elementwise)
        or node.primitive in (*_VIEWS, GATHER, REDUCE, ARG_REDUCE)
    )


def _evaluated(value: Value, known: dict[Value, Any], aliases: Mapping[Value, Value]) -> Any:
    for source in unknown_inputs(value, known):
        known[source] = _evaluated(aliases[source], known, aliases)
    return evaluate_value(value, known)
