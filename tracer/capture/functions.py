"""Copies of the user's functions, whose globals, closure and imports all pass through the reader."""

from __future__ import annotations

import builtins
import dis
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from cinn.prim.base.errors import Location, UnsupportedError
from cinn.tracer.capture import builtins as our_builtins
from cinn.tracer.capture.callees import facts, is_callee, is_only_callee
from cinn.tracer.capture.objects import Super
from cinn.tracer.capture.ownership import Role
from cinn.tracer.core.frames import refuse
from cinn.tracer.syntax import rewriting
from cinn.tracer.syntax.sources import nested_codes

if TYPE_CHECKING:
    from cinn.tracer.capture.reader import Reader

# The interpreter reads these without going through `__missing__`.
_PRESET = ("__name__", "__package__", "__spec__", "__file__")


class Globals(dict[str, Any]):
    """A module's globals as its functions see them in a trace. What it really holds has been assigned by them."""

    def __init__(self, reader: Reader, real: dict[str, Any]) -> None:
        super().__init__({name: real[name] for name in _PRESET if name in real})
        self.reader, self.real = reader, real
        self.codes: list[CodeType] = []
        self.seen: dict[str, Any] = {}
        self["__builtins__"] = _Builtins(self)

    def __missing__(self, name: str) -> Any:
        return self.load(name, sys._getframe(1))

    def __contains__(self, name: object) -> bool:
        """For `globals()`."""
        script, found = self.reader.script, name in self.real
        if self.reader.trace.root.open:
            script.require(f"({script.pin(name)} in {script.pin(self.real)}) == {found}", f"the global `{name}`")
        return found or super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def load(self, name: str, frame: FrameType) -> Any:
        reader = self.reader
        if not reader.trace.root.open:  # A function that was made in the trace has outlived it.
            return self.real[name] if name in self.real else vars(builtins)[name]
        if name not in self.seen:
            space = reader.script.pin(self.real)
            if name in self.real:
                source = reader.script.let(f"{space}[{name!r}]")
                self.seen[name] = reader.variable(self.real[name], source, f"the global `{name}`")
            else:
                reader.script.require(f"{name!r} not in {space}", f"the global `{name}`")
                found = vars(builtins)[name]
                if getattr(found, "__module__", None) != "builtins" or found is input:
                    source = reader.script.let(f"{reader.script.pin(vars(builtins))}[{name!r}]")
                    self.seen[name] = reader.variable(found, source, f"the built-in `{name}`")
                else:
                    self.seen[name] = our_builtins.FUNCTIONS.get(found, found)
        found = self.seen[name]
        if found is super:
            return Super(reader)
        return self._class(found, frame) if isinstance(found, type) else found

    def _class(self, cls: type, frame: FrameType) -> Any:
        if is_callee(frame):
            return self.reader.callee(cls)
        if frame.f_lasti in facts(frame.f_code).matched:
            return our_builtins.pattern_class(cls)
        if frame.f_lasti not in facts(frame.f_code).tested:
            self.reader.watcher.whole_class(cls)
        return cls

    def assigned_names(self) -> set[str]:
        return self.keys() - {*_PRESET, "__builtins__", "__warningregistry__"}

    def check_unassigned(self) -> None:
        for name in self.assigned_names():
            if self[name] is self.seen.get(name, EMPTY):  # `+=` on an array assigns that very array.
                continue
            raise UnsupportedError(
                f"The traced function assigns to the global `{name}`, which a compiled call would not do again.",
                next((location for stored, location in self.stores() if stored == name), None),
                "Return the value, or keep it in an attribute of an argument.",
            )

    def stores(self) -> Iterator[tuple[str, Location]]:
        """The assignments to globals in the functions that have been followed."""
        for code in (inner for outer in self.codes for inner in nested_codes(outer)):
            for step in dis.get_instructions(code):
                if step.opname == "STORE_GLOBAL" and step.positions and step.positions.lineno:
                    yield step.argval, Location(code.co_filename, step.positions.lineno)


class _Builtins(dict[str, Any]):
    """Holds the hook for imports. A class body looks its globals up without `__missing__`, and so ends up here."""

    def __init__(self, owner: Globals) -> None:
        super().__init__(__import__=self._import, __build_class__=builtins.__build_class__)
        self.owner = owner

    def __missing__(self, name: str) -> Any:
        return self.owner.load(name, sys._getframe(1))

    def _import(self, name: str, _: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
        module = builtins.__import__(name, self.owner.real, local, names, level)
        reader, caller = self.owner.reader, sys._getframe(1)
        # Compiled code that the function calls imports through this hook too, and needs the real module.
        if not reader.trace.root.open or dis.opname[caller.f_code.co_code[caller.f_lasti]] != "IMPORT_NAME":
            return module
        return reader.read(module, reader.script.pin(module), f"the module `{name}`")


class UserModule(ModuleType):
    """One of the user's own modules."""

    def __init__(self, space: Globals) -> None:
        super().__init__(space.real["__name__"])
        super().__setattr__("_cinn_globals", space)

    def __getattr__(self, name: str) -> Any:
        space = self._cinn_globals
        if name in space.real:
            return space.load(name, sys._getframe(1))
        if "__getattr__" in space.real:
            return space["__getattr__"](name)
        space.reader.script.require(f"{name!r} not in {space.reader.script.pin(space.real)}", f"the global `{name}`")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __getattribute__(self, name: str) -> Any:
        return self._cinn_globals if name == "__dict__" else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._cinn_globals.reader.trace.root.open:
            self._cinn_globals.real[name] = value
        if getattr(self, name, EMPTY) is value:
            return
        problem = f"The traced function assigns to the global `{self.__name__}.{name}`."
        refuse(problem, "Return the value, or keep it in an attribute of an argument.")


class FunctionCopier:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.spaces: dict[int, Globals] = {}
        self.copies: dict[FunctionType, FunctionType] = {}
        self.cells: dict[int, tuple[CellType, CellType]] = {}  # by the real cell's id: that cell, and its copy
        self.contents: dict[int, Any] = {}  # what each copy held at first
        self.assigned: set[int] = set()  # the ids of the copies that some function assigns to
        self.free_variables: dict[str, Any] = {}  # by name, the latest that was read
        self.without_source: list[Location] = []  # the functions whose loops and branches cannot be compiled
        self._unread: dict[FunctionType, FunctionType] = {}  # the originals of copies whose attributes are not followed

    def globals(self, real: dict[str, Any]) -> Globals:
        if id(real) not in self.spaces:
            self.spaces[id(real)] = Globals(self.reader, real)
        return self.spaces[id(real)]

    def copy(self, function: FunctionType, own_globals: bool = True) -> FunctionType:
        """Without `own_globals` only the closure is followed, which suits a library's wrapper of a user's function."""
        if function in self.copies:
            return self.copies[function]
        reader, script, code = self.reader, self.reader.script, function.__code__
        space = self.globals(function.__globals__) if own_globals else function.__globals__
        # Reloading tools replace the code of a function in place.
        script.require(f"{script.pin(function)}.__code__ is {script.pin(code)}", f"the code of `{function.__name__}`")
        runs = (
            rewriting.rewritten(code, function.__globals__, reader.helpers, script.in_stages) if own_globals else code
        )
        if runs is None and code.co_filename != "<string>":
            reader.trace.flow.has_unseen_tests = True
            self.without_source.append(Location(code.co_filename, code.co_firstlineno))
        cells, unfilled = [], []
        for name, real in zip(code.co_freevars, function.__closure__ or ()):
            held = held_by(real)
            if name == "__class__":
                cells.append(real)
                continue
            called = isinstance(held, type) and is_only_callee(code, name)
            if called or id(real) not in self.cells:
                unfilled.append((name, real, CellType(), called))
                if not called:
                    self.cells[id(real)] = real, unfilled[-1][2]
            cells.append(unfilled[-1][2] if called else self.cells[id(real)][1])
        self.assigned |= {id(x) for name, x in zip(code.co_freevars, cells) if name in facts(code).assigned}
        copy = self.copies[function] = FunctionType(runs or code, space, function.__name__, None, tuple(cells))
        copy.__qualname__, copy.__module__ = function.__qualname__, function.__module__
        copy.__doc__, copy.__dict__ = function.__doc__, dict(function.__dict__)
        if isinstance(space, Globals):
            space.codes.append(code)
        for name, real, cell, called in unfilled:
            if (held := held_by(real)) is not EMPTY:
                self.free_variables[name] = held
                role = Role.STATE if name in facts(code).assigned else Role.CONSTANT  # A counter is an input.
                source = script.let(f"{script.pin(real)}.cell_contents")
                found = reader.variable(held, source, f"the variable `{name}`", role)
                cell.cell_contents = reader.callee(found) if called else found
                if isinstance(found, type) and not called:
                    reader.watcher.whole_class(found)
            self.contents[id(cell)] = held_by(cell)
            reader.track(cell, f"the variable `{name}`")
        self._unread[copy] = function
        if set(function.__dict__) - {"__wrapped__"}:
            self.follow_attributes(copy)
        about = f"a default argument of `{function.__name__}`"
        for slot in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, slot):
                setattr(copy, slot, reader.read(defaults, script.let(f"{script.pin(function)}.{slot}"), about))
        return copy

    def follow_attributes(self, copy: FunctionType) -> None:
        """Most functions have none and are asked for none, and then a call need not check them."""
        if function := self._unread.pop(copy, None):
            reader, assigned = self.reader, _assigned_attributes(copy, function)
            source = reader.script.let(f"{reader.script.pin(function)}.__dict__")
            copy.__dict__ = reader.read(function.__dict__, source, f"an attribute of `{function.__name__}`")
            copy.__dict__.update(assigned)

    def close(self) -> None:
        for copy, function in list(self._unread.items()):
            if _assigned_attributes(copy, function):
                self.follow_attributes(copy)
        for space in self.spaces.values():
            space.check_unassigned()

    def assigned_cells(self) -> list[tuple[CellType, Any]]:
        """The real cells that `nonlocal` assignments were meant for, with their new contents."""
        changed = [
            (real, held_by(cell)) for real, cell in self.cells.values() if held_by(cell) is not self.contents[id(cell)]
        ]
        return [(real, held) for real, held in changed if held is not EMPTY]


EMPTY = object()


def _assigned_attributes(copy: FunctionType, function: FunctionType) -> dict[str, Any]:
    return {name: item for name, item in vars(copy).items() if item is not vars(function).get(name, EMPTY)}


def held_by(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY
