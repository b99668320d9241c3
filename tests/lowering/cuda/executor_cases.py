"""The host code, on a GPU or on the driver's test double. test_executor.py runs these in a process of their own."""

import collections
import contextlib
import gc
import itertools
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import cupy
import ml_dtypes
import numpy as np
import pytest

import cinn
from cinn.lowering.cuda import backend
from cinn.lowering.cuda.runtime import command_list, cublas, device, replay, tuning
from cinn.lowering.ir.program import Buffer, LibraryCall, Pointer, Program, View
from cinn.lowering.library import registry
from cinn.prim.base import dtypes
from cinn.prim.base.errors import CompileError, DTypeError, ShapeError, TargetError, UnsupportedError
from cinn.prim.control.callback import CALLBACK
from cinn.prim.ops.constants import constant
from cinn.prim.ops.elementwise import sqrt
from cinn.prim.ops.indexing import scatter
from cinn.prim.ops.layout import slice_, transpose
from cinn.prim.ops.reductions import matmul, reduce
from tests.lowering.cuda.harness import assert_same, expected, normal, program_of, source_of, total
from tests.lowering.cuda.on_device import (
    DOUBLE,
    assert_computes,
    branches,
    captured,
    compiled,
    needs_double,
    square,
    upload,
)
from tests.lowering.cuda.on_device import calls as calls


def test_cupy_arrays_give_cupy_results_and_stay_unchanged():
    x, y = square(0)
    arrays = upload(x, y)
    results = compiled(branches, x, y)(*arrays)
    assert all(type(result) is cupy.ndarray for result in results)
    assert_computes(results, branches, x, y)
    assert_same(arrays[0].get(), x)


def test_numpy_arrays_in_any_layout_give_numpy_results():
    x, scale = normal(6, 10), np.float32(3)
    run = compiled(lambda x, scale: [x * scale, reduce("maximum", x, [0, 1])], x, scale)
    scaled, largest = run(np.asfortranarray(x).astype(">f4"), scale)
    assert_same(scaled, x * 3)
    assert type(largest) is np.float32 and largest == x.max()


def test_host_scalars_constants_and_empty_arrays_mix_with_device_arrays():
    def f(x, empty, scale):
        return [x * scale + constant(np.arange(9, dtype=np.float32)), empty + 1]

    x, empty, scale = normal(9), normal(0, 3), np.float32(2)
    assert_computes(compiled(f, x, empty, scale)(*upload(x, empty), scale), f, x, empty, scale)


def test_a_misaligned_array_is_copied_and_an_aligned_one_is_not():
    x = normal(65)
    run, (whole,) = compiled(lambda x: x + 1, x[1:]), upload(x)
    assert run.try_call(whole[1:]) is None and run.try_call(x[1:]) is None and run.try_call(whole) is None
    assert_same(run(whole[1:])[0].get(), x[1:] + 1)
    assert_same(run.try_call(whole[:64])[0].get(), x[:64] + 1)


def test_wrong_arguments_are_refused():
    run = compiled(lambda x: x + 1, normal(8))
    with pytest.raises(ShapeError, match=r"\(8,\), not \(9,\)"):
        run(*upload(normal(9)))
    with pytest.raises(DTypeError, match="float32, not float64"):
        run(normal(8, dtype=float))
    with pytest.raises(DTypeError, match="takes 1 arrays"):
        run()


def test_code_for_another_architecture_is_compiled_again():
    x = normal(8)
    assert_same(compiled(lambda x: x * 3, x, arch="sm_75")(x)[0], x * 3)


def test_independent_instructions_run_on_streams_in_any_valid_order(calls):
    program = program_of(branches, *square(0))
    for seed in range(12):
        with cupy.cuda.Stream(non_blocking=True):
            results = backend.target("cuda").compile(program)(*upload(*square(seed)))
            assert_computes(results, branches, *square(seed))
    assert calls["cuStreamWaitEvent"] and not calls["cuGraphLaunch"]


@needs_double
def test_the_double_exposes_a_missing_wait(monkeypatch):
    monkeypatch.setattr(device.driver(), "cuStreamWaitEvent", lambda *_: (0,))
    with pytest.raises(AssertionError):
        for seed in range(12):
            assert_computes(compiled(branches, *square(seed))(*upload(*square(seed))), branches, *square(seed))
    DOUBLE.run_until(lambda: not any(DOUBLE.queues.values()))


def test_an_update_of_48_tensors_is_one_launch(calls):
    def update(*leaves):
        return [y for p, g in zip(leaves[::2], leaves[1::2]) for y in (p - g / sqrt(g * g + 1), g * 0.9)]

    leaves = [normal(*shape, seed=n) for n in range(12) for shape in [(40, 32), (32,), (9, 32), (7,)] for _ in "pg"]
    assert_computes(compiled(update, *leaves)(*upload(*leaves)), update, *leaves)
    assert calls["cuLaunchKernel"] == 1


def test_threads_share_a_program():
    run = compiled(branches, *square(0))

    def work(seed):
        with cupy.cuda.Stream(non_blocking=True):
            for repeat in range(3):
                assert_computes(run(*upload(*square(seed + repeat))), branches, *square(seed + repeat))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(0, 40, 10)))


@pytest.mark.parametrize("dtype", sorted(dtypes.FLOAT, key=str), ids=str)
def test_products_reach_cublas_as_strides(calls, dtype):
    def products(a, b):
        a_t, b_t = transpose(a, (0, 1, 3, 2)), transpose(b, (1, 0))
        window, other = slice_(a, (0, 1, 2, 3), (2, 2, 20, 30)), slice_(a, (0, 0, 1, 0), (2, 2, 30, 24))
        return [matmul(a, a_t), matmul(a_t, a), matmul(window, other), matmul(b_t, b)]

    a, b = normal(2, 3, 32, 40, dtype=dtype), normal(40, 24, dtype=dtype)
    tolerance = 4 * float(ml_dtypes.finfo(dtype).eps)
    assert_computes(compiled(products, a, b)(*upload(a, b)), products, a, b, tolerance=tolerance)
    assert not calls["cuLaunchKernel"]


def test_batch_axes_that_do_not_merge_become_loops():
    a, b = normal(3, 4, 5, 6), normal(6, 7)
    (whole, shared), result = upload(a, b), cupy.empty((3, 2, 5, 7), np.float32)
    device.current().enter()
    cublas.matmul([whole[:, 1:3], cupy.broadcast_to(shared, (3, 2, 6, 7))], [result])
    assert_same(result.get(), a[:, 1:3] @ b, 1e-6)


def test_a_registered_routine_gets_cupy_views_and_is_never_replayed(calls):
    @registry.register("gram", ["cuda"], [dtypes.float32])
    def gram(inputs, outputs):
        cublas.matmul([inputs[0], inputs[0].T], outputs)

    x, y, z = (Buffer(role, (4, 4), dtypes.float32) for role in ("input", "internal", "output"))
    views = [View(Pointer(buffer), buffer.dtype, (4, 4), (4, 1)) for buffer in (x, y, z)]
    rows = View(Pointer(x, 16), x.dtype, (4, 2), (1, 4))
    steps = (LibraryCall("gram", {}, (rows,), (views[1],)), LibraryCall("gram", {}, (views[1],), (views[2],)))
    run, data = backend.target("cuda").compile(Program((x,), (z,), steps)), normal(4, 4)
    first = data[1:3].T @ data[1:3]
    for _ in range(3):
        assert_same(run(data)[0], first @ first.T, 1e-5)
    assert not calls["cuGraphLaunch"]


def test_the_search_over_launches_keeps_the_bits_and_runs_once(calls, monkeypatch, tmp_path):
    def f(x, y, ids):
        return [x / total(x * x, 1), scatter(y * 2, y, [ids], [0], "add")]

    monkeypatch.setattr(tuning, "MIN_BYTES", 0)
    monkeypatch.setenv("CINN_CACHE_DIR", str(tmp_path))
    arrays = normal(150, 60), np.round(normal(50) * 9), np.arange(50) // 2
    searched = []
    for _ in range(2):
        run, on_device = compiled(f, *arrays), upload(*arrays)
        first, *later = ([result.get().tobytes() for result in run(*on_device)] for _ in range(3))
        assert later == [first] * 2
        searched.append(calls.pop("cuEventElapsedTime", 0))
    assert searched[0] and not searched[1]


def test_the_callers_graph_outlives_the_program_and_writes_to_no_other_array(monkeypatch):
    monkeypatch.setattr(device, "_MOST_RETIRED", 1)
    monkeypatch.setattr(cublas, "WORKSPACE_BYTES", 16 << 10)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        programs, arrays = [compiled(branches, *square(0))], upload(*square(0))
        programs[0](*arrays), programs[0](*arrays)
        results, graph = captured(lambda: programs.pop()(*arrays))
        gc.collect()
        compiled(lambda x: x + 1, normal(8))(normal(8))
        others = upload(*[np.zeros(128, np.float32)] * 100)  # These take all that has gone back to the pool.
        device.checked(device.driver().cuGraphLaunch(graph, stream.ptr))
        assert_computes(results, branches, *square(0))
        assert not any(other.get().any() for other in others)


def test_cublas_is_not_started_in_the_callers_capture(monkeypatch):
    monkeypatch.setattr(cublas, "_idle_handles", collections.defaultdict(list))
    run, arrays = compiled(branches, *square(0)), upload(*square(0))
    cupy.cuda.get_current_stream().synchronize()

    def work():
        device.current().enter()
        with cupy.cuda.Stream(non_blocking=True):
            with pytest.raises(UnsupportedError, match="before the capture"):
                captured(lambda: run(*arrays))
            assert_computes(run(*arrays), branches, *square(0))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def test_edited_kernels_run_on_the_device(monkeypatch, tmp_path):
    x, path = normal(12), tmp_path / "k.cu"
    program = program_of(lambda x: x * 7, x)
    monkeypatch.setenv("CINN_CUSTOM_CODE_PATH", str(path))
    path.write_text(source_of(program).replace("* 7.0f", "* 8.0f"))
    assert_same(backend.target("cuda").compile(program)(x)[0], x * 8)
    path.write_text(source_of(program).replace("* 7.0f", "* seven"))
    with pytest.raises(CompileError, match=r"(?s)k\.cu does not compile.*seven"):
        backend.target("cuda").compile(program)
    monkeypatch.delenv("CINN_CUSTOM_CODE_PATH")
    assert_same(backend.target("cuda").compile(program)(x)[0], x * 7)


def test_a_loop_of_a_fixed_length_never_waits_for_the_device(monkeypatch):
    def f(x, w, rows):
        def step(h, row):
            h = np.tanh(h @ w + np.arange(24.0, dtype=np.float32) * row[np.argmax(row)])
            return cinn.lax.cond(row[0] > 0, lambda: h / 2, lambda: h), h[0, :3]

        return cinn.lax.scan(step, x, rows, reverse=True)

    arrays = (*square(0), normal(5, 3))
    run = cinn.jit(f, check_bounds=False)
    on_device = upload(*arrays)
    monkeypatch.setattr(command_list.NestedCommand, "_read", None)
    for _ in range(3):
        for got, wanted in zip(run(*on_device), cinn.jit(f, target="cpu")(*arrays), strict=True):
            assert_same(got.get(), wanted, 1e-3)


def test_while_loops_branches_and_callbacks_run_in_order_among_other_work(capsys):
    def f(x, y):
        def step(state):
            cinn.debug.print("{}", state[0])
            return state[0] + 1, cinn.lax.cond(
                state[0] == 1, lambda: cinn.debug.print("one") or y, lambda: state[1] @ y
            )

        return cinn.lax.while_loop(lambda state: state[0] < 3, step, (0, x * 2))[1] + (x.T @ x).sum(0)

    x, y = square(0)
    assert_same(cinn.jit(f)(*upload(x, y)).get(), y @ y + (x.T @ x).sum(0), 1e-4)
    assert capsys.readouterr().out.split() == ["0", "1", "one", "2"]


@needs_double
def test_a_profile_charges_each_launch_to_its_step(monkeypatch, calls):
    """On a clock that moves by a millisecond at each launch, and by one more at each event."""
    driver, readings, ticks = device.driver(), {}, iter(range(10**9))
    record, elapsed = driver.cuEventRecord, driver.cuEventElapsedTime

    def recording(event, stream):
        readings[int(event)] = 1000 * calls["cuLaunchKernel"] + next(ticks)
        return record(event, stream)

    monkeypatch.setattr(driver, "cuEventRecord", recording)
    monkeypatch.setattr(
        driver, "cuEventElapsedTime", lambda a, b: (elapsed(a, b)[0], (readings[int(b)] - readings[int(a)]) / 1000)
    )
    monkeypatch.setattr("cinn.lowering.cuda.survey.COPIED_BYTES", 4096)
    monkeypatch.setattr("cinn.lowering.cuda.survey._MOST_PENDING", 3)
    monkeypatch.setattr(
        command_list.CommandList, "replay", command_list.CommandList.enqueue
    )  # The clock sees no graph.
    monkeypatch.setattr("cinn.lowering.report.rows._MOST_CALLS", 3)

    def f(x):
        x *= 2
        return cinn.lax.fori_loop(0, 5, lambda _, y: np.tanh(y @ y), x[:32, :32] + 1)

    x = cupy.asarray(np.ones((128, 128), np.float32))
    report = cinn.profile(f, x)
    (loop,) = [line for line in report.lines if line.kind == "loop"]
    figures = {line.kind: (line.runs, round(line.seconds * 1000)) for line in loop.parts[0]}
    assert figures == {"call": (5, 0), "kernel": (5, 5)} and round(loop.seconds * 1000) == 5
    assert round(report.seconds * 1000) == sum(round(line.seconds * 1000) for line in report.top)
    assert report.copy_bandwidth == pytest.approx(2 * 4096 / 1e-6)
    assert (x.get() == 1).all()


def test_a_profile_of_a_replayed_program_times_every_step(monkeypatch):
    monkeypatch.setattr("cinn.lowering.cuda.survey.COPIED_BYTES", 4096)
    monkeypatch.setattr("cinn.lowering.report.rows._MOST_CALLS", 3)
    report = cinn.profile(lambda x: np.tanh(x @ x) @ x, normal(32, 32), target="cuda")
    assert sum(line.runs for line in report.lines) == 3 and all(line.seconds > 0 for line in report.lines)


def test_a_dropped_function_unloads_its_kernels_once_they_have_run(calls, monkeypatch):
    monkeypatch.setattr(device, "_MOST_RETIRED", 1)
    x = normal(8)
    gc.collect()
    result = cinn.jit(lambda x: x * 0.8125)(*upload(x))
    before = calls["cuModuleUnload"]
    gc.collect()
    compiled(lambda x: x + 1, x)(x)
    assert calls["cuModuleUnload"] == before + 1
    assert_same(result.get(), x * 0.8125)


def test_constants_outlive_their_program_while_another_stream_needs_them():
    x, table = normal(100), np.arange(100, dtype=np.float32)
    home, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with home:
        run = compiled(lambda x: x + constant(table), x)
        kept = run(array := upload(x)[0])
        home.synchronize()
    with other:
        (result,) = run(array)
    del run
    gc.collect()
    with home:
        kept += (*upload(x, x, x),)
        home.synchronize()
    with other:
        assert_same(result.get(), x + table)


def test_a_callback_may_call_the_function_that_it_is_in():
    def f(x):
        CALLBACK.bind(x, function=lambda x: x.any() and run(*upload(0 * x)))
        CALLBACK.bind(x, function=seen.append)
        return x + 1

    x, seen = normal(8), []
    run = compiled(f, x)
    assert_same(run(*upload(x))[0].get(), x + 1)
    assert_same(np.stack(seen), np.stack([0 * x, x]))


def test_ctrl_c_after_any_call_to_the_driver_leaves_a_program_sound(monkeypatch, calls):
    driver, left = device.driver(), [0]

    def interrupting(function):
        def call(*arguments):
            result = function(*arguments)
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt
            return result

        return call

    def f(x, y):
        return [y * 2, matmul(x, y)]

    prefixes = ("cuLaunchKernel", "cuGraphAdd", "cuGraphInst", "cuGraphLaunch", "cuEventRecord", "cuStreamWaitEvent")
    for name in dir(driver):
        if name.startswith(prefixes) or name.endswith(("Capture", "NodeSetParams")):
            monkeypatch.setattr(driver, name, interrupting(getattr(driver, name)))
    monkeypatch.setattr(cublas, "WORKSPACE_BYTES", 16 << 10)
    monkeypatch.setattr(replay, "MOST_GRAPHS", 1)
    program, arrays = program_of(f, *square(0)), [upload(*square(seed)) for seed in range(3)]
    wanted, holder = expected(f, *square(0)), backend.target("cuda").compile(program)
    holder(*arrays[0])  # It keeps the modules loaded.
    device.checked(driver.cuCtxSynchronize())
    for count in itertools.count(1):
        run, left[0] = backend.target("cuda").compile(program), count
        with contextlib.suppress(KeyboardInterrupt):
            for pair in arrays:  # on streams, as a new graph, and as an updated one
                run(*pair)
        if left[0] > 0:
            break
        if DOUBLE:
            DOUBLE.finish(0)
            assert not DOUBLE.capturing and not any(DOUBLE.queues.values())
        for _ in range(2):
            for got, want in zip(run(*arrays[0]), wanted, strict=True):
                assert_same(got.get(), want, 1e-5)
    assert calls["cuStreamWaitEvent"] and calls["cuGraphExecChildGraphNodeSetParams"]


def test_the_next_call_works_after_a_failed_allocation():
    pool, (x,) = cupy.get_default_memory_pool(), upload(np.ones(2**17, np.float32))
    outer = cinn.jit(lambda x: x[:, None] * x)
    pool.set_limit(2**32)
    try:
        with pytest.raises(MemoryError):
            outer(x)
    finally:
        pool.set_limit(0)
    assert (outer(x[:4]).get() == 1).all()


def test_an_index_out_of_range_raises_and_changes_no_argument():
    @cinn.jit
    def bump(x, i):
        x[i] += 1

    x = cupy.asarray(np.arange(6.0))
    for wrong in (6, -7, 2**62, -(2**63)):
        with pytest.raises(IndexError):
            bump(x, cupy.asarray(np.array([0, wrong])))
    bump(x, cupy.asarray(np.array([0, -1])))
    assert x.get().tolist() == [1, 1, 2, 3, 4, 6]


def doubled(x):
    return x * 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn_and_can_use_the_cpu():
    function, x = cinn.jit(doubled, target="cuda"), normal(8)
    function(x)

    def child():
        for each in (function, pickle.loads(pickle.dumps(function))):
            with pytest.raises(TargetError, match="spawn"):
                each(x)
        assert_same(cinn.jit(doubled, target="cpu")(x), x * 2)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert_same(pickle.loads(pickle.dumps(function))(x), x * 2)


def test_a_users_source_is_replayed_with_the_kernels_around_it(calls):
    source = "__global__ void twice(const scalar_t* x, scalar_t* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }"
    twice = cinn.custom_op("twice", lambda x: x)
    cinn.register_kernel(twice, "cuda", np.float32, source, launch=lambda x: (1, x.size))
    function = cinn.jit(lambda x: twice(x + 1) - 3, target="cuda")
    for seed in range(3):
        x = normal(40, seed=seed)
        np.testing.assert_array_equal(function(cupy.asarray(x)).get(), 2 * (x + 1) - 3)
    assert calls["cuGraphLaunch"] == 2


def test_a_users_function_gets_and_gives_cupy_arrays():
    def kernel(x):
        assert isinstance(x, cupy.ndarray) and x.flags.c_contiguous
        return cupy.asarray(np.sort(x.get()))

    ordered, x = cinn.custom_op("ordered", lambda x: x), normal(40)
    cinn.register_kernel(ordered, "cuda", np.float32, kernel)
    result = cinn.jit(lambda x: ordered(x[::2]) + 1, target="cuda")(cupy.asarray(x))
    np.testing.assert_array_equal(result.get(), np.sort(x[::2]) + 1)
