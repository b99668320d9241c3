"""Makes a user's CUDA kernel into a function like the generated ones, which takes only pointers.

The user's entry becomes a device function, and a generated entry calls it. So the compiler checks the types of its
parameters, and the kernel is cached, saved, simulated and replayed as any other is.
"""

from __future__ import annotations

import hashlib
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.lowering.cuda.codegen.codegen import CudaFunction
from cinn.lowering.cuda.codegen.operations import literal, value_type
from cinn.lowering.ir.program import LibraryCall
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import CompileError, DTypeError, ShapeError

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_BOUNDS = r"(?:__launch_bounds__\s*\([^()]*\)\s*)?"
_ENTRY = re.compile(rf'(?:extern\s*"C"\s*)?__global__\s+{_BOUNDS}void\s+{_BOUNDS}(\w+)\s*\(')
_MAX_BLOCKS, _MAX_THREADS = 2**31 - 1, 1024


class UserSource:
    """The registry's entry for a source. `launch(call)` gives the blocks, the threads and the scalar arguments."""

    def __init__(self, op: str, source: str, launch: Callable[[LibraryCall], Any]) -> None:
        code = _COMMENT.sub(lambda comment: " " * len(comment[0]), source)
        entry = _ENTRY.search(code)
        if not entry or code.count("__global__") != 1:
            problem = f"The CUDA source for `{op}` must define exactly one `__global__ void` function."
            raise CompileError(problem, advice="Its helpers may be `__device__` functions.")
        self._op, self._entry, self._launch = op, entry[1], launch
        self._source = f"{source[: entry.start()]}__device__ __forceinline__ void {entry[1]}({source[entry.end() :]}"
        self._macros = sorted(set(re.findall(r"#\s*define\s+(\w+)", code)))

    def __call__(self, *arguments: Any, **params: Any) -> None:
        raise AssertionError("a CUDA source is launched, not called")

    def function(self, call: LibraryCall) -> CudaFunction:
        blocks, threads, scalars = self._geometry(self._launch(call))
        if not blocks and any(0 not in view.shape for view in call.outputs):
            raise ShapeError(f"`launch` for `{self._op}` gives no blocks, so nothing would write its results.")
        views = (*call.inputs, *call.outputs)
        names = [*(f"in{n}" for n in range(len(call.inputs))), *(f"out{n}" for n in range(len(call.outputs)))]
        pointers = [f"{'const ' * name.startswith('in')}{_element(x.dtype)}* {name}" for name, x in zip(names, views)]
        # Half precision has no arithmetic type without CUDA's headers, and its bits must not pass for integers.
        typedef = [] if views[0].dtype in dtypes.HALF else [f"typedef {_element(views[0].dtype)} scalar_t;"]
        identity = repr((self._source, pointers, blocks, threads, scalars))
        name = f"{self._entry}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
        lines = [
            f"// The kernel of `{self._op}`: {blocks} blocks of {threads} threads.",
            f"namespace for_{name} {{",
            *typedef,
            # Its macros must not reach the other kernels of a file.
            *(f'#pragma push_macro("{macro}")\n#undef {macro}' for macro in self._macros),
            self._source.strip("\n"),
            *(f'#pragma pop_macro("{macro}")' for macro in self._macros),
            "}",
            f'extern "C" __global__ void __launch_bounds__({threads}) {name}({", ".join(pointers)}) {{',
            f"  for_{name}::{self._entry}({', '.join([*names, *scalars])});",
            "}\n",
        ]
        return CudaFunction(name, "\n".join(lines), blocks, threads)

    def _geometry(self, launch: Any) -> tuple[int, int, Sequence[str]]:
        try:
            blocks, threads, *scalars = launch
            blocks, threads = operator.index(blocks), operator.index(threads)
        except (TypeError, ValueError):
            problem = f"`launch` for `{self._op}` must give (blocks, threads, *scalars), with two integers first"
            raise DTypeError(f"{problem}, not {launch!r}.") from None
        if not 0 <= blocks <= _MAX_BLOCKS or not 1 <= threads <= _MAX_THREADS:
            problem = f"`launch` for `{self._op}` gives {blocks} blocks of {threads} threads"
            raise ShapeError(f"{problem}, but CUDA allows up to {_MAX_BLOCKS} blocks of 1 to {_MAX_THREADS}.")
        return blocks, threads, list(map(self._scalar, scalars))

    def _scalar(self, number: Any) -> str:
        array: Any = np.asarray(number)
        if array.ndim or array.dtype not in dtypes.BOOL | dtypes.REAL:
            raise DTypeError(f"`launch` for `{self._op}` gives {number!r}, which is not a real number, as a scalar.")
        array = array.astype(dtypes.widened(array.dtype))
        return literal(array[()], array.dtype)


def _element(dtype: DType) -> str:
    if dtype in dtypes.COMPLEX:
        return "float2" if dtype == dtypes.complex64 else "double2"
    return "unsigned short" if dtype in dtypes.HALF else value_type(dtype)
