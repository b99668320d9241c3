import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from cinn.lowering.cpu.llvm import native
from cinn.lowering.cpu.llvm.host import HOST, X86_LEVELS, Host, pretend
from cinn.lowering.cpu.matmul import microkernels
from cinn.lowering.cpu.runtime import runtime
from cinn.prim.base.errors import CompileError


def remainder_by(divisor, callee="fmod"):
    return f"""
    declare double @{callee}(double, double)
    define double @f(double %x) {{
      %y = call double @{callee}(double %x, double {divisor}.0)
      ret double %y
    }}"""


def run(source, x):
    library = native.build(source, ["f"])
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library["f"])(x)


def test_threads_compile_functions_of_one_name_that_call_the_math_library():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: run(remainder_by(n), 100.0), range(2, 14))) == [100 % n for n in range(2, 14)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("define double @f() {\n  ret double %missing\n}", "missing"),
        ("define i32 @f() {\n  %a = add i32 %b, 1\n  %b = add i32 %a, 1\n  ret i32 %b\n}", "does not dominate"),
        (remainder_by(2, "no_such_function"), "could not load"),
        ("define void @g() {\n  ret void\n}", "could not load"),
    ],
)
def test_bad_code_is_a_compile_error(source, message):
    with pytest.raises(CompileError, match=message):
        native.build(source, ["f"])
    assert run(remainder_by(3), 7.0) == 1


def test_modules_compiled_side_by_side_are_those_compiled_alone():
    sources = [microkernels.outer(4, rows, 2, False, True) for rows in range(1, 7)]
    assert native.object_codes(sources) == list(map(native.object_code, sources))
    with pytest.raises(CompileError, match="nonsense"):
        native.object_codes([sources[0], "nonsense"])


def test_cached_code_is_not_compiled_again_unless_the_processor_differs(tmp_path, monkeypatch):
    monkeypatch.setenv("CINN_CACHE_DIR", str(tmp_path))
    sources = [remainder_by(5), remainder_by(6)]
    binaries = native.cached_object_codes(sources)
    monkeypatch.setattr(native, "object_codes", lambda sources: [b"compiled"] * len(sources))
    assert native.cached_object_codes([*sources, remainder_by(7)]) == [*binaries, b"compiled"]
    with pretend(replace(HOST, cpu="another")):
        assert native.cached_object_codes(sources) == [b"compiled"] * 2


def test_wide_vectors_use_wide_registers_and_a_tile_never_spills():
    with pretend(Host("x86_64-unknown-linux-gnu", "icelake-server", X86_LEVELS["avx512"][1])):
        lines = native.assembly(microkernels.outer(4, 6, 4, False, False)).splitlines()
    assert sum("vfmadd" in line and "zmm" in line for line in lines) % 24 == 0 < sum("zmm" in line for line in lines)
    assert not [line for line in lines if "zmm" in line and ("%rsp" in line or "Spill" in line)]


@pytest.mark.parametrize(
    ("triple", "cpu"), [("aarch64-unknown-linux-gnu", "neoverse-n1"), ("arm64-apple-darwin", "apple-m1")]
)
def test_the_runtime_and_microkernels_compile_for_arm(triple, cpu):
    with pretend(Host(triple, cpu, frozenset())):
        assert "isb" in native.assembly(runtime.source())
        assert "fmla" in native.assembly(microkernels.outer(4, 6, 4, True, True))
