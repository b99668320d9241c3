"""Differentiation. Reverse mode is forward mode, then a transpose; None stands for a zero throughout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cinn.prim.base.dtypes import INEXACT
from cinn.prim.base.errors import BackwardLocation
from cinn.prim.core.graph import Graph, ancestors, interpret, rebind
from cinn.prim.core.ir import Node, Primitive, Tangent, Value, current_effects, current_location
from cinn.prim.symbolic.sizes import by_formula, structural
from cinn.prim.transforms import discards
from cinn.prim.transforms.cotangents import Cotangent, continued, is_large, running, total_of

Pullback = Callable[[Sequence[Tangent]], list[Tangent]]
Cotangents = Sequence[Cotangent | None]


def jvp(
    graph: Graph, inputs: Sequence[Value], tangents: Sequence[Tangent], entangled: bool = False
) -> tuple[list[Value], list[Tangent]]:
    """Applies `graph` to `inputs`, and its derivative to `tangents`.

    If `entangled`, one loop computes both and keeps no tape. Such a graph must be `untangled` before a transpose.
    """

    def rule(node: Node, pairs: list[tuple[Value, Tangent]]) -> list[tuple[Value, Tangent]]:
        primals, slopes = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if all(t is None for t in slopes) or not any(output.dtype in INEXACT for output in node.outputs):
            return [(output, None) for output in rebind(node, primals)]
        primitive = node.primitive
        differentiate = primitive.joint if entangled and isinstance(primitive, Nesting) else primitive.jvp
        outputs, output_tangents = map(primitive.listed, differentiate(slopes, primals, node.params))
        return [(y, t if y.dtype in INEXACT else None) for y, t in zip(outputs, output_tangents, strict=True)]

    pairs = interpret(graph, list(zip(inputs, tangents, strict=True)), rule)
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


class Pull(NamedTuple):
    """What the transpose of a `Nesting` is asked. The cotangents are not spoilt, and the rest is for each input."""

    cotangents: Cotangents
    linear: Sequence[bool]
    wanted: Sequence[bool]  # whether its cotangent must say what is discarded
    so_far: Sequence[Tangent]  # a running sum, which its cotangent is to be added to


class Nesting(Primitive):
    """A primitive that runs graphs, and so can tell which elements of its inputs they discard."""

    def joint(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        """As `jvp`, but the results may come from the same nodes as their tangents."""
        return self.jvp(tangents, inputs, params)

    def pull(self, pull: Pull, *inputs: Value, **params: Any) -> Cotangents:
        """`transpose`. Each value includes the running sum, and each mask tells only of what was added to that."""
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
) -> Callable[..., Cotangents]:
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
    def pull(cotangents: Cotangents, so_far: Sequence[Tangent] = ()) -> Cotangents:
        sums: dict[Value, list[Cotangent]] = defaultdict(list)

        def accumulate(values: Sequence[Tangent], terms: Cotangents) -> None:
            for value, term in zip(values, terms, strict=True):
                if value is not None and term is not None and value in linear:
                    sums[value].append(term)

        accumulate(seeds, [*map(running, so_far), *[None] * (len(seeds) - len(so_far))])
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
                    before = [
                        total_of(sums.pop(x)).cleaned() if x in sums and is_large(x) else None for x in node.inputs
                    ]
                    found = node.primitive.pull(
                        Pull(given, flags, needed, values_of(before)), *node.inputs, **node.params
                    )
                    accumulate(node.inputs, list(map(continued, before, found)))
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
    return values_of(pull_through(graph, inputs, Pull(plain(cotangents), linear, [False] * len(linear), ())))


def pull_through(graph: Graph, inputs: Sequence[Value], pull: Pull) -> Cotangents:
    """`transpose`, on cotangents that know what is discarded."""
    seeds = [Value(x.type) if flag else None for x, flag in zip(inputs, pull.linear, strict=True)]
    token = current_effects.set(None)  # They have already happened, on the way forward.
    try:
        outputs = graph(*(x if seed is None else seed for x, seed in zip(inputs, seeds)))
    finally:
        current_effects.reset(token)
    return masked_pullback(seeds, outputs, pull.wanted)(pull.cotangents, pull.so_far)
