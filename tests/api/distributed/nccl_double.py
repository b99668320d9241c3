"""Runs the ranks' cases on the target `cuda`, with the driver's test double and a double of CuPy's NCCL bindings.

Each call is queued on the stream that it names, and moves its data through MPI when the double's device gets to it.
"""

import ctypes
import sys
import types

import numpy as np
from mpi4py import MPI

from tests.lowering.cuda import driver_double as driver

# As in nccl.h.
TYPES = {"INT8": 0, "UINT8": 1, "INT32": 2, "UINT32": 3, "INT64": 4, "UINT64": 5, "FLOAT32": 7, "FLOAT64": 8}
OPS = {"SUM": 0, "PROD": 1, "MAX": 2, "MIN": 3}
DTYPES = {code: np.dtype(name.lower()) for name, code in TYPES.items()}
MPI_OPS = {code: getattr(MPI, name) for name, code in OPS.items()}

group = []  # the sends and receives since groupStart, within one list
streams = set()


def array(address, count, datatype):
    nbytes = count * DTYPES[datatype].itemsize
    assert any(start <= address <= start + size - nbytes for start, (size, _) in driver.allocations.items())
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), DTYPES[datatype])


def queue(stream, work, *arguments):
    assert type(stream) is int
    streams.add(stream)
    driver.submit(stream, lambda: work(*arguments))


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        self.comm = MPI.COMM_WORLD.Dup()
        assert (ndev, commId, rank) == (self.comm.size, b"made on rank 0", self.comm.rank)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        x, y = array(sendbuf, count, datatype), array(recvbuf, count, datatype)
        queue(stream, self.comm.Allreduce, x, y, MPI_OPS[op])

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        x, y = array(sendbuf, count, datatype), array(recvbuf, count, datatype)
        queue(stream, self.comm.Reduce, x, y, MPI_OPS[op], root)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        x, y = array(sendbuf, recvcount * self.comm.size, datatype), array(recvbuf, recvcount, datatype)
        queue(stream, self.comm.Reduce_scatter_block, x, y, MPI_OPS[op])

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        x, y = array(sendbuff, count, datatype), array(recvbuff, count, datatype)
        queue(stream, lambda: np.copyto(y, self.comm.bcast(x, root)))

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        x, y = array(sendbuf, count, datatype), array(recvbuf, count * self.comm.size, datatype)
        queue(stream, self.comm.Allgather, x, y)

    def send(self, sendbuf, count, datatype, peer, stream):
        group[0].append((self.comm.Isend, array(sendbuf, count, datatype), peer, stream))

    def recv(self, recvbuf, count, datatype, peer, stream):
        group[0].append((self.comm.Irecv, array(recvbuf, count, datatype), peer, stream))


def end_group():
    calls = group.pop()
    (stream,) = {call[-1] for call in calls}
    queue(stream, lambda: MPI.Request.Waitall([start(data, peer) for start, data, peer, _ in calls]))


def install():
    from cinn.lowering.cuda.runtime import nccl

    double = types.SimpleNamespace(
        NcclCommunicator=NcclCommunicator,
        get_unique_id=lambda: f"made on rank {MPI.COMM_WORLD.rank}".encode(),
        groupStart=lambda: group.append([]),
        groupEnd=end_group,
        **{f"NCCL_{name}": code for name, code in (TYPES | OPS).items()},
    )
    nccl.library = lambda: double


def main():
    import cupy

    from cinn.lowering.cuda.runtime import device
    from cinn.lowering.cuda.schedule.streams import COMMUNICATION
    from tests.api.distributed import rank_cases

    install()
    rank_cases.values_match_one_process()
    assert streams == {int(device.current().side_streams(COMMUNICATION)[-1])}
    total = rank_cases.dist.all_reduce(cupy.asarray(np.arange(3.0)))
    assert isinstance(total, cupy.ndarray) and total.get().tolist() == [0, rank_cases.SIZE, 2 * rank_cases.SIZE]
    rank_cases.main(sys.argv[1:])
    assert not driver.failures, driver.failures


if __name__ == "__main__":
    main()
