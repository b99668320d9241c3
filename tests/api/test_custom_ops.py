import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import scipy.special

import cinn
from cinn.errors import CinnError, CompileError, TargetError, UnsupportedError
from cinn.testing import check_grads
from tests.conftest import TARGETS

HOSTS = ["cpu", "cuda-sim"]
on_hosts = pytest.mark.parametrize("target", [name for name in TARGETS if name in HOSTS])


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def same_type(x, *_, **options):
    return x


def declared(kernel, shape_rule=same_type, **rules):
    op = cinn.custom_op("mine", shape_rule, **rules)
    cinn.register_kernel(op, HOSTS, [np.float32, np.float64, np.complex128], kernel)
    return op


def dawson_jvp(primals, tangents):
    (x,), (t,) = primals, tangents
    y = dawson(x)
    return y, t * (1 - 2 * x * y)


dawson = declared(scipy.special.dawsn, jvp=dawson_jvp, vmap="broadcast_all")
smooth = declared(
    lambda x, decay: scipy.signal.lfilter([1.0], [1.0, -decay], x),
    jvp=lambda primals, tangents, decay: (smooth(*primals, decay=decay), smooth(*tangents, decay=decay)),
    transpose=lambda cotangent, x, decay: (smooth(cotangent[..., ::-1], decay=decay)[..., ::-1],),
)

CUBE = """
#define INLINE static __device__  // The generated kernels have a macro of this name too.
INLINE scalar_t maximum(scalar_t x) { return x * x * x; }  /* a helper, and no __global__ */

extern "C" __global__ void __launch_bounds__(64) cube(const scalar_t* x, scalar_t* y, int count, scalar_t gain) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) y[at] = gain * maximum(x[at]);
}
"""


def cube_launch(x, gain=1):
    return -(-x.size // 64), 64, x.size, gain


def from_source(source=CUBE, launch=cube_launch, shape_rule=same_type, dtypes=("f4", "f8"), **rules):
    op = cinn.custom_op("cube", shape_rule, **rules)
    cinn.register_kernel(op, "cuda", dtypes, source, launch=launch)
    return op


def cube_jvp(primals, tangents, gain=1):
    return cube(*primals, gain=gain), 3 * gain * primals[0] ** 2 * tangents[0]


cube = from_source(jvp=cube_jvp, vmap="broadcast_all")
cinn.register_kernel(cube, "cpu", ["f4", "f8"], lambda x, gain=1: gain * (x * x * x))


@on_hosts
def test_operations_take_symbolic_sizes(target):
    def longer(x, times):
        return cinn.ShapeDtypeStruct((times * x.shape[0],), x.dtype)

    tiled = declared(lambda x, times: np.tile(x, times), longer)

    def function(x):
        slope = cinn.grad(lambda x: smooth(dawson(x), decay=0.5).sum())(x)
        return cube(x[1:] + 1, gain=len(x)), tiled(x, times=len(x) - 1) + 1, slope, cinn.vmap(dawson)(x)

    compiled = cinn.jit(function, target=target, dynamic_axes={"x": {0: "n"}})
    for n in (40, 100, 41, 1):
        x = normal(n)
        slope = (2 - 0.5 ** np.arange(n)[::-1]) * (1 - 2 * x * scipy.special.dawsn(x))
        wanted = n * (x[1:] + 1) ** 3, np.tile(x, n - 1) + 1, slope, scipy.special.dawsn(x)
        for got, want in zip(compiled(x), wanted, strict=True):
            np.testing.assert_allclose(got, want, 1e-12, strict=True)
    assert compiled.cache_info().misses == 1


@on_hosts
def test_a_scipy_routine_runs_between_two_fused_kernels(target):
    f, x = cinn.jit(lambda x: np.tanh(dawson(x * 2 + 1)) * 3 + 1, target=target), normal(5, 40)
    np.testing.assert_allclose(f(x), np.tanh(scipy.special.dawsn(x * 2 + 1)) * 3 + 1, 1e-14)
    assert [hasattr(step, "op") for step in f.lower(x).instructions] == [False, True, False]


def test_an_operation_works_outside_jit_and_on_known_values(monkeypatch):
    assert dawson(0.5) == scipy.special.dawsn(0.5)
    assert cinn.grad(lambda x: 2 * x if dawson(x) > 0.4 else x)(0.5) == 2
    assert cinn.eval_shape(dawson, np.ones(3, "f4")) == cinn.ShapeDtypeStruct((3,), "f4")
    monkeypatch.setenv("CINN_DISABLE_JIT", "1")
    assert dawson(0.5) == scipy.special.dawsn(0.5)
    assert from_source()(2.0) == 8


def test_a_jvp_rule_gives_every_order_and_mode():
    check_grads(lambda x: dawson(x).sum(), (normal(4),), order=2)
    third = cinn.grad(cinn.grad(cinn.grad(dawson)))
    assert third(0.0) == -4


def test_a_linear_operation_differentiates_through_its_transpose():
    check_grads(lambda x: np.sin(smooth(x, decay=0.5)), (normal(6),), order=2)
    wanted = np.tril(0.5 ** np.subtract.outer(np.arange(4), np.arange(4)))
    for jacobian in (cinn.jacfwd, cinn.jacrev):
        np.testing.assert_array_equal(jacobian(lambda x: smooth(x, decay=0.5))(np.ones(4)), wanted)


def test_a_transpose_rule_gets_the_other_arguments_and_all_cotangents():
    offsets = np.arange(3.0)

    def transpose(cotangents, x, w):
        assert x == cinn.ShapeDtypeStruct((3,), "f8")
        return cotangents[0] * (w + offsets) - cotangents[1], None

    both = declared(
        lambda x, w: (x * (w + offsets), -x),
        lambda x, w: (x, x),
        jvp=lambda primals, tangents: (both(*primals), both(tangents[0], primals[1])),
        transpose=transpose,
    )
    slope, w = cinn.jit(cinn.grad(lambda x, w: both(x, w)[0].sum())), normal(3)
    np.testing.assert_array_equal(slope(np.ones(3), w), w + offsets)
    offsets += 1
    np.testing.assert_array_equal(slope(np.ones(3), w), w + offsets)


def test_custom_vjp_gives_an_operation_a_backward_kernel():
    forward, backward = declared(np.sin), declared(lambda x, cotangent: np.cos(x) * cotangent)
    sine = cinn.custom_vjp(forward)
    sine.defvjp(lambda x: (forward(x), x), lambda x, cotangent: (backward(x, cotangent),))
    np.testing.assert_array_equal(cinn.vmap(cinn.grad(sine))(normal(3)), np.cos(normal(3)))


@on_hosts
@pytest.mark.parametrize("rule, calls", [(None, 6), ("broadcast_all", 1), ("function", 1)])
def test_vmap_follows_the_rule_or_else_loops(target, rule, calls):
    seen = []

    def stacked(size, batched, x, y):
        return op(*(z if flag else np.broadcast_to(z, (size, *z.shape)) for z, flag in zip((x, y), batched)))

    op = declared(lambda x, y: (seen.append(1), x.cumsum(-1) + y)[1], vmap=stacked if rule == "function" else rule)
    x, y = normal(2, 4), normal(3, 4)
    got = cinn.jit(cinn.vmap(cinn.vmap(op, (None, 0)), (0, None)), target=target)(x, y)
    np.testing.assert_array_equal(got, x.cumsum(-1)[:, None] + y)
    assert len(seen) == calls


@on_hosts
def test_a_kernel_gets_dense_read_only_arrays(target):
    def kernel(x):
        assert x.flags.c_contiguous and not x.flags.writeable
        return x * 2

    op, x = declared(kernel), normal(4, 6) * (1 + 2j)
    for view in (lambda x: x.T, lambda x: x.real[1:, ::-2], lambda x: np.broadcast_to(x[0], (3, 6)), lambda x: x[:0]):
        got = cinn.jit(lambda x, view=view: op(view(x)), target=target)(x)
        np.testing.assert_array_equal(got, view(x) * 2, strict=True)


def test_an_operation_may_have_no_arguments_and_several_results():
    op = declared(
        lambda n: (np.linspace(0, 1, n), np.arange(n)),
        lambda n: [cinn.ShapeDtypeStruct((n,), "f8"), cinn.ShapeDtypeStruct((n,), "i8")],
    )
    f = cinn.jit(lambda n: np.multiply(*op(n=n)))
    for n in (3, 5):
        np.testing.assert_array_equal(f(n), np.linspace(0, 1, n) * np.arange(n))


def test_options_that_are_equal_but_not_the_same_are_kept_apart():
    op = declared(lambda x, by: np.full_like(x, len(repr(by))))
    results = cinn.jit(lambda x: [op(x, by=by) for by in (0, 0.0, -0.0, False, [0])])(np.float64(1))
    assert results == [1, 3, 4, 5, 4]


def test_a_name_that_is_built_in_or_declared_again_is_a_new_operation():
    for factor in (2, 3):
        op = cinn.custom_op("matmul", same_type)
        cinn.register_kernel(op, "cpu", float)(lambda x, factor=factor: x * factor)
        assert op(1.0) == factor


def test_a_missing_kernel_raises_with_the_keys_that_exist():
    with pytest.raises(
        UnsupportedError, match=r"(?s)no kernel for int64 on 'cpu'.*float32 on 'cpu'.*float64 on 'cuda'"
    ):
        cinn.jit(cube, target="cpu")(np.arange(3))
    with pytest.raises(UnsupportedError, match="no kernels at all"):
        cinn.custom_op("bare", same_type)(1.0)


def test_a_duplicate_registration_raises_and_registers_nothing():
    with pytest.raises(ValueError, match="already has a kernel for float32 on 'cpu'"):
        cinn.register_kernel(dawson, "cpu", ["i4", "f4"], abs)
    with pytest.raises(UnsupportedError):
        dawson(np.int32(1))


def test_an_exception_in_a_kernel_reaches_the_caller_and_the_next_call_works():
    f = cinn.jit(declared(lambda x: np.float64(1 / float(x))))
    with pytest.raises(ZeroDivisionError):
        f(np.float64(0))
    assert f(np.float64(2)) == 0.5


def linear_without_transpose(x):
    op = declared(np.negative, jvp=lambda primals, tangents: (op(*primals), op(*tangents)))
    return cinn.grad(lambda x: op(x).sum())(x)


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda x: declared(np.sum)(x), ValueError, r"returned float64\[\], but its shape rule declares float64\[3\]"),
        (lambda x: declared(np.float32)(x), TypeError, r"returned float32\[3\]"),
        (lambda x: declared(lambda x: None)(x), TypeError, "must return an array of NumPy's, not NoneType"),
        (lambda x: declared(lambda x: (x, x))(x), TypeError, "returned 2 results, not 1"),
        (lambda x: declared(abs, lambda x: x.shape)(x), TypeError, "must give a ShapeDtypeStruct"),
        (lambda x: smooth(x, decay=x), TypeError, "Pass arrays by position"),
        (lambda x: cinn.grad(declared(abs))(1.0), UnsupportedError, "has no derivative"),
        (linear_without_transpose, UnsupportedError, "needs its transpose"),
        (lambda x: cinn.vmap(declared(abs, vmap=lambda n, b, x: x[0]))(x), ValueError, "vmap rule"),
        (lambda x: cinn.custom_op("a b", same_type), TypeError, "name of an operation"),
        (lambda x: cinn.custom_op("a", same_type, vmap=True), TypeError, "broadcast_all"),
        (lambda x: cinn.register_kernel("cube", "cpu", "i4", abs), TypeError, "from `custom_op`"),
        (lambda x: cinn.register_kernel(cube, "gpu", "i4", abs), TargetError, "no target 'gpu'"),
        (lambda x: cinn.register_kernel(cube, "cpu", "i4", CUBE), TargetError, "for the target 'cuda'"),
        (lambda x: cinn.register_kernel(cube, "cuda", "i4", CUBE), TypeError, "needs `launch`"),
        (lambda x: from_source(CUBE + CUBE), CompileError, "exactly one"),
    ],
)
def test_a_mistake_gets_a_clear_error(call, error, text):
    with pytest.raises(error, match=text) as caught:
        call(np.ones(3))
    assert isinstance(caught.value, CinnError)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cuda_source_runs_under_jit_grad_and_vmap(target, dtype):
    def f(x):
        return cube(x[::-1] + 1, gain=0.1).sum() + cube(x[1:]).sum()

    x, tolerance = normal(3, 70, dtype=dtype), 100 * np.finfo(dtype).eps
    values, slopes = cinn.jit(cinn.vmap(cinn.value_and_grad(f)))(x)
    np.testing.assert_allclose(values, (0.1 * (x + 1) ** 3).sum(1) + (x[:, 1:] ** 3).sum(1), tolerance)
    np.testing.assert_allclose(slopes, 0.3 * (x + 1) ** 2 + 3 * x**2 * (np.arange(70) > 0), tolerance)


def test_cuda_source_runs_in_a_loop_and_on_empty_arrays(target):
    f = cinn.jit(lambda x: cinn.lax.fori_loop(0, 2, lambda _, x: cube(x), x))
    np.testing.assert_array_equal(f(np.arange(3.0)), [0, 1, 512])
    assert cube(np.ones((0, 3))).shape == (0, 3)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_cuda_source_compiles_with_nvrtc_beside_generated_kernels(arch):
    lowered = cinn.jit(lambda x: cube(cube(x + 1), gain=2.5).max()).lower(normal(9), target="cuda", arch=arch)
    assert "y[at] = gain * maximum(x[at]);" in lowered.source
    assert b"cube_" in lowered.compile().binary


@pytest.mark.parametrize("device", ["cuda-sim", "cuda"])
def test_a_parameter_of_the_wrong_type_is_a_compile_error(device):
    op = from_source(CUBE.replace("const scalar_t* x", "const float* x"))
    with pytest.raises(CompileError, match=r"const double ?\*"):
        cinn.jit(op).lower(normal(9), target=device).compile()


def test_a_report_shows_cuda_source_as_a_kernel():
    assert "cube_" in str(cinn.explain(cinn.jit(lambda x: cube(x + 1), target="cuda"), normal(9)))


def test_the_simulator_catches_an_overrun_in_cuda_source():
    with pytest.raises(CinnError, match="In the kernel cube_"):
        cinn.jit(from_source(CUBE.replace("at < count", "at <= count")), target="cuda-sim")(normal(9))


@pytest.mark.parametrize(
    "launch, text",
    [(7, "must give"), ((1, 2000), "2000 threads"), ((0, 64, 9, 1), "no blocks"), ((1, 64, 9, "1"), "not a real")],
)
def test_a_bad_launch_is_refused(launch, text):
    with pytest.raises(CinnError, match=text):
        cinn.jit(from_source(launch=lambda x: launch), target="cuda-sim")(normal(9))


@pytest.mark.parametrize("example", ["scipy_routine.py", "cuda_kernel.py"])
def test_the_examples_check_out(example):
    assert runpy.run_path(str(Path(__file__).parents[2] / "examples" / example), run_name="example")["main"]() == 0
