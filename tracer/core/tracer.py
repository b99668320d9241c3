"""The object that stands for an array while a function is traced."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cinn.prim.base import limits
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError, UnsupportedError
from cinn.prim.core.ir import Shape, Value
from cinn.prim.symbolic.algebra import dense_strides
from cinn.prim.symbolic.sizes import Dim
from cinn.tracer.core import patches
from cinn.tracer.core.frames import Frame, active_frame, check_can_change, escaped, refuse
from cinn.tracer.core.links import Links
from cinn.tracer.core.scalars import PythonScalar, Weak
from cinn.tracer.core.views import IndexMap, Strides, ViewMap, model


class Storage:
    """The memory of an array and its views. A write gives it a new value, so the graph stays pure."""

    __slots__ = (
        "__weakref__",
        "before_write",
        "frame",
        "holder",
        "is_callers",
        "links",
        "maybe_shared",
        "on_refusal",
        "origin",
        "python_wins",
        "regrouped",
        "reinterpreted",
        "strides",
        "value",
        "veto",
        "views",
        "written",
    )

    def __init__(self, value: Value, frame: Frame) -> None:
        if len(value.shape) > limits.MOST_AXES:
            raise ShapeError(f"An array can have at most {limits.MOST_AXES} axes, not {len(value.shape)}.")
        frame.trace.count_operation()
        self.value, self.frame = value, frame
        self.strides: Strides | None = None  # in elements, if they are known not to be those of C order
        self.written = False  # even if a transform has kept the write to itself
        self.views: list[weakref.ref[Tracer]] = []
        self.holder: weakref.ref[Any] | None = None  # the selection that it is a part of
        self.origin: Storage | None = None  # for a copy that a transform or a layout has made, the first original
        self.before_write: Callable[[], None] | None = None  # is called once
        # For `max(x, 1)` and the like: whether Python would have a plain number here, with its own errors.
        self.python_wins: Value | None = None
        self.is_callers = False  # whether it is an array from outside, to which each write will really be made
        self.reinterpreted = False  # whether its bytes have been seen as another dtype
        self.regrouped = False  # whether strides have decided between a view of it and a copy
        self.maybe_shared: tuple[weakref.ref[Storage], ...] = ()  # copies that in NumPy may have been views
        self.on_refusal: Callable[[], None] | None = None  # is called before a write fails as read-only
        self.links: Links | None = None
        self.veto: Callable[[], None] | None = None  # is called before each write, and may raise

    def may_alias(self, other: Storage) -> None:
        """Notes that this new storage may in NumPy be a view of `other`, so that neither may be written to."""
        self.maybe_shared = (*other.maybe_shared, weakref.ref(other))
        for storage in filter(None, (twin() for twin in self.maybe_shared)):
            storage.maybe_shared = (*(twin for twin in storage.maybe_shared if twin()), weakref.ref(self))

    def depend_on_layout_of(self, other: Storage) -> None:
        """Notes that with other strides, this new storage might have been a view of `other`, or the reverse."""
        self.regrouped = other.regrouped = True
        self.origin = other if other.is_callers else other.origin

    def hand_over(self) -> None:
        """Makes it the enclosing frame's. Its own gives its value out, as for an outer array that was written to."""
        assert self.frame.parent is not None
        self.frame.overwritten.setdefault(self, self.value)
        self.frame, self.before_write = self.frame.parent, None

    def check_is_certain(self) -> None:
        """Refuses a write, or the chance of one, that in NumPy may or may not reach another array."""
        if any(twin() for twin in self.maybe_shared):
            raise UnsupportedError(
                "A write may or may not reach another array: one is a reshape of the other, and whether NumPy "
                "would have copied depends on a memory order that is not known here.",
                advice="Call `.copy()` on the array before reshaping it.",
            )

    def store(self, value: Value) -> None:
        self.check_is_certain()
        if self.veto:
            self.veto()
        old = self.value
        self.assign(value)
        self.frame.trace.count_operation()
        if self.links:
            self.links.spread(self, old)

    def assign(self, value: Value) -> None:
        """`store` for a write that has passed its tests, and reached the arrays that may share this memory."""
        frame = active_frame()
        if not self.frame.open:
            raise escaped(self.frame.kind)
        if frame is not self.frame:
            check_can_change(self.frame, "an array")
            frame.overwritten.setdefault(self, self.value)
        frame.trace.layout_matters |= self.regrouped
        self.value, self.written = value, True
        if self.is_callers and frame.trace.script.in_stages:
            frame.trace.versions.add(value)


class Tracer:
    """An array, a view of one, a NumPy scalar (`scalar`) or a Python number (`weak`). `methods` adds NumPy's API."""

    __slots__ = (
        "__weakref__",
        "_seen",
        "_value",
        "immutable",
        "map",
        "parent",
        "permuted",
        "readonly",
        "scalar",
        "storage",
        "weak",
    )
    __array_priority__ = 1000

    def __init__(self, value: Value, scalar: bool = False, frame: Frame | None = None) -> None:
        self.storage = Storage(value, frame or active_frame())
        self._value = self._seen = value  # its value, as of when the storage held `_seen`
        self.scalar = scalar
        self.weak: Weak | None = None
        self.parent: Tracer | None = None
        self.map: ViewMap | None = None
        self.permuted = False  # whether its axes may lie in memory in another order than C's
        self.readonly = False
        self.immutable = False  # as JAX's arrays are, whose `+=` makes a new one
        trace = self.storage.frame.trace
        if trace.tracers is not None:
            trace.tracers[trace.operations] = weakref.ref(self)

    @staticmethod
    def of_weak(weak: Weak) -> Tracer:
        tracer = Tracer(weak.value, True, weak.trace.root if isinstance(weak, PythonScalar) else None)
        tracer.weak = weak
        return tracer

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> Dim:
        return self._value.size

    def read(self) -> Value:
        """What it holds now."""
        storage = self.storage
        if not storage.frame.open or storage.frame.trace is not active_frame().trace:
            raise escaped(storage.frame.kind)
        if self.parent is None:
            if type(self.weak) is Weak and self.weak.value is not storage.value:  # It was handed over.
                self.weak = Weak(storage.value, self.weak.converted)
            return storage.value
        stale, view = [], self
        while view.parent is not None and view._seen is not storage.value:
            stale.append(view)
            view = view.parent
        value = storage.value if view.parent is None else view._value
        # A view from outside must not remember a value that was made inside the present frame.
        remember = active_frame() is storage.frame
        for view in reversed(stale):
            assert view.map is not None
            value = view.map.read(value)
            if remember:
                view._value, view._seen = value, storage.value
        return value

    def write(self, value: Value, where: Value | None = None) -> None:
        """Stores a Value of its own type, in the places `where` if that is given.

        A value that is an `update_slice` or a `scatter` of what it holds stores only the elements of that update.
        """
        if self.scalar:
            raise DTypeError(f"A {self.dtype} scalar cannot be written to.")
        if self.readonly:
            if self.storage.on_refusal:  # The traced code may catch the error.
                self.storage.on_refusal()
            raise ShapeError("The assignment destination is read-only.")
        if hook := self.storage.before_write:
            self.storage.before_write = None
            hook()
        base, maps = self.path()
        if maps or where is not None:
            value = patches.written(base.read(), maps, self.read(), value, where, self.storage.is_callers)
        self.storage.store(value)

    def path(self) -> tuple[Tracer, list[Any]]:
        """The array that owns its storage, and the maps that lead from there to it."""
        maps, base = [], self
        while base.parent is not None:
            maps.append(base.map)
            base = base.parent
        return base, maps[::-1]

    def viewed(self, index_map: IndexMap, if_contiguous: bool = False) -> Tracer:
        """The view that `index_map` describes, or a copy where NumPy would make one."""
        result = Tracer(index_map.read(self.read()))
        if self.scalar:
            return result
        if (if_contiguous or index_map.regroups) and not self._can_view(index_map, if_contiguous, result.storage):
            result.permuted = result.ndim > 1 and (index_map.permutes or bool(result.storage.maybe_shared))
            return result
        result = self.viewed_at(result._value, index_map)
        result.permuted |= index_map.permutes and result.ndim > 1
        result.readonly |= not index_map.writable
        return result

    def viewed_at(self, value: Value, index_map: ViewMap) -> Tracer:
        """The view through `index_map`, which at present holds `value`."""
        view = Tracer(value)
        view.storage, view._seen, view.parent, view.map = self.storage, self.storage.value, self, index_map
        view.permuted, view.readonly = self.permuted and view.ndim > 1, self.readonly
        self.storage.views.append(weakref.ref(view))
        return view

    def become_view(self, parent: Tracer, index_map: IndexMap) -> None:
        """Moves an array that owns its storage, and its views with it, to the memory of `parent`."""
        moved = [self, *(view for reference in self.storage.views if (view := reference()) is not None)]
        self.parent, self.map = parent, index_map
        for tracer in moved:
            tracer.storage = parent.storage
            parent.storage.views.append(weakref.ref(tracer))
            tracer.forget()

    def become_reshaped(self, index_map: IndexMap) -> None:
        """What assigning to `shape` does. Its views go on showing what they did."""
        if self.storage.frame is not active_frame():
            refuse(f"The function given to `{active_frame().kind}` assigns to the shape of an array from outside it.")
        before = object.__new__(Tracer)
        for name in Tracer.__slots__[1:]:
            setattr(before, name, getattr(self, name))
        after = before.viewed(index_map)
        if after.storage is not self.storage:
            raise AttributeError("This shape cannot be assigned without a copy. Use `reshape`.")
        self.storage.frame.trace.layout_matters |= self.storage.regrouped
        for view in (reference() for reference in self.storage.views):
            if view is not None and view.parent is self:
                view.parent = before
        self.parent, self.map, self._value, self._seen = before, index_map, after._value, after._seen
        self.storage.views += map(weakref.ref, (self, before))

    def stand_for_foreign_memory(self) -> None:
        """In NumPy it would be a view of another object's memory, which a write to it would not reach here."""
        problem = "This array is a view of an object that is not an array, to which a compiled call cannot write."
        self.readonly = True
        self.storage.on_refusal = lambda: refuse(problem, "Make the array outside, and pass it in.")

    def forget(self) -> None:
        """Makes a view compute its value anew, since the one that it has may belong to an inner frame."""
        self._seen = self._value

    def _can_view(self, index_map: IndexMap, if_contiguous: bool, copy: Storage) -> bool:
        storage = self.storage
        copy.depend_on_layout_of(storage)
        if self.parent is None and not self.permuted and storage.strides is None and not index_map.permutes:
            return True
        strides = self.element_strides()
        if strides is None:
            copy.may_alias(storage)
            return False
        if if_contiguous and not model(self.shape, strides).flags["F" if index_map.permutes else "C"]:
            return False
        return index_map.strides(strides) is not None

    def element_strides(self) -> Strides | None:
        """The strides that NumPy's array would have, in elements, or None if they are not known."""
        base, maps = self.path()
        strides = base.storage.strides
        if strides is None and not base.permuted and all(type(size) is int for size in base.shape):
            strides = dense_strides(base.shape)
        for index_map in maps:
            strides = None if strides is None else index_map.strides(strides)
        return strides

    def layout_flags(self) -> Any:
        """NumPy's flags for its layout, or None if that is not known. The trace then depends on its inputs' layouts."""
        self.storage.regrouped = True
        strides = self.element_strides()
        return None if strides is None else model(self.shape, strides).flags

    def private_copy(self, value: Value | None = None) -> Tracer:
        """A tracer of the same kind and layout with memory of its own, holding `value` or else what this one does."""
        if self.weak:
            return self if value is None else Tracer.of_weak(Weak(value))
        copy = Tracer(self.read() if value is None else value, self.scalar)
        copy.permuted, copy.immutable = self.permuted, self.immutable
        if self.parent is not None or self.storage.strides is not None:
            copy.storage.strides = self.element_strides()
        return copy

    def __repr__(self) -> str:
        return f"Traced<{self.weak.python_type.__name__ if self.weak else self._value.type}>"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
