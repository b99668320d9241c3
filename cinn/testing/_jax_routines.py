"""JAX's counterparts of the sorts, transforms, factorisations and special functions, by the names of our nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from cinn.prim.base.errors import UnsupportedError


def _cumulative(x: Any, op: str, axis: int) -> Any:
    scans = {"add": lax.cumsum, "mul": lax.cumprod, "maximum": lax.cummax, "minimum": lax.cummin}
    return scans[op](x, axis) if op in scans else lax.associative_scan(getattr(jnp, f"bitwise_{op}"), x, axis=axis)


def _fft(x: Any, kind: str, axes: Any, length: int) -> Any:
    sizes = (*(x.shape[axis] for axis in axes[:-1]), length)
    return getattr(jnp.fft, kind)(x, sizes, axes, "forward" if kind.startswith("i") else "backward")


def _svd(a: Any, vectors: bool, complete: bool) -> list[Any]:
    if not vectors:
        return [jnp.linalg.svdvals(a)]
    u, s, vh = jnp.linalg.svd(a, complete)
    return [s, u, vh]


def _eig(a: Any, vectors: bool) -> Any:
    return lax.linalg.eig(a, compute_left_eigenvectors=False, compute_right_eigenvectors=vectors)


def _conv(x: Any, w: Any, geometry: Any) -> Any:
    rank = x.ndim - 3
    image = (0, rank + 1, *range(1, rank + 1))
    numbers = lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)

    def one_group(x: Any, w: Any) -> Any:
        return lax.conv_general_dilated(x, w, geometry.strides, "VALID", None, geometry.dilations, numbers)

    return jax.vmap(one_group, (rank + 1, 0), rank + 1)(x, w)


def _special(*arrays: Any, function: str, dtypes: Any) -> Any:
    twin = getattr(special, function.lstrip("_"), None)
    if twin is None:
        raise UnsupportedError(f"`scipy.special.{function}` has no counterpart in JAX to be compared with.")
    return twin(*arrays) if len(dtypes) > 1 else [twin(*arrays)]


def _with_key(sampler: Callable[..., Any], key: Any, *arguments: Any) -> Any:
    return sampler(jax.random.wrap_key_data(key, impl="threefry2x32"), *arguments)


ROUTINES: dict[str, Callable[..., Any]] = {
    "check": lambda fault, complaint: [],
    "provided": lambda x, fault, complaint: x,
    "sort": jnp.sort,
    "argsort": lambda *keys: jnp.lexsort(keys[::-1]),
    "top_k": lambda x, k: lax.top_k(x, k)[1],
    "cumulative": _cumulative,
    "fft": _fft,
    "conv": _conv,
    "solve": lambda a, b: [jnp.linalg.solve(a, b), jnp.linalg.slogdet(a)[0] == 0],
    "solve_by_lu": jnp.linalg.solve,
    "solve_triangular": lambda a, b, lower, unit: lax.linalg.triangular_solve(
        a, b, left_side=True, lower=lower, unit_diagonal=unit
    ),
    "det": jnp.linalg.det,
    "slogdet": jnp.linalg.slogdet,
    "cholesky": lambda a: lax.linalg.cholesky(a, symmetrize_input=False),
    "eigh": lambda a, lower, vectors: lax.linalg.eigh(a, lower=lower, symmetrize_input=False)[::-1][: 1 + vectors],
    "eig": _eig,
    "qr": lambda a, complete: lax.linalg.qr(a, full_matrices=complete),
    "svd": _svd,
    "lu": lambda a: lax.linalg.lu(a * 1)[:2],  # JAX's rule fails on a tangent that is still NumPy's array.
    "row_order": lambda pivots, rows: lax.linalg.lu_pivots_to_permutation(pivots, rows),
    "pseudo_inverse": lambda a, ratio: jnp.linalg.pinv(a, ratio),
    "special": _special,
    **{name: getattr(special, name) for name in ("erfinv", "erfcx", "ndtr", "log_ndtr", "logit", "digamma")},
    "erfcinv": lambda x: -special.ndtri(x / 2) / 2**0.5,
    "polygamma": lambda x, n: special.polygamma(n, x),
    "log_beta": special.betaln,
    "times_log": lambda x, y, plus_one: (special.xlog1py if plus_one else special.xlogy)(x, y),
    "bessel_i": lambda x, order, scaled: getattr(special, f"i{order}{'e' * scaled}")(x),
    "rsqrt": lax.rsqrt,
    "random_split": lambda key, sizes: jax.random.key_data(_with_key(jax.random.split, key, sizes)),
    "random_fold_in": lambda key, data: jax.random.key_data(_with_key(jax.random.fold_in, key, data)),
    "random_bits": lambda key, sizes, dtype: _with_key(jax.random.bits, key, sizes, dtype),
    "random_gamma": lambda key, alpha, logarithm: _with_key(
        jax.random.loggamma if logarithm else jax.random.gamma, key, alpha, alpha.shape, alpha.dtype
    ),
}
