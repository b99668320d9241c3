"""One kind of call of a function on JAX's arrays: its graph, and how arguments and results pass to and from it."""

from __future__ import annotations

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from cinn.jax._arrays import Placement, as_input, as_result, put, take_over
from cinn.lowering.cpu.runtime.runtime import runtime
from cinn.lowering.cpu.runtime.table import RECYCLED_BYTES
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import ArrayType, current_location
from cinn.tracer.core.locations import user_location
from cinn.tracer.jaxpr.importing import import_jaxpr
from cinn.tracer.jaxpr.types import key_shape

# JAX keeps here the NumPy array that it has made of one of its own. Our results begin with theirs in place.
_held = operator.attrgetter("_npy_value")


class JaxCall:
    """`graph` takes the leaves of the arguments and then the constants. It gives the results that are no arguments."""

    def __init__(self, traced: Any, placement: Placement) -> None:
        self.placement, self._tree = placement, traced.out_tree
        jaxpr, described = traced.lojax.jaxpr, jax.tree.leaves_with_path(traced.args_info)
        if len(jaxpr.in_avals) != len(described) or len(jaxpr.out_avals) != self._tree.num_leaves:
            problem = "The function takes, gives or closes over one of JAX's objects that is not an array."
            raise UnsupportedError(problem, user_location())
        token = current_location.set(None)
        try:
            graph, self._constants = import_jaxpr(jaxpr, "cuda" if placement.on_gpu else "cpu")
        except UnsupportedError as error:
            error.location = error.location or user_location()
            raise
        finally:
            current_location.reset(token)
        self._types, self.argument_tree, self.argument_avals = graph.input_types, traced.in_tree, jaxpr.in_avals
        names = [f"the argument `{path}`" for path in jaxpr.jaxpr.debug_info.safe_arg_names(len(described))]
        self.input_names = [*names, *["a constant"] * len(self._constants)]

        places = {x: n for n, x in enumerate(graph.inputs[: len(described)])}
        self._passed = {
            n: places[y]
            for n, (y, aval) in enumerate(zip(graph.outputs, jaxpr.out_avals))
            if y in places and jaxpr.in_avals[places[y]] == aval
        }
        self._avals = jaxpr.out_avals
        outputs = tuple(y for n, y in enumerate(graph.outputs) if n not in self._passed)
        donated = [n for n, (_, x) in enumerate(described) if x.donated and n not in self._passed.values()]
        self.graph = _with_donors(dataclasses.replace(graph, outputs=outputs), donated)

    def inputs(self, leaves: Sequence[Any], on_gpu: bool) -> list[Any]:
        return [as_input(x, type_, on_gpu) for x, type_ in zip([*leaves, *self._constants], self._types)]

    def runner(self, executable: Any, target: str) -> Callable[[list[Any]], Any]:
        """From the leaves of the arguments to the results."""
        placement, on_gpu, types, passed = self.placement, target == "cuda", self._types, self._passed
        constants = [
            as_input(x, t, on_gpu) for x, t in zip(self._constants, types[len(types) - len(self._constants) :])
        ]
        computed = [aval for n, aval in enumerate(self._avals) if n not in passed]
        is_plain = not (on_gpu or placement.on_gpu)
        are_plain = [is_plain and not key_shape(aval) and aval.dtype != jax.dtypes.float0 for aval in computed]
        donors, unflatten = list(self.graph.aliases.values()), self._tree.unflatten
        sharding, devices = jax.sharding.make_single_device_sharding(placement.device), [placement.device]
        is_committed, asarray, ndarray = placement.is_committed, np.asarray, np.ndarray

        def run(leaves: list[Any]) -> Any:
            try:
                held = list(map(_held, leaves)) if is_plain else [None] * len(leaves)
            except AttributeError:
                held = [getattr(x, "_npy_value", None) for x in leaves]
            inputs = [y if type(y) is ndarray else as_input(x, t, on_gpu) for y, x, t in zip(held, leaves, types)]
            inputs += constants
            del held
            if donors:
                kept = {id(leaves[n]) for n in passed.values()}
                given = [
                    (n, leaves[n]) for n in donors if isinstance(leaves[n], jax.Array) and id(leaves[n]) not in kept
                ]
                _protect(inputs, donors)
                take_over(inputs, given)
                if target == "cpu":
                    _replace_unwritable(inputs, donors)
            results = []
            for y, aval, plain in zip(executable.try_call(*inputs) or executable(*inputs), computed, are_plain):
                if plain:
                    y = asarray(y)
                    y.setflags(False)  # type: ignore[call-arg]
                    result = put(aval, sharding, [y], devices, is_committed, enable_x64=True)
                    result._npy_value = y
                    results.append(result)
                else:
                    results.append(as_result(y, aval, placement))
            for place, number in passed.items():
                x = leaves[number]
                is_ready = isinstance(x, jax.Array)
                results.insert(
                    place, x if is_ready else as_result(inputs[number].copy(), self._avals[place], placement)
                )
            return unflatten(results)

        return run


def _protect(inputs: list[Any], donors: Sequence[int]) -> None:
    """As in JAX, a NumPy array that is donated stays as it is."""
    for number in donors:
        if type(inputs[number]) is np.ndarray and inputs[number].flags.writeable:
            inputs[number] = inputs[number].view()
            inputs[number].setflags(write=False)


def _replace_unwritable(inputs: list[Any], donors: Sequence[int]) -> None:
    """The copy that the executable would make may be misaligned, and JAX would then copy every later result too."""
    for number in donors:
        x = inputs[number]
        if type(x) is np.ndarray and not x.flags.writeable and x.nbytes >= RECYCLED_BYTES:
            inputs[number] = runtime().copy(x)


def _with_donors(graph: Graph, donated: Sequence[int]) -> Graph:
    """As in JAX, each result takes the first donated argument of its type."""
    free: dict[ArrayType, list[int]] = defaultdict(list)
    for number in reversed(donated):
        free[graph.inputs[number].type].append(number)
    return dataclasses.replace(
        graph, aliases={n: free[y.type].pop() for n, y in enumerate(graph.outputs) if free[y.type]}
    )
