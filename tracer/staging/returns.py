"""Brings the result of a call-out into the trace. The next stage begins by guarding its form."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cinn.prim.base.dlpack import is_writable
from cinn.prim.core.ir import ArrayType, Value
from cinn.tracer.capture.arrays import array_input, guard_form, has_our_dtype
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.locations import user_location
from cinn.tracer.core.operands import is_cupy_array
from cinn.tracer.core.promotion import as_dtype
from cinn.tracer.core.scalars import DEFAULT_DTYPES, PythonScalar, equality
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import opaque
from cinn.tracer.staging.ways import holds_derivative, is_constant, result_facts

if TYPE_CHECKING:
    from cinn.tracer.staging.stages import Stages

_LONGEST_TUPLE = 16


class Raised(NamedTuple):
    """What the script has for a result if the call-out raised."""

    error: BaseException


class _Form(NamedTuple):
    """What a result is, without what it holds."""

    kind: str
    cls: type
    detail: Any = None


class Returns:
    def __init__(self, stages: Stages, call: CallOut, is_whole: bool) -> None:
        self.stages, self.call, self.is_whole = stages, call, is_whole
        self.trace, self.script, self.ledger = stages.trace, stages.script, stages.ledger
        self.about = f"the result of {call.name}"

    def enter(self, source: str) -> Any:
        script, stages = self.script, self.stages
        kind, cls, detail = stages.decide(lambda: self._form(stages.value_of(source)))
        script.require(f"type({source}) is {script.pin(cls)}", f"the type of {self.about}")
        if kind == "number":
            number = PythonScalar(self.trace, source, stages.value_of(source), self.about)
            number.is_ragged = self.call.is_ragged
            return Tracer.of_weak(number)
        if kind == "scalar":
            return Tracer(self.ledger.add_saved(ArrayType((), as_dtype(cls)), source, self.about), scalar=True)
        if kind == "array":
            return self._array(source, *detail)
        if kind == "object":
            made = opaque.opaque(result_facts(self.call, cls, stages.value_of(source), source))
            self.ledger.tie(made, source)
            return made
        self.ledger.doomed.append(source)
        if kind == "constant":
            script.require(equality(source, detail, script.pin), self.about)
            return detail
        if kind == "same":
            script.require(f"{source} is {detail}", self.about)
            return next(read.tracer for read in stages.reader.arrays if read.source == detail)
        script.require(f"len({source}) == {detail}", f"the length of {self.about}")
        items = [self.enter(stages.fetch(f"{source}[{number}]")[0]) for number in range(detail)]
        return tuple.__new__(cls, items)

    def _form(self, result: Any) -> _Form:
        cls = type(result)
        if is_constant(result):
            return _Form("constant", cls, result)
        if isinstance(result, tuple) and len(result) <= _LONGEST_TUPLE and _holds_only_items(result):
            return _Form("tuple", cls, len(result))
        if self.call.is_differentiated and holds_derivative(result):
            return _Form("object", cls)
        if cls in DEFAULT_DTYPES:
            return _Form("number", cls)
        if isinstance(result, np.generic) and has_our_dtype(result):
            return _Form("scalar", cls)
        if not (cls is np.ndarray or is_cupy_array(result)) or not has_our_dtype(result) or not result.dtype.isnative:
            return _Form("object", cls)
        for read in self.stages.reader.arrays if self.is_whole else ():
            if not read.members and self.stages.value_of(read.source) is result:
                return _Form("same", cls, read.source)
        return _Form("array", cls, (result.dtype, result.flags.c_contiguous, is_writable(result)))

    def _array(self, source: str, dtype: np.dtype[Any], is_dense: bool, may_write: bool) -> Tracer:
        trace, script, about = self.trace, self.script, self.about
        variable, sizes = self.stages.fetch(f"{source}.shape")
        key = trace.visit(self.call.name, user_location(), len(sizes))
        shape = tuple(
            trace.length((key, axis), size, f"{variable}[{axis}]", self.call.is_ragged)
            for axis, size in enumerate(sizes)
        )
        guard_form(trace, source, shape, dtype, about)
        type_ = ArrayType(shape, as_dtype(dtype))
        self.stages.reader.on_device |= self.stages.decide(lambda: is_cupy_array(self.stages.value_of(source)))
        if self.is_whole:
            tracer = Tracer(array_input(trace, None, type_, source, about, False))
            self.ledger.expose(tracer, source, about)
        else:
            tracer = Tracer(self._own(source, type_))
        if len(shape) > 1:  # A vector is a view or a copy in the same cases, whatever its stride.
            script.require(f"{source}.flags.c_contiguous == {is_dense}", f"the memory layout of {about}")
        tracer.permuted, tracer.readonly = len(shape) > 1 and not is_dense, not may_write
        if not may_write:
            unwritable = f"not {script.pin(is_writable)}({source})"
            tracer.storage.on_refusal = lambda: script.require(unwritable, f"the flags of {about}")
        elif not self.is_whole and self.call.effect is Effect.READ:
            tracer.stand_for_foreign_memory()
        return tracer

    def _own(self, source: str, type_: ArrayType) -> Value:
        """A derivative reads it again later, by when the library may have put something else there."""
        if self.call.effect >= Effect.READ:
            self.ledger.doomed.append(source)
            source = self.stages.fetch(f"{source}.copy()")[0]
        return self.ledger.add_saved(type_, source, self.about)


def _holds_only_items(items: tuple[Any, ...]) -> bool:
    return type(items) is tuple or (hasattr(items, "_fields") and not getattr(items, "__dict__", None))
