"""Random programs of views, copies and writes, against NumPy. CINN_TEST_EXAMPLES multiplies their number."""

import os

import numpy as np
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import cinn
from cinn.errors import UnsupportedError
from cinn.prim.core.evaluator import evaluate
from tests.tracer.agreement import grid

DERIVED = [
    lambda a: a.T,
    lambda a: a[::-1],
    lambda a: a[..., 1:] if a.shape[-1] > 1 else a,
    lambda a: a[..., ::2],
    lambda a: a[0] if a.ndim > 1 else a[None],
    lambda a: a.reshape(-1),
    lambda a: a.reshape(-1, 2) if a.size % 2 == 0 else a,
    lambda a: a.reshape(a.shape[::-1], order="F"),
    lambda a: a.ravel(),
    lambda a: a.ravel("F"),
    lambda a: a.swapaxes(0, -1),
    lambda a: a.copy(),
    lambda a: np.copy(a),
    lambda a: a * 2,
    lambda a: a[[0, -1]],
    lambda a: a[..., [0, -1]],
    lambda a: np.zeros_like(a),
    lambda a: np.ascontiguousarray(a),
    lambda a: np.asfortranarray(a),
    lambda a: np.where(a > 0, a, 1),
    lambda a: np.concatenate([a, a]),
    lambda a: a.sum(0, keepdims=True),
    lambda a: np.pad(a, 1),
]
WRITES = [
    lambda a, b: a.__iadd__(b.sum()),
    lambda a, b: a.__setitem__(0, b.max()),
    lambda a, b: a.__setitem__(..., a[::-1]),
    lambda a, b: a.__setitem__(a > b.mean(), -1),
    lambda a, b: np.negative(a, out=a, where=a < 0),
    lambda a, b: np.add.at(a, [0, 0], 1),
]
PICK = st.integers(0, 99)
STEPS = st.lists(st.tuples(st.sampled_from(DERIVED + WRITES * 2), PICK, PICK), min_size=3, max_size=10)


def run(steps, x):
    arrays = [x]
    for step, first, second in steps:
        a, b = arrays[-1 - first % min(len(arrays), 3)], arrays[second % len(arrays)]
        step(a, b) if step in WRITES else arrays.append(step(a))
    return [a + 0 for a in arrays]


@settings(max_examples=150 * int(os.environ.get("CINN_TEST_EXAMPLES", "1")))
@given(STEPS, st.sampled_from([(0, 1, 2), (2, 1, 0), (1, 0, 2)]))
def test_every_array_ends_as_in_numpy_unless_the_program_is_refused(steps, axes):
    x = np.round(9 * grid(2, 4, 3)).transpose(axes)
    numbers = [((DERIVED + WRITES).index(step), first, second) for step, first, second in steps]

    def program(x):
        return run([((DERIVED + WRITES)[n], first, second) for n, first, second in numbers], x)

    try:
        graph = cinn.make_graph(program)(x)
    except UnsupportedError as error:
        assert "reshape of the other" in str(error)
        reject()
    for got, want in zip(evaluate(graph, x.copy()), program(x)):
        np.testing.assert_array_equal(got, want, strict=True)
