"""`cinn.numpy` and traced arrays against array-api-strict, the standard's reference implementation."""

# ruff: noqa: E501

import inspect
import re

import array_api_strict as strict
import numpy as np
import pytest

import cinn
from tests.tracer.numpy.expressions import assert_same, cases, prepared, run_traced

ELEMENTWISE = [
    name
    for name in strict.__all__
    if getattr(getattr(strict, name), "__module__", "").endswith("_elementwise_functions")
]
DTYPES = ["bool", "int8", "uint16", "int64", "float32", "float64", "complex128"]
DATA_DEPENDENT = {"nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"}
STRICTS_OWN = {
    "Device",
    "ArrayAPIStrictFlags",
    "__version__",
    *(name for name in strict.__all__ if name.endswith("_flags")),
}

CASES = cases("""
    xp.arange(5), xp.arange(1, 2, 0.25, dtype=xp.float32), xp.linspace(0, 1, 4, endpoint=False), xp.eye(2, 3, k=1)
    xp.asarray([1, 2.5]), xp.asarray(v, dtype=xp.float32, device=v.device, copy=True), xp.from_dlpack(v)
    xp.zeros((2, 1)), xp.ones(2, dtype=xp.int8), xp.full((2,), True), xp.empty((0, 2)), xp.empty_like(M).shape
    xp.zeros_like(I), xp.ones_like(v, dtype=xp.bool), xp.full_like(f32, 2), xp.tril(T, k=-1), xp.triu(M)
    xp.meshgrid(v, u3, indexing='ij'), xp.broadcast_arrays(v, M), xp.broadcast_to(v, (2, 7)), xp.broadcast_shapes((2, 1), (3,))
    xp.astype(M, xp.int16), xp.astype(v, xp.float64, copy=False) is v, xp.can_cast(I, xp.int16), xp.can_cast(xp.int64, xp.int8)
    xp.result_type(I, xp.uint8, 1) == xp.int16, xp.isdtype(I.dtype, ('bool', 'integral')), xp.isdtype(v.dtype, xp.float32)
    float(xp.finfo(f32).eps), xp.finfo(xp.complex128).bits, xp.iinfo(I).min, xp.e, xp.pi, xp.inf, xp.nan, v[xp.newaxis, ...]
    xp.take(M, i, axis=1), xp.take(v, -i), xp.take_along_axis(M, xp.argsort(M), axis=-1), M[i, i], M[1, ::-2]
    xp.matmul(S, M), xp.tensordot(S, M, axes=1), xp.matrix_transpose(T), xp.vecdot(M, M, axis=-2), M.T, T.mT, S @ M
    xp.concat([M, S], axis=1), xp.concat([M, v], axis=None), xp.stack([v, w], axis=-1), xp.unstack(T, axis=1)
    xp.expand_dims(M, axis=-1), xp.expand_dims(v, axis=(0, 2)), xp.squeeze(M[:1, :], axis=0), xp.flip(T, axis=(0, 2))
    xp.moveaxis(T, 0, -1), xp.permute_dims(T, (1, 0, 2)), xp.roll(M, (1, 2), axis=(0, 1)), xp.tile(v, (2, 2)), xp.repeat(M, 2, axis=0)
    x = xp.reshape(M, (7, -1), copy=True); x[0, 0] = 5; y = xp.reshape(S, (16,), copy=False); y[1] = 5; x, y
    xp.argmax(M, axis=0, keepdims=True), xp.argmin(I), xp.count_nonzero(I, axis=1), xp.where(b, v, 1.0), xp.isin(I, I[0, :])
    xp.searchsorted(rising, M, side='right'), xp.searchsorted(v, 0.2, sorter=xp.argsort(v)), xp.isin(3, i)
    xp.sort(I, axis=0, descending=True), xp.argsort(I, descending=True, stable=True), xp.diff(M, n=2, axis=0, prepend=M)
    xp.sum(I), xp.sum(U, axis=0), xp.prod(f32, axis=1, dtype=xp.float64), xp.max(T, axis=(0, 1)), xp.min(I, keepdims=True)
    xp.mean(f32, axis=0), xp.mean(z), xp.std(M, correction=1.5), xp.var(M, axis=1, keepdims=True), xp.all(I, axis=0), xp.any(b)
    xp.cumulative_sum(I, axis=1, include_initial=True), xp.cumulative_prod(v), xp.clip(M, min=0.0), xp.clip(I, -2, 3), xp.clip(v)
    -v, +v, abs(z), ~b, v // w, v % w, w ** v, 2 ** w, I << 1, I >> 1, b & b, b | True, b ^ b, v < w, v == 1.0, z / 2
    x = v + 0; x += w; x *= 2; x[1:3] = 0.0; x, x.to_device(x.device), x.size, x.ndim, x.shape
    P = S @ S.mT + xp.eye(4); xp.linalg.cholesky(P), xp.linalg.cholesky(P, upper=True), xp.linalg.eigvalsh(P), xp.linalg.eigh(P).eigenvalues
    xp.linalg.det(S), tuple(xp.linalg.slogdet(S)), xp.linalg.inv(S), xp.linalg.solve(S, M), xp.linalg.solve(S, S[0, :]), xp.linalg.matrix_power(S, -2)
    xp.linalg.pinv(M, rtol=1e-9), xp.linalg.matrix_rank(M, rtol=1e-9), xp.linalg.svdvals(M), xp.linalg.svd(M, full_matrices=False).S
    Q, R = xp.linalg.qr(M.T, mode='reduced'); Q @ R, xp.sort(abs(xp.linalg.eigvals(S))), xp.sort(abs(xp.linalg.eig(S).eigenvalues))
    xp.linalg.matrix_norm(T, ord=1, keepdims=True), xp.linalg.matrix_norm(M), xp.linalg.vector_norm(T, axis=(0, 2), ord=3)
    xp.linalg.cross(u3, T[..., 0]), xp.linalg.diagonal(T, offset=1), xp.linalg.trace(I), xp.linalg.outer(v, u3), xp.linalg.vecdot(z, z)
    xp.linalg.matmul(S, M), xp.linalg.matrix_transpose(T), xp.linalg.tensordot(M, M)
    xp.fft.fft(z, n=8), xp.fft.ifft(z, norm='ortho'), xp.fft.rfft(M, axis=0), xp.fft.irfft(z), xp.fft.hfft(z), xp.fft.ihfft(v)
    Z = xp.fft.rfftn(T, axes=(0, 2)); Z, xp.fft.irfftn(Z, s=(2, 4), axes=(0, 2)), xp.fft.fftn(Z), xp.fft.ifftn(Z)
    xp.fft.fftfreq(5, d=0.5), xp.fft.rfftfreq(4, dtype=xp.float32), xp.fft.fftshift(M), xp.fft.ifftshift(M, axes=1)
""")


def in_strict(function, args):
    arrays = [strict.asarray(x.copy()) for x in args]
    with np.errstate(all="ignore"):
        results = function(*arrays), arrays
    return cinn.tree.map(lambda y: np.from_dlpack(y) if hasattr(y, "__dlpack__") else y, results)


def test_every_name_of_the_standard_is_there_and_has_a_case():
    assert cinn.numpy.__array_api_version__ == strict.__array_api_version__
    used = set(re.findall(r"xp\.([\w.]+)\(", " ".join(CASES))) | set(ELEMENTWISE) | DATA_DEPENDENT
    for prefix, theirs, ours in [
        ("", strict, cinn.numpy),
        *((f"{n}.", getattr(strict, n), getattr(cinn.numpy, n)) for n in ("linalg", "fft")),
    ]:
        names = set(theirs.__all__) - STRICTS_OWN
        assert [name for name in names if not hasattr(ours, name)] == []
        functions = {prefix + name for name in names if inspect.isfunction(getattr(theirs, name))}
        assert functions - used <= {"__array_namespace_info__"}


@pytest.mark.parametrize("case", CASES)
def test_a_traced_call_matches_the_reference(case):
    assert_same(run_traced(*prepared(case, xp=cinn.numpy)), in_strict(*prepared(case, xp=strict)), ulps=256)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_elementwise_function_matches_the_reference(dtype):
    x, y = np.array([[0, 1, 2, 0.5, 7, 0.25], [1, 3, 2, 2, 0, 1.5]]).astype(dtype)
    if x.dtype.kind in "fc":
        x, y = np.append(x, np.array([-0.0, -1.5, -3], dtype)), np.append(y, np.array([-2, 2, -0.5], dtype))
    if x.dtype.kind == "c":
        x, y = x + 0.5j, y - 0.25j
    expected, counts = {}, {}
    for name in ELEMENTWISE:
        parameters = inspect.signature(getattr(strict, name)).parameters.values()
        counts[name] = sum(p.kind == p.POSITIONAL_ONLY for p in parameters)
        try:
            expected[name] = in_strict(getattr(strict, name), [x, y][: counts[name]])[0]
        except (TypeError, ValueError):  # The standard does not define it for this dtype.
            continue

    def every_function(*arrays):
        xp = arrays[0].__array_namespace__()
        return {name: getattr(xp, name)(*arrays[: counts[name]]) for name in expected}

    assert len(expected) >= 8
    assert_same(run_traced(every_function, [x, y])[0], expected)


def test_the_inspection_interface_matches_the_reference():
    ours, theirs = cinn.numpy.__array_namespace_info__(), strict.__array_namespace_info__()
    assert ours.capabilities().keys() == theirs.capabilities().keys()
    assert not ours.capabilities()["data-dependent shapes"]
    assert ours.default_dtypes().keys() == theirs.default_dtypes().keys()
    for kind in (None, "integral", ("bool", "complex floating")):
        assert ours.dtypes(kind=kind).keys() == theirs.dtypes(kind=kind).keys()
    assert ours.default_device() in ours.devices()


def test_an_unknown_version_of_the_standard_is_refused():
    with pytest.raises(ValueError, match=r"2019\.12"):
        cinn.make_graph(lambda x: x.__array_namespace__(api_version="2019.12").sin(x))(np.ones(2))


def test_the_standards_and_jaxs_keywords_work_outside_a_trace():
    x = np.array([2, 0, 3])
    assert cinn.numpy.sort(x, descending=True).tolist() == [3, 2, 0]
    assert cinn.numpy.flatnonzero(x, size=3, fill_value=-1).tolist() == [0, 2, -1]
    assert cinn.numpy.r_[x, 1:3].tolist() == [2, 0, 3, 1, 2]


def test_the_dtype_questions_know_bfloat16():
    xp = cinn.numpy
    assert float(xp.finfo(xp.ones(2, xp.bfloat16)).eps) == 2**-7
    assert xp.isdtype(xp.bfloat16, "real floating") and not xp.isdtype(xp.bfloat16, xp.float16)
    assert xp.issubdtype(xp.bfloat16, xp.floating) and not xp.issubdtype(xp.bfloat16, xp.integer)
