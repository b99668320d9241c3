"""Compiles a graph with symbolic sizes once for each range of them.

The ordinary pipeline and code generators run on `Size`s. That gives a `Template`: a program that is right wherever the
conditions that they relied on hold, and whose kernels take what depends on the sizes as arguments. For each size that
is called, the template's formulas are evaluated, and the target plans its memory and its launches.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cinn.lowering.ir.kernel import Generated, Kernel
from cinn.lowering.ir.program import Buffer, Launch, Pointer, Program
from cinn.lowering.ir.target import Executable
from cinn.lowering.memory.donation import with_donations
from cinn.lowering.pipeline import fit_to_sizes, lower_for_any_sizes
from cinn.lowering.targets import Target
from cinn.prim.base import dtypes
from cinn.prim.base.dlpack import is_on_gpu
from cinn.prim.base.errors import CinnError, DTypeError, ShapeError
from cinn.prim.base.locks import Lock
from cinn.prim.core.graph import Graph
from cinn.prim.symbolic.algebra import Expr, Quotient, Remainder, Symbol, linear
from cinn.prim.symbolic.formulas import Condition, evaluate
from cinn.prim.symbolic.sizes import Size, Sizes
from cinn.prim.transforms.specialise import Substitution, specialise

MOST_SIZES = 512  # whose plans are kept
_MOST_CONSTANT_BYTES = 256 << 20  # On a device, each plan has its own copy of the constants.
MOST_TEMPLATES = 128
_DRAFT_USES = 16  # after which a size gets its best plan
_RANGE_RATIO = 4  # Heuristics see the sizes 2, 8, 32 and so on, each of which stands for those up to the next.


class Template(NamedTuple):
    """`fixed` has the sizes that the program does not take as arguments. `why` is the reason for those above 1."""

    sizes: Sizes
    fixed: Mapping[str, int]
    why: str | None
    program: Program
    code: Mapping[Kernel, Generated]

    def serves(self, values: Mapping[str, int]) -> bool:
        return self.fixed.items() <= values.items() and self.sizes.allow(values)

    def notes(self, traced: Sizes) -> list[str]:
        lines = []
        for name, value in traced.values.items():
            if name in traced.pinned:
                what = "the trace holds for this value alone, and others are traced anew"
            elif name in self.fixed:
                why = "0 and 1 are special" if value < 2 else self.why
                what = f"the one trace is lowered and compiled for this value alone, because {why}"
            else:
                start = _range_start(value)
                what = f"kernels take it as an argument, and are tuned for {start} to {start * _RANGE_RATIO - 1}"
            lines.append(f"{name} = {value}: {what}.")
        return lines

    def instance(self, values: Mapping[str, int], target: Target) -> Program:
        return fit_to_sizes(_Instance(values, self.code)(self.program), target.budget)


def make_template(graph: Graph, values: Mapping[str, int], target: Target) -> Template:
    fixed = {name: value for name, value in values.items() if value < 2}
    why = None
    while True:
        free = {name: value for name, value in values.items() if name not in fixed}
        sizes = Sizes({name: _range_start(value) for name, value in free.items()})
        given = {name: sizes.add(name, value) for name, value in free.items()}
        for size in given.values():
            sizes.require(Condition("<=", _range_start(size.value), size.formula))
            sizes.require(Condition("<", size.formula, _range_start(size.value) * _RANGE_RATIO))
        try:
            program = lower_for_any_sizes(specialise(graph, fixed | given), target.budget)
            code = target.generalise(program, sizes)
        except CinnError as error:
            if not free:
                raise
            # A pass refuses a symbol where it needs a constant. If ints are refused too, the fault is the program's.
            sizes.pinned, why = sizes.pinned or set(free), f"lowering cannot go on without its value ({error.problem})"
        if not sizes.pinned:
            sizes.close()
            return Template(sizes, fixed, why, program, code)
        fixed |= {name: values[name] for name in sizes.pinned}
        why = why or "the best schedule, or the only one, needs its value"


def _range_start(size: int) -> int:
    start = 2
    while start * _RANGE_RATIO <= size:
        start *= _RANGE_RATIO
    return start


class _Instance(Substitution):
    """Makes a template's program concrete."""

    def __init__(self, values: Mapping[str, int], code: Mapping[Kernel, Generated]) -> None:
        super().__init__(values)
        self._code = code
        self._arguments: dict[Kernel, Pointer] = {}

    def copy(self, thing: Any) -> Any:
        if isinstance(thing, Kernel):
            return self._kernel(thing) if thing in self._code else thing
        if isinstance(thing, Expr):
            return self._index(thing)
        result = super().copy(thing)
        if type(thing) is Launch and thing.kernel in self._arguments:
            return replace(result, arguments=(*result.arguments, self._arguments[thing.kernel]))
        return result

    def _kernel(self, kernel: Kernel) -> Kernel:
        if sizes := self._code[kernel].sizes:
            numbers = np.array([evaluate(size.formula, self.values) for size in sizes], np.int64)
            self._arguments[kernel] = Pointer(Buffer("constant", numbers.shape, dtypes.int64, numbers))
        return kernel.at_sizes(self._code[kernel], _Instance(self.values, {}))

    def _index(self, index: Expr) -> Any:
        if isinstance(index, Symbol):
            return Symbol(index.name, self(index.extent))
        if isinstance(index, Quotient | Remainder):
            operand, divisor = self(index.operand), self(index.divisor)
            return operand // divisor if isinstance(index, Quotient) else operand % divisor
        return linear([*((self(atom), self(n)) for atom, n in index.terms), (self(index.constant), 1)])


class SizedExecutable:
    """Runs a graph with symbolic sizes on arrays of any sizes that its trace allows."""

    handles_donors = True

    def __init__(self, graph: Graph, target: Target, first: Template, pause: Callable[[], Any]) -> None:
        self._graph, self._target, self._pause = graph, target, pause
        assert graph.sizes is not None
        self._sizes = graph.sizes
        places = {
            size.text: (number, axis)
            for number, x in reversed(list(enumerate(graph.inputs)))
            for axis, size in enumerate(x.shape)
            if type(size) is Size and size.text in graph.sizes.values
        }
        self._names, self._places = list(places), list(places.values())
        self._lock = Lock()
        self._executables: OrderedDict[tuple[int, ...], Any] = OrderedDict()
        self._drafts: dict[
            tuple[int, ...], tuple[int, Any]
        ] = {}  # for sizes that may never come again, with their uses
        # Each template's first executable keeps its kernels loaded.
        self._templates: list[tuple[Template, Executable]] = []
        self.kernels_compiled = 0
        self._example = self._add(tuple(self._sizes.values[name] for name in self._names), first)

    @property
    def templates(self) -> list[Template]:
        return [template for template, _ in self._templates]

    @cached_property
    def binary(self) -> bytes:
        """That of the range of sizes that was traced."""
        return bytes(self._example.binary)

    def try_call(self, *arrays: Any) -> tuple[Any, ...] | None:
        try:
            executable = self._executables[tuple([arrays[number].shape[axis] for number, axis in self._places])]
        except (LookupError, AttributeError):
            return None
        return executable.try_call(*arrays)

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        inputs = self._graph.inputs
        if len(arrays) != len(inputs):
            raise DTypeError(f"The program takes {len(inputs)} arrays, not {len(arrays)}.")
        shapes = [x.shape if is_on_gpu(x) else np.shape(x) for x in arrays]
        for number, (shape, x) in enumerate(zip(shapes, inputs)):
            if len(shape) != x.ndim:
                raise ShapeError(f"Input {number} has shape {shape}, but the program was compiled for {x.shape}.")
        key = tuple(shapes[number][axis] for number, axis in self._places)
        executable = self._executables.get(key)
        if executable is None:
            uses, draft = self._drafts.pop(key, (0, None))
            executable = draft if draft and uses < _DRAFT_USES else self._add(key, may_draft=not uses)
            if key not in self._executables:
                self._drafts[key] = uses + 1, executable
                while len(self._drafts) > MOST_SIZES:
                    self._drafts.pop(next(iter(self._drafts)), None)
        return executable(*arrays)

    def _add(self, key: Sequence[int], made: Template | None = None, may_draft: bool = False) -> Any:
        values = dict(zip(self._names, key))
        if not self._sizes.allow(values):
            raise ShapeError(f"The program was traced for other sizes than {values}: {self._broken(values)}.")
        with self._lock, self._pause():
            known = next((template for template, _ in self._templates if template.serves(values)), None)
            template = known or made or make_template(self._graph, values, self._target)
            program = template.instance(values, self._target)
            constants = sum(x.nbytes for each in program.programs for x in each.buffers if x.role == "constant")
            is_light = may_draft and known and constants * MOST_SIZES < _MOST_CONSTANT_BYTES
            draft = self._target.draft(program) if is_light else None
            executable = with_donations(draft or self._target.compile(program), program)
            self.kernels_compiled += executable.kernels_compiled
            if draft:
                return executable
            if not known:
                self._templates = [(template, executable), *self._templates][:MOST_TEMPLATES]
            self._executables[tuple(key)] = executable
            while len(self._executables) > min(MOST_SIZES, 8 + _MOST_CONSTANT_BYTES // (constants + 1)):
                self._executables.popitem(last=False)
        return executable

    def _broken(self, values: Mapping[str, int]) -> str:
        return next(f"it needs {each}" for each in self._sizes.conditions.values() if not each.holds(values))
