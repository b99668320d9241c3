"""The innermost loop, which runs a vector at a time, and what both CPU schedules know about a kernel."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from cinn.lowering.cpu.codegen import accesses
from cinn.lowering.cpu.codegen.arithmetic import memory_type
from cinn.lowering.cpu.codegen.frame import LoopContext, State
from cinn.lowering.cpu.llvm.emit import Reg, i64
from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.fusion.costs import operation_cost
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Apply, Load, Reduction, Scalar, Stage, walk
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.symbolic.algebra import Symbol, stride
from cinn.prim.symbolic.sizes import always_divides, is_symbolic, typical

Body = Callable[[LoopContext, State], State]
_TRANSCENDENTAL = 20  # the least cost of such a function
_MOST_DOUBLED, _MOST_QUADRUPLED = 320, 48  # scalars, beyond which spills cost more than the waits


def lanes_for(kernel: Kernel, extent: int) -> int:
    """Up to four registers of the narrowest type that the kernel computes in, but no more than `extent` needs."""
    sizes = [x.dtype.itemsize for x in kernel.scalars if isinstance(x, Apply | Load) and x.dtype != dtypes.bool_]
    most = HOST.vector_bytes // max(min(sizes, default=4), 4)
    if HOST.vector_bytes >= 32 and len(kernel.scalars) <= _MOST_DOUBLED:
        most *= _side_by_side(kernel, extent, most)
    return most if is_symbolic(extent) else min(most, 1 << (extent - 1).bit_length())


def _side_by_side(kernel: Kernel, extent: int, lanes: int) -> int:
    """Math routines and reductions are long chains, and several registers side by side hide each other's waits."""
    routines = [x for x in kernel.scalars if isinstance(x, Apply) and operation_cost(x.op) >= _TRANSCENDENTAL]
    combiners = {x.combiner.name for stage in kernel.stages for x in stage.reductions if len(x.operands) == 1}
    is_small = len(kernel.scalars) <= _MOST_QUADRUPLED
    if HOST.vector_bytes == 32:
        return 4 if routines and is_small and always_divides(4 * lanes, extent) else 2 if routines or combiners else 1
    # With AVX-512 a plain sum already keeps up with the cache, and the idle lanes of a short row cost more.
    if any(kernel.along_rows or not x.depends <= set(kernel.rows) for x in routines):
        return 2 if always_divides(2 * lanes, extent) or typical(extent) >= 32 * lanes else 1
    return 4 if combiners - {"add"} and is_small and not kernel.along_rows and typical(extent) >= 16 * lanes else 1


def work(roots: Iterable[Scalar], known: Container[Scalar] = ()) -> int:
    """Roughly how many instructions it takes to compute `roots`."""
    total = 0
    for scalar in walk(roots, known):
        if isinstance(scalar, Apply):
            total += operation_cost(scalar.op)
        elif isinstance(scalar, Load):
            total += 8 if scalar.operands else 1
        elif isinstance(scalar, Reduction):
            total += 4
    return total


def has_masks() -> bool:
    """Whether a masked access costs no more than a plain one."""
    return HOST.vector_bytes == 64


def needs_whole_vectors(stage: Stage, along: Symbol) -> bool:
    """Whether some access of the stage is much slower under a mask."""
    loads = [scalar.index for scalar in walk(stage.roots, opaque=Reduction) if isinstance(scalar, Load)]
    interleaved = any(accesses.is_interleaved(index, along) for index in (*loads, *(s.index for s in stage.stores)))
    return interleaved or any(map(accesses.streams, stage.stores))


def sweep(
    frame: LoopContext,
    along: Symbol,
    span: tuple[Reg | int, Reg | int],
    lanes: int,
    body: Body,
    state: Sequence[Reg] = (),
    *,
    ragged: bool,
    split: bool = False,
) -> State:
    """Runs `body` on each vector of the non-empty range `span` of `along`, threading `state` through.

    Unless it is `ragged`, the range is a whole number of vectors. With `split`, only the last vector is masked, at
    the price of a second copy of the code.
    """
    f, (start, stop) = frame.f, span
    if type(start) is int and type(stop) is int and stop - start <= lanes:
        active = accesses.first_lanes(stop - start, lanes) if stop - start < lanes else None
        return body(frame.vectorised(along, i64(start), lanes, active), list(state))

    def remaining(first: Reg) -> Reg:
        left = frame.f.convert("trunc", i64(frame.least(f.binary("sub", i64(stop), first), lanes)), "i32")
        return f.compare("icmp slt", accesses.ramp("i32", lanes), f.splat(left, lanes))

    def run(end: Reg | int, masked: bool) -> State:
        with f.loop(start, end, lanes, state) as loop:
            active = remaining(loop.index) if masked else None
            loop.next = body(frame.vectorised(along, loop.index, lanes, active), loop.values)
        return loop.values

    if not ragged or lanes == 1 or (has_masks() and not split):
        return run(stop, ragged and lanes > 1)
    if type(start) is int and type(stop) is int:
        rest = (stop - start) % lanes
        whole = run(stop - rest, False)
        return body(frame.vectorised(along, i64(stop - rest), lanes, accesses.first_lanes(rest, lanes)), whole)
    end = f.binary("sub", i64(stop), f.binary("and", f.binary("sub", i64(stop), i64(start)), lanes - 1))
    whole = f.when(f.compare("icmp slt", i64(start), end), lambda: run(end, False), state)
    last = f.compare("icmp slt", end, i64(stop))
    return f.when(last, lambda: body(frame.vectorised(along, end, lanes, remaining(end)), whole), whole)


def streamed_loads(roots: Iterable[Scalar], along: Symbol) -> list[Load]:
    """The loads that walk a large array along `along`, but not those that closely follow another, as in a stencil."""
    found: list[Load] = []
    reach = HOST.l2_bytes // 64
    for scalar in walk(roots, opaque=Reduction):
        if isinstance(scalar, Load) and scalar.param.bulky and not scalar.operands:
            gaps = {other: scalar.index - other.index for other in found if other.param == scalar.param}
            near = {other: gap for other, gap in gaps.items() if isinstance(gap, int) and abs(gap) < reach}
            if stride(scalar.index, along) == 1 and all(gap > 0 for gap in near.values()):
                found = [*(other for other in found if other not in near), scalar]
    return found


class Scratch:
    """Hands out the thread's scratch memory."""

    def __init__(self) -> None:
        self.nbytes = 0

    def array(self, dtype: DType, count: int) -> Callable[[LoopContext, Reg], Reg]:
        """Gives the function from an element's number to its address."""
        start = self.nbytes
        self.nbytes += -(-count * dtype.itemsize // 64) * 64

        def address(frame: LoopContext, number: Reg) -> Reg:
            return frame.f.address(memory_type(dtype), frame.f.address("i8", Reg("ptr", "%scratch"), start), number)

        return address
