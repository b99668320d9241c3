"""The targets' interface: source, binaries, caches, edited kernels and errors."""

import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cinn.lowering.cuda import backend
from cinn.lowering.cuda.codegen import codegen
from cinn.lowering.cuda.compile import nvrtc
from cinn.lowering.cuda.schedule import steps
from cinn.lowering.cuda.simulator.simulator import KernelFault
from cinn.lowering.ir.program import Buffer, Launch, Pointer, Program
from cinn.prim.base.errors import CompileError, DTypeError, Location, ShapeError, TargetError
from cinn.prim.ops.layout import transpose
from cinn.prim.ops.reductions import matmul
from tests.lowering.cuda.harness import assert_same, check, has_gpu, normal, program_of, source_of, total

SIMULATOR = backend.target("cuda-sim")


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Makes the file of edited kernels from a program's source."""
    monkeypatch.setenv("CINN_CUSTOM_CODE_PATH", str(tmp_path / "edited.cu"))

    def write(source, old="", new=""):
        assert old in source
        (tmp_path / "edited.cu").write_text(source.replace(old, new))

    return write


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_without_a_gpu_a_program_compiles_but_its_call_says_what_is_missing():
    x = normal(8)
    compiled = backend.target("cuda", "sm_80").compile(program_of(lambda x: x + 1, x))
    assert compiled.binary.startswith(b"\x7fELF")
    with pytest.raises(TargetError, match=r"(?s)needs a GPU.*driver.*cuda-sim"):
        compiled(x)


def test_neither_cupy_nor_the_driver_is_imported_for_the_simulator():
    code = "import sys, cinn.lowering.cuda.backend; assert not {'cupy', 'cuda.bindings'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_unknown_architecture_is_refused():
    with pytest.raises(TargetError, match="hopper"):
        backend.target("cuda", "hopper")
    with pytest.raises(TargetError, match="sm_11"):
        backend.target("cuda", "sm_11").compile(program_of(lambda x: x + 1, normal(8)))


@pytest.mark.parametrize("name", ["cuda", "cuda-sim"])
def test_the_binary_holds_every_kernel(name):
    program = program_of(lambda x: total(matmul(x + 1, x), 1), normal(40, 40))
    binary = backend.target(name, "sm_90").compile(program).binary
    assert len(program.kernels) == 2 and all(kernel.name.encode() in binary for kernel in program.kernels)


@pytest.mark.parametrize("name", ["cuda", "cuda-sim"])
def test_a_kernel_compiles_once(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CINN_CACHE_DIR", str(tmp_path))
    x, target = normal(41, 41), backend.target(name, "sm_90")
    assert target.compile(program_of(lambda x: matmul(x + 0.125, x), x)).kernels_compiled == 1
    assert target.compile(program_of(lambda x: matmul(x + 0.125, x) * 0.375, x)).kernels_compiled == 1


def test_nvrtc_errors_carry_the_log():
    with pytest.raises(CompileError, match=r"k\.cu\(1\).*no_such_name"):
        nvrtc.compile_cubin("__global__ void k() { no_such_name(); }", "sm_90", "k.cu")


def test_nvrtc_reports_spills():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) k(volatile float* x) {
        float held[99];
        _Pragma("unroll") for (int i = 0; i < 99; ++i) held[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 99; ++i) x[98 - i] = held[i];
    }"""
    cubin = nvrtc.compile_cubin(source, "sm_90", report=True)
    assert cubin.spilled_bytes > 0 and cubin.registers <= 32


def test_the_users_lines_are_comments_that_cannot_reach_the_code(tmp_path):
    path = tmp_path / "mod\nel.py"
    path.write_text("y = x * 3  # π */ \\\n", encoding="utf-8")
    x = normal(8)
    program = program_of(lambda x: x * 3.25, x)
    (kernel,) = program.kernels
    kernel.locations.update(dict.fromkeys(kernel.scalars, Location(str(path), 1)))
    assert "// mod?el.py:1  y = x * 3  # ? */\n" in source_of(program)
    assert_same(SIMULATOR.compile(program)(x)[0], x * 3.25)


def test_the_simulator_takes_any_layout_and_refuses_the_wrong_type():
    x = normal(6, 10)
    compiled = SIMULATOR.compile(program_of(lambda x: x * 2, x))
    assert_same(compiled(np.asfortranarray(x).astype(">f4")[::-1])[0], x[::-1] * 2)
    assert compiled.try_call(x.T) is None
    with pytest.raises(ShapeError):
        compiled(x.T)
    with pytest.raises(DTypeError):
        compiled(x.astype(float))


def test_threads_share_the_simulator():
    def work(seed):
        return check("cuda-sim", lambda x: x - total(x, 1), normal(33, 100 + seed % 2, seed=seed), tolerance=1e-6)

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(16)))) == 16


def test_an_update_in_place_does_not_promise_distinct_pointers(cuda_target):
    x = normal(100)
    (first,) = program_of(lambda x: x * 2, x).instructions
    source, result = first.reads[0], first.writes[0]
    again = Launch(first.kernel, (Pointer(result), Pointer(result)), overwrites=True)
    program = Program((source,), (result,), (first, again))
    assert ["__restrict__" in step.function.text for step in steps.plan(program)] == [True, False]
    assert_same(backend.target(cuda_target).compile(program)(x)[0], x * 4)


def test_many_independent_launches_fill_several_grids(cuda_target):
    arrays = [normal(3 + n % 20, seed=n) for n in range(400)]
    program = check(cuda_target, lambda *xs: [x * 2 for x in xs], *arrays)
    grids = steps.plan(program)
    assert 1 < len(grids) <= 4 and max(len(grid.arguments) for grid in grids) <= steps.MAX_POINTERS


def test_different_schedules_run_side_by_side(cuda_target):
    def f(x, y, z):
        return [total(x, 0), y + 1, total(z, 0)]

    program = check(cuda_target, f, normal(100, 24), normal(333), normal(90, 40), tolerance=1e-6)
    assert len(program.instructions) == 3 and len(steps.plan(program)) == 1


def test_an_unwritten_element_shows():
    (launch,) = program_of(lambda x: x * 2, normal(8)).instructions
    longer = dataclasses.replace(launch.writes[0], shape=(9,))
    program = Program(tuple(launch.reads), (longer,), (Launch(launch.kernel, (launch.arguments[0], Pointer(longer))),))
    assert np.isnan(SIMULATOR.compile(program)(normal(8))[0]).tolist() == [False] * 8 + [True]


def test_a_buffer_one_element_too_short_is_caught():
    (launch,) = program_of(lambda x: x * 2, normal(8)).instructions
    short = Buffer("input", (7,), np.dtype(np.float32))
    program = Program((short,), tuple(launch.writes), (Launch(launch.kernel, (Pointer(short), launch.arguments[1])),))
    with pytest.raises(KernelFault, match="out of bounds"):
        SIMULATOR.compile(program)(normal(7))


def test_saved_kernels_can_be_edited_and_the_edit_enters_no_cache(cuda_target, tmp_path, monkeypatch):
    x, path, target = normal(16, 16), tmp_path / "k.cu", backend.target(cuda_target)
    programs = [program_of(lambda x: x * 7, x), program_of(lambda x, y: [x * 7, y - 7], x, x[0])]
    with monkeypatch.context() as patch:
        patch.setenv("CINN_SOURCE_CODE_SAVE_PATH", str(path))
        for program in programs:
            target.compile(program)
    assert nvrtc.compile_cubin(path.read_text(), "sm_90").image
    path.write_text(path.read_text().replace("7.0f", "9.0f"))
    with monkeypatch.context() as patch:
        patch.setenv("CINN_CUSTOM_CODE_PATH", str(path))
        assert_same(target.compile(programs[0])(x)[0], x * 9)
        assert_same(target.compile(programs[1])(x, x[0])[1], x[0] - 9)
        assert_same(target.compile(program_of(lambda x: x + 7, x))(x)[0], x + 7)
    assert_same(target.compile(programs[0])(x)[0], x * 7)


def test_an_edit_that_does_not_compile_names_the_file(cuda_target, edit):
    program = program_of(lambda x: x * 7, normal(16))
    edit(source_of(program), "7.0f", "seven")
    with pytest.raises(CompileError, match=r"(?s)edited\.cu does not compile.*edited\.cu[:(]\d+.*seven"):
        backend.target(cuda_target).compile(program)


def test_a_file_that_matches_no_kernel_warns_and_changes_nothing(cuda_target, edit):
    edit(codegen.prelude())
    with pytest.warns(UserWarning, match="matches no kernel"):
        check(cuda_target, lambda x: x * 7, normal(16))


@pytest.mark.parametrize("function", [lambda x: transpose(x, (1, 0)), lambda x: total(x, 0)], ids=["tile", "columns"])
def test_the_simulator_catches_a_barrier_removed_from_a_generated_kernel(function, edit):
    x = normal(40, 64)
    program = program_of(function, x)
    edit(source_of(program), "__syncthreads();")
    with pytest.raises(KernelFault, match="barrier missing"):
        SIMULATOR.compile(program)(x)
