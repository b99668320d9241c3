"""Differentiation. Reverse mode is forward mode, then a transpose; None stands for a zero throughout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base.dtypes import INEXACT
from cinn.prim.base.errors import BackwardLocation
from cinn.prim.core.graph import Graph, ancestors, interpret, rebind
from cinn.prim.core.ir import Node, Primitive, Tangent, Value, current_effects, current_location
from cinn.prim.symbolic.sizes import by_formula, structural
from cinn.prim.transforms import discards
from cinn.prim.transforms.cotangents import Cotangent, total_of

Pullback = Callable[[Sequence[Tangent]], list[Tangent]]
Cotangents = Sequence[Cotangent | None]


def jvp(graph: Graph, inputs: Sequence[Value], tangents: Sequence[Tangent]) -> tuple[list[Value], list[Tangent]]:
    """Applies `graph` to `inputs`, and its derivative to `tangents`."""

    def rule(node: Node, pairs: list[tuple[Value, Tangent]]) -> list[tuple[Value, Tangent]]:
        primals, slopes = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if all(t is None for t in slopes) or not any(output.dtype in INEXACT for output in node.outputs):
            return [(output, None) for output in rebind(node, primals)]
        outputs, output_tangents = map(node.primitive.listed, node.primitive.jvp(slopes, primals, node.params))
        return [(y, t if y.dtype in INEXACT else None) for y, t in zip(outputs, output_tangents, strict=True)]

    pairs = interpret(graph, list(zip(inputs, tangents, strict=True)), rule)
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


class Nesting(Primitive):
    """A primitive that runs graphs, and so can tell which elements of its inputs they discard."""

    def pull(
        self, cotangents: Cotangents, linear: Sequence[bool], wanted: Sequence[bool], *inputs: Value, **params: Any
    ) -> Cotangents:
        """`transpose`, on cotangents that are not spoilt. Only those that are `wanted` need say what is discarded."""
        raise NotImplementedError


def pullback(seeds: Sequence[Tangent], outputs: Sequence[Tangent]) -> Pullback:
    """The transpose of the linear map from the input values `seeds` to `outputs`."""
    pull = masked_pullback(seeds, outputs, [False] * len(seeds))
    return lambda cotangents: values_of(pull(plain(cotangents)))


def plain(values: Sequence[Tangent]) -> list[Cotangent | None]:
    return [None if value is None else Cotangent(value) for value in values]


def values_of(cotangents: Cotangents) -> list[Tangent]:
    return [cotangent and cotangent.value for cotangent in cotangents]


def masked_pullback(
    seeds: Sequence[Tangent], outputs: Sequence[Tangent], wanted: Sequence[bool]
) -> Callable[[Cotangents], Cotangents]:
    """`pullback` on cotangents that know what is discarded. Those of the seeds say so if they are `wanted`."""
    linear = {seed for seed in seeds if seed is not None}
    sloped = {seed for seed, flag in zip(seeds, wanted, strict=True) if flag}  # What has a slope between it and a seed.
    since = min((seed.serial for seed in linear), default=-1)
    steps = []
    for node in ancestors([y for y in outputs if y is not None], since)[0] if linear else ():
        flags = [x in linear for x in node.inputs]
        if any(flags):
            linear.update(node.outputs)
            steps.append((node, flags))
            if not sloped.isdisjoint(node.inputs) or discards.may_spoil(node, flags):
                sloped.update(node.outputs)

    @structural
    @by_formula
    def pull(cotangents: Cotangents) -> Cotangents:
        sums: dict[Value, list[Cotangent]] = defaultdict(list)

        def accumulate(values: Sequence[Tangent], terms: Cotangents) -> None:
            for value, term in zip(values, terms, strict=True):
                if value is not None and term is not None and value in linear:
                    sums[value].append(term)

        accumulate(outputs, cotangents)
        outer = current_location.get()
        try:
            for node, flags in reversed(steps):
                if not any(output in sums for output in node.outputs):
                    continue
                line = node.location or outer
                current_location.set(line and BackwardLocation(*line))
                given = [total_of(sums.pop(output)) if output in sums else None for output in node.outputs]
                needed = [x in sloped for x in node.inputs]
                if isinstance(node.primitive, Nesting):
                    given = [each and each.cleaned() for each in given]
                    accumulate(node.inputs, node.primitive.pull(given, flags, needed, *node.inputs, **node.params))
                else:
                    accumulate(node.inputs, discards.transposed(node, given, flags, needed))
        finally:
            current_location.set(outer)
        return [total_of(sums[seed]).cleaned() if seed is not None and seed in sums else None for seed in seeds]

    return pull


def vjp(graph: Graph, inputs: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Pullback]:
    """Applies `graph` to `inputs`. The pullback gives a cotangent for each input that is `wanted`."""
    seeds = [Value(x.type) if flag and x.dtype in INEXACT else None for x, flag in zip(inputs, wanted, strict=True)]
    effects = current_effects.get()
    count = len(effects or ())
    outputs, tangents = jvp(graph, inputs, seeds)
    if effects and len(effects) > count:
        effects[count:] = _unseeded(effects[count:], seeds)
    return outputs, pullback(seeds, tangents)


def _unseeded(nodes: Sequence[Node], seeds: Sequence[Tangent]) -> list[Node]:
    """The nodes that need no seed. A user's rule may apply an effect to a tangent, which reverse mode never has."""
    linear = {seed for seed in seeds if seed is not None}
    for node in ancestors((), min(seed.serial for seed in linear), nodes=nodes)[0] if linear else ():
        if not linear.isdisjoint(node.inputs):
            linear.update(node.outputs)
    return [node for node in nodes if linear.isdisjoint(node.inputs)]


def transpose(
    graph: Graph, inputs: Sequence[Value], linear: Sequence[bool], cotangents: Sequence[Tangent]
) -> list[Tangent]:
    """The cotangents of the inputs in which `graph` is `linear`; of those inputs only the type is used."""
    return values_of(pull_through(graph, inputs, linear, [False] * len(linear), plain(cotangents)))


def pull_through(
    graph: Graph, inputs: Sequence[Value], linear: Sequence[bool], wanted: Sequence[bool], cotangents: Cotangents
) -> Cotangents:
    """`transpose`, on cotangents that know what is discarded."""
    seeds = [Value(x.type) if flag else None for x, flag in zip(inputs, linear, strict=True)]
    token = current_effects.set(None)  # They have already happened, on the way forward.
    try:
        outputs = graph(*(x if seed is None else seed for x, seed in zip(inputs, seeds)))
    finally:
        current_effects.reset(token)
    return masked_pullback(seeds, outputs, wanted)(cotangents)
