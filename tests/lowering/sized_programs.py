"""The random programs of `programs`, with symbolic sizes among their axes."""

import math

import numpy as np

from cinn.prim.core import graph
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.symbolic.sizes import Sizes, at_least_zero, is_symbolic, traced_sizes
from cinn.tracer.dispatch.subscripts import slice_window
from tests.lowering.programs import MOST_ELEMENTS, Maker


def _value(size):
    return size.value if is_symbolic(size) else size


def _count(shape):
    return math.prod(map(_value, shape))


class SizedMaker(Maker):
    def __init__(self, seed):
        super().__init__(seed)
        self.symbols = Sizes()
        self.sizes[0] = self.symbols.add("n", 7)
        if seed % 3 == 0:
            self.sizes[1] = self.symbols.add("m", 11)
        # Every symbol must be the size of some input's axis.
        self.inputs += [Value(ArrayType((size,), self.dtype)) for size in self.sizes if is_symbolic(size)]

    def shape(self):
        while _count(shape := self.random.choices(self.sizes, k=self.random.randint(1, 3))) > MOST_ELEMENTS // 8:
            pass
        return tuple(shape)

    def like(self, shape):
        if not is_symbolic(*shape):
            return super().like(shape)
        known = [x for x in self.values if x.shape == shape]
        if known and self.random.random() < 0.8:
            return self.random.choice(known)
        self.inputs.append(Value(ArrayType(shape, self.dtype)))
        self.values.append(self.inputs[-1])
        return self.inputs[-1]

    def window(self, x):
        def bound():
            return self.random.choice([None, None, None, 1, 2, -1, -3])

        windows = [slice(bound(), bound(), self.random.choice([1, 1, 1, 2, -1, -2])) for _ in x.shape]
        found = list(map(slice_window, windows, x.shape))
        return zip(*(each if _value(each[1]) else (0, size, 1) for each, size in zip(found, x.shape)))

    def reshaping(self, x):
        cut = self.random.randint(0, x.ndim)
        merged = (math.prod(x.shape[:cut]), math.prod(x.shape[cut:]))
        return layout.reshape(x, self.random.choice([merged, merged, (x.size,), self.random.sample(x.shape, x.ndim)]))

    def stencil(self, x):
        axis = self.random.randrange(x.ndim)
        size = at_least_zero(x.shape[axis] - 2)
        if not _value(size):
            return x
        return self.small(layout.slice_axis(x, axis, 0, size) - layout.slice_axis(x, axis, 2, size))

    def with_size(self, x):
        size = full(x.shape, self.random.choice(x.shape) - 3, np.dtype("i8"))
        return self.small(x + e.cast(e.rem(size, 5), x.dtype))


def sized_program(seed):
    """A graph with the sizes `n` and perhaps `m`, and a function that gives arrays for it once it is specialised."""
    maker = SizedMaker(seed)
    names = [step.__name__ for step in Maker.STEPS] + ["with_size"]
    token = traced_sizes.set(maker.symbols)
    maker.symbols.structural = True
    try:
        with graph.Scope() as scope:
            maker.like((maker.sizes[0], *maker.shape()[1:]))
            steps = maker.random.choice([names, maker.random.sample(names, 5)])
            for _ in range(maker.random.randint(2, 10)):
                x = maker.pick()
                y = getattr(maker, maker.random.choice(steps))(x if x.ndim else layout.reshape(x, (1,)))
                if 0 < _count(y.shape) <= MOST_ELEMENTS and y.ndim <= 4:
                    maker.values.append(y)
            outputs = [maker.values[-1], *maker.random.choices(maker.values, k=maker.random.randint(0, 3))]
        program = scope.close(maker.inputs, outputs)[0]
    finally:
        traced_sizes.reset(token)
    maker.symbols.close()
    rng = np.random.default_rng(seed)
    return program, lambda fixed: [rng.integers(-6, 7, x.shape).astype(x.dtype) for x in fixed.inputs]
