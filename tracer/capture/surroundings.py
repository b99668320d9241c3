"""What a traced function learns from outside the program: clocks, environment variables, files and entropy."""

from __future__ import annotations

import datetime
import functools
import io
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn.tracer.capture.callees import is_callee
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.operands import static, wrap
from cinn.tracer.core.scalars import PythonScalar
from cinn.tracer.core.tracer import Tracer

if TYPE_CHECKING:
    from cinn.tracer.capture.reader import Reader

_MODULES = {"time", "os", "sys", "datetime", "secrets", "uuid"}
_CLOCKS = {name + unit for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")}
# Functions whose results no guard can foresee, by their modules and names.
_UNFORESEEN = {
    *(("time", name) for name in ("localtime", "gmtime", "strftime", "ctime", "asctime")),
    *((module, name) for module in ("posix", "nt") for name in ("urandom", "listdir", "stat")),
    *(("uuid", name) for name in ("uuid1", "uuid4")),
    *(("secrets", name) for name in ("token_bytes", "token_hex", "randbelow")),
}


def stand_in(thing: Any, reader: Reader) -> Any:
    """What the trace sees of one of those modules or of something in it; anything else as it is."""
    if isinstance(thing, ModuleType):
        return _Module(thing, reader) if thing.__name__ in _MODULES else thing
    if thing is os.environ or thing is sys.modules:
        return _Entries(thing, reader)
    if thing is os.getenv:
        return lambda key, default=None: _Entries(os.environ, reader).get(key, default)
    if thing is io.open:
        return file_reader(thing)
    module, name = getattr(thing, "__module__", None), getattr(thing, "__name__", None)
    if module == "time" and name in _CLOCKS and thing is getattr(time, name):
        return functools.partial(_read_clock, thing)
    if type(module) is type(name) is str and (module, name) in _UNFORESEEN:
        return _unforeseen(thing)
    return thing


class _Module(ModuleType):
    def __init__(self, real: ModuleType, reader: Reader) -> None:
        super().__init__(real.__name__)
        self.__wrapped__, self._reader = real, reader

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        if isinstance(found, type):
            return class_stand_in(found) if is_callee(sys._getframe(1)) else found
        if self.__name__ == "secrets" and callable(found):
            return _unforeseen(found)
        return stand_in(found, self._reader) if self._reader.trace.root.open else found


class _Entries(Mapping[str, Any]):
    """`os.environ` or `sys.modules`, of which only the entries that are read are guarded."""

    def __init__(self, real: Mapping[str, Any], reader: Reader) -> None:
        self._real, self._reader = real, reader

    def __getitem__(self, key: str) -> Any:
        script = self._reader.script
        source = script.let(f"{script.pin(self._real.get)}({script.pin(key)})")
        if (found := self._reader.read(self._real.get(key), source, f"the entry `{key}`")) is None:
            raise KeyError(key)
        return found

    def __setitem__(self, key: str, _: Any) -> None:
        self._reader.refuse_global(key)

    def __iter__(self) -> Iterator[str]:
        script = self._reader.script
        script.require(f"[*{script.pin(self._real)}] == {script.pin(list(self._real))}", "the environment")
        return iter(list(self._real))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _read_clock(clock: Callable[[], Any]) -> Any:
    frame = current_frame.get()
    if frame is None or frame.trace.eager:
        return clock()
    script = frame.trace.script
    reading = PythonScalar(frame.trace, script.let(f"{script.pin(clock)}()"), clock(), "the clock")
    reading.is_clock = True
    return Tracer.of_weak(reading)


def _unforeseen(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if frame := current_frame.get():
            frame.trace.script.require("False", f"the result of `{function.__name__}`")
        return function(*static(args), **kwargs)

    return call


class _Calendar:
    """`datetime.datetime` or `datetime.date`, where it is called or has an attribute read."""

    def __init__(self, cls: type) -> None:
        self.__wrapped__ = cls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        return _unforeseen(found) if name in ("now", "utcnow", "today") else found


def class_stand_in(cls: type) -> Any:
    return _Calendar(cls) if cls in (datetime.datetime, datetime.date) else cls


def file_reader(function: Callable[..., Any]) -> Callable[..., Any]:
    """For `open`, `np.load` and the like: the trace holds for as long as the file has the same content."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        frame, kwargs = current_frame.get(), {name: static(x) for name, x in kwargs.items()}
        path = args[0] if args else kwargs.get("file", kwargs.get("fname"))
        mode = (args[1] if args[1:] else kwargs.get("mode", "r")) if function is io.open else "r"
        if frame and not frame.trace.eager and isinstance(path, str | os.PathLike) and "r" in mode:
            script = frame.trace.script
            condition = f"{script.pin(_content)}({script.pin(path)}) == {script.pin(_content(path))}"
            script.require(condition, f"the file {os.fspath(path)!r}")
        result = function(*static(args), **kwargs)
        return wrap(result) if frame and type(result) is np.ndarray else result

    return call


def _content(path: Any) -> Any:
    """A device or a pipe equals nothing, and is not read from."""
    file = Path(path)
    return file.read_bytes() if file.is_file() else object() if file.exists() else None
