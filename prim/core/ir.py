"""Values, the nodes that make them, and the rules that a primitive declares.

Applying a primitive makes a node at once; no builder is involved. Values and nodes are numbered as they are made, so
their order of creation is always a valid order to run them in.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import CinnError, Location, UnsupportedError
from cinn.prim.symbolic.sizes import Dim, structural, traced_sizes

Shape: TypeAlias = tuple[Dim, ...]

next_serial = itertools.count().__next__
current_location: ContextVar[Location | None] = ContextVar("location", default=None)
current_effects: ContextVar[list[Node] | None] = ContextVar("effects", default=None)


class ArrayType(NamedTuple):
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(repr, self.shape))}]"


class Value:
    """An immutable array in a graph: an input, or one result of a node.

    The operators take Python scalars and broadcast as NumPy does, but never promote. `==` is identity.
    """

    __slots__ = ("__weakref__", "dtype", "node", "serial", "shape", "type")
    __array_ufunc__ = None

    def __init__(self, type_: ArrayType, node: Node | None = None) -> None:
        self.type = type_
        self.shape: Shape = type_.shape
        self.dtype: DType = type_.dtype
        self.node = node
        self.serial = next_serial()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    def made_by(self, primitive: Primitive) -> Node | None:
        """This value's node, if it applies `primitive`."""
        return self.node if self.node and self.node.primitive is primitive else None

    def astype(self, dtype: DType) -> Value:
        return OPERATORS["astype"](self, dtype)

    def __repr__(self) -> str:
        return f"<{self.type} from {self.node.primitive.name if self.node else 'input'}>"

    def __add__(self, other: Operand) -> Value:
        return OPERATORS["add"](self, other)

    def __radd__(self, other: Operand) -> Value:
        return OPERATORS["add"](other, self)

    def __sub__(self, other: Operand) -> Value:
        return OPERATORS["sub"](self, other)

    def __rsub__(self, other: Operand) -> Value:
        return OPERATORS["sub"](other, self)

    def __mul__(self, other: Operand) -> Value:
        return OPERATORS["mul"](self, other)

    def __rmul__(self, other: Operand) -> Value:
        return OPERATORS["mul"](other, self)

    def __truediv__(self, other: Operand) -> Value:
        return OPERATORS["div"](self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return OPERATORS["div"](other, self)

    def __neg__(self) -> Value:
        return OPERATORS["neg"](self)

    def __and__(self, other: Operand) -> Value:
        return OPERATORS["and"](self, other)

    def __or__(self, other: Operand) -> Value:
        return OPERATORS["or"](self, other)

    def __xor__(self, other: Operand) -> Value:
        return OPERATORS["xor"](self, other)

    def __invert__(self) -> Value:
        return OPERATORS["not"](self)

    def __lshift__(self, other: Operand) -> Value:
        return OPERATORS["shl"](self, other)

    def __rshift__(self, other: Operand) -> Value:
        return OPERATORS["shr"](self, other)

    def __lt__(self, other: Operand) -> Value:
        return OPERATORS["lt"](self, other)

    def __le__(self, other: Operand) -> Value:
        return OPERATORS["le"](self, other)

    def __gt__(self, other: Operand) -> Value:
        return OPERATORS["lt"](other, self)

    def __ge__(self, other: Operand) -> Value:
        return OPERATORS["le"](other, self)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value; test it with `is None`")


Operand: TypeAlias = Value | complex
Tangent: TypeAlias = Value | None  # None is a symbolic zero.

OPERATORS: dict[str, Callable[..., Value]] = {}  # What `Value` applies, by name. `ops.elementwise` defines them.


class Keyed:
    """A param whose `key` stands for it in the key of a graph."""

    @property
    def key(self) -> Any:
        raise NotImplementedError


class Node:
    """One application of a primitive."""

    __slots__ = ("inputs", "location", "outputs", "params", "primitive", "serial")

    def __init__(
        self, primitive: Primitive, inputs: tuple[Value, ...], params: dict[str, Any], types: Sequence[ArrayType]
    ) -> None:
        self.primitive, self.inputs, self.params = primitive, inputs, params
        self.location = current_location.get()
        self.serial = next_serial()
        self.outputs = (Value(types[0], self),) if len(types) == 1 else tuple([Value(type_, self) for type_ in types])


class Primitive:
    """An operation and all its rules. Params are hashable keyword arguments, and may be nested Graphs.

    A primitive with `multiple` results gives and takes lists wherever another gives and takes one result.
    """

    name: str
    multiple = False
    needs_valid_inputs = False  # On inputs that the program would not have given it, it may raise or never end.
    takes_dense = False  # Its library call needs inputs in C order, aligned to 16 bytes.
    is_local = True  # Its results depend on its inputs alone, and not on other processes.

    def infer(self, *inputs: Any, **params: Any) -> Any:
        """The ArrayType of the result, from the inputs' ArrayTypes. Raises if they do not fit."""
        raise NotImplementedError

    def evaluate(self, *arrays: Any, **params: Any) -> Any:
        """The result, computed by NumPy."""
        raise NotImplementedError

    def fold(self, *inputs: Any, **params: Any) -> Any:
        """A simpler value with exactly the same bits and derivatives, or None. It may look at the inputs' nodes."""
        return None

    def expansion(self, params: dict[str, Any]) -> Any:
        """The Graph that takes the place of such a node once derivatives no longer matter, or None if it stays."""
        return None

    def has_effects(self, params: dict[str, Any]) -> bool:
        """Whether such a node must run, in program order, even if nothing uses its results."""
        return False

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        """The result and its tangent. Override this only if they are made together, and otherwise `tangent`.

        The result must come from nodes that read no tangent, and the nodes that read one must have a `transpose`.
        """
        result = self.bind(*inputs, **params)
        return result, self.tangent(tangents, result, *inputs, **params)

    def tangent(self, *arguments: Any, **params: Any) -> Any:
        """`(tangents, result, *inputs, **params)`: the result's tangent. Some input's tangent is not None."""
        raise UnsupportedError(f"`{self.name}` has no derivative.", current_location.get())

    def transpose(self, *arguments: Any, **params: Any) -> Sequence[Tangent]:
        """`(cotangent, linear, *inputs, **params)`: a cotangent for each input that `linear` flags.

        Of those inputs only the type may be used. What is returned for the others is ignored.
        """
        problem = f"`{self.name}` is applied to a tangent but is not linear, so reverse mode cannot go through it."
        raise UnsupportedError(problem, current_location.get())

    def lanes(self, *arguments: Any, **params: Any) -> Sequence[int] | None:
        """`(*inputs, **params)`: the axes, of its inputs and results alike, along which it mixes no elements.

        With None, an input may matter even where nothing uses the results, as it does to another process.
        """
        return None

    def batch(self, *arguments: Any, **params: Any) -> Any:
        """`(size, batched, *inputs, **params)`: the result when the inputs that `batched` flags have a new axis 0.

        A result has that axis too, unless it keeps its old rank.
        """
        raise UnsupportedError(f"`{self.name}` cannot be mapped over.", current_location.get())

    def bind(self, *inputs: Value, **params: Any) -> Any:
        """Applies the primitive."""
        if (sizes := traced_sizes.get()) is not None and "structural" not in sizes.modes:
            return structural(Primitive.bind)(self, *inputs, **params)
        try:
            types = self.infer(*[value.type for value in inputs], **params)
        except CinnError as error:
            error.location = error.location or current_location.get()
            raise
        folded = self.fold(*inputs, **params)
        if folded is not None:
            return folded
        node = Node(self, inputs, params, types if self.multiple else (types,))
        if self.has_effects(params) and (effects := current_effects.get()) is not None:
            effects.append(node)
        return list(node.outputs) if self.multiple else node.outputs[0]

    def listed(self, result: Any) -> list[Any]:
        """What a rule returned, as one item per result."""
        return list(result) if self.multiple else [result]

    def __repr__(self) -> str:
        return self.name


class Linear(Primitive):
    """A primitive that is linear in its only input."""

    def tangent(self, tangents: Sequence[Value], result: Value, x: Value, **params: Any) -> Any:
        return self.bind(tangents[0], **params)
