"""Everyday expressions on NumPy and SciPy at realistic sizes, by kind. Compiling must not slow any of them down."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.fft
import scipy.interpolate
import scipy.linalg
import scipy.ndimage
import scipy.signal
import scipy.sparse
import scipy.spatial.distance
import scipy.special
import scipy.stats

_MODULES = {"np": np, "scipy": scipy, "ndimage": scipy.ndimage, "signal": scipy.signal, "linalg": scipy.linalg}


@functools.cache
def _arrays() -> dict[str, Any]:
    rng = np.random.default_rng(0)
    normal = rng.standard_normal
    a, line = normal((1000, 1000)), scipy.sparse.diags([1.0, -2, 1], [-1, 0, 1], shape=(400, 400))
    return {
        **{"x": normal(10**6), "y": normal(10**6), "ordered": np.sort(normal(10**6)), "s": normal(10**5)},
        **{"ints": rng.integers(0, 1000, 10**6), "wide": rng.integers(0, 10**9, 10**6), "few": np.arange(0, 1000, 3)},
        **{"a": a, "b": normal((1000, 1000)), "v": normal(1000), "w": normal(1000), "grid": np.linspace(-5, 5, 2000)},
        **{
            "fortran": normal((1000, 1000)).T,
            "strided": normal((2000, 2000))[::2, ::2],
            "flipped": normal(10**6)[::-1],
        },
        **{"column": normal((10**6, 3))[:, 1], "inner": normal((1002, 1002))[1:-1, 1:-1]},
        **{"spread": np.broadcast_to(normal(1000), (1000, 1000)), "planes": normal((500, 500, 3)).transpose(2, 0, 1)},
        **{"big": normal((3000, 3000)), "u": normal(3000), "m": normal((300, 300)), "tall": normal((20000, 30))},
        **{"spd": a[:300] @ a[:300].T, "stack": normal((10000, 3, 3)), "points": normal((1000, 3))},
        **{"image": normal((512, 512)), "small": normal((3, 3)), "kernel": normal((9, 9)), "broad": normal((31, 31))},
        **{"taps": normal(101), "volume": normal((64, 64, 64)), "bands": np.ones((3, 10**5)) * [[1], [4], [1]]},
        **{"field": normal(160000), "laplacian": scipy.sparse.kronsum(line, line).tocsr()},
        **{"scattered": scipy.sparse.random(20000, 20000, 1e-3, "csr", rng=rng)},
    }


_KINDS = {
    "layouts": """
        2 * fortran + 1; fortran @ v; v @ fortran; fortran @ b; fortran.sum(0); fortran.sum(1); fortran + a; a.T + b
        np.exp(fortran); strided + 1; strided.sum(); strided @ v; inner * 2; inner @ v; column * 2; column.sum(); flipped + x
        spread * a; spread.sum(1); planes * 2; planes.mean((1, 2)); a.T.copy(); a.T * 2; fortran[5].sum(); fortran.max(0)
    """,
    "products": """
        (big @ u, u @ big); big.T @ (big @ u); big @ u; u @ big; tall.T @ tall; tall @ tall[:30]; a @ b; x @ y; np.outer(v, w)
        stack @ stack; np.einsum("ij,ij->i", a, b); np.einsum("ij,ji", a, b); np.cov(tall.T); np.corrcoef(m); np.kron(m[:30, :30], broad)
        np.linalg.matrix_power(m, 5); np.trace(a @ b); (a + 1j * b)[:300] @ m.repeat(4, 0)[:1000]; ints[:90000].reshape(300, 300) @ few[:300]
        laplacian @ field; laplacian.T @ field; scattered @ tall[:, 0]; scattered @ tall
    """,
    "solving": """
        np.linalg.solve(spd, m); np.linalg.inv(spd); np.linalg.cholesky(spd); np.linalg.eigvalsh(spd); np.linalg.qr(tall)[1]
        np.linalg.lstsq(tall, tall[:, 0] ** 2)[0]; np.linalg.det(stack); np.linalg.inv(stack); np.linalg.svdvals(m); linalg.expm(m / 30)
        linalg.solve_banded((1, 1), bands, s); linalg.solve_triangular(spd, m); linalg.cho_solve(linalg.cho_factor(spd), m)
        linalg.solve(spd, m[0], assume_a="pos"); np.linalg.norm(a, axis=1); np.polyfit(s, s**2, 3); np.polyval(taps[:9], x)
    """,
    "ordering": """
        np.sort(x); np.argsort(s); np.sort(a, 0); np.sort(ints); np.argsort(ints, kind="stable"); np.partition(x, 10)[10]
        np.sort(np.partition(a, 5, 1)[:, :5]); np.sort(np.argpartition(x, -10)[-10:]); np.sort(x)[-10:]; np.argsort(x)[:10]
        np.median(x); np.median(a, 0); np.median(a, 1); np.percentile(x, [5, 95]); np.nanmedian(x); np.quantile(a, 0.9, axis=1)
        np.searchsorted(grid, x); np.searchsorted(grid, ordered); np.searchsorted(ordered, v); np.digitize(x, grid[::200])
        np.interp(x, grid, grid**2); np.interp(ordered, grid, grid**2); np.interp(v, ordered, x); np.argmax(a, 0); np.argmin(x)
        np.isin(ints, few); np.isin(wide, wide[:1000]); np.unique(ints); np.unique(s); np.unique(ints, return_counts=True)
        np.bincount(ints); np.bincount(ints, x); np.histogram(x, 100)[0]; np.histogram(x, grid)[0]; np.histogram2d(x, y, 50)[0]
        np.lexsort((ints[:100000], wide[:100000] % 7)); np.intersect1d(ints, few); scipy.stats.rankdata(s)
    """,
    "masks": """
        np.sum(np.log(x[x > 3.5]) ** 1.7); np.median(x[x > 2]); x[x > 0].mean(); x[x > 3].std(); np.exp(x[x > 3]); x[x > 0]
        np.sort(x[x > 3]); np.nonzero(x > 3); np.flatnonzero(x > 0); np.argwhere(a > 3); a[v > 2].sum(0); np.where(x > 0, x, y)
        np.sum(np.sin(x[x > 3]) * np.exp(y[x > 3])); np.count_nonzero(x > 0); np.any(x > 0); np.all(x < 9); np.allclose(x, y)
        np.array_equal(x, x); np.nanmean(a, 0); np.percentile(x[x > 1], 90); np.select([x < -1, x > 1], [y, -y], 0)
        np.piecewise(x, [x > 3.5], [lambda t: np.log(t) ** 1.7, 0]); np.log(x, out=np.zeros_like(x), where=x > 3.5)
    """,
    "filters": """
        np.convolve(s, taps); np.convolve(x, taps[:5], "same"); np.correlate(s[:20000], s[:5000]); signal.fftconvolve(s, s[:5000])
        signal.fftconvolve(image, broad, "same"); signal.convolve2d(image, kernel, "same"); signal.convolve2d(image, small)
        signal.convolve(image, broad); signal.correlate(s, s); signal.lfilter(taps, 1, s); signal.lfilter([1, 2], [2, -1], x)
        ndimage.maximum_filter(image, 25); ndimage.minimum_filter(image, 3); ndimage.uniform_filter(image, 25); ndimage.laplace(image)
        ndimage.gaussian_filter(image, 8); ndimage.gaussian_filter(volume, 2); ndimage.convolve(image, kernel); ndimage.sobel(image)
        ndimage.correlate(image, broad); ndimage.median_filter(image, 3); ndimage.map_coordinates(image, [s * 99, s * 50], order=1)
        np.lib.stride_tricks.sliding_window_view(s, 200).mean(1); np.lib.stride_tricks.sliding_window_view(s, 200).max(1)
        np.fft.fft(x); np.fft.irfft2(np.fft.rfft2(image)); np.fft.fftshift(np.fft.fft2(image)); np.abs(np.fft.rfft(a)); scipy.fft.dct(a)
        np.gradient(a); np.diff(x); np.trapezoid(a); np.cumsum(x); np.cumsum(a, 0); np.cumprod(1 + a / 100, 1); np.unwrap(x)
    """,
    "moving": """
        x[ints]; a[few]; a[:, few]; x[wide % len(x)]; np.take_along_axis(a, ints.reshape(1000, 1000), 1); np.roll(a, 3, 1); a[::-1, ::-1] + 0
        np.concatenate([a, b], 1); np.stack([x, y], 1); np.tile(v, (1000, 1)); np.repeat(s, 10); np.repeat(v, ints[:1000]); np.tril(a)
        np.pad(a, 2); np.pad(a, 2, "reflect"); np.pad(a, 2, "edge"); np.pad(a, 2, "wrap"); np.diag(v); np.rot90(a).copy(); np.delete(x, few)
        np.meshgrid(v, w); np.zeros((1000, 1000)); a.astype(np.float32); np.block([[m, m], [m, m]]); np.append(x, 1); np.vander(v, 100)
    """,
    "arithmetic": """
        x + y; np.sqrt(abs(x)); np.exp(x); np.sin(x); np.tanh(x); np.log(abs(x)); abs(x) ** 1.7; np.arctan2(x, y); x % 0.3; x // 0.3
        ints % 7; wide // (ints + 1); np.gcd(ints, wide); np.round(x, 2); np.clip(x, 0, 1); np.exp(1j * x); abs(x + 1j * y); np.hypot(x, y)
        x.sum(); x.max(); x.std(); a.mean(0); tall.sum(1); tall.max(0); np.ptp(a, 1); np.average(x, weights=y**2); np.cross(stack[:, 0], stack[:, 1])
        scipy.special.erf(x); scipy.special.gammaln(abs(x)); scipy.special.j0(s); scipy.special.logsumexp(a, 1); scipy.special.expit(x)
        scipy.stats.norm.cdf(x); scipy.spatial.distance.cdist(points, points); scipy.spatial.distance.pdist(points)
    """,
}
KINDS = {kind: [x.strip() for x in text.strip().replace("\n", ";").split(";")] for kind, text in _KINDS.items()}


def program(expression: str) -> tuple[Callable[..., Any], list[Any]]:
    """A function of the arrays that the expression names, and those arrays."""
    arrays = _arrays()
    names = sorted({node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)} & set(arrays))
    return eval(f"lambda {', '.join(names)}: {expression}", dict(_MODULES)), [arrays[name] for name in names]
