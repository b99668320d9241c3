"""CUDA C functions for kernels, alone or side by side."""

from __future__ import annotations

import functools
import hashlib
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cinn.lowering.cuda import elementwise, reductions, repeated
from cinn.lowering.cuda.geometry import Choice, Geometry
from cinn.lowering.cuda.operations import memory_type
from cinn.lowering.cuda.scope import Scope, pointer
from cinn.lowering.cuda.writer import Writer
from cinn.lowering.kernel import Accumulate, Generated, Kernel, Param, Prebuilt, generated_name
from cinn.lowering.tiny_loops import Repeated
from cinn.prim.dtypes import int64
from cinn.prim.errors import UnsupportedError
from cinn.prim.sizes import MARKED, evaluate

_MAX_BLOCKS = 2**31 - 1
_DEFAULT = Choice()
# A size as an array's length or a template's argument.
_AS_CONSTANT = re.compile(r"^[^=\n]*\[«[^=\n]*\];$|\w<[^>;()]*«", re.MULTILINE)
_bodies: weakref.WeakKeyDictionary[Kernel, dict[Choice, tuple[str, Geometry]]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Function:
    """A `__global__` function. It takes pointers only: as one argument each, or with `one_argument` in a struct."""

    name: str
    text: str
    blocks: int
    threads: int
    one_argument: bool = False

    @functools.cached_property
    def key(self) -> str:
        """A digest of the code. The user's lines, which are comments, do not count."""
        return hashlib.sha256(_without_comments(self.text).encode()).hexdigest()


@functools.cache
def prelude() -> str:
    return Path(__file__).with_name("prelude.cuh").read_text(encoding="utf-8")


def source(functions: Iterable[Function]) -> str:
    return "\n".join([prelude(), *(function.text for function in functions)])


def geometry(kernel: Kernel) -> Geometry:
    return _body(kernel)[1]


def function(kernel: Kernel, in_place: bool = False, choice: Choice = _DEFAULT) -> Function:
    """With `in_place`, a pointer that the kernel reads may equal one that it writes."""
    body, shape = _body(kernel, choice)
    name = kernel.name + "_in_place" * in_place
    lines = [
        f"// {shape.schedule.capitalize()}: {shape.blocks} blocks of {shape.threads} threads.",
        f'extern "C" __global__ void {_bounds(shape)} {name}(',
        _signature(kernel.params, in_place) + ") {",
        "  const unsigned block_number = blockIdx.x;",
        body,
        "}\n",
    ]
    return Function(name, "\n".join(lines), shape.blocks, shape.threads)


def side_by_side(runs: Sequence[tuple[Kernel, int]], in_place: bool = False) -> Function:
    """One function for independent launches with equal blocks: so many of each kernel, their pointers in order."""
    members = repr(([(kernel.name, count) for kernel, count in runs], in_place))
    digest = hashlib.sha256(members.encode()).hexdigest()[:8]
    name, threads = f"side_by_side_{runs[0][0].label}_{digest}", geometry(runs[0][0]).threads
    parts, dispatch = [], []
    blocks = slots = 0
    for kernel, count in runs:
        body, shape = _body(kernel)
        parts += [
            f"// {shape.schedule.capitalize()}: {count} times {shape.blocks} blocks of {threads} threads.",
            f"INLINE void {kernel.name}_in_{digest}(\n    const unsigned block_number,",
            _signature(kernel.params, in_place) + ") {",
            body,
            "}\n",
        ]
        arguments = [f"({_pointer_type(param)})pointers.at[first + {param.number}]" for param in kernel.params]
        dispatch += [
            f"  if (blockIdx.x < {blocks + count * shape.blocks}) {{",
            f"    const unsigned block = blockIdx.x - {blocks};",
            f"    const unsigned first = {slots} + block / {shape.blocks} * {len(kernel.params)};",
            f"    return {kernel.name}_in_{digest}(",
            ",\n".join(f"        {argument}" for argument in (f"block % {shape.blocks}", *arguments)) + ");",
            "  }",
        ]
        blocks, slots = blocks + count * shape.blocks, slots + count * len(kernel.params)
    header = f'extern "C" __global__ void __launch_bounds__({threads}) {name}('
    lines = [*parts, header, f"    const __grid_constant__ Pointers<{slots}> pointers) {{", *dispatch, "}\n"]
    return Function(name, "\n".join(lines), blocks, threads, one_argument=True)


def generalised(kernel: Kernel, sizes: Mapping[str, Any]) -> Generated:
    """The body of a kernel with symbolic sizes, which it loads on entry with the types that literals would have."""
    body, shape = _body(kernel)
    formulas = tuple(dict.fromkeys(MARKED.findall(body)))
    if found := _AS_CONSTANT.search(_without_comments(body)) or MARKED.search(_bounds(shape)):
        raise UnsupportedError(f"A size must be a constant in `{found[0].strip()}`.")
    lines = [
        f"  const {'int' if abs(evaluate(formula, sizes)) < 2**31 else 'i64'} size{number} = "
        f"{pointer(Param(len(kernel.params), int64))}[{number}];"
        for number, formula in enumerate(formulas)
    ]
    body = "\n".join([*lines, MARKED.sub(lambda mark: f"size{formulas.index(mark[1])}", body)])
    code = _signature(kernel.params, False) + _bounds(shape) + _without_comments(body)
    return Generated(generated_name(kernel, code), formulas, (body, shape))


def _without_comments(text: str) -> str:
    return "\n".join(line for line in text.splitlines() if not line.lstrip().startswith("//"))


def _body(kernel: Kernel, choice: Choice = _DEFAULT) -> tuple[str, Geometry]:
    if isinstance(kernel, Prebuilt):
        return kernel.code
    known = _bodies.setdefault(kernel, {})
    if choice not in known:
        writer = Writer()
        writer.line("const Index block = block_number, thread = threadIdx.x;")
        reduces = any(stage.columns or stage.reductions for stage in kernel.stages)
        schedule = reductions if reduces or any(isinstance(s, Accumulate) for s in kernel.stores) else elementwise
        scope = Scope(writer, kernel.locations)
        shape = (
            repeated.schedule(kernel, scope)
            if isinstance(kernel, Repeated)
            else schedule.schedule(kernel, scope, choice)
        )
        if shape.blocks > _MAX_BLOCKS:
            raise UnsupportedError(f"The kernel {kernel.name} needs {shape.blocks} blocks, more than CUDA allows.")
        known[choice] = writer.text, shape
    return known[choice]


def _bounds(shape: Geometry) -> str:
    """Unless told that one block at a time will do, the assembler spills a row's registers to make room for more."""
    return f"__launch_bounds__({shape.threads}{', 1' * shape.schedule.endswith('reduction')})"


def _pointer_type(param: Param) -> str:
    return f"{'' if param.written else 'const '}{memory_type(param.dtype)}*"


def _signature(params: Sequence[Param], in_place: bool) -> str:
    qualifier = "" if in_place else " __restrict__"
    return ",\n".join(f"    {_pointer_type(param)}{qualifier} {pointer(param)}" for param in params)
