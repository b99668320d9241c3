"""The native entry, executor, pool and allocator, on programs that are written out by hand."""

import ctypes
import gc
import os
import pickle
import platform
import random
import resource
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import pytest

from cinn.lowering.cpu.executable import CpuExecutable
from cinn.lowering.cpu.runtime import object_layouts
from cinn.lowering.cpu.runtime.runtime import Runtime, runtime
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Param, Stage, Store
from cinn.lowering.ir.program import Buffer, Launch, LibraryCall, Pointer, Program, View
from cinn.lowering.ir.scalars import Builder
from cinn.lowering.library import registry
from cinn.lowering.memory.workspace import dependencies
from cinn.lowering.targets import find_target
from cinn.prim.base import dtypes
from cinn.prim.base.errors import CompileError, DTypeError, ShapeError, TargetError
from cinn.prim.symbolic.algebra import Symbol

LARGE = 1 << 18


def launch(op, result, *operands, flip=False):
    """`result = op(*operands)`, or a copy if `op` is None. With `flip` the last operand is read backwards."""
    size, builder = prod(result.shape), Builder()
    rows = (Symbol("r0", size),) if size > 1 else ()
    index = rows[0] if rows else 0
    params = [Param(n, buffer.dtype, buffer is result) for n, buffer in enumerate((*operands, result))]
    indices = [index] * (len(operands) - 1) + [size - 1 - index if flip else index]
    loads = list(map(builder.load, params, indices))
    store = Store(params[-1], index, builder.apply(op, *loads) if op else loads[0])
    kernel = Kernel(tuple(params), rows, (Stage((), (), (store,)),), along_rows=True, label=op or "copy")
    return Launch(kernel, tuple(map(Pointer, (*operands, result))))


def elementwise(op, shape, dtype=dtypes.float32):
    inputs = tuple(Buffer("input", shape, dtype) for _ in range(2 if op else 1))
    result = Buffer("output", shape, dtype)
    return Program(inputs, (result,), (launch(op, result, *inputs),))


def adder(shape, dtype=dtypes.float32):
    return CpuExecutable(elementwise("add", shape, dtype))


def two_waves(size):
    """`(x + y) + flip(x + y)`, which needs the workspace and a barrier."""
    x, y, total, result = (Buffer(role, (size,), dtypes.float32) for role in ("input", "input", "internal", "output"))
    steps = launch("add", total, x, y), launch("add", result, total, total, flip=True)
    return CpuExecutable(Program((x, y), (result,), steps))


def check_two_waves(run, size, seed):
    x = np.arange(size, dtype=np.float32) + seed
    assert (run(x, x)[0] == 2 * (size - 1) + 4 * seed).all()


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.setenv("CINN_NUM_THREADS", "4")


def misaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


class Subclass(np.ndarray):
    pass


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "misaligned": misaligned,
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "subclass": lambda x: x.view(Subclass),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_declined_by_the_fast_way_and_converted_by_the_slow(layout):
    run, x = adder((3, 5)), np.arange(15, dtype=np.float32).reshape(3, 5)
    assert run.try_call(x, layout(x)) is None
    (result,) = run(x, layout(x))
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, 2 * x, strict=True)


@pytest.mark.parametrize(
    ("others", "error"),
    [
        ([np.ones((5, 3), np.float32)], ShapeError),
        ([np.ones((3, 5, 1), np.float32)], ShapeError),
        ([np.float32(1)], ShapeError),
        ([None], ShapeError),
        ([np.ones((3, 5), np.int32)], DTypeError),
        ([np.ones((3, 5), object)], DTypeError),
        ([], DTypeError),
        ([np.ones((3, 5), np.float32)] * 2, DTypeError),
    ],
)
def test_wrong_arguments_are_refused(others, error):
    run, x = adder((3, 5)), np.ones((3, 5), np.float32)
    assert run.try_call(x, *others) is None
    with pytest.raises(error):
        run(x, *others)


@pytest.mark.parametrize("dtype", sorted(dtypes.ALL - dtypes.COMPLEX, key=str), ids=str)
def test_numpy_scalars_go_in_and_come_out(dtype):
    run, value = CpuExecutable(elementwise(None, (), dtype)), np.array(93, dtype)
    for argument in (value, value[()]):
        (result,) = run.try_call(argument)
        assert type(result) is dtype.type and result == value


@pytest.mark.parametrize(
    ("dtype", "accepted", "declined"),
    [
        (dtypes.float64, [2.5, -np.inf], [2, True, np.float32(2), "2"]),
        (dtypes.int64, [-1, 2**63 - 1, -(2**63)], [2**63, True, 2.0, np.int32(2)]),
        (dtypes.bool_, [True, False], [1, 0.0]),
        (dtypes.float32, [], [2.5, np.float64(2.5)]),
    ],
    ids=str,
)
def test_python_scalars_are_taken_only_as_their_own_dtype(dtype, accepted, declined):
    run = CpuExecutable(elementwise(None, (), dtype))
    assert [run.try_call(value) for value in accepted] == [(value,) for value in accepted]
    assert [run.try_call(value) for value in declined] == [None] * len(declined)


def test_a_program_may_have_nothing_to_do():
    empty = Buffer("output", (0, 3), dtypes.int8)
    assert CpuExecutable(Program((), (empty,), ()))()[0].shape == (0, 3)
    assert CpuExecutable(Program((), (), ()))() == ()


def test_constants_and_offsets_reach_the_kernel():
    table = Buffer("constant", (12,), dtypes.float32, np.arange(12, dtype=np.float32))
    result = Buffer("output", (8,), dtypes.float32)
    step = launch(None, result, table)
    step.arguments = Pointer(table, 16), Pointer(result)
    np.testing.assert_array_equal(CpuExecutable(Program((), (result,), (step,)))()[0], np.arange(4, 12))


def test_results_survive_later_calls_and_the_program():
    run, x = adder((LARGE,)), np.ones(LARGE, np.float32)
    kept = [run(x, x * n)[0][::2] for n in range(4)]
    for _ in range(4):
        run(-x, -x)
    del run
    gc.collect()
    assert [set(view.tolist()) for view in kept] == [{1}, {2}, {3}, {4}]


def test_large_results_are_ordinary_aligned_arrays():
    x = np.arange(LARGE, dtype=np.float32)
    (result,) = adder((LARGE,))(x, x)
    assert result.flags.owndata and result.flags.writeable and result.base is None and result.ctypes.data % 64 == 0
    assert np._core.multiarray.get_handler_name() == "default_allocator"
    result.resize(3 * LARGE, refcheck=False)
    np.testing.assert_array_equal(result, np.concatenate([2 * x, np.zeros(2 * LARGE)]))


def test_repeated_calls_touch_no_fresh_memory():
    run, x = two_waves(LARGE), np.ones(LARGE, np.float32)
    for _ in range(3):
        run(x, x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        run(x, x)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < x.nbytes // 4096


def test_spare_memory_is_bounded_and_goes_with_the_program(monkeypatch):
    run, x = adder((LARGE,)), np.ones(LARGE, np.float32)
    monkeypatch.setattr(runtime().spare_limit, "value", 3 * x.nbytes)
    results = [run(x, x) for _ in range(8)]
    while results:
        results.pop()
        assert 0 < runtime().spare_bytes.value <= 3 * x.nbytes
    del run
    assert runtime().spare_bytes.value == 0


def test_calls_leak_no_references():
    run, x = two_waves(LARGE), np.ones(LARGE, np.float32)
    scalar = adder((), dtypes.float32)
    watched = x, x.dtype, runtime().handler
    run(x, x)
    before = [sys.getrefcount(item) for item in watched], sys.getallocatedblocks()
    for _ in range(200):
        run(x, x), run.try_call(x), scalar(x[0], x[0])
    assert [sys.getrefcount(item) for item in watched] == before[0]
    assert sys.getallocatedblocks() - before[1] < 100


def test_a_failed_allocation_is_a_memory_error():
    outputs = Buffer("output", (LARGE,), dtypes.uint8), Buffer("output", (1 << 60,), dtypes.uint8)
    with pytest.raises(MemoryError):
        CpuExecutable(Program((), outputs, ()))()
    assert np._core.multiarray.get_handler_name() == "default_allocator"
    check_two_waves(two_waves(LARGE), LARGE, 1)


def test_small_work_stays_on_the_calling_thread(four_threads):
    assert (two_waves(100).threads, two_waves(LARGE).threads) == (1, 4)


def test_small_independent_kernels_share_one_region(four_threads):
    x = Buffer("input", (4096,), dtypes.float32)
    outputs = tuple(Buffer("output", x.shape, x.dtype) for _ in range(200))
    run = CpuExecutable(Program((x,), outputs, tuple(launch("add", result, x, x) for result in outputs)))
    assert run.threads == 4
    assert (np.stack(run(np.arange(4096, dtype=np.float32))) == 2 * np.arange(4096)).all()


@pytest.mark.parametrize("seed", range(4))
def test_every_valid_order_of_the_instructions_gives_the_same_results(seed, four_threads):
    chooser, size = random.Random(seed), 100_000
    buffers = [Buffer("input", (size,), dtypes.int32) for _ in range(3)]
    values = list(np.random.default_rng(seed).integers(-99, 99, (3, size), np.int32))
    steps = []
    for number in range(30):
        op, flip = chooser.choice(["add", "sub"]), chooser.random() < 0.4
        a, b = (chooser.randrange(max(0, len(values) - 8), len(values)) for _ in range(2))
        buffers.append(Buffer("output" if number % 6 == 5 else "internal", (size,), dtypes.int32))
        steps.append(launch(op, buffers[-1], buffers[a], buffers[b], flip=flip))
        values.append(values[a] + (1 if op == "add" else -1) * values[b][:: -1 if flip else 1])
    outputs = {buffer: value for buffer, value in zip(buffers, values) if buffer.role == "output"}
    after = dependencies(steps)
    for _ in range(5):
        order = []
        while ready := [n for n in range(len(steps)) if n not in order and after[n] <= set(order)]:
            order.append(chooser.choice(ready))
        run = CpuExecutable(Program(tuple(buffers[:3]), tuple(outputs), tuple(steps[n] for n in order)))
        np.testing.assert_array_equal(run(*values[:3]), list(outputs.values()))


def test_python_threads_call_one_program_at_once(four_threads):
    run = two_waves(LARGE)
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(lambda seed: check_two_waves(run, LARGE, seed), range(200)))) == 200


def test_sleeping_workers_wake_and_idle_ones_use_no_processor(four_threads):
    run = two_waves(LARGE)
    for seed in range(20):
        check_two_waves(run, LARGE, seed)
        time.sleep(0.002)
    if sys.platform == "linux":
        time.sleep(0.5)
        others = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
        states = [open(f"/proc/self/task/{task}/stat").read().rsplit(")")[-1].split()[0] for task in others]  # noqa: SIM115
        assert states.count("S") >= 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_in_the_middle_of_a_call_runs_and_compiles(four_threads):
    run, stop = two_waves(LARGE), threading.Event()

    def keep_busy():
        while not stop.is_set():
            check_two_waves(run, LARGE, 1)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for seed in range(3):
                if (child := os.fork()) == 0:
                    status = 1
                    try:
                        check_two_waves(run, LARGE, seed)
                        check_two_waves(two_waves(LARGE + 1), LARGE + 1, seed)
                        status = 0
                    finally:
                        os._exit(status)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
        busy.result()


def test_the_process_ends_cleanly_while_a_daemon_thread_is_in_a_call():
    script = """if True:
        import threading, time, numpy as np, cinn
        f, x = cinn.jit(lambda x: np.tanh(x @ x)), np.ones((300, 300), np.float32)
        kept = f(x)
        threading.Thread(target=lambda: [f(x).size for _ in iter(int, 1)], daemon=True).start()
        time.sleep(0.05)
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")


@registry.register("test_backend_apply", ["cpu"], [dtypes.float32])
def apply_routine(inputs, outputs, function):
    outputs[0][...] = function(*inputs)


def around_a_library_call(size, function):
    """`2 * function((2 * x)[::-2])`."""
    x, doubled = (Buffer(role, (size,), dtypes.float32) for role in ("input", "internal"))
    applied, result = (Buffer(role, (size // 2,), dtypes.float32) for role in ("internal", "output"))
    source = View(Pointer(doubled, 4 * (size - 1)), x.dtype, (size // 2,), (-2,))
    target = View(Pointer(applied), x.dtype, applied.shape, (1,))
    call = LibraryCall("test_backend_apply", {"function": function}, (source,), (target,))
    steps = launch("add", doubled, x, x), call, launch("add", result, applied, applied)
    return CpuExecutable(Program((x,), (result,), steps))


@pytest.mark.parametrize("size", [10, LARGE])
def test_library_calls_run_between_kernels_on_views(size):
    x = np.random.default_rng(0).random(size, np.float32)
    np.testing.assert_array_equal(around_a_library_call(size, np.sort)(x)[0], 4 * np.sort(x[::-2]))


@pytest.mark.parametrize("size", [10, LARGE])
def test_a_library_calls_exception_propagates_and_its_views_stay_valid(size):
    def fail_on_zero(x):
        if not x[0]:
            raise ZeroDivisionError(x)
        return x

    run = around_a_library_call(size, fail_on_zero)
    with pytest.raises(ZeroDivisionError) as caught:
        run(np.zeros(size, np.float32))
    assert (run(np.ones(size, np.float32))[0] == 4).all()
    (view,) = caught.value.args
    assert not view.any() and not view.flags.writeable


def test_kernels_are_shared_between_programs_and_freed_with_the_last():
    first, second = adder((7771,)), adder((7771,))
    assert (first.kernels_compiled, second.kernels_compiled) == (1, 0)
    library, call = weakref.ref(first.work[0].code), second.try_call
    assert first.work[0].code is second.work[0].code
    del first, second
    gc.collect()
    assert (call(*np.ones((2, 7771), np.float32))[0] == 2).all()
    del call
    gc.collect()
    assert library() is None


def test_a_saved_kernel_can_be_edited_and_run(tmp_path, monkeypatch):
    path, x, y = tmp_path / "kernels.ll", np.full(40, 5, np.float32), np.full(40, 3, np.float32)
    with monkeypatch.context() as saving:
        saving.setenv("CINN_SOURCE_CODE_SAVE_PATH", str(path))
        adder((40,)), CpuExecutable(elementwise("mul", (40,)))
    path.write_text(path.read_text().replace("fadd", "fsub"))
    with monkeypatch.context() as editing:
        editing.setenv("CINN_CUSTOM_CODE_PATH", str(path))
        assert (adder((40,))(x, y)[0] == 2).all()
        path.write_text(path.read_text().replace("fsub", "fnonsense"))
        with pytest.raises(CompileError, match=r"(?s)kernels\.ll.*fnonsense"):
            adder((40,))
    assert (adder((40,))(x, y)[0] == 8).all()


def test_source_and_binary_name_the_kernels():
    program, target = elementwise("add", (9,)), find_target("cpu")
    assert f"@{program.kernels[0].name}(" in target.source(program)
    assert program.kernels[0].name.encode() in target.compile(program).binary


def test_a_foreign_architecture_is_refused():
    with pytest.raises(TargetError, match="sm_80"):
        find_target("cpu", "sm_80")


def run_alone(script):
    """In a process whose pool no other test has used."""
    prologue = "import os, time, numpy as np\nfrom tests.lowering.cpu.test_backend import *\n"
    result = subprocess.run([sys.executable, "-c", prologue + textwrap.dedent(script)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_region_wakes_only_the_workers_that_it_may_use():
    script = """
        def sleeps():
            time.sleep(0.3)
            texts = {task: open(f"/proc/self/task/{task}/status").read() for task in workers}
            return {task: text.split("\\nvoluntary_ctxt_switches:")[1].split()[0] for task, text in texts.items()}

        before, runs = set(os.listdir("/proc/self/task")), {}
        for threads in (8, 2):
            os.environ["CINN_NUM_THREADS"] = str(threads)
            check_two_waves(runs.setdefault(threads, two_waves(LARGE)), LARGE, 0)
        workers = set(os.listdir("/proc/self/task")) - before
        for threads in (2, 8):
            start = sleeps()
            for seed in range(100):
                check_two_waves(runs[threads], LARGE, seed)
                time.sleep(0.002)
            print(sum(count != start[task] for task, count in sleeps().items()))
    """
    few, many = map(int, run_alone(script))
    assert few == 1 and many >= 2


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="it sets x86's rounding by glibc")
def test_workers_round_as_the_caller_does(four_threads):
    run, upward = two_waves(LARGE), 0x800
    x, tiny, libm = np.ones(LARGE, np.float32), np.full(LARGE, 1e-12, np.float32), ctypes.CDLL("libm.so.6")
    assert (run(x, tiny)[0] == 2).all()
    libm.fesetround(upward)
    try:
        results = [run(x, tiny)[0].min() for _ in range(50)]
    finally:
        libm.fesetround(0)
    assert min(results) > 2 and all((run(x, tiny)[0] == 2).all() for _ in range(20))


def test_an_unknown_layout_of_arrays_is_refused_at_load(monkeypatch):
    fields = object_layouts.Array._fields_
    shifted = type("Array", (ctypes.Structure,), {"_fields_": (fields[0], ("lock", ctypes.c_int64), *fields[1:])})
    with pytest.raises(TargetError, match="layout in memory"):
        object_layouts.check(id(np.generic))
    monkeypatch.setattr(object_layouts, "Array", shifted)
    with pytest.raises(TargetError, match="layout in memory"):
        Runtime()
