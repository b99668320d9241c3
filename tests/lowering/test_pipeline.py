import re

import numpy as np
import pytest

import cinn
from cinn.lowering import pipeline


def tiny_loop(x):
    return cinn.lax.fori_loop(0, 1000, lambda _, y: y * 0.5 + 1, x)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("function", "x"), [(tiny_loop, np.ones(3)), (lambda x: np.tanh(x @ x), np.ones((64, 64), np.float16))]
)
def test_the_text_shows_the_kernels_that_run(function, x, name):
    lowered = cinn.jit(function).lower(x, target=name)
    launched = set(re.findall(r"= launch (\w+)", lowered.as_text()))
    assert launched == {line.name for line in cinn.explain(function, x, target=name).lines if line.kind == "kernel"}
    assert all(kernel in lowered.source for kernel in launched)


def test_a_bug_that_only_symbolic_sizes_meet_is_not_swallowed(monkeypatch):
    def faulty(program, *_):
        if type(program.inputs[0].shape[0]) is not int:
            raise KeyError("a bug")
        return program

    monkeypatch.setattr(pipeline, "donate", faulty)
    with pytest.raises(KeyError, match="a bug"):
        cinn.jit(lambda x: x + 1, dynamic_axes={"x": {0: "n"}}).lower(np.ones(5))
