"""The device under test, and the peers that are installed for it."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import types
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import optree

import cinn
from bench.programs.workloads import Case
from bench.timing import Call, race

Workload = Callable[[Any, int], Case]


def installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


class Machine:
    def __init__(self, target: str, with_torch: bool) -> None:
        self.target, self.gpu = target, target == "cuda"
        self.scale = 32 if self.gpu else 1
        self.xp: Any = importlib.import_module("cupy") if self.gpu else np
        self.eager = "CuPy" if self.gpu else "NumPy"
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Else JAX takes most of a GPU's memory.
        self.jax: Any = importlib.import_module("jax")
        self.jax.config.update("jax_enable_x64", True)
        self.jax.config.update("jax_default_matmul_precision", "highest")  # No TF32, as in cinn.
        self.jax_device = self.jax.devices("gpu" if self.gpu else "cpu")[0]
        self.torch: Any = importlib.import_module("torch") if with_torch and installed("torch") else None
        if self.gpu and self.torch and not self.torch.cuda.is_available():
            self.torch = None

    def describe(self) -> str:
        if self.gpu:
            device = self.xp.cuda.runtime.getDeviceProperties(0)["name"].decode()
        else:
            info = Path("/proc/cpuinfo")
            model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
            device = f"{self.cores} cores of {model[1] if model else platform.processor()}"
        names = ["numpy", "jax", *["torch"] * bool(self.torch), *["numba"] * installed("numba"), "llvmlite"]
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
        return f"{device}; Python {platform.python_version()}, {versions}"

    @property
    def cores(self) -> int:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def waited(self, function: Callable[..., Any], args: Sequence[Any]) -> Call:
        """A call that returns only once the device is done."""
        if not self.gpu:
            return lambda: function(*args)
        return lambda: (function(*args), self.xp.cuda.runtime.deviceSynchronize())[0]

    def put(self, args: Any) -> Any:
        return optree.tree_map(lambda x: self.xp.asarray(x) if isinstance(x, np.ndarray) else x, args)

    def contenders(self, workload: Workload, with_torch: bool = True) -> tuple[dict[str, Call], Sequence[Any]]:
        """One call for each framework, on inputs that are already in its own array type.

        Only the inputs of a workload that runs on a GPU depend on its scale, so the large ones are made once.
        """
        function, args = workload(cinn, self.scale)
        ours, jax = self.put(args), self.jax
        theirs, jax_args = jax.jit(workload(jax, 1)[0]), jax.device_put(args, self.jax_device)
        calls = {
            "cinn": self.waited(cinn.jit(function, target=self.target), ours),
            "jax.jit": lambda: jax.block_until_ready(theirs(*jax_args)),
        }
        if (torch := self.torch) and with_torch:
            torch.compiler.reset()  # All gradients share one code object, which it would stop compiling anew.
            fw = types.SimpleNamespace(numpy=torch, grad=torch.func.grad)
            compiled = torch.compile(workload(fw, 1)[0], fullgraph=True, dynamic=False)
            calls["torch.compile"] = self.waited(compiled, optree.tree_map(torch.from_dlpack, ours))
        gradients: list[object] = []
        plain = workload(types.SimpleNamespace(numpy=self.xp, grad=lambda f, **_: gradients.append(f)), 1)[0]
        if not gradients and with_torch:
            calls[self.eager] = self.waited(plain, ours)
        return calls, args

    @cached_property
    def copy_bandwidth(self) -> float:
        """Bytes read and written per second by a plain copy, on all cores or on the GPU."""
        if self.gpu:
            source, target = self.xp.ones((2, 2**28), np.float32)
            return 2 * source.nbytes / race({"copy": self.waited(self.xp.copyto, (target, source))})["copy"]
        source, target = np.ones((2, self.cores, 2**24 // self.cores), np.float32)
        with ThreadPoolExecutor(self.cores) as pool:
            return 2 * source.nbytes / race({"copy": lambda: list(pool.map(np.copyto, target, source))})["copy"]
