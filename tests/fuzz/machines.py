"""The CPU target's code and schedules depend on the machine, so the fuzzer stands in for other machines."""

import contextlib
import dataclasses
import os
import random
from unittest import mock

from cinn.lowering.cpu.llvm.host import HOST, X86_LEVELS, pretend


@contextlib.contextmanager
def another_machine(seed):
    """Some caches are smaller than any real one, so that modest arrays take the paths of large ones."""
    pick = random.Random(f"machine {seed}").choice
    host = pick([HOST.limited_to(level) for level in X86_LEVELS if HOST.can_run(level)] or [HOST])
    host = dataclasses.replace(host, l2_bytes=pick([64, 64, 128, 256, 512, 2048]) << 10)
    with pretend(host), mock.patch.dict(os.environ, CINN_NUM_THREADS=str(pick([1, 2, 3, 4, 7, 16]))):
        yield
