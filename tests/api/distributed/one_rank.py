"""Runs every collective through NCCL as the only rank, with neither mpiexec nor an MPI library.

A lone process ordinarily has its collectives compiled away. This one has a stand-in for the little that MPI does here.
"""

import types

import numpy as np

import cinn
from cinn.prim.distributed import world


class Communicator:
    def Dup(self):
        return self

    def Iallreduce(self, given, wanted, op):
        np.copyto(wanted, given)
        return types.SimpleNamespace(Test=lambda: True)

    def bcast(self, thing):
        return thing


def main():
    job = world.World(0, 1, types.SimpleNamespace(COMM_WORLD=Communicator(), MAX=None, Is_finalized=lambda: False))
    world._joined = lambda: job

    from cinn.lowering.cuda.runtime import nccl
    from tests.api.distributed import rank_cases

    xs = rank_cases.normal(*rank_cases.SHAPE)
    wanted = [twin(xs, 0) for _, twin in rank_cases.TWINS]
    rank_cases.assert_close(cinn.jit(rank_cases.everything, target="cuda")(xs[0]), wanted)
    assert nccl._communicators, "NCCL was never started"
    print("rank 0 of 1 passed")


if __name__ == "__main__":
    main()
