"""Guards the results of tests that NumPy computes from a call's numbers, as in `if np.sqrt(rate) > 1`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn.prim.core.evaluator import evaluate_value, unknown_inputs
from cinn.prim.core.ir import Value
from cinn.tracer.core.script import Script

if TYPE_CHECKING:
    from cinn.tracer.core.frames import Input


class Outcomes:
    def __init__(self) -> None:
        self._results: dict[Value, bytes] = {}
        self._sources: dict[Value, str] = {}  # the inputs that they need, each with its expression in the script
        self._aliases: dict[Value, Value] = {}
        self._known: dict[Value, Any] = {}
        self._passed: list[bytes] = []  # the latest numbers that gave the same results

    def add(self, value: Value, inputs: Mapping[Value, Input], aliases: Mapping[Value, Value]) -> np.ndarray | None:
        """The array of `value`, or None if it depends on more than lone numbers."""
        result = self._prepare(value, inputs, aliases)
        if result is not None:
            self._results[value] = result.tobytes()
        return result

    def _prepare(self, value: Value, inputs: Mapping[Value, Input], aliases: Mapping[Value, Value]) -> Any:
        for source in unknown_inputs(value, self._known):
            if source in aliases:
                if (outer := self._prepare(aliases[source], inputs, aliases)) is None:
                    return None
                self._aliases[source], self._known[source] = aliases[source], outer
            elif source in inputs and inputs[source].number is not None:
                self._known[source] = np.asarray(inputs[source].number, source.dtype)
                self._sources[source] = inputs[source].expression
            else:
                return None
        return np.asarray(evaluate_value(value, self._known))

    def close(self, script: Script, names: Mapping[Value, str]) -> None:
        if self._results:
            self._passed = [self._known[source].tobytes() for source in self._sources]
            about = " or ".join(dict.fromkeys(names[source] for source in self._sources))
            script.require(f"{script.pin(self._hold)}({', '.join(self._sources.values())})", f"the value of {about}")
        self._known.clear()

    def _hold(self, *numbers: np.ndarray) -> bool:
        bits = [number.tobytes() for number in numbers]
        if bits != self._passed:
            known = dict(zip(self._sources, numbers))
            for inner, outer in self._aliases.items():
                known[inner] = evaluate_value(outer, known)
            if any(np.asarray(evaluate_value(x, known)).tobytes() != result for x, result in self._results.items()):
                return False
            self._passed = bits
        return True
