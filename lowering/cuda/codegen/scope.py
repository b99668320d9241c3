"""Writes the C statements that compute scalars and store them, at one point of a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cinn.lowering.cuda.codegen import operations
from cinn.lowering.cuda.codegen.operations import literal, value_type
from cinn.lowering.cuda.codegen.writer import Writer
from cinn.lowering.ir.nodes import (
    Apply,
    Combiner,
    Const,
    Load,
    Param,
    Position,
    Range,
    Reduced,
    Reduction,
    Scalar,
    Scatter,
    Store,
    Within,
    walk,
)
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import Location
from cinn.prim.symbolic.algebra import Index, Symbol, substitute

_UNROLLED_TRIPS = 8
_BOUNDS = {"maximum": "at_least", "minimum": "at_most"}
_NATIVE_ADD = {dtypes.float64: "double", dtypes.int32: "i32", dtypes.uint32: "u32"}
_NATIVE_ADD |= {dtypes.int64: "u64", dtypes.uint64: "u64"}


def pointer(param: Param) -> str:
    return f"{'out' if param.written else 'in'}{param.number}"


def from_memory(element: str, dtype: DType) -> str:
    return f"({element} != 0)" if dtype == dtypes.bool_ else element


def _spelling(scalar: Apply) -> str:
    """The operation, or a faster one that gives the same for this constant operand, the sign of a zero included."""
    if scalar.op in _BOUNDS and scalar.dtype == dtypes.float32:
        first, second = (x.value if isinstance(x, Const) else None for x in scalar.operands)
        if first or second or (second is not None and np.signbit(second) == (scalar.op == "minimum")):
            return _BOUNDS[scalar.op]
    return scalar.op


class Fold(NamedTuple):
    """A combiner in C: the type of its state, the function that combines two states, and the state to start from."""

    type: str
    function: str
    identity: str

    def state(self, items: Sequence[str]) -> str:
        return items[0] if len(items) == 1 else f"{self.type}{{{', '.join(items)}}}"

    def into(self, total: str, state: str) -> str:
        return f"{total} = {self.function}({total}, {state});"


class CodeBlock:
    """A C block. `bindings` gives the kernel's loop variables in terms of C's, and `values` names what is computed."""

    def __init__(self, writer: Writer, locations: Mapping[Scalar, Location]) -> None:
        self.writer, self.locations = writer, locations
        self.bindings: dict[Symbol, Index] = {}
        self.values: dict[Scalar, str] = {}
        self._folds: dict[Combiner, Fold] = {}
        self._quoted: Location | None = None

    def child(self, bindings: Mapping[Symbol, Index]) -> CodeBlock:
        scope = CodeBlock(self.writer, self.locations)
        scope.bindings, scope._folds = {**self.bindings, **bindings}, dict(self._folds)
        scope.values = {scalar: name for scalar, name in self.values.items() if scalar.depends.isdisjoint(bindings)}
        return scope

    def bound(self, index: Index) -> Index:
        return substitute(index, self.bindings)

    def missing(self, roots: Iterable[Scalar]) -> list[Scalar]:
        """What `roots` need that is not yet computed and could be computed here, operands first."""
        return [scalar for scalar in walk(roots, self.values) if scalar.depends <= self.bindings.keys()]

    def compute(self, roots: Iterable[Scalar]) -> None:
        for scalar in self.missing(roots):
            location = self.locations.get(scalar)
            if location and location != self._quoted and isinstance(scalar, Apply | Reduction):
                self.writer.quote(location)
                self._quoted = location
            self.values[scalar] = self._computed(scalar)

    def condition(self, ranges: Iterable[Range]) -> str:
        tests = (self.writer.holds(Range(self.bound(position), extent)) for position, extent in ranges)
        return " && ".join(filter(None, tests))

    def element(self, param: Param, index: Index, offset: Scalar | None = None) -> str:
        text = self.writer.index(self.bound(index))
        if offset is not None:
            text = self.values[offset] if text == "0" else f"{text} + {self.values[offset]}"
        return f"{pointer(param)}[{text}]"

    def read(self, load: Load) -> str:
        element = from_memory(self.element(load.param, load.index, *load.operands), load.dtype)
        condition = self.condition(load.mask)
        return f"{condition} ? {element} : {value_type(load.dtype)}{{}}" if condition else element

    def write(self, store: Store) -> None:
        value = self.values[store.value]
        if not isinstance(store, Scatter):
            self.writer.line(f"{self.element(store.param, store.index)} = {value};")
            return
        address, dtype = "&" + self.element(store.param, store.index, store.offset), store.param.dtype
        element_type = operations.memory_type(dtype)
        if store.combiner is None:
            call = f"store_any<{element_type}>({address}, {value})"
        elif store.combiner.name == "add" and dtype == dtypes.float32:
            call = f"atomic_add_float({address}, {value})"
        elif store.combiner.name == "add" and dtype in _NATIVE_ADD:
            call = f"atomicAdd(({_NATIVE_ADD[dtype]}*){address}, {_NATIVE_ADD[dtype]}({value}))"
        else:
            call = f"atomic_combine<{element_type}>({address}, {value}, {self.fold(store.combiner).function})"
        self.writer.line(f"if ({self.values[store.condition]}) {call};")

    def fold(self, combiner: Combiner) -> Fold:
        """Declares the combiner's function, unless it is in scope."""
        if combiner not in self._folds:
            self._folds[combiner] = self._declare(combiner)
        return self._folds[combiner]

    def _declare(self, combiner: Combiner) -> Fold:
        writer = self.writer
        types = [value_type(item.dtype) for item in combiner.left]
        fields = [f".item{item}" for item in range(len(types))] if len(types) > 1 else [""]
        fold = Fold(types[0] if len(types) == 1 else writer.fresh("State"), writer.fresh(f"{combiner.name}_"), "")
        if len(types) > 1:
            writer.line(f"struct {fold.type} {{ {' '.join(f'{t} {f[1:]};' for t, f in zip(types, fields))} }};")
        body = CodeBlock(writer, {})
        for side, placeholders in (("left", combiner.left), ("right", combiner.right)):
            body.values.update({placeholder: side + field for placeholder, field in zip(placeholders, fields)})
        with writer.block(f"const auto {fold.function} = []({fold.type} left, {fold.type} right)", end=";"):
            body.compute(combiner.result)
            writer.line(f"return {fold.state([body.values[item] for item in combiner.result])};")
        return fold._replace(identity=fold.state([literal(item.value, item.dtype) for item in combiner.identity]))

    def _computed(self, scalar: Scalar) -> str:
        match scalar:
            case Const():
                return literal(scalar.value, scalar.dtype)
            case Reduction():
                return self._serial(scalar)
            case Reduced(operands=(reduction,)):
                return self.values[reduction] + f".item{scalar.item}" * (len(reduction.operands) > 1)
            case Position():
                text = self.writer.index(self.bound(scalar.index))
            case Within():
                text = self.condition([scalar.range]) or "true"
            case Load():
                text = self.read(scalar)
            case Apply():
                operands = [self.values[operand] for operand in scalar.operands]
                text = operations.apply(_spelling(scalar), operands, scalar.operands[-1].dtype, scalar.dtype)
            case _:
                raise TypeError(f"a {type(scalar).__name__} has no value here")
        name = self.writer.fresh("v")
        self.writer.line(f"const {value_type(scalar.dtype)} {name} = {text};")
        return name

    def _serial(self, reduction: Reduction) -> str:
        writer = self.writer
        fold = self.fold(reduction.combiner)
        total = writer.fresh("total")
        writer.line(f"{fold.type} {total} = {fold.identity};")
        counters = {symbol: Symbol(writer.fresh("k"), symbol.extent) for symbol in reduction.over}
        with writer.loops(counters.values(), _UNROLLED_TRIPS):
            body = self.child(counters)
            body.compute(reduction.operands)
            writer.line(fold.into(total, fold.state([body.values[operand] for operand in reduction.operands])))
        return total
