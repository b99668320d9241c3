import itertools

import numpy as np
import pytest

from cinn.lowering.cpu.executable import CpuExecutable
from cinn.lowering.cpu.llvm.host import HOST, pretend
from cinn.lowering.ir.program import Buffer, LibraryCall, Pointer, Program, View
from cinn.lowering.passes.half_products import widen_products
from cinn.prim.base import dtypes
from cinn.prim.symbolic.algebra import dense_strides


def product_of(a, b):
    """A program that multiplies two views of dense arrays, and those arrays."""
    bases = [view if view.base is None else view.base for view in (a, b)]
    buffers = [Buffer("input", base.shape, base.dtype) for base in bases]
    views = tuple(
        View(
            Pointer(buffer, x.ctypes.data - base.ctypes.data),
            x.dtype,
            x.shape,
            tuple(s // x.itemsize for s in x.strides),
        )
        for x, base, buffer in zip((a, b), bases, buffers)
    )
    result = Buffer("output", (*a.shape[:-1], b.shape[-1]), a.dtype)
    call = LibraryCall(
        "matmul", {}, views, (View(Pointer(result), a.dtype, result.shape, dense_strides(result.shape)),)
    )
    return Program(tuple(buffers), (result,), (call,)), bases


def multiply(a, b):
    program, bases = product_of(a, b)
    return CpuExecutable(widen_products(program))(*bases)[0]


def operand(rng, shape, dtype, transposed=False, margin=0):
    """Small integers, whose products are exact, surrounded by NaNs that a stray load would spread."""
    *batch, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    base = np.full((*batch, rows + 2 * margin, columns + 2 * margin), np.nan, dtype)
    view = base[..., margin : margin + rows, margin : margin + columns]
    view[...] = rng.integers(-3, 4, view.shape)
    return view.swapaxes(-1, -2) if transposed else view


def check(shape, dtype, margin=1):
    *batch, m, k, n = shape
    rng = np.random.default_rng(m * k + n)
    for flip_a, flip_b in itertools.product((False, True), repeat=2):
        a, b = operand(rng, (*batch, m, k), dtype, flip_a, margin), operand(rng, (*batch, k, n), dtype, flip_b, margin)
        expected = np.matmul(a.astype(np.float64), b.astype(np.float64)).astype(dtype)
        np.testing.assert_array_equal(multiply(a, b), expected, strict=True, err_msg=f"{shape} {flip_a} {flip_b}")


SHAPES = {
    "scalar": (1, 1, 1),
    "outer product": (37, 1, 45),
    "tiny batch": (5, 2, 3, 3, 3),
    "ragged edges": (67, 35, 100),
    "whole tiles": (48, 64, 128),
    "vector by matrix": (1, 300, 1100),
    "matrix by vector": (700, 130, 1),
    "few rows": (7, 270, 333),
    "few columns": (333, 270, 3),
    "dot": (1, 300_007, 1),
    "long rows": (2, 2050, 77),
    "several blocks deep": (140, 1100, 150),
    "several groups wide": (30, 512, 900),
    "split along k": (40, 4100, 24),
    "split batch": (3, 20, 1500, 20),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_product_is_exact_in_every_layout(shape, dtype):
    check(shape, dtype)


def test_random_shapes_are_exact():
    rng = np.random.default_rng(0)
    for _ in range(40):
        check([int(2 ** rng.uniform(0, 8)) for _ in range(3)], np.float32, margin=int(rng.integers(2)))


@pytest.mark.parametrize("level", ["avx2", "sse2"])
def test_narrower_vectors_give_the_same_products(level):
    if not HOST.can_run(level):
        pytest.skip(f"this processor cannot run {level}")
    with pretend(HOST.limited_to(level)):
        for name in ("ragged edges", "few rows", "matrix by vector", "split along k"):
            check(SHAPES[name], np.float32)
        check((23, 19, 21), np.float64)


@pytest.mark.parametrize("shared", ["a", "b", "crosswise"])
def test_batches_broadcast(shared):
    rng = np.random.default_rng(1)
    batches = {"a": ((1, 1), (3, 4)), "b": ((3, 4), (1, 1)), "crosswise": ((3, 1), (1, 4))}[shared]
    a = np.broadcast_to(operand(rng, (*batches[0], 20, 9), np.float32), (3, 4, 20, 9))
    b = np.broadcast_to(operand(rng, (*batches[1], 9, 17), np.float32), (3, 4, 9, 17))
    np.testing.assert_array_equal(multiply(a, b), a @ b)


def test_strided_vectors_that_share_a_matrix():
    rng = np.random.default_rng(1)
    a = operand(rng, (40, 30, 70), np.float32)[:, :, :1].swapaxes(1, 2)
    b = np.broadcast_to(operand(rng, (30, 80), np.float32), (40, 30, 80))
    np.testing.assert_array_equal(multiply(a, b), a @ b)


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_half_precision_is_summed_in_float32(dtype):
    check((2, 9, 40, 21), dtype)
    assert multiply(np.ones((1, 4096), dtype), np.ones((4096, 1), dtype)) == 4096


@pytest.mark.parametrize("shape", [(200, 1100, 300), (40, 5000, 24), (1, 900, 2000), (2000, 900, 1)])
def test_bits_do_not_depend_on_the_thread_count(shape, monkeypatch):
    m, k, n = shape
    rng = np.random.default_rng(2)
    a, b = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
    results = []
    for threads in "1237":
        monkeypatch.setenv("CINN_NUM_THREADS", threads)
        results.append(multiply(a, b))
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0], a.astype(float) @ b.astype(float), atol=2e-7 * k)


def test_each_call_packs_its_own_operand():
    rng = np.random.default_rng(3)
    a, b = operand(rng, (100, 80), np.float32), operand(rng, (80, 90), np.float32)
    program, bases = product_of(a, b)
    run = CpuExecutable(program)
    for _ in range(3):
        np.testing.assert_array_equal(run(*bases)[0], a @ b)
        b += 1


def test_infinities_and_nans_stay_in_their_rows_and_columns():
    a, b = np.ones((20, 21), np.float32), np.ones((21, 19), np.float32)
    a[19, 20], b[3, 18] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(multiply(a, b), (a[:, :, None] * b).sum(1))
