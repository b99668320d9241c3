"""Checks the invariants of kernels and programs. A failure is a bug in the pass that made them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Apply, Load, Reduction, Scalar, Stage, Store, walk
from cinn.lowering.ir.printing import title
from cinn.lowering.ir.program import Buffer, Instruction, Launch, LibraryCall, Nested, Program, View
from cinn.lowering.ir.statements import (
    Declare,
    For,
    If,
    Let,
    LoopKernel,
    Read,
    Statement,
    Variable,
    Write,
    defines,
    needs,
)
from cinn.prim.base import dtypes
from cinn.prim.symbolic import intervals
from cinn.prim.symbolic.algebra import Expr, Index, Symbol, bounds, symbols
from cinn.prim.symbolic.sizes import is_empty, is_symbolic

_OF_MIXED_DTYPES = ("select", "ldexp")
_ON_HALVES = ("cast", "bitcast", "select")


def verify(program: Program) -> None:
    """Raises AssertionError. It asks nothing about a symbolic size, since the answer would become a condition."""
    faults = [f"kernel {kernel.name} {fault}" for kernel in program.kernels for fault in _kernel_faults(kernel)]
    if len({*program.outputs}) < len(program.outputs):
        faults.append("an output is another output")
    faults += _program_faults(program, set(program.inputs) - program.donated - set(program.outputs))
    if faults:
        raise AssertionError("\n".join(dict.fromkeys(faults)))


def _kernel_faults(kernel: Kernel) -> Iterator[str]:
    if kernel.code:  # Its general form has been verified.
        return
    if [param.number for param in kernel.params] != list(range(len(kernel.params))):
        yield "numbers its parameters out of order"
    if isinstance(kernel, LoopKernel):
        yield from _block_faults(kernel.body, {kernel.unit})
    for scalar in kernel.scalars:
        if scalar.dtype in dtypes.COMPLEX:
            yield "holds a complex number"
        if isinstance(scalar, Load) and (scalar.param not in kernel.params or scalar.dtype != scalar.param.dtype):
            yield f"loads {scalar.dtype} through {scalar.param}"
        if isinstance(scalar, Apply):
            given = {operand.dtype for operand in scalar.operands}
            if len(given) > 1 and scalar.op not in _OF_MIXED_DTYPES:
                yield f"applies `{scalar.op}` to several dtypes"
            if any(dtype in dtypes.HALF for dtype in given) and scalar.op not in _ON_HALVES:
                yield f"applies `{scalar.op}` in half precision"
    unfinished = {reduction for stage in kernel.stages for reduction in stage.reductions}
    seen: set[Scalar] = set()
    for stage in kernel.stages:
        yield from _stage_faults(kernel, stage)
        needed = list(walk(stage.roots, seen, opaque=Reduction))
        if not unfinished.isdisjoint(needed):
            yield "reads a reduction before it is complete"
        seen.update(needed)
        unfinished.difference_update(stage.reductions)


def _block_faults(block: Sequence[Statement], defined: set[Any], results: Sequence[Scalar] = ()) -> Iterator[str]:
    """`defined` has the variables and local arrays in scope."""
    defined = set(defined)

    def undefined(roots: Iterable[Scalar]) -> Iterator[str]:
        for x in walk(roots, defined):
            defined.add(x)
            if isinstance(x, Variable):
                yield "uses a variable outside its statement"

    for it in block:
        if isinstance(it, If):
            yield from undefined([it.condition])
            yield from _block_faults(it.if_true, defined, [each.if_true for each in it.results])
            yield from _block_faults(it.if_false, defined, [each.if_false for each in it.results])
        elif isinstance(it, For):
            yield from undefined([it.start, it.stop, *(carry.first for carry in it.carries)])
            own = {it.counter, *(carry.variable for carry in it.carries)}
            yield from _block_faults(it.body, defined | own, [carry.following for carry in it.carries])
            if any(len({c.variable.dtype, c.first.dtype, c.following.dtype}) > 1 for c in it.carries):
                yield "changes the dtype of a carry"
        else:
            yield from undefined([it.value] if isinstance(it, Let) else needs(it))
        if isinstance(it, Read | Write) and not (it.element.memory.param or it.element.memory in defined):
            yield "uses a local array outside its block"
        if isinstance(it, Write) and (
            it.value.dtype != (to := it.element.memory).dtype or (to.param and not to.param.written)
        ):
            yield f"stores {it.value.dtype} through {to.param}"
        made = (
            [it.memory]
            if isinstance(it, Declare)
            else [c.result for c in it.carries]
            if isinstance(it, For)
            else defines(it)
        )
        defined.update(made)
    yield from undefined(results)


def _stage_faults(kernel: Kernel, stage: Stage) -> Iterator[str]:
    loops = {*kernel.rows, *stage.columns}
    if is_empty(symbol.extent for symbol in loops):
        yield "has an empty loop"
    used = symbols(*(store.index for store in stage.stores)).union(*(root.depends for root in stage.roots))
    if outside := used - loops:
        yield f"uses {sorted(map(repr, outside))} outside their loops"
    for store in stage.stores:
        if store.param not in kernel.params or not store.param.written or store.value.dtype != store.param.dtype:
            yield f"stores {store.value.dtype} through {store.param}"


def _program_faults(program: Program, read_only: set[Buffer]) -> Iterator[str]:
    filled = set(program.inputs)
    for step in program.instructions:
        # A loop may read what an earlier step of its own wrote.
        repeats = isinstance(step, Nested) or (isinstance(step, Launch) and isinstance(step.kernel, LoopKernel))
        filled_by_it = step.writes if repeats else ()
        if any(_needs_writing(x) and x not in filled and x not in filled_by_it for x in step.reads):
            yield f"{title(step)} reads a buffer that nothing has written"
        if any(x.role == "constant" or x in read_only for x in step.writes):
            yield f"{title(step)} writes to an input or a constant"
        filled.update(step.writes)
        yield from (f"{title(step)} {fault}" for fault in _instruction_faults(step))
    if any(_needs_writing(output) and output not in filled for output in program.outputs):
        yield "nothing writes an output"


def _needs_writing(buffer: Buffer) -> bool:
    return buffer.role != "constant" and not is_empty(buffer.shape) and not is_symbolic(*buffer.shape)


def _instruction_faults(step: Instruction) -> Iterator[str]:
    if isinstance(step, Nested):
        for body in step.bodies:
            if len(step.bindings) != len(body.inputs) + len(body.outputs):
                yield "does not bind each input and output of its body"
            yield from _program_faults(body, {x for x, at in zip(body.inputs, step.bindings) if not at.written})
    elif isinstance(step, LibraryCall):
        if not all(map(_is_inside, (*step.inputs, *step.outputs))):
            yield "takes a view that leaves its buffer"
    elif len(step.arguments) != len(step.kernel.params):
        yield f"gives {len(step.arguments)} arguments for {len(step.kernel.params)} parameters"
    elif type(step.kernel) is Kernel and not step.kernel.is_symbolic and step.rows is None:
        yield from _access_faults(step)


def _access_faults(launch: Launch) -> Iterator[str]:
    """Only accesses that every point makes, at a sum of loop variables: the bounds of others are not tight."""
    stages = [stage for stage in launch.kernel.stages if stage.limit is None]
    loads = [x for x in walk((x for stage in stages for x in stage.roots), opaque=Reduction) if isinstance(x, Load)]
    accesses: list[Load | Store] = [load for load in loads if not load.mask and not load.operands]
    accesses += [store for stage in stages for store in stage.stores if type(store) is Store]
    for access in accesses:
        buffer, offset = launch.arguments[access.param.number]
        if _is_affine(access.index) and not _fits(buffer, offset, access.param.dtype.itemsize, bounds(access.index)):
            yield f"reaches outside its buffer at p{access.param.number}[{access.index}]"


def _is_affine(index: Index) -> bool:
    return not isinstance(index, Expr) or all(isinstance(atom, Symbol) for atom, _ in index.terms)


def _is_inside(view: View) -> bool:
    if is_empty(view.shape) or is_symbolic(*view.shape, *view.strides):
        return True
    reach = intervals.weighted_sum(((0, size - 1), stride) for size, stride in zip(view.shape, view.strides) if stride)
    return _fits(*view.start, view.dtype.itemsize, reach)


def _fits(buffer: Buffer, offset: int, itemsize: int, reach: intervals.Interval) -> bool:
    if is_symbolic(offset, *buffer.shape):
        return True
    return bool(offset + reach[0] * itemsize >= 0 and offset + (reach[1] + 1) * itemsize <= buffer.nbytes)
