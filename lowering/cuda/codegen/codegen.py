"""CUDA C functions for kernels, alone or side by side."""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cinn.lowering.cuda.codegen import elementwise, reductions, statements
from cinn.lowering.cuda.codegen.geometry import Choice, Geometry
from cinn.lowering.cuda.codegen.operations import memory_type
from cinn.lowering.cuda.codegen.scope import CodeBlock, pointer
from cinn.lowering.cuda.codegen.writer import Writer
from cinn.lowering.ir.kernel import Generated, Kernel, generated_name
from cinn.lowering.ir.nodes import Accumulate, Param
from cinn.lowering.ir.statements import LoopKernel
from cinn.prim.base.dtypes import int64
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.symbolic.sizes import Sizes

_MAX_BLOCKS = 2**31 - 1
_DEFAULT = Choice()
_bodies: weakref.WeakKeyDictionary[Kernel, dict[Choice, tuple[str, Geometry]]] = weakref.WeakKeyDictionary()


class Form(NamedTuple):
    """How a launch passes its arguments to a kernel."""

    in_place: bool = False  # A pointer that the kernel reads may equal one that it writes.
    numbers: frozenset[int] = frozenset()  # the parameters that may point into the numbers of the launch
    number_bytes: int = 0  # the size of those, or 0 if the launch has none
    partial: bool = False  # It runs only some blocks, and takes the number of the first after its pointers.

    @property
    def suffix(self) -> str:
        numbers = f"_numbers{self.number_bytes}_{'_'.join(map(str, sorted(self.numbers)))}" * bool(self.numbers)
        return "_in_place" * self.in_place + numbers + "_partial" * self.partial


@dataclass(frozen=True)
class CudaFunction:
    """A `__global__` function. It takes pointers, as one argument each or with `one_argument` in a struct.

    If it `takes_numbers`, its last argument is the block of numbers.
    """

    name: str
    text: str
    blocks: int
    threads: int
    one_argument: bool = False
    takes_numbers: bool = False

    @functools.cached_property
    def key(self) -> str:
        """A digest of the code. The user's lines, which are comments, do not count."""
        return hashlib.sha256(_without_comments(self.text).encode()).hexdigest()

    def arguments(self, words: np.ndarray, numbers: int) -> np.ndarray:
        """The address of each argument, as a launch takes them, given its `words` and the address of the numbers."""
        start, count = words.ctypes.data, 1 if self.one_argument else len(words)
        return np.array([*range(start, start + 8 * count, 8), *[numbers] * self.takes_numbers], np.uint64)


@functools.cache
def prelude() -> str:
    return Path(__file__).with_name("prelude.cuh").read_text(encoding="utf-8")


def source(functions: Iterable[CudaFunction]) -> str:
    return "\n".join([prelude(), *(function.text for function in functions)])


def geometry(kernel: Kernel) -> Geometry:
    return _body(kernel)[1]


def function(kernel: Kernel, form: Form, choice: Choice = _DEFAULT) -> CudaFunction:
    body, shape = _body(kernel, choice)
    name = kernel.name + form.suffix
    parameters = [*_pointers(kernel.params, form), *["const u64 first_block"] * form.partial, *_numbers([form])]
    lines = [
        f"// {shape.schedule.capitalize()}: {shape.blocks} blocks of {shape.threads} threads.",
        f'extern "C" __global__ void {_bounds(shape)} {name}(',
        _listed(parameters) + ") {",
        f"  const unsigned block_number = {'first_block + ' * form.partial}blockIdx.x;",
        *(
            f"  const auto* {pointer(param)} = located({pointer(param)}_address, numbers);"
            for param in kernel.params
            if param.number in form.numbers
        ),
        body,
        "}\n",
    ]
    return CudaFunction(name, "\n".join(lines), shape.blocks, shape.threads, takes_numbers=bool(form.numbers))


def side_by_side(runs: Sequence[tuple[Kernel, Form, int]]) -> CudaFunction:
    """One function for independent launches with equal blocks: so many of each kernel, their pointers in order."""
    members = repr([(kernel.name + form.suffix, count) for kernel, form, count in runs])
    digest = hashlib.sha256(members.encode()).hexdigest()[:8]
    name, threads = f"side_by_side_{runs[0][0].label}_{digest}", geometry(runs[0][0]).threads
    parts, dispatch = [], []
    blocks = slots = 0
    for kernel, form, count in runs:
        body, shape = _body(kernel)
        parts += [
            f"// {shape.schedule.capitalize()}: {count} times {shape.blocks} blocks of {threads} threads.",
            f"INLINE void {kernel.name}_in_{digest}(",
            _listed(["const unsigned block_number", *_pointers(kernel.params, Form(form.in_place))]) + ") {",
            body,
            "}\n",
        ]
        arguments = [f"({_pointer_type(param)})pointers.at[first + {param.number}]" for param in kernel.params]
        arguments = [f"located({x}, numbers)" if n in form.numbers else x for n, x in enumerate(arguments)]
        dispatch += [
            f"  if (blockIdx.x < {blocks + count * shape.blocks}) {{",
            f"    const unsigned block = blockIdx.x - {blocks};",
            f"    const unsigned first = {slots} + block / {shape.blocks} * {len(kernel.params)};",
            f"    return {kernel.name}_in_{digest}(",
            ",\n".join(f"        {argument}" for argument in (f"block % {shape.blocks}", *arguments)) + ");",
            "  }",
        ]
        blocks, slots = blocks + count * shape.blocks, slots + count * len(kernel.params)
    numbers = _numbers([form for _, form, _ in runs])
    header = f'extern "C" __global__ void __launch_bounds__({threads}) {name}('
    signature = _listed([f"const __grid_constant__ Pointers<{slots}> pointers", *numbers]) + ") {"
    lines = [*parts, header, signature, *dispatch, "}\n"]
    return CudaFunction(name, "\n".join(lines), blocks, threads, one_argument=True, takes_numbers=bool(numbers))


def generalised(kernel: Kernel, sizes: Sizes) -> Generated:
    """The body of a kernel with symbolic sizes, which it loads on entry with the types that literals would have."""
    with sizes.as_parameters() as parameters:
        body, shape = _written(kernel, _DEFAULT)
    values = pointer(Param(len(kernel.params), int64))
    lines = [
        f"  const {'int' if abs(size) < 2**31 else 'i64'} size{number} = {values}[{number}];"
        for number, size in enumerate(parameters.values())
    ]
    body = "\n".join([*lines, body])
    code = _listed(_pointers(kernel.params, Form())) + _bounds(shape) + _without_comments(body)
    return Generated(generated_name(kernel, code), tuple(parameters.values()), (body, shape))


def _without_comments(text: str) -> str:
    return "\n".join(line for line in text.splitlines() if not line.lstrip().startswith("//"))


def _body(kernel: Kernel, choice: Choice = _DEFAULT) -> tuple[str, Geometry]:
    if kernel.code:
        return kernel.code
    known = _bodies.setdefault(kernel, {})
    if choice not in known:
        known[choice] = _written(kernel, choice)
    return known[choice]


def _written(kernel: Kernel, choice: Choice) -> tuple[str, Geometry]:
    writer = Writer()
    writer.line("const Index block = block_number, thread = threadIdx.x;")
    if isinstance(kernel, LoopKernel):
        shape = statements.schedule(kernel, writer)
    else:
        reduces = any(stage.columns or stage.reductions for stage in kernel.stages)
        schedule = reductions if reduces or any(isinstance(s, Accumulate) for s in kernel.stores) else elementwise
        shape = schedule.schedule(kernel, CodeBlock(writer, kernel.locations), choice)
    if shape.blocks > _MAX_BLOCKS:
        raise UnsupportedError(f"The kernel {kernel.name} needs {shape.blocks} blocks, more than CUDA allows.")
    return writer.text, shape


def _bounds(shape: Geometry) -> str:
    return f"__launch_bounds__({int(shape.threads)}{f', {int(shape.resident)}' * bool(shape.resident)})"


def _pointer_type(param: Param) -> str:
    return f"{'' if param.written else 'const '}{memory_type(param.dtype)}*"


def _pointers(params: Sequence[Param], form: Form) -> list[str]:
    qualifier = "" if form.in_place else " __restrict__"
    return [
        f"{_pointer_type(param)} {pointer(param)}_address"
        if param.number in form.numbers
        else f"{_pointer_type(param)}{qualifier} {pointer(param)}"
        for param in params
    ]


def _numbers(forms: Sequence[Form]) -> list[str]:
    size = max(form.number_bytes for form in forms)
    return [f"const __grid_constant__ Numbers<{size}> numbers"] if size else []


def _listed(parameters: Sequence[str]) -> str:
    return ",\n".join(f"    {parameter}" for parameter in parameters)
