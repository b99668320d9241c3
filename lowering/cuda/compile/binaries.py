"""Compiled code for a program's functions: from a cache, from a compiler, or from the user's edited file."""

from __future__ import annotations

import hashlib
import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from cinn.lowering.cache import disk_cache, source_override
from cinn.lowering.cache.source_override import EditedFile
from cinn.lowering.cuda.codegen import codegen
from cinn.lowering.cuda.codegen.codegen import CudaFunction
from cinn.lowering.cuda.compile import nvrtc
from cinn.lowering.cuda.simulator import simulator
from cinn.prim.base.locks import Lock

T = TypeVar("T")


class Recent(Generic[T]):
    """A table that forgets what was least recently used."""

    def __init__(self, capacity: int = 2048) -> None:
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._capacity, self._lock = capacity, Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def put(self, key: Hashable, item: T) -> T:
        with self._lock:
            self._items[key] = item
            if len(self._items) > self._capacity:
                self._items.popitem(last=False)
        return item

    def get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        item = self.get(key)
        return self.put(key, make()) if item is None else item


class Binaries(NamedTuple, Generic[T]):
    """The code that holds each function, by name, and how many of the functions had to be compiled."""

    code: dict[str, T]
    compiled: int


_cubins: Recent[bytes] = Recent(256)
_modules: WeakValueDictionary[str, simulator.Module] = WeakValueDictionary()  # those of living programs


def exchange_source(functions: Sequence[CudaFunction]) -> EditedFile | None:
    """Saves the source if the user asked for it, and gives the user's edits if there are any."""
    if functions:
        source_override.save("//", {function.name: function.text for function in functions}, [codegen.prelude()])
    return source_override.edited("//", (function.name for function in functions))


def cubins(functions: Sequence[CudaFunction], arch: str, edited: EditedFile | None = None) -> Binaries[bytes]:
    """One cubin for each function, compiled in parallel."""
    code: dict[str, bytes] = {}
    compiled = 0
    if edited:
        with edited.compiling():
            image, fresh = _cubin(edited.digest, edited.text, arch, edited.path.name)
        code, compiled = dict.fromkeys(edited.names, image), fresh * len(edited.names)

    def build(function: CudaFunction) -> tuple[bytes, bool]:
        return _cubin(codegen.prelude() + function.key, codegen.source([function]), arch)

    rest = [function for function in functions if function.name not in code]
    if len(rest) > 1:
        with ThreadPoolExecutor(min(len(rest), os.cpu_count() or 1)) as pool:
            results = list(pool.map(build, rest))
    else:
        results = list(map(build, rest))
    code.update({function.name: image for function, (image, _) in zip(rest, results)})
    return Binaries(code, compiled + sum(fresh for _, fresh in results))


def joint_cubin(functions: Sequence[CudaFunction], arch: str, edited: EditedFile | None) -> bytes:
    """One cubin of the generated functions, or of the edited file if it replaces them all."""
    if len(functions) == 1 or (edited and len(edited.names) == len(functions)):
        return cubins(functions, arch, edited).code[functions[0].name]
    source = codegen.source(functions)
    return _cubin(source, source, arch)[0]


def simulated(functions: Sequence[CudaFunction], edited: EditedFile | None = None) -> Binaries[simulator.Module]:
    """The simulator's modules. All new functions share one run of g++, since starting it is most of its time."""
    code: dict[str, simulator.Module] = {}
    compiled = 0
    if edited:
        with edited.compiling():
            module = simulator.Module(edited.text, sorted(edited.names), edited.path.name)
        code, compiled = dict.fromkeys(edited.names, module), module.compiled * len(edited.names)
    code.update({f.name: known for f in functions if f.name not in code and (known := _modules.get(f.key))})
    if rest := [function for function in functions if function.name not in code]:
        compiler = simulator.identity() + codegen.prelude()
        keys = {function: compiler + function.key for function in rest}
        images = disk_cache.load_all(keys.values())
        if new := [function for function in rest if keys[function] not in images]:
            image = simulator.build(codegen.source(new), [function.name for function in new])
            disk_cache.store([keys[function] for function in new], image)
            images.update(dict.fromkeys(map(keys.__getitem__, new), image))
            compiled += len(new)
        modules = {image: simulator.Module.from_image(image) for image in set(images.values())}
        for function, key in keys.items():
            code[function.name] = _modules[function.key] = modules[images[key]]
    return Binaries(code, compiled)


def _cubin(identity: str, source: str, arch: str, filename: str = "kernels.cu") -> tuple[bytes, bool]:
    """The cubin, and whether it had to be compiled."""
    key = hashlib.sha256((nvrtc.identity(arch) + identity).encode()).hexdigest()
    if image := _cubins.get(key) or disk_cache.load(key):
        return _cubins.put(key, image), False
    image = nvrtc.compile_cubin(source, arch, filename).image
    disk_cache.store(key, image)
    return _cubins.put(key, image), True
