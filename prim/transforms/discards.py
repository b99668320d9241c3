"""How each linear primitive passes discarded elements back, so that an infinite or NaN slope there adds nothing.

A cotangent is 0 where its value is discarded. A product with a slope may spoil those zeros, and is then masked again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.core.evaluator import evaluate_value
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import Elementwise, Select, div, gate, maximum, minimum, mul, select
from cinn.prim.ops.indexing import GATHER, SCATTER, gather, scatter
from cinn.prim.ops.literals import IOTA, uniform_value
from cinn.prim.ops.reductions import MATMUL, REDUCE, kept_axes
from cinn.prim.symbolic.sizes import is_symbolic, typical
from cinn.prim.transforms import liveness
from cinn.prim.transforms.cotangents import Cotangent
from cinn.prim.transforms.liveness import Flags, Live

_MOVES = (layout.BROADCAST, layout.RESHAPE, layout.TRANSPOSE, layout.SLICE, layout.UPDATE_SLICE, layout.CONCATENATE)
_MOVES += (GATHER, SCATTER, REDUCE)  # type: ignore[assignment]
_SHORT = 16  # elements of a sum that even a gate's mask is carried through


def may_spoil(node: Node, linear: Sequence[bool]) -> bool:
    """Whether its transpose may turn a zero into a NaN."""
    if node.primitive in (mul, div):
        numbers = [uniform_value(x) for x, flag in zip(node.inputs, linear) if not flag]
        return not all(x is not None and np.isfinite(x) and (x != 0 or node.primitive is mul) for x in numbers)
    return not isinstance(node.primitive, Elementwise) and node.primitive not in _MOVES


def transposed(
    node: Node, given: Sequence[Cotangent | None], linear: Sequence[bool], wanted: Sequence[bool]
) -> list[Cotangent | None]:
    """The cotangents of the node's inputs. Only those that are `wanted` need say what is discarded."""
    primitive, first = node.primitive, next(filter(None, given))
    if primitive is MATMUL and first.firm is not None:
        return _through_product(node, first, linear)
    is_pointwise = isinstance(primitive, Elementwise)
    values = [c and (c.value if is_pointwise else c.cleaned().value) for c in given]
    terms = primitive.transpose(values if primitive.multiple else values[0], linear, *node.inputs, **node.params)
    found: list[Cotangent | None] = []
    for number, term in enumerate(terms):
        if term is None or not linear[number]:
            found.append(None)
        elif is_pointwise:
            found.append(_pointwise(node, number, first, term, may_spoil(node, linear)))
        elif primitive in _MOVES:
            found.append(_moved(node, number, first, term) if wanted[number] else Cotangent(term))
        else:
            found.append(_by_lanes(node, number, given, term))
    return found


def _pointwise(node: Node, number: int, given: Cotangent, term: Value, spoils: bool) -> Cotangent:
    live, firm = given.live, given.firm
    if isinstance(node.primitive, Select):
        narrowed = liveness.where(live, node.inputs[0], number == 1)
        if node.primitive is not gate:
            firm = narrowed if firm is live else liveness.where(firm, node.inputs[0], number == 1)
        live = narrowed
    return Cotangent(term, live, firm, given.is_spoilt or (spoils and live is not None))


def _moved(node: Node, number: int, given: Cotangent, term: Value) -> Cotangent:
    firm = _origins(node, number, given.firm)
    if given.live is given.firm or _is_costly(node, given.live):
        return Cotangent(term, firm, firm)
    return Cotangent(term, _origins(node, number, given.live), firm)


def _is_costly(node: Node, live: Live | None) -> bool:
    """Whether taking the mask through the node needs a pass of its own."""
    if node.primitive is not layout.BROADCAST or live is None:
        return node.primitive in (GATHER, SCATTER)
    summed = kept_axes(len(live.shape), node.params["axes"])
    return bool(math.prod(typical(live.shape[axis]) for axis in summed if live.varies(axis)) > _SHORT)


def _origins(node: Node, number: int, live: Live | None) -> Live | None:
    """The elements of an input that are moved or added to the live elements of the result."""
    primitive, params, x, y = node.primitive, node.params, node.inputs[number], node.outputs[0]
    if primitive is layout.RESHAPE:
        return liveness.reshaped(live, x.shape)
    if primitive is layout.TRANSPOSE:
        return liveness.with_axes(live, x.shape, [params["axes"].index(axis) for axis in range(x.ndim)])
    if primitive is layout.BROADCAST:
        return liveness.with_axes(liveness.any_along(live, kept_axes(y.ndim, params["axes"])), x.shape, params["axes"])
    if primitive is REDUCE:
        kept = kept_axes(x.ndim, params["axes"])
        return liveness.with_axes(live, x.shape, [kept.index(n) if n in kept else None for n in range(x.ndim)])
    if primitive is layout.SLICE:
        return liveness.padded(live, x.shape, **params)
    if primitive is layout.UPDATE_SLICE:
        window = params["starts"], params["steps"], node.inputs[1].shape
        return liveness.sliced(live, *window) if number else liveness.outside(live, x.shape, *window)
    if primitive is layout.CONCATENATE:
        start = (
            [*accumulate((part.shape[params["axis"]] for part in node.inputs[:number]), initial=0)][-1] if live else 0
        )
        return liveness.sliced(live, layout.with_size((0,) * x.ndim, params["axis"], start), (1,) * x.ndim, x.shape)
    if primitive is GATHER:
        return _gathered(live, x, node.inputs[1:], params["axes"])
    return _scattered(live, node, number)


def _gathered(live: Live | None, x: Value, indices: Sequence[Value], axes: Sequence[int]) -> Live | None:
    rank, others = indices[0].ndim, kept_axes(x.ndim, axes)
    chosen = live.whole if live else Flags((1,) * (rank + len(others)), lambda: full((), True, dtypes.bool_))
    rest = dict(zip(others, chosen.shape[rank:]))
    compact = tuple(rest.get(axis, size) for axis, size in enumerate(x.shape))
    counted = _counted_axes(x, indices, axes) if live is None else frozenset()
    if len(counted) == len(axes):
        return None

    def into(total: Value) -> Value:
        picked = (*indices[0].shape, *(total.shape[axis] for axis in others))
        clamped = [minimum(maximum(index, 0), x.shape[axis] - 1) for index, axis in zip(indices, axes)]
        return scatter(total, layout.broadcast_to(chosen.value, picked), clamped, axes, "or")

    flags = Flags(compact, lambda: into(full(compact, False, dtypes.bool_)), chosen)
    flags.into, flags.is_sparse, flags.is_one_row = into, True, not rank
    flags.somewhere = frozenset(axes) - counted if live is None else None
    return liveness.made(x.shape, None, flags)


def _counted_axes(x: Value, indices: Sequence[Value], axes: Sequence[int]) -> frozenset[int]:
    """Axes whose indices are known to take every combination of values, as `rows` does in `x[rows, labels]`."""
    counters = {axis: _counter(index) for axis, index in zip(axes, indices)}
    plain = {axis: n for axis, n in counters.items() if n is not None and indices[0].shape[n] == x.shape[axis]}
    if plain and len(set(plain.values())) == len(plain):
        return frozenset(plain)
    known = {axis: index for axis, index in zip(axes, indices) if liveness.is_constant(index)}
    sizes = [x.shape[axis] for axis in known]
    if not known or is_symbolic(*sizes) or math.prod(sizes) > indices[0].size:
        return frozenset()
    places = np.ravel_multi_index([evaluate_value(index, {}) for index in known.values()], sizes, mode="clip")
    return frozenset(known) if len(np.unique(places)) == math.prod(sizes) else frozenset()


def _counter(index: Value) -> int | None:
    """The axis that `index` counts along, if that is all that it does."""
    node = index.node
    if node is None or node.primitive not in (IOTA, layout.BROADCAST, layout.RESHAPE):
        return None
    if node.primitive is IOTA:
        return int(node.params["axis"])
    if (inner := _counter(node.inputs[0])) is None:
        return None
    if node.primitive is layout.BROADCAST:
        return int(node.params["axes"][inner])
    old, new = ([axis for axis, size in enumerate(y.shape) if size != 1] for y in (node.inputs[0], index))
    keeps_axes = [node.inputs[0].shape[axis] for axis in old] == [index.shape[axis] for axis in new]
    return new[old.index(inner)] if keeps_axes and inner in old else None


def _scattered(live: Live | None, node: Node, number: int) -> Live | None:
    base, updates, *indices = node.inputs
    axes, others = node.params["axes"], kept_axes(base.ndim, node.params["axes"])
    if number == 0 and node.params["op"]:
        return live
    if number == 0 and not indices[0].shape and live and live.flags and live.boxes is None:  # In place, for a loop.
        compact = tuple(base.shape[axis] if axis in axes else size for axis, size in enumerate(live.flags.shape))
        row = full(tuple(compact[axis] for axis in others), False, dtypes.bool_)
        cleared = live.flags.then(compact, lambda x: scatter(layout.broadcast_to(x, compact), row, indices, axes))
        cleared.is_sparse = True
        return liveness.made(base.shape, None, cleared)
    if number == 0:
        compact = tuple(size if axis in axes else 1 for axis, size in enumerate(base.shape))
        none = full((*indices[0].shape, *[1] * len(others)), False, dtypes.bool_)
        kept = Flags(compact, lambda: scatter(full(compact, True, dtypes.bool_), none, indices, axes))
        kept.is_sparse = True
        return liveness.also(live, base.shape, kept)
    found = None
    if live and not (live.whole.is_wasteful and liveness.is_far_smaller(updates.shape, base.shape)):
        spread = tuple(base.shape[axis] if axis in axes else size for axis, size in enumerate(live.whole.shape))
        picked = (*indices[0].shape, *(spread[axis] for axis in others))
        flags = live.whole.then(picked, lambda x: gather(layout.broadcast_to(x, spread), indices, axes))
        flags.is_sparse = False
        found = liveness.made(updates.shape, None, flags)
    if not indices[0].made_by(select):  # An update is dropped by choosing a first index that is out of range.
        return found
    lined = (*indices[0].shape, *[1] * len(others))
    size = base.shape[axes[0]]
    inside = Flags(lined, lambda: layout.reshape((indices[0] >= 0) & (indices[0] < size), lined))
    return liveness.also(found, updates.shape, inside)


def _through_product(node: Node, given: Cotangent, linear: Sequence[bool]) -> list[Cotangent | None]:
    """The other operand loses the rows or columns that meet only discarded elements."""
    side, rank, live = int(linear[1]), node.outputs[0].ndim, given.firm
    assert live is not None
    x, other = node.inputs[side], node.inputs[1 - side]
    # The cotangent of the left operand sums over the result's columns, and that of the right one over its rows.
    summed, kept = (rank - 2, rank - 1) if side else (rank - 1, rank - 2)
    origins = liveness.with_axes(
        liveness.unless_constantly_true(liveness.any_along(live, [summed])),
        x.shape,
        [None if axis == summed else axis for axis in range(rank)],
    )
    # Where a whole matrix may be discarded, either the operand or the result can be masked.
    by_matrices = live.flags is not None or not live.varies(kept) or any(map(live.varies, range(rank - 2)))
    ratio = _SHORT if live.varies(kept) else 1  # Such a result is likely to be masked anyway.
    needs_mask = live.varies(summed) or (by_matrices and ratio * typical(other.size) <= typical(x.size))
    if needs_mask and (met := liveness.unless_constantly_true(liveness.any_along(live, [kept]))):
        other = met.masked(other)
    operands = (other, x) if side else (x, other)
    term = MATMUL.transpose(given.cleaned().value, linear, *operands)[side]
    assert term is not None
    found = Cotangent(term, origins, origins, origins is not None and by_matrices and not needs_mask)
    return [None, found] if side else [found, None]


def _by_lanes(node: Node, number: int, given: Sequence[Cotangent | None], term: Value) -> Cotangent:
    """Any other primitive mixes all its elements, apart from the axes along which it works `lanes` side by side."""
    present = [(y, c.firm) for y, c in zip(node.outputs, given) if c]
    lanes = node.primitive.lanes(*node.inputs, **node.params)
    if lanes is None or any(live is None for _, live in present):
        return Cotangent(term)
    sources = [axis if axis in lanes else None for axis in range(term.ndim)]
    each = (liveness.any_along(live, kept_axes(y.ndim, lanes)) for y, live in present)
    live = liveness.union(liveness.with_axes(part, term.shape, sources) for part in each)
    return Cotangent(term, live, live, live is not None)
