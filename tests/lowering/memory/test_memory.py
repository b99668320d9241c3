import random
from types import SimpleNamespace

import numpy as np
import pytest

from cinn.lowering.ir.program import Buffer
from cinn.lowering.memory.workspace import dependencies, plan_workspace, waves


def internal(size=1024):
    return Buffer("internal", (size,), np.dtype("u1"))


def step(reads, writes, overwrites=False, ordered=False):
    return SimpleNamespace(reads=reads, writes=writes, overwrites=overwrites, ordered=ordered)


def test_pieces_of_one_buffer_are_written_at_once_and_read_after_all():
    whole = internal()
    steps = [step([], [whole]), step([], [whole]), step([whole], [internal()])]
    assert dependencies(steps) == [set(), set(), {0, 1}]
    assert waves(steps) == [range(2), range(2, 3)]


def test_an_update_in_place_waits_for_the_readers_of_the_old_value():
    x = internal()
    steps = [step([], [x]), step([x], [internal()]), step([], [x], overwrites=True), step([x], [internal()])]
    assert dependencies(steps)[2:] == [{0, 1}, {2}]


def test_effects_keep_their_order():
    assert dependencies([step([], [], ordered=True), step([], []), step([], [], ordered=True)]) == [set(), set(), {0}]


def test_a_chain_needs_two_buffers():
    buffers = [internal() for _ in range(50)]
    assert plan_workspace([step(buffers[n - 1 : n], [buffers[n]]) for n in range(50)]).nbytes == 2048


@pytest.mark.parametrize("seed", range(10))
def test_no_valid_order_lets_a_buffer_be_overwritten_before_its_last_reader(seed):
    rng, buffers, steps = random.Random(seed), [], []
    for _ in range(40):
        reads = rng.sample(buffers[-6:], min(len(buffers), rng.randint(0, 2)))
        buffers.append(internal(256 * rng.randint(1, 5)))
        steps.append(step(reads, buffers[-1:]))
    plan = plan_workspace(steps)
    assert plan.nbytes < sum(buffer.nbytes for buffer in buffers)
    for _ in range(20):
        memory, done = np.full(plan.nbytes, -1), set()
        while len(done) < len(steps):
            number = rng.choice([n for n in range(len(steps)) if n not in done and plan.after[n] <= done])
            memory[plan.offsets[buffers[number]] :][: buffers[number].nbytes] = number
            for buffer in steps[number].reads:
                assert (memory[plan.offsets[buffer] :][: buffer.nbytes] == buffers.index(buffer)).all()
            done.add(number)
