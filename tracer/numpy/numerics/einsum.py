"""Sums of products over labelled axes, taken two arrays at a time."""

from __future__ import annotations

import itertools
import math
import string
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.composites.arithmetic import widen
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import iota
from cinn.prim.ops.elementwise import cast
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.ops.reductions import kept_axes, matmul, reduce
from cinn.prim.symbolic.sizes import distinct, structural
from cinn.tracer.core.axes import as_axes
from cinn.tracer.core.operands import as_value, static
from cinn.tracer.core.promotion import can_cast, promote, result_type
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.core.views import RealStep, Strides
from cinn.tracer.dispatch.entries import Raw, as_views, function

Labels = tuple[Hashable, ...]
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Term(NamedTuple):
    x: Value
    labels: Labels

    def arranged(self, labels: Sequence[Hashable]) -> Value:
        return layout.transpose(self.x, [self.labels.index(label) for label in labels])

    def summed(self, needed: set[Hashable]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(reduce("add", self.x, axes), tuple(label for label in self.labels if label in needed))


def _contracted(a: _Term, b: _Term, needed: set[Hashable], preferred: Labels) -> _Term:
    """The product, summed over all labels but the `needed`. Where it is free, its axes follow the `preferred` order."""
    a, b = a.summed(needed | set(b.labels)), b.summed(needed | set(a.labels))
    sizes = dict(zip((*a.labels, *b.labels), (*a.x.shape, *b.x.shape)))
    rank = {label: place for place, label in enumerate(preferred)}
    own_a, own_b = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    if own_a and own_b and rank.get(own_a[-1], -1) > rank.get(own_b[-1], len(rank)):
        a, b, own_a, own_b = b, a, own_b, own_a
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    count, rows, depth, columns = (math.prod(sizes[label] for label in group) for group in (batch, own_a, inner, own_b))
    if depth == 1 or (count != 1 and 1 in (rows, columns)):  # Nothing is reused, and a plain sum fuses.
        large, small = (b, a) if rows == 1 and columns != 1 else (a, b)
        labels = tuple(dict.fromkeys((*large.labels, *small.labels)))

        def spread(term: _Term) -> Value:
            axes = [axis for axis, label in enumerate(labels) if label in term.labels]
            return layout.broadcast(
                widen(term.arranged([labels[n] for n in axes])), tuple(sizes[label] for label in labels), axes
            )

        total = _Term(spread(a) * spread(b), labels).summed(needed)
        return _Term(cast(total.x, a.x.dtype), total.labels)
    leading = [sizes[label] for label in batch]
    left = layout.reshape(a.arranged([*batch, *own_a, *inner]), (*leading, rows, depth))
    right = layout.reshape(b.arranged([*batch, *inner, *own_b]), (*leading, depth, columns))
    labels = (*batch, *own_a, *own_b)
    return _Term(layout.reshape(matmul(left, right), [sizes[label] for label in labels]), labels)


def _order(terms: Sequence[_Term], output: Labels, sizes: dict[Hashable, Any]) -> list[tuple[int, ...]]:
    if len(terms) < 3 or len(sizes) > len(_LETTERS):
        return [tuple(range(len(terms)))]
    letters = dict(zip(sizes, _LETTERS))
    *inputs, result = ("".join(letters[label] for label in labels) for labels in (*(t.labels for t in terms), output))
    # A symbolic size counts as a large one.
    models = [np.broadcast_to(False, [n if type(n) is int else 128 for n in term.x.shape]) for term in terms]
    search: Any = ("optimal" if len(terms) < 6 else "greedy", 2**62)
    return np.einsum_path(f"{','.join(inputs)}->{result}", *models, optimize=search)[0][1:]


def _without_repeats(term: _Term) -> _Term:
    for label in [label for label, count in Counter(term.labels).items() if count > 1]:
        axes = [axis for axis, other in enumerate(term.labels) if other == label]
        if len(distinct(term.x.shape[axis] for axis in axes)) > 1:
            raise ShapeError(f"The axes labelled {label!r} of {term.x.type} differ in size.")
        diagonal = gather(term.x, [iota((term.x.shape[axes[0]],))] * len(axes), axes)
        term = _Term(diagonal, (label, *(other for other in term.labels if other != label)))
    return term


@structural
def contract(arrays: Sequence[Value], labels: Sequence[Labels], output: Labels) -> Value:
    """The sum of products of arrays of one dtype. An axis of size 1 broadcasts against others with its label."""
    if arrays[0].dtype == dtypes.bool_:
        return cast(contract([cast(x, dtypes.float32) for x in arrays], labels, output), dtypes.bool_)
    terms = [_without_repeats(_Term(*pair)) for pair in zip(arrays, labels)]
    sizes: dict[Hashable, Any] = {}
    for label, size in (pair for term in terms for pair in zip(term.labels, term.x.shape)):
        if size != 1 and sizes.get(label, 1) not in (1, size):
            raise ShapeError(f"The axes labelled {label!r} have the sizes {sizes[label]} and {size}.")
        sizes[label] = sizes.get(label, 1) if size == 1 else size
    for number, term in enumerate(terms):
        real = tuple(label for label, size in zip(term.labels, term.x.shape) if size == sizes[label])
        terms[number] = _Term(layout.reshape(term.x, [sizes[label] for label in real]), real)
    for step in _order(terms, output, sizes):
        result, *group = (terms[number] for number in sorted(step))
        terms = [term for number, term in enumerate(terms) if number not in step]
        while group:
            other, *group = group
            needed = {*output, *(label for term in (*terms, *group) for label in term.labels)}
            result = _contracted(result, other, needed, output)
        terms.append(result)
    return terms[0].summed(set(output)).arranged(output)


def _letters(text: str) -> list[Any]:
    head, dots, tail = text.partition("...")
    if not set(head + tail) <= set(_LETTERS):
        raise ShapeError(f"The subscripts {text!r} may hold only letters and one '...'.")
    return [*head, *[Ellipsis] * bool(dots), *tail]


def _parsed(operands: Sequence[Any]) -> tuple[list[Value], list[Labels], Labels]:
    if not operands:
        raise ShapeError("`einsum` needs subscripts and arrays.")
    if isinstance(operands[0], str):
        inputs, arrow, result = operands[0].replace(" ", "").partition("->")
        given, lists, output = operands[1:], list(map(_letters, inputs.split(","))), _letters(result) if arrow else None
    else:
        given, lists = operands[: len(operands) // 2 * 2 : 2], [list(static(item)) for item in operands[1::2]]
        output = list(static(operands[-1])) if len(operands) % 2 else None
    arrays = [as_value(x) for x in given]
    if len(arrays) != len(lists):
        raise ShapeError(f"`einsum` has subscripts for {len(lists)} arrays, but was given {len(arrays)}.")
    spare = [x.ndim - len(items) + items.count(Ellipsis) for x, items in zip(arrays, lists)]
    for x, items, count in zip(arrays, lists, spare):
        if count < 0 or (count and Ellipsis not in items) or items.count(Ellipsis) > 1:
            raise ShapeError(f"The subscripts {items} do not fit {x.type}.")
    counts = Counter(label for items in lists for label in items if label is not Ellipsis)
    if output is None:
        output = [Ellipsis, *sorted(label for label, count in counts.items() if count == 1)]
    if (
        len(set(output)) < len(output)
        or not set(output) <= {*counts, Ellipsis}
        or (max(spare) and Ellipsis not in output)
    ):
        raise ShapeError(f"The output {output} must name axes of the inputs, once each, and keep their '...'.")

    def expanded(items: list[Any], count: int) -> Labels:
        dots = [f"...[{place}]" for place in range(-count, 0)]
        return tuple(label for item in items for label in (dots if item is Ellipsis else [item]))

    return arrays, list(map(expanded, lists, spare)), expanded(output, max(spare))


class _Diagonal(NamedTuple):
    """The view that repeated labels make. It is a ViewMap."""

    labels: Labels
    output: Labels

    def read(self, parent: Value) -> Value:
        return contract([parent], [self.labels], self.output)

    def write(self, parent: Value, update: Value) -> Value:
        indices = [iota(update.shape, self.output.index(label)) for label in self.labels]
        return scatter(parent, update, indices, range(parent.ndim))

    def strides(self, strides: Strides) -> Strides:
        return tuple(sum(step for step, own in zip(strides, self.labels) if own == label) for label in self.output)

    def real_steps(self) -> list[RealStep]:
        return [(np.einsum, *([self.labels.index(label) for label in each] for each in self))]


@function("einsum")
def einsum(
    *operands: Raw,
    out: None = None,
    optimize: Any = False,
    dtype: DType | None = None,
    order: str = "K",
    casting: str = "safe",
    precision: Any = None,
    preferred_element_type: DType | None = None,
) -> Any:
    """The order of the contractions is always optimised."""
    arrays, labels, output = _parsed(operands)
    if dtype is not None and not all(can_cast(x.dtype, dtype, casting) for x in arrays):
        raise DTypeError(f"Cannot cast the operands of `einsum` to {dtype} by rule {casting!r}.")
    dtype = dtype or preferred_element_type or result_type(*arrays)
    source = operands[isinstance(operands[0], str)]
    if len(arrays) == 1 and set(labels[0]) == set(output) and type(source) is Tracer and dtype == source.dtype:
        if len(labels[0]) > len(output):  # With nothing to sum, NumPy gives a view.
            return source.viewed_at(contract(arrays, labels, output), _Diagonal(labels[0], output))
        placeholder = Value(arrays[0].type)
        return as_views(contract([placeholder], labels, output), {placeholder: source})
    return contract([cast(x, dtype) for x in arrays], labels, output)


@function("lax.dot_general")
def dot_general(
    lhs: Value, rhs: Value, dimension_numbers: Any, precision: Any = None, preferred_element_type: DType | None = None
) -> Value:
    """Sums over the first pair of lists of axes. The second pair are batch axes, which come first in the result."""
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    paired_a, paired_b = as_axes((*batch_a, *summed_a), lhs.ndim), as_axes((*batch_b, *summed_b), rhs.ndim)
    if len(batch_a) != len(batch_b) or [lhs.shape[n] for n in paired_a] != [rhs.shape[n] for n in paired_b]:
        raise ShapeError(f"The axes {dimension_numbers} of {lhs.type} and {rhs.type} do not match.")
    partners = dict(zip(paired_b, paired_a))
    right = tuple(partners.get(axis, lhs.ndim + axis) for axis in range(rhs.ndim))
    output = (*paired_a[: len(batch_a)], *kept_axes(lhs.ndim, paired_a), *(n for n in right if n >= lhs.ndim))
    dtype = preferred_element_type or result_type(lhs, rhs)
    return contract([cast(lhs, dtype), cast(rhs, dtype)], [tuple(range(lhs.ndim)), right], output)


@function("lax.dot")
def _dot(
    lhs: Value,
    rhs: Value,
    precision: Any = None,
    preferred_element_type: DType | None = None,
    *,
    dimension_numbers: Any = None,
) -> Value:
    return dot_general(lhs, rhs, dimension_numbers or (((-1,), (0,)), ((), ())), None, preferred_element_type)


@function("lax.batch_matmul")
def _batch_matmul(lhs: Value, rhs: Value, precision: Any = None) -> Value:
    return dot_general(lhs, rhs, (((-1,), (-2,)), (range(lhs.ndim - 2), range(rhs.ndim - 2))))


@function("linalg.multi_dot")
def multi_dot(arrays: Sequence[Value], *, out: None = None) -> Value:
    if len(arrays) < 2 or any(x.ndim != 2 for x in arrays[1:-1]) or not {arrays[0].ndim, arrays[-1].ndim} <= {1, 2}:
        raise ShapeError("`multi_dot` needs at least two matrices, of which the first and the last may be vectors.")
    if any(a.shape[-1] != b.shape[0] for a, b in itertools.pairwise(arrays)):
        raise ShapeError(f"Cannot multiply the matrices {', '.join(str(x.type) for x in arrays)}.")
    labels: list[Labels] = [(n, n + 1) for n in range(len(arrays))]
    labels[0], labels[-1] = labels[0][-arrays[0].ndim :], labels[-1][: arrays[-1].ndim]
    return contract(promote(*arrays), labels, (*labels[0][:-1], *labels[-1][1:]))
