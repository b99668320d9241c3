"""Expressions on JAX's functions, by section. Together they use every primitive that has a rule.

They see the arrays of `arguments`. One that begins with `d ` is also differentiated in the floats.
"""

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import lax, nn, random
from jax.scipy import special

NAMES = {"jax": jax, "jnp": jnp, "np": np, "lax": lax, "nn": nn, "random": random, "special": special}
NAMES |= {"linalg": jax.scipy.linalg, "la": lax.linalg, "inf": np.inf, "nan": np.nan}


def arguments():
    """Floats, which may be differentiated, and the others."""
    rng = np.random.default_rng(0)
    m = rng.normal(size=(5, 5))
    floats = {"x": rng.normal(size=(4, 5)), "y": rng.normal(size=(4, 5)), "u": rng.uniform(0.1, 0.9, (4, 5))}
    floats |= {"m": m, "spd": m @ m.T + 5 * np.eye(5), "v": rng.normal(size=5), "t": rng.normal(size=(3, 4, 5))}
    floats |= {"image": rng.normal(size=(2, 6, 7, 4)), "w": rng.normal(size=(3, 2, 4, 6))}
    others = {"i": rng.integers(-9, 9, (4, 5)), "j": rng.integers(-3, 4, (4, 5)), "n": np.array(3)}
    others |= {"at": np.array([3, -1, 7, 0, -9, 3]), "b": rng.random((4, 5)) < 0.5}
    others |= {"odd": np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, 3e9, -3e9, 2.5, -0.5, 1e20, 300.7])}
    others |= {"z": rng.normal(size=(5, 5)) + 1j * rng.normal(size=(5, 5)), "key": random.key(7)}
    return jax.tree.map(jnp.asarray, (floats, others))


_SECTIONS = {
    "arithmetic": """
        d x + y * u - x / u + -x + jnp.square(x) + x**3 + u**-2 + u**y + u**j + 2.0**x + abs(x) + jnp.sign(x)
        d [getattr(lax, name)(u) for name in "sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic erf erfc erf_inv".split()]
        d [getattr(lax, name)(u) for name in "sin cos tan asin acos atan sinh cosh tanh asinh atanh".split()]
        d jnp.arccosh(1 + u), jnp.arctan2(x, y), jnp.hypot(x, y), jnp.logaddexp(x, y), jnp.log2(u), jnp.sinc(x)
        d jnp.maximum(x, y), jnp.minimum(x, 0), lax.clamp(-0.5, x, u), x % u, lax.rem(x, u), x // u
        jnp.floor(odd), jnp.ceil(odd), jnp.round(odd), lax.round(odd), jnp.sign(odd), jnp.signbit(lax.sign(odd[1:]))
        jnp.isfinite(odd), jnp.isnan(odd), jnp.nan_to_num(odd), jnp.nextafter(x, y), jnp.maximum(odd, 1), jnp.frexp(x)
        [odd.astype(dtype) for dtype in (int, "int32", "uint32", "int8", "uint8", bool, "float16", "bfloat16")]
        i // j, i % j, lax.div(i, j), lax.rem(i, j), i**2, jnp.power(i, abs(j)), abs(i), jnp.sign(i), jnp.gcd(i, j)
        i << j, i >> j, lax.shift_right_logical(i, j), lax.clz(i), lax.population_count(i), i & j | ~i ^ j
        lax.div(i.astype("uint8"), j.astype("uint8")), -i.astype("uint32"), i.astype("uint16") >> j.astype("uint16")
        lax.mulhi(i * 123456789, j * 98765432), lax.mulhi((i * 7**9).astype("uint32"), (j * 5**11).astype("uint32"))
        b & ~b[::-1] | b ^ b[0], b + b[0], b * b[0], jnp.maximum(b, b[0]), jnp.minimum(b, b[0]), b > b[0], x <= y
        lax.select_n(abs(j) % 3, x, y, u), jnp.where(b, x, 0), jnp.select([b, x > 0], [i, j], 5)
        x.astype("float32").view("int32"), i.astype("int32").view("uint8"), i[:, :4].astype("int8").view("int32")
        lax.reduce_precision(x, 5, 10), lax.reduce_precision(odd, 4, 3), lax.reduce_precision(x * 1e-5, 5, 2)
        z * z / (z + 1), abs(z), jnp.angle(z), z.conj(), jnp.exp(z), jnp.log(z), jnp.sqrt(z), jnp.sign(z), z**2.5
        lax.rsqrt(z), lax.logistic(z), jnp.tanh(z), jnp.maximum(z, z.T), z.max(0), z == z.T, lax.complex(x, y), z.imag
        [f(x.astype(dtype)) for f in (jnp.exp, nn.sigmoid, jnp.sum, jnp.cumsum) for dtype in ("float16", "bfloat16")]
    """,
    "special": """
        d special.gammaln(u), special.digamma(u), special.polygamma(2, u), special.betaln(u, u + 1), special.gamma(u)
        d special.gammainc(u + 1, abs(x)), special.gammaincc(u, 2 * u), special.betainc(2.0, 3.0, u)
        d special.i0e(x), special.i1e(x), special.i0(x), special.ndtr(x), special.log_ndtr(x), special.ndtri(u)
        d special.logit(u), special.xlogy(u, u), special.entr(u), special.logsumexp(x, 1), special.softmax(x)
        special.zeta(u + 1.5, u), special.polygamma(abs(j), u), special.exp1(u), special.spence(u), special.expi(u)
    """,
    "shapes": """
        d x.T, t.transpose(1, 2, 0).reshape(2, -1), lax.reshape(t, (12, 5), (2, 0, 1)), x[::-1, 1::2], x[None, 2]
        d jnp.concatenate([x, y]), jnp.stack([x, y], 1), jnp.split(x, [1, 3], 1), jnp.unstack(t, axis=1), jnp.roll(x, 2)
        d jnp.tile(x, (2, 3)), jnp.repeat(x, 2, 0), jnp.broadcast_to(v, (2, 3, 5)), x[:1] + y, jnp.triu(m), jnp.diag(v)
        d lax.pad(x, u[0, 0], [(1, -1, 2), (-2, 3, 0)]), [jnp.pad(x, 2, mode) for mode in ("edge", "reflect", "wrap")]
        jnp.arange(7), jnp.eye(3), jnp.linspace(0, n, 5), jnp.empty((0, 3)) + 1, x[2:2].sum(0), jnp.meshgrid(v, at)
        d lax.stop_gradient(x) * x, lax.optimization_barrier((x, y)), jax.device_put(x), jnp.array(x, copy=True)
    """,
    "indexing": """
        d x[at], x[:, at], x[j, i], t[:, at, 1:4], t[at[:, None], :, at], x[n], x[n + 9, n], jnp.take(x, at, 1, mode="clip")
        x.at[at].get(mode="fill"), i.at[:, at].get(mode="fill"), b.at[at].get(mode="fill"), x.at[at].get(mode="drop", fill_value=2)
        d jnp.take_along_axis(x, abs(j), 1), jax.vmap(lambda row, k: row[k])(t, at[:3]), jnp.diagonal(t, 1, 1, 2)
        d lax.dynamic_slice(t, (n, -n, 1), (2, 2, 3)), lax.dynamic_update_slice(t, x[None, :2, :3], (n, n, 1))
        d jax.vmap(lambda k: lax.dynamic_slice(x, (k, 1), (2, 3)))(at), lax.dynamic_update_slice(x, y, (n, n))
        d jax.vmap(lambda k: lax.dynamic_update_slice(x, u[:2, :3], (k, k)))(at), lax.dynamic_update_slice(x, u[:2], (1, 0))
        d x.at[at].add(v), x.at[at].subtract(1), x.at[at].max(v), x.at[at].min(v), x.at[:, at[:5]].set(y), x.at[n, 2].set(1)
        x.at[at].multiply(v), x.at[at].divide(2), x.at[at].power(2), x.at[at].apply(jnp.sin), z.at[at].max(z[1])
        d x.at[at].add(v, mode="clip"), t.at[at[:3], 1:3].set(u[:2], mode="drop"), x.at[1:3, ::2].add(1), v[0].at[()].add(1)
        b.at[at].set(True), b.at[at].min(b[0]), jnp.bincount(abs(at), length=6), jnp.histogram(x, 4)
        d lax.scatter_add(x, at[:, None], t[0, :2, :3] * at[:, None, None], lax.ScatterDimensionNumbers((1, 2), (), (1,)))
        d lax.gather(x, at[:, None], lax.GatherDimensionNumbers((0, 2), (), (1,)), (4, 2), mode="fill", fill_value=0)
        d jax.ops.segment_sum(x, at[:4], 5), jax.ops.segment_max(x, abs(j[:, 0]) % 2, 2), jnp.interp(x, jnp.sort(v), v)
        jnp.nonzero(b, size=7), jnp.unique(j, size=5), jnp.searchsorted(jnp.sort(v), x), jnp.searchsorted(jnp.sort(odd), odd)
    """,
    "reductions": """
        d x.sum(), t.mean((0, 2)), x.prod(1), t.max((0, 1)), x.min(0), t.var(1), jnp.linalg.norm(x, axis=0), jnp.median(x, 0)
        b.any(0), b.all(), b.sum(1), b.max(0), lax.reduce_xor(i, [0]), x.argmax(1), t.argmin(), b.argmax(1), odd.argmax()
        d jnp.cumsum(x, 1), jnp.cumprod(x), lax.cummax(x, 1), lax.cummin(x, 0, True), lax.cumlogsumexp(x, 1, True)
        d lax.associative_scan(jnp.add, x), jnp.sort(x, 0), lax.top_k(x, 2)[0], jnp.quantile(x, 0.3), jnp.partition(x, 2)
        jnp.argsort(j), jnp.lexsort((i, j)), lax.sort((j, x), 0), lax.top_k(j, 3), jnp.sort(odd), jnp.sort(z), jnp.sort(b)
        lax.approx_max_k(x, 2), lax.approx_min_k(x, 2, 0), jnp.argsort(odd, descending=True), jnp.sort(x.astype("float16"))
        lax.reduce((x, i), (-inf, 0), lambda p, q: (jnp.maximum(p[0], q[0]), p[1] + q[1]), [1])
        d x @ m, v @ m @ v, jnp.outer(v, v), jnp.einsum("bij,kj,ik->b", t, x, m[:4, :4]), jnp.einsum("bij,bik->bkj", t, t)
        i @ j.T, b @ b.T, z @ z, jnp.dot(i.astype("int8"), i.T.astype("int8"), preferred_element_type="int32")
        jnp.dot(x.astype("bfloat16"), m.astype("bfloat16"), preferred_element_type="float32"), x[:, :0] @ m[:0]
        d lax.ragged_dot(x, t.transpose(0, 2, 1), jnp.array([1, 2, 1], "int32"))
    """,
    "windows": """
        d lax.conv_general_dilated(image, w, (1, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        d lax.conv_general_dilated(image, w[:, :, :2], (2, 1), [(1, 2), (-1, 3)], (2, 1), (1, 2), ("NHWC", "HWIO", "NCHW"), 2)
        d lax.conv(image, image[:, :, :2, :3], (1, 1), "VALID"), lax.conv_transpose(image, w, (2, 2), "SAME")
        d jax.vmap(lambda row: jnp.convolve(row, v[:3]))(x), jax.scipy.signal.convolve2d(m, x[:2, :2], "same")
        d lax.reduce_window(jnp.round(image), -inf, lax.max, (1, 3, 2, 1), (1, 2, 1, 1), "SAME")
        d lax.reduce_window(image, inf, lax.min, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        d lax.reduce_window(x, 0.0, lax.add, (2, 3), (1, 2), [(1, 0), (2, 2)], (2, 1), (1, 2))
        jax.jvp(lambda a: lax.reduce_window(a, -inf, lax.max, (2, 2), (1, 1), "SAME"), [x.astype("float32")], [y.astype("float32")])
        lax.reduce_window(u, 1.0, lambda p, q: p * q * 1, (2, 2), (1, 1), "SAME"), lax.reduce_window(i, 0, lax.add, (1, 3), (1, 1), "SAME")
        d jax.image.resize(image, (2, 9, 5, 4), "linear"), jax.scipy.ndimage.map_coordinates(m, [u * 4, u[::-1] * 4], 1)
    """,
    "linalg": """
        d jnp.linalg.solve(spd, x.T), jnp.linalg.inv(spd), jnp.linalg.det(m), jnp.linalg.slogdet(m)[1], jnp.linalg.pinv(x)
        d jnp.linalg.cholesky(spd), linalg.cho_solve(linalg.cho_factor(spd), v), linalg.lu(m)[1:], linalg.expm(m / 4)
        d [la.triangular_solve(spd, m, left_side=k < 2, lower=k % 2 == 0, transpose_a=k % 3 == 0) for k in range(4)]
        d jnp.linalg.eigvalsh(spd), jnp.linalg.eigh(spd)[1] ** 2, jnp.linalg.svd(x, False)[0] ** 2, jnp.linalg.svdvals(t)
        d jnp.linalg.qr(x.T), jnp.linalg.lstsq(x.T, v)[0], la.tridiagonal_solve(v.at[0].set(0), v + 5, v.at[-1].set(0), m)
        la.triangular_solve(z + 4 * jnp.eye(5), z, transpose_a=True, conjugate_a=True, unit_diagonal=True), la.lu(t)
        jnp.linalg.cholesky(-spd), la.cholesky(jnp.tril(spd), symmetrize_input=False), jnp.linalg.qr(x.T, "complete")
        jnp.sort(jnp.linalg.eigvals(spd)), jnp.sort(abs(jnp.linalg.eig(m)[1]).ravel()), jnp.sort(abs(la.eig(z)[1]).ravel())
        jnp.linalg.qr(t, "raw"), linalg.qr(m, pivoting=True), linalg.hessenberg(m, calc_q=True), la.tridiagonal(spd)
        linalg.sqrtm(spd), jnp.sort(jnp.diag(linalg.schur(spd)[0])), la.cholesky_update(jnp.linalg.cholesky(spd).T, v)
        jnp.fft.fft(x), jnp.fft.ifft2(z), jnp.fft.rfftn(t), jnp.fft.irfft(z, 9), jax.scipy.fft.dct(x)
        d jnp.fft.irfft2(jnp.fft.rfft2(x) ** 2), jax.scipy.sparse.linalg.cg(lambda p: spd @ p + p @ spd, v, tol=0, maxiter=5)[0]
    """,
    "neural": """
        d [f(x) for f in (nn.relu, nn.gelu, nn.silu, nn.elu, nn.selu, nn.softplus, nn.log_sigmoid, nn.mish, nn.hard_tanh)]
        d nn.softmax(x, where=b), nn.log_softmax(x), nn.standardize(x), nn.glu(x, 0), nn.gelu(x, False), nn.one_hot(j, 3)
        jax.grad(lambda p: nn.dot_product_attention(p, p, p, is_causal=True).var())(image.astype("float32"))
    """,
    "random": """
        random.split(key, (2, 3)), random.fold_in(key, n), random.key(n), random.key_data(key), random.PRNGKey(n), key == key
        [random.bits(key, (3, 5), dtype) for dtype in ("uint8", "uint16", "uint32")], random.bits(random.PRNGKey(1))
        random.uniform(key, (9,)), random.normal(key, (3, 4)), random.bernoulli(key, u), random.randint(key, (9,), -3, n)
        random.permutation(key, 9), random.choice(key, v, (3,), False), random.categorical(key, x), random.gumbel(key, (4,))
        random.truncated_normal(key, -1, 2, (9,)), random.exponential(key, (4,)), random.normal(key, (5,), "bfloat16")
        d random.gamma(key, 3 * u), random.beta(key, u + 1, 2)
        random.poisson(key, 30 * u), random.dirichlet(key, u), random.binomial(key, 20, u), random.t(key, 3, (4,))
        jax.vmap(random.normal)(random.split(key, 3)), jax.vmap(random.fold_in)(random.split(key, 6), at)
        (keys := random.split(key, 6))[at], keys.reshape(2, 3).T[::-1], jnp.stack([key, keys[n]]), keys.at[n].set(key)
        jnp.where(at > 0, random.split(key, 6), key), random.split(key, 6) != key, jnp.broadcast_to(key, (2,))
    """,
    "control": """
        d lax.scan(lambda c, row: (c * row + v, c.sum()), v, x), lax.scan(lambda c, row: (c + row, c), v, x, reverse=True)
        d lax.fori_loop(0, 5, lambda k, c: c.at[k].add(c[k - 1]), v), lax.map(jnp.sin, x, batch_size=3), lax.map(jnp.sin, x[:0])
        lax.fori_loop(1, n, lambda k, c: c * k + u, x), lax.while_loop(lambda c: c.sum() < 90 * n, lambda c: c * 2 + u, u)
        jax.vmap(lambda p: lax.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + p, c[1] + v), (p, v)))(u[0])
        d lax.cond(n > 1, jnp.sin, jnp.cos, x), lax.switch(n + 4, [jnp.sin, jnp.exp, lambda _: y], x)
        d jax.vmap(lambda p: lax.cond(p > 0, jnp.log, jnp.exp, abs(p)))(v), lax.platform_dependent(x, cpu=jnp.sin, tpu=jnp.cos)
        d jax.checkpoint(lambda p: jnp.sin(jnp.sin(p) @ m))(x), jax.jit(jnp.tanh)(x), jax.named_call(jnp.exp)(x)
        d lax.scan(jax.checkpoint(lambda c, row: (jnp.sin(c * row), None)), v, x)[0]
        lax.scan(lambda k, _: (random.split(k)[0], random.normal(k)), key, length=3), jax.hessian(lambda p: jnp.sin(p @ p))(v)
        jax.pure_callback(np.sin, x, x), jax.vmap(lambda p: jax.pure_callback(np.sort, p, p, vmap_method="sequential"))(x)
        jax.grad(lambda p, k: p[k], (0, 1), allow_int=True)(v, n)
    """,
}
SECTIONS = {name: [line.strip() for line in text.strip().splitlines()] for name, text in _SECTIONS.items()}


def evaluated(line, floats, others):
    """The value of an expression, and if it asks for that, the gradient of a weighted sum of its elements."""

    def value(floats):
        return eval(line.removeprefix("d "), NAMES | floats | others)

    def total(floats):
        leaves = jax.tree.leaves(value(floats))
        return sum((y * jnp.cos(jnp.arange(y.size)).reshape(y.shape)).sum() for y in leaves)

    return (value(floats), jax.grad(total)(floats)) if line.startswith("d ") else value(floats)
