"""Users' own operations, and their kernels."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cinn._private.compiling import staged
from cinn._private.programs import executable_of
from cinn._private.shapes import ShapeDtypeStruct
from cinn.lowering.library import registry
from cinn.lowering.targets import TARGETS
from cinn.prim.base.errors import DTypeError, ShapeError, TargetError
from cinn.prim.control.custom_ops import Signature
from cinn.prim.core.graph import build
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import is_cupy_array
from cinn.tracer.core.promotion import as_dtype
from cinn.tracer.custom_ops import BROADCAST_ALL, Declaration

Function = Callable[..., Any]

_declared: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))


class CustomOp:
    """What `custom_op` gives. It takes arrays by position, and constants by keyword."""

    def __init__(self, name: str, shape_rule: Function, jvp: Any, transpose: Any, vmap: Any) -> None:
        self.__name__ = self.__qualname__ = name
        # A notebook may declare a name again, and that is a new operation. No built-in name has a dot.
        number = next(_declared[name])
        self._key = f"custom.{name}" + f"#{number}" * (number > 1)
        self._declaration = Declaration(self._key, shape_rule, jvp, transpose, vmap, ShapeDtypeStruct, self._evaluate)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._declaration.call
        return staged(lambda *arrays: call(arrays, kwargs), *args)

    def __repr__(self) -> str:
        return f"<cinn.custom_op {self.__name__}>"

    def _evaluate(self, arrays: Sequence[Any], use: Signature) -> list[Any]:
        """For a value that a trace needs, and with CINN_DISABLE_JIT. Any kernel will do that can run."""
        dtype, token = (*use.inputs, *use.outputs)[0].dtype, current_frame.set(None)
        try:
            if routine := registry.get(self._key, "cpu", dtype):
                results = [np.empty(*type_) for type_ in use.outputs]
                routine([np.require(x, requirements=["C", "A"]) for x in arrays], results, use=use)
                return results
            graph = build(lambda *inputs: self._declaration.primitive.bind(*inputs, use=use), use.inputs)
            return list(executable_of(graph, _device_target())(*arrays))
        finally:
            current_frame.reset(token)


def _device_target() -> str:
    from cinn.lowering.cuda.runtime import device

    try:
        device.current()
    except TargetError:
        return "cuda-sim"
    return "cuda"


@located
def custom_op(
    name: str,
    shape_rule: Function,
    *,
    jvp: Function | None = None,
    transpose: Function | None = None,
    vmap: Function | str | None = None,
) -> CustomOp:
    """Declares an operation, which `register_kernel` then gives its code. It must have no side effects.

    Each rule also gets the keyword arguments of the call.

    - `shape_rule(*args)` takes a ShapeDtypeStruct for each array, and gives one for the result, or a tuple of them.
    - `jvp(primals, tangents)` gives the result and its tangent, as for `custom_jvp`.
    - `transpose(cotangent, *args)` is needed for reverse mode if `jvp` applies the operation to a tangent. Each such
      argument arrives as a ShapeDtypeStruct. It gives a tuple with a cotangent for each of those, and None elsewhere.
    - `vmap(axis_size, in_batched, *args)` gets a leading axis on the arguments that `in_batched` flags, and gives
      results that all have one. "broadcast_all" adds that axis to every argument and calls the operation. By default
      it is called once for each item.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.]*", name):
        raise DTypeError(f"The name of an operation is made of letters, digits, `_` and `.`, so it cannot be {name!r}.")
    if not callable(shape_rule):
        raise DTypeError(f"`shape_rule` must be a function, not {shape_rule!r}.")
    for what, rule in {"jvp": jvp, "transpose": transpose, "vmap": vmap}.items():
        if not (rule is None or callable(rule) or (what == "vmap" and rule == BROADCAST_ALL)):
            raise DTypeError(f"`{what}` must be a function{f' or {BROADCAST_ALL!r}' * (what == 'vmap')}, not {rule!r}.")
    return CustomOp(name, shape_rule, jvp, transpose, vmap)


@located
def register_kernel(
    op: CustomOp,
    target: str | Sequence[str],
    dtype: Any,
    kernel: Function | str | None = None,
    *,
    launch: Function | None = None,
) -> Any:
    """Gives `op` its code for one target and dtype, or for lists of them. Without `kernel`, it is a decorator.

    The dtype is that of the first argument, or with none, of the first result.

    A function gets read-only arrays in C order, CuPy's on "cuda" and otherwise NumPy's, and the keyword arguments.
    It returns the results.

    A string is CUDA source for "cuda", and runs on "cuda-sim" too. Its one `__global__` function takes a pointer for
    each argument and each result, and then the scalars. `launch` is called as the shape rule is, and gives
    `(blocks, threads, *scalars)`.
    """
    if not isinstance(op, CustomOp):
        raise DTypeError(f"`register_kernel` needs an operation from `custom_op`, not {op!r}.")
    targets: list[Any] = list(dict.fromkeys(target)) if isinstance(target, tuple | list | set) else [target]
    dtypes = list(map(as_dtype, dtype if isinstance(dtype, tuple | list | set) else [dtype]))
    if unknown := [name for name in targets if name not in TARGETS]:
        raise TargetError(f"There is no target {unknown[0]!r}.", advice=f"Choose from {', '.join(map(repr, TARGETS))}.")
    if not targets or not dtypes:
        raise DTypeError("`register_kernel` needs at least one target and one dtype.")
    if kernel is None:
        return lambda function: register_kernel(op, targets, dtypes, function, launch=launch)
    if isinstance(kernel, str):
        from cinn.lowering.cuda.codegen.user_source import UserSource

        if "cuda" not in targets or "cpu" in targets:
            raise TargetError(f"CUDA source is for the target 'cuda', not for {target!r}.")
        if not callable(launch):
            raise DTypeError("CUDA source needs `launch`, a function that gives (blocks, threads, *scalars).")

        def geometry(call: Any) -> Any:
            use = call.params["use"]
            return launch(*(ShapeDtypeStruct(*x) for x in use.inputs), **use.options)

        routine: Function = UserSource(op._key, kernel, geometry)
        targets = ["cuda", "cuda-sim"]
    elif callable(kernel) and launch is None:
        routine = _routine(op._key, kernel)
    else:
        raise DTypeError("A kernel is a function, or else a string of CUDA source with its `launch`.")
    registry.register(op._key, targets, dtypes)(routine)
    return kernel


def _routine(name: str, kernel: Function) -> registry.Routine:
    def routine(inputs: Sequence[Any], outputs: Sequence[Any], use: Signature) -> None:
        returned = kernel(*map(_read_only, inputs), **use.options)
        results = returned if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(outputs):
            raise DTypeError(f"The kernel of `{name}` returned {len(results)} results, not {len(outputs)}.")
        for output, result, wanted in zip(outputs, results, use.outputs):
            on_gpu = is_cupy_array(output)
            if not (is_cupy_array(result) if on_gpu else isinstance(result, np.ndarray | np.generic)):
                needed = f"an array of {'CuPy' if on_gpu else 'NumPy'}'s"
                raise DTypeError(f"The kernel of `{name}` must return {needed}, not {type(result).__name__}.")
            if (result.shape, result.dtype) != wanted:
                error = ShapeError if result.shape != wanted.shape else DTypeError
                got = f"{result.dtype}[{','.join(map(str, result.shape))}]"
                raise error(f"The kernel of `{name}` returned {got}, but its shape rule declares {wanted}.")
            output[...] = result

    return routine


def _read_only(array: Any) -> Any:
    if is_cupy_array(array):  # CuPy has no such flag.
        return array
    view = array.view()
    view.flags.writeable = False
    return view
