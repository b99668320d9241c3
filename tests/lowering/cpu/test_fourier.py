"""Fourier transforms in native code, against NumPy's in a wider precision."""

import numpy as np
import pytest

import cinn
from cinn.lowering.cpu.executable import CpuExecutable
from cinn.lowering.cpu.llvm.host import HOST, pretend
from cinn.lowering.ir.program import LibraryCall


def samples(name, dtype, shape):
    re, im = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    return re if name == "rfftn" else re + 1j * im


def assert_accurate(function, x):
    got, want = cinn.jit(function, target="cpu")(x), function(x.astype(np.result_type(x, np.longdouble)))
    assert got.dtype == function(x).dtype
    assert np.linalg.norm(got - want) < 3 * np.finfo(x.dtype).eps * np.linalg.norm(want)


def is_native(function, x):
    work = CpuExecutable(cinn.jit(function, target="cpu").lower(x).program).work
    return not any(isinstance(step, LibraryCall) for step in work)


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_radix_and_layout(name, dtype):
    transform = getattr(np.fft, name)
    for length in (
        2,
        4,
        6,
        10,
        16,
        22,
        26,
        28,
        64,
        90,
        256,
        1000,
        2 * 7 * 11 * 13,
        8192,
        34,
        127 * 6,
        262,
        15,
        3,
        1,
        675,
    ):
        assert_accurate(lambda x, n=length: transform(x, [n], [1]), samples(name, dtype, (11, length)))
    x = samples(name, dtype, (12, 10, 9, 4))
    for axes in ([0], [1, 0], [2, 3, 1], [0, 1, 2, 3]):
        assert_accurate(lambda x, axes=axes: transform(x, axes=axes), x)
    assert_accurate(lambda x: transform(x[::-1, ::2, :1].T, axes=[2, 3]), x)
    assert_accurate(lambda x: transform(np.broadcast_to(x[0, :, 0, 0], (3, 6, 10)), axes=[1, 2]), x)


def test_only_lengths_that_suit_it_are_native():
    assert is_native(np.fft.rfft2, np.ones((30, 40))) and is_native(np.fft.fft, np.ones(1024, complex))
    assert not any(is_native(np.fft.rfft, np.ones(shape)) for shape in [(9, 262), (9, 2**16), 2**15])


def test_a_line_is_not_touched_by_its_neighbours_or_by_the_number_of_threads(monkeypatch):
    x = samples("rfftn", "f8", (301, 240))
    alone = cinn.jit(lambda x: np.fft.rfft(x), target="cpu")(x[5])
    x[4], x[6] = np.nan, 1e300
    for threads in ("1", "3"):
        monkeypatch.setenv("CINN_NUM_THREADS", threads)
        assert np.array_equal(cinn.jit(lambda x: np.fft.rfft(x), target="cpu")(x)[5], alone)


def test_a_constant_has_exactly_one_frequency_and_the_ends_of_a_real_spectrum_are_real():
    spectrum = cinn.jit(np.fft.rfft2, target="cpu")(np.full((16, 64), 0.3))
    assert np.count_nonzero(spectrum) == 1
    assert not cinn.jit(np.fft.rfft, target="cpu")(samples("rfftn", "f8", (5, 60)))[:, [0, -1]].imag.any()
    assert not cinn.jit(np.fft.rfft, target="cpu")(samples("rfftn", "f8", (5, 45)))[:, 0].imag.any()


def test_a_transform_inside_a_loop():
    def smoothed(u):
        for _ in range(100):
            u = np.fft.irfft2(np.fft.rfft2(u) / (1 + np.arange(9) / 500))
        return u

    u = samples("rfftn", "f8", (12, 16))
    np.testing.assert_allclose(cinn.jit(smoothed, target="cpu", strict=True)(u), smoothed(u), atol=1e-13)


@pytest.mark.skipif(not HOST.is_x86, reason="It runs code for an older x86-64.")
def test_without_fused_multiply_add():
    with pretend(HOST.limited_to("sse2")):
        assert_accurate(lambda x: np.fft.irfft2(np.fft.rfft2(x) + 1), samples("rfftn", "f4", (21, 80)))
