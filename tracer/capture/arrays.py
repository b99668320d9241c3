"""Brings an array from outside into the trace, as an input of the graph."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn.prim.base.dlpack import is_writable
from cinn.prim.core.ir import ArrayType, Shape, Value
from cinn.prim.symbolic.sizes import Size, is_symbolic
from cinn.tracer.capture import overlaps
from cinn.tracer.capture.ownership import Role
from cinn.tracer.core.frames import Trace
from cinn.tracer.core.operands import host_array, is_cupy_array, plain_array
from cinn.tracer.core.promotion import as_dtype
from cinn.tracer.core.scalars import identical
from cinn.tracer.core.tracer import Tracer

if TYPE_CHECKING:
    from cinn.tracer.capture.reader import Reader


@dataclasses.dataclass(eq=False)
class ArrayRead:
    """An array with memory of its own, to which each write is really made. `value` is what that memory holds."""

    array: Any
    source: str
    about: str
    tracer: Tracer
    value: Value
    members: list[tuple[Any, str, Tracer]] | None = None  # if it is a span: each array in it, its name and its view
    is_knowable: bool = False  # whether the trace may depend on its content
    is_from_call: bool = False  # whether a call-out gave it or was given it, so that it is forgotten once it is dead

    @property
    def is_changed(self) -> bool:
        return self.tracer.storage.value is not self.value


def is_compilable(thing: Any) -> bool:
    """Whether an array of any library means what NumPy's does, and has a dtype of ours."""
    if isinstance(thing, np.ndarray | np.generic):
        if isinstance(thing, np.ndarray) and type(thing) not in (np.ndarray, np.memmap):
            return False
        return has_our_dtype(thing)
    return not getattr(thing, "requires_grad", False)


def has_our_dtype(array: Any) -> bool:
    try:
        as_dtype(array.dtype)
    except TypeError:
        return False
    return True


def array_input(trace: Trace, array: Any, type_: ArrayType, source: str, about: str, is_knowable: bool) -> Value:
    """An input for what the script's variable `source` holds now."""
    script, scalar = trace.script, isinstance(array, np.generic)

    def specialise() -> np.ndarray:
        copy = None if trace.eager else True
        snapshot = trace.outside.decide(lambda: np.array(host_array(array), type_.dtype, copy=copy))
        if not trace.eager:
            script.require(f"{script.pin(_same_content)}({source}, {script.pin(snapshot)})", f"the content of {about}")
        return snapshot

    expression = f"{script.pin(np.asarray)}({source})" if scalar else source
    held = None if is_cupy_array(array) or not is_knowable else array
    return trace.add_input(type_, about, expression, specialise if is_knowable else None, held)


def _same_content(array: Any, expected: np.ndarray) -> bool:
    return identical(host_array(array).astype(expected.dtype, copy=False), expected)


def read_array(reader: Reader, thing: Any, source: str, about: str, role: Role) -> Tracer:
    trace, script, array = reader.trace, reader.script, plain_array(thing)
    dtype, scalar = as_dtype(array.dtype), isinstance(array, np.generic)
    reader.on_device |= is_cupy_array(array)
    name = source if array is thing else script.let(f"{script.pin(plain_array)}({source})")
    if not array.ndim or array is not thing or script.in_stages:
        script.require(f"type({source}) is {script.pin(type(thing))}", f"the type of {about}")
    spans = reader.strategy.spans
    if spans and type(array) is np.ndarray and (span := spans.get(overlaps.placement(array))):
        return _member(reader, array, name, about, span)
    shape, is_knowable = _shape(trace, array, name, about), trace.eager or role is not Role.ARGUMENT or scalar
    value = array_input(trace, array, ArrayType(shape, dtype), name, about, is_knowable)
    tracer = Tracer(value, scalar, trace.root)
    tracer.storage.is_callers = True
    if not array.flags.c_contiguous:
        if not is_symbolic(*shape):
            tracer.storage.strides = tuple(stride // array.itemsize for stride in array.strides)
        tracer.permuted = array.ndim > 1
    tracer.readonly = not is_writable(array)
    tracer.immutable = not scalar and hasattr(type(thing), "__add__") and not hasattr(type(thing), "__iadd__")
    if tracer.readonly and not scalar:
        unwritable = f"not {script.pin(is_writable)}({name})"
        tracer.storage.on_refusal = lambda: script.require(unwritable, f"the flags of {about}")
    if script.in_stages and not scalar:  # A later stage is too late to find out.
        guard_form(trace, name, shape, array.dtype, about)
        layout = "flags.c_contiguous" if array.flags.c_contiguous else f"strides == {array.strides}"
        is_loose = is_symbolic(*shape) and not array.flags.c_contiguous
        script.require(
            f"not {name}.flags.c_contiguous" if is_loose else f"{name}.{layout}", f"the memory layout of {about}"
        )
    reader.arrays.append(ArrayRead(array, name, about, tracer, value, is_knowable=is_knowable))
    return tracer


def guard_form(trace: Trace, source: str, shape: Shape, dtype: Any, about: str) -> None:
    script = trace.script
    if is_symbolic(*shape):
        fixed = (f" and {source}.shape[{axis}] == {n}" for axis, n in enumerate(shape) if type(n) is not Size)
        form = f"{source}.ndim == {len(shape)}{''.join(fixed)}"
    else:
        form = f"{source}.shape == {tuple(shape)}"
    script.require(f"{form} and {source}.dtype == {script.pin(dtype)}", f"the shape, dtype or kind of {about}")


def _shape(trace: Trace, array: Any, source: str, about: str) -> Shape:
    """With a symbol for each axis that the user has named, or whose size keeps changing. An axis of 1 may broadcast."""
    if trace.dynamic and trace.dynamic.axes:
        return trace.dynamic.shape(array.shape, source, about)
    if trace.history is None or not array.ndim:
        return tuple(array.shape)
    key = trace.visit(about, array.ndim)
    return tuple(
        trace.length((key, axis), size, f"{source}.shape[{axis}]") if size > 1 else size
        for axis, size in enumerate(array.shape)
    )


def _member(reader: Reader, array: np.ndarray, source: str, about: str, span: overlaps.Span) -> Tracer:
    trace, script, pin = reader.trace, reader.script, reader.script.pin
    offset = (overlaps.address(array) - span.start) // array.itemsize
    form = f"type({source}), {source}.shape, {source}.strides, {source}.dtype, {source}.flags.writeable"
    expected = np.ndarray, array.shape, array.strides, array.dtype, array.flags.writeable
    script.require(f"({form}) == {pin(expected)}", f"the memory layout of {about}")
    if span not in reader.spans:
        whole = overlaps.stretch(array, offset, span.length)
        name = script.let(f"{pin(overlaps.stretch)}({source}, {offset}, {span.length})")
        type_ = ArrayType(whole.shape, as_dtype(whole.dtype))
        value = trace.add_input(type_, about, name, (lambda: whole) if trace.eager else None)
        reader.spans[span] = ArrayRead(whole, name, about, Tracer(value, False, trace.root), value, [])
        reader.spans[span].tracer.storage.is_callers = True
        reader.arrays.append(reader.spans[span])
    read = reader.spans[span]
    distance = f"{pin(overlaps.address)}({source}) - {pin(overlaps.address)}({read.source})"
    script.require(f"{distance} == {offset * array.itemsize}", f"the place in memory of {about}")
    index_map = overlaps.StridedMap(offset, array.shape, tuple(step // array.itemsize for step in array.strides))
    view = read.tracer.viewed_at(index_map.read(read.tracer.read()), index_map)
    view.forget()
    view.readonly = not array.flags.writeable or overlaps.overlaps_itself(array)
    view.permuted = array.ndim > 1 and not array.flags.c_contiguous
    assert read.members is not None
    read.members.append((array, source, view))
    return view
