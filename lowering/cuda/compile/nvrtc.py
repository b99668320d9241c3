"""Compiles CUDA source to cubins, which needs neither a device nor a driver."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from cinn.prim.base.errors import CompileError, TargetError

DEFAULT_ARCH = "sm_90"
_OPTIONS = (
    "--std=c++17",
    "--minimal",
    "--diag-suppress=177",  # Warnings of unused variables would bury the errors in an edited file.
    # These four keep the user's arithmetic as it is written.
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
)


class Cubin(NamedTuple):
    image: bytes
    log: str

    @property
    def spilled_bytes(self) -> int:
        """What the kernels store to local memory for lack of registers. Needs `report=True`."""
        return sum(self._figures(r"(\d+) bytes spill stores"))

    @property
    def registers(self) -> int:
        """The most that a thread of any kernel uses. Needs `report=True`."""
        return max(self._figures(r"Used (\d+) registers"))

    def _figures(self, pattern: str) -> list[int]:
        figures = [int(figure) for figure in re.findall(pattern, self.log)]
        if not figures:
            raise ValueError("the cubin was compiled without a report")
        return figures


def compile_cubin(source: str, arch: str, filename: str = "kernels.cu", report: bool = False) -> Cubin:
    """Releases the GIL, so threads compile in parallel."""
    nvrtc = _library()
    options = [f"--gpu-architecture={arch}", *_OPTIONS, *(("--ptxas-options=-v", "--no-cache") if report else ())]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), filename.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
        text = log.rstrip(b"\0").decode(errors="replace").strip()
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            raise TargetError(f"NVRTC cannot compile for {arch}: {text}")
        if status:
            raise CompileError(text or status.name)
        return Cubin(_fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def identity(arch: str) -> str:
    """All that a cubin depends on besides its source."""
    return repr((_library().nvrtcVersion()[1:], arch, _OPTIONS))


def major_version() -> int:
    return int(_library().nvrtcVersion()[1])


def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise TargetError(
            f"The target 'cuda' needs cuda-bindings and NVRTC: {str(error).splitlines()[0]}",
            advice="Install cinn with the extra that fits your driver: cinn[cuda12] or cinn[cuda13].",
        ) from None
    return nvrtc


def _fetch(get_size: Any, get: Any, program: Any) -> bytes:
    (size,) = _checked(get_size(program))
    data = bytearray(size)
    _checked(get(program, data))
    return bytes(data)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0].name}.")
    return result[1:]
