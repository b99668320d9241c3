"""Where arguments and results live: scalars by value, mirrored and borrowed arrays, and results that are used again."""

import ctypes
import gc
import time
import weakref

import cupy
import ml_dtypes
import numpy as np
import pytest

import cinn
from cinn.errors import TargetError
from cinn.lowering.cuda.compile import nvrtc
from cinn.lowering.cuda.runtime import device, recycling
from tests.lowering.cuda.harness import assert_same, normal
from tests.lowering.cuda.on_device import (
    DOUBLE,
    compiled,
    needs_double,
    square,
    upload,
)
from tests.lowering.cuda.on_device import calls as calls


@pytest.mark.parametrize("dtype", [bool, "i1", "u2", "i8", "f2", ml_dtypes.bfloat16, "f4", "f8", "c8", "c16"])
def test_a_scalar_goes_by_value(calls, dtype):
    x = (normal(300) * 3).astype("i4").astype(dtype)
    run, (on_device,) = cinn.jit(lambda x, y: x * y), upload(x)
    numbers = [np.array(n + 2j).astype(dtype)[()] if x.dtype.kind == "c" else x.dtype.type(n) for n in (0, 1, 3)]
    calls.clear()
    results = [run(on_device, number) for number in numbers]
    assert (calls["uploads"], calls["cuLaunchKernel"]) == (0, 3)
    for result, number in zip(results, numbers):
        assert_same(result.get(), x * number)


def test_changing_scalars_reach_graphs_loops_and_shared_launches(calls):
    def f(x, y, rate, gain, count):
        z = cinn.lax.fori_loop(0, 3, lambda _, z: np.tanh(z @ y * rate), x)
        return z * gain, x * gain + count, y[:8] * rate, y[8:16] * gain

    run, arrays = cinn.jit(f), upload(*square(0))
    numbers = [(0.1, 2.0, 1), (0.2, 2.0, 1), (0.2, 2.0, 1), (0.1, -0.0, 1), (0.1, 0.0, 1), (0.1, 3.0, 5)]
    results = [run(*arrays, *each) for each in numbers]
    assert calls["uploads"] == 2 * bool(DOUBLE) and calls["cuGraphLaunch"] == 5
    for got, each in zip(results, numbers):
        wanted = cinn.jit(f, target="cpu")(*square(0), *each)
        assert_same(got[0].get(), wanted[0], 1e-4)
        for ours, theirs in zip(got[1:], wanted[1:]):
            assert_same(ours.get(), theirs)


def test_a_program_takes_scalars_from_either_side_and_any_number_of_them():
    x, numbers = normal(5), list(normal(70))
    run = compiled(lambda x, *ys: [x * y for y in ys], x, *numbers)
    for on_device in (range(0), range(0, 70, 3)):
        given = [device.upload(np.asarray(y)) if n in on_device else y for n, y in enumerate(numbers)]
        for result, y in zip(run(*upload(x), *given), numbers, strict=True):
            assert_same(result.get(), x * y)


@pytest.mark.parametrize(
    "view", [lambda a: a, np.transpose, lambda a: a[::2, ::-1], lambda a: a.view(complex)[::2], lambda a: a.view(">i4")]
)
def test_a_captured_array_is_uploaded_only_when_it_has_changed(calls, view):
    whole = np.zeros((64, 64))
    table = view(whole)
    run, (x,) = cinn.jit(lambda x: (table.copy(), x + 1)), upload(normal(3))
    for at, value in [((0, 0), 0.0), ((62, 63), -0.0), ((0, 1), np.nan), ((0, 1), 7.0)]:
        whole[at] = value
        results = [run(x)[0], run(x)[0]]
        calls.clear()
        results.append(run(x)[0])
        assert not calls["uploads"]
        assert {result.get().tobytes() for result in results} == {table.astype(results[0].dtype).tobytes()}


def test_a_mirror_is_shared_and_goes_with_its_array(calls):
    pool, (x,), table = cupy.get_default_memory_pool(), upload(normal(3)), normal(1 << 16)
    first, second = cinn.jit(lambda x, table: table[:3] + x), cinn.jit(lambda x, table: table[:3] - x)
    gc.collect()
    before, alive = pool.used_bytes(), weakref.ref(table)
    first(x, table), first(x, table)
    calls.clear()
    assert_same(second(x, table).get(), table[:3] - normal(3))
    assert not calls["uploads"] and pool.used_bytes() - before == table.nbytes
    del table
    gc.collect()
    assert alive() is None and pool.used_bytes() == before


def test_batches_on_the_host_do_not_pile_up_on_the_device():
    pool, (x,), data = cupy.get_default_memory_pool(), upload(normal(3)), normal(8, 1 << 14)
    run = cinn.jit(lambda x, batch: batch[:3] + x)
    gc.collect()
    before = pool.used_bytes()
    for batch in (*data, *data, *data):
        assert_same(run(x, batch).get(), batch[:3] + normal(3))
    assert pool.used_bytes() <= before


@pytest.mark.parametrize("size", [6, 1 << 14])
def test_a_numpy_argument_beside_cupy_ones_is_written_to(size):
    @cinn.jit
    def add(total, x):
        total[1:] += x[1:]
        return total.sum()

    whole = np.ones(2 * size)
    for count, total in enumerate((whole[:size], whole[:size], whole[:size]), 2):
        assert add(total, cupy.asarray(np.ones(size))).get() == 1 + count * (size - 1)
    add(whole[::2], cupy.asarray(np.ones(size)))
    assert whole[:4].tolist() == [1, 4, 5, 4] and whole[-2:].tolist() == [2, 1]


class Foreign:
    """Another library's array, which is `kind`: "writable", "read-only", or "old" and so unable to say."""

    def __init__(self, array, kind):
        self.array, self.kind = array, kind

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **options):
        if self.kind == "old" and options:
            raise TypeError("unexpected keyword argument")
        capsule = self.array.__dlpack__(stream=-1, **options)
        if self.kind == "read-only":
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
            ctypes.c_uint64.from_address(address + 24).value |= 1
        return capsule


@pytest.mark.parametrize("kind", ["read-only", "old"])
def test_an_immutable_array_is_never_written_to(kind):
    def bump(u):
        u += 1
        return u * 2

    (u,), run = upload(np.zeros(1 << 14)), cinn.jit(bump)
    run(Foreign(u, "writable"))  # Its trace must not serve the immutable array.
    with pytest.raises(ValueError, match="read-only"):
        run(Foreign(u, kind))
    assert (cinn.jit(lambda u: u + 5, donate_argnums=0)(Foreign(u, kind)).get() == 6).all()
    assert (u.get() == 1).all()


def test_a_borrowed_array_lives_while_queued_work_reads_it_and_no_longer():
    run, owner, consumer = (
        cinn.jit(lambda x: x * 2),
        cupy.cuda.Stream(non_blocking=True),
        cupy.cuda.Stream(non_blocking=True),
    )
    with owner:
        (x,) = upload(normal(500))
        owner.synchronize()
    alive = weakref.ref(x)
    with consumer:
        result = run(Foreign(x, "read-only"))
    del x
    gc.collect()
    with owner:  # If the memory had gone back to its owner, this would take it.
        others = upload(*[np.zeros(500, np.float32)] * 8)
        if DOUBLE:
            assert alive() is not None
        owner.synchronize()
    with consumer:
        assert_same(result.get(), normal(500) * 2)
    deadline = time.monotonic() + 20
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None and others


def many(x):
    return list(map(x.__add__, range(16)))  # A comprehension would be one loop, with one result.


KEEPERS = {
    "the array": (lambda y: y, lambda kept: kept),
    "a view": (lambda y: y[:], lambda kept: kept),
    "its pointer": (lambda y: y.data, lambda kept: cupy.ndarray(8, "f4", kept)),
    "another pointer": (lambda y: y.data + 0, lambda kept: cupy.ndarray(8, "f4", kept)),
    "a capsule": (cupy.from_dlpack, lambda kept: kept),
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_result_that_is_held_in_any_way_is_never_used_again(keeper):
    (keep, recover), run = KEEPERS[keeper], cinn.jit(many)
    kept = [keep(run(*upload(normal(8, seed=seed)))[3]) for seed in range(8)]
    for seed, each in enumerate(kept):
        assert_same(recover(each).get(), normal(8, seed=seed) + 3)


def test_a_dropped_result_is_used_again_unless_it_was_changed_or_is_watched():
    run, (x,) = cinn.jit(many), upload(normal(8))
    run(x)
    results = run(x)
    identities, watched = list(map(id, results)), weakref.ref(results[1])
    results[0].shape = (2, 4)
    del results
    results = run(x)
    assert list(map(id, results[2:])) == identities[2:] and watched() is None
    assert_same(np.stack([y.get() for y in results]), np.stack(many(normal(8))))


def test_results_are_not_used_again_on_another_stream():
    run, (x,) = cinn.jit(many), upload(normal(8))
    run(x)
    addresses = {y.data.ptr for y in run(x)}
    with cupy.cuda.Stream():
        assert addresses.isdisjoint(y.data.ptr for y in run(x))


def test_kept_results_are_bounded_and_give_way_when_memory_runs_out(monkeypatch):
    pool, (x,) = cupy.get_default_memory_pool(), upload(normal(1 << 12))
    recycling.release(), gc.collect()
    monkeypatch.setattr(recycling, "MOST_BYTES", 5 * 16 * x.nbytes)
    before, runs = pool.used_bytes(), [cinn.jit(lambda x, n=n: many(x * n)) for n in range(2, 10)]
    for run in runs * 2:
        run(x)
    assert 0 < pool.used_bytes() - before <= recycling.MOST_BYTES

    def allocate(nbytes):
        if pool.used_bytes() > before:
            raise MemoryError
        return pool.malloc(nbytes)

    with cupy.cuda.using_allocator(allocate):
        assert_same(cinn.jit(lambda x: -x)(x).get(), -normal(1 << 12))


@needs_double
@pytest.mark.parametrize(("version", "advice"), [(12_040, r"CUDA 12\.4.*cinn\[cuda12\]"), (11_080, "driver to 525")])
def test_an_old_driver_is_named_with_the_extra_that_fits(monkeypatch, version, advice):
    device.current()
    monkeypatch.setattr(DOUBLE, "driver_version", version)
    monkeypatch.setattr(nvrtc, "major_version", lambda: 13)
    monkeypatch.setattr(cupy.cuda.driver, "get_build_version", lambda: 13_000)
    with pytest.raises(TargetError, match=f"(?s)NVRTC .*{advice}"):
        cinn.jit(lambda x: x - version, target="cuda")(normal(3))
    device.cupy.cache_clear()
    with pytest.raises(TargetError, match=f"(?s)CuPy .*{advice}"):
        device.current()
