"""The verifier runs on every program of the suite. These show that it can fail."""

from dataclasses import replace

import numpy as np
import pytest

import cinn
from cinn.lowering import pipeline
from cinn.lowering.ir.nodes import Stage
from cinn.lowering.ir.program import Buffer, Pointer
from cinn.lowering.ir.verify import verify
from cinn.prim.symbolic.algebra import Symbol

X = np.ones((64, 256), np.float32)


def centred(x):
    return x - x.sum(1, keepdims=True)


def with_launch(program, **changes):
    return replace(program, instructions=(replace(program.instructions[0], **changes),))


def with_stages(program, change):
    (kernel,) = program.kernels
    return with_launch(program, kernel=replace(kernel, stages=change(*kernel.stages)))


def with_arguments(program, change):
    return with_launch(program, arguments=change(*program.instructions[0].arguments))


def stored_at(stage, index):
    return replace(stage, stores=(replace(stage.stores[0], index=index),))


DAMAGE = {
    "nothing writes an output": lambda p: replace(p, instructions=()),
    "an output is another output": lambda p: replace(p, outputs=p.outputs * 2),
    "writes to an input": lambda p: with_arguments(p, lambda x, y: (x, x)),
    "gives 1 arguments for 2": lambda p: with_arguments(p, lambda x, y: (x,)),
    "nothing has written": lambda p: with_arguments(p, lambda x, y: (Pointer(Buffer("internal", X.shape, X.dtype)), y)),
    "outside its buffer": lambda p: with_arguments(p, lambda x, y: (x._replace(offset=16), y)),
    "before it is complete": lambda p: with_stages(p, lambda first, second: (second, first)),
    "outside their loops": lambda p: with_stages(p, lambda first, second: (first, stored_at(second, Symbol("z", 4)))),
    "an empty loop": lambda p: with_stages(p, lambda *stages: (*stages, Stage((Symbol("c0", 0),), (), ()))),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_program_is_refused(fault):
    program = cinn.jit(centred).lower(X, target="cpu").program
    verify(program)
    with pytest.raises(AssertionError, match=fault):
        verify(DAMAGE[fault](program))


def test_the_suite_verifies_each_pass(monkeypatch):
    monkeypatch.setattr(pipeline, "donate", lambda program, *_: replace(program, instructions=()))
    with pytest.raises(AssertionError, match="nothing writes an output"):
        cinn.jit(centred).lower(X, target="cpu")
