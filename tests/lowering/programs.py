"""Random primitive graphs whose arithmetic is exact in any order, so that every target must match bit for bit."""

import math
import random

import numpy as np

from cinn.prim.core import graph
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import constant, full_like, iota
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.ops.reductions import arg_reduce, matmul, reduce

SIZES = [1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 24, 32, 33, 48, 64, 100, 130]
MOST_ELEMENTS = 40_000


class Maker:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dtype = np.dtype(self.random.choice(["f4", "f4", "f4", "f8", "i4", "i8", "i1"]))
        self.sizes = self.random.sample(SIZES, 3)
        self.inputs, self.values = [], []

    def shape(self):
        while math.prod(shape := self.random.choices(self.sizes, k=self.random.randint(1, 3))) > MOST_ELEMENTS:
            pass
        return tuple(shape)

    def like(self, shape):
        known = [x for x in self.values if x.shape == shape]
        if known and self.random.random() < 0.8:
            return self.random.choice(known)
        if self.values and self.random.random() < 0.1:
            return constant(np.arange(math.prod(shape)).reshape(shape) % 5, self.dtype)
        self.inputs.append(Value(ArrayType(shape, self.dtype)))
        self.values.append(self.inputs[-1])
        return self.inputs[-1]

    def pick(self):
        return self.random.choice(self.values[-3:] if self.random.random() < 0.7 else self.values)

    def axes(self, x):
        return sorted(self.random.sample(range(x.ndim), self.random.randint(min(1, x.ndim), x.ndim)))

    def small(self, x):
        """Keeps numbers whole and small, so that sums of them are exact."""
        return e.rem(x, 7)

    def window(self, x):
        starts, shape, steps = [], [], []
        for extent in x.shape:
            step = self.random.choice([1, 1, 1, 1, 2, 3, -1, -2])
            most = (extent - 1) // abs(step) + 1
            size = self.random.choice([most, most, max(most - 1, 1), max(most - 2, 1), 1, self.random.randint(1, most)])
            first = self.random.randint(0, extent - 1 - (size - 1) * abs(step))
            starts.append(first if step > 0 else extent - 1 - first)
            shape.append(size)
            steps.append(step)
        return starts, tuple(shape), steps

    def indices(self, x):
        axes, shape = self.axes(x), self.shape()[: self.random.randint(0, 2)]
        return [e.cast(self.like(shape), np.dtype("i8")) * self.random.choice([1, 5]) + 2 for _ in axes], axes

    def arithmetic(self, x):
        y = self.like(x.shape)
        options = [lambda: self.small(x + y), lambda: self.small(x * y), lambda: e.maximum(x, y), lambda: -x]
        return self.random.choice([*options, lambda: e.select(x < y, x, 3 - e.abs_(y))])()

    def with_broadcast(self, x):
        axes = [axis for axis in range(x.ndim) if self.random.random() < 0.5]
        return self.small(x - layout.broadcast(self.like(tuple(x.shape[axis] for axis in axes)), x.shape, axes))

    def with_position(self, x):
        position = iota(x.shape, self.random.randrange(x.ndim))
        lower = e.select(position <= iota(x.shape, 0) + 1, x, 1)
        return self.random.choice([lower, self.small(x + e.cast(e.rem(position, 5), x.dtype))])

    def reduction(self, x):
        return self.small(reduce(self.random.choice(["add", "add", "maximum", "minimum"]), x, self.axes(x)))

    def normalisation(self, x):
        axes = self.random.choice([self.axes(x), [x.ndim - 1]])
        total = self.small(reduce(self.random.choice(["add", "maximum"]), x, axes, keepdims=True))
        self.values.append(total)
        return self.small(x - total)

    def position_of_extreme(self, x):
        found = arg_reduce(self.random.choice(["maximum", "minimum"]), x, self.random.randrange(x.ndim))
        return e.cast(e.rem(found, 7), x.dtype)

    def transposition(self, x):
        return layout.transpose(x, self.random.sample(range(x.ndim), x.ndim))

    def reshaping(self, x):
        shape, left = [], x.size
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([n for n in range(1, min(left, 200) + 1) if left % n == 0]))
            left //= shape[-1]
        return layout.reshape(x, [*shape, left])

    def widening(self, x):
        axis, size = self.random.randint(0, x.ndim), self.random.choice(self.sizes)
        shape = (*x.shape[:axis], size, *x.shape[axis:])
        return layout.broadcast(x, shape, [other for other in range(len(shape)) if other != axis])

    def slicing(self, x):
        return layout.slice_(x, *self.window(x))

    def stencil(self, x):
        axis = self.random.randrange(x.ndim)
        size = max(x.shape[axis] - 2, 1)
        return self.small(layout.slice_axis(x, axis, 0, size) - layout.slice_axis(x, axis, x.shape[axis] - size, size))

    def update(self, x):
        starts, shape, steps = self.window(x)
        old = layout.slice_(x, starts, shape, steps)
        mirrored = layout.slice_(x, [n - size for n, size in zip(x.shape, shape)], shape)
        new = self.random.choice([lambda: self.like(shape), lambda: -old, lambda: -mirrored, lambda: full_like(old, 2)])
        return layout.update_slice(x, new(), starts, steps)

    def padding(self, x):
        return layout.pad(x, [(self.random.randint(0, 2), self.random.randint(0, 3)) for _ in x.shape], 4)

    def concatenation(self, x):
        if self.random.random() < 0.5:
            axis = self.random.randint(0, x.ndim)
            parts = [x, *(self.like(x.shape) for _ in range(self.random.choice([1, 2, 3, 9])))]
            shape = (*x.shape[:axis], 1, *x.shape[axis:])
            return layout.concatenate([layout.reshape(part, shape) for part in parts], axis)
        axis = self.random.randrange(x.ndim)
        return layout.concatenate([x, self.like(layout.with_size(x.shape, axis, self.random.choice(self.sizes)))], axis)

    def gathering(self, x):
        return gather(x, *self.indices(x))

    def scattering(self, x):
        indices, axes = self.indices(x)
        shape = gather(x, indices, axes).shape
        if math.prod(shape) > MOST_ELEMENTS:
            return x
        op = self.random.choice(["add", "maximum", None])
        updates = self.like(shape) if op else full_like(ArrayType(shape, x.dtype), 5)
        return self.small(scatter(x, updates, indices, axes, op))

    def product(self, x):
        x = x if x.ndim > 1 else layout.reshape(x, (1, x.size))
        shape = (*x.shape[:-2], x.shape[-1], self.random.choice(self.sizes))
        return self.small(matmul(x, self.like(shape))) if math.prod(shape) <= MOST_ELEMENTS else x

    STEPS = (
        *[arithmetic] * 5, *[normalisation, reduction, with_broadcast] * 3, *[update, reshaping, transposition] * 2,
        with_position, position_of_extreme, widening, slicing, stencil, padding, concatenation, gathering, scattering,
        product,
    )  # fmt: skip


def random_program(seed):
    """A graph, and arrays to run it on."""
    maker = Maker(seed)
    with graph.Scope() as scope:
        maker.like(maker.shape())
        steps = maker.random.choice([Maker.STEPS, maker.random.sample(Maker.STEPS, 5)])
        for _ in range(maker.random.randint(2, 14)):
            x = maker.pick()
            y = maker.random.choice(steps)(maker, x if x.ndim else layout.reshape(x, (1,)))
            if y.size <= MOST_ELEMENTS and y.ndim <= 5:
                maker.values.append(y)
        outputs = [maker.values[-1], *maker.random.choices(maker.values, k=maker.random.randint(0, 3))]
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(-6, 7, x.shape).astype(x.dtype) for x in maker.inputs]
    return scope.close(maker.inputs, outputs)[0], arrays
