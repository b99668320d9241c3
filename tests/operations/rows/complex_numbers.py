from dataclasses import replace

from tests.operations.table import COMPLEX, Op

FUNCTIONS = "sqrt exp exp2 expm1 log log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh"


def unary(name, order=1):
    return Op(name, lambda xp, z: getattr(xp, name)(z), "7", COMPLEX, order=order, vmap=False, ulps=16)


def arccosh_by_logarithm(z):
    """The derivative of JAX's own arccosh has the wrong sign in the left half plane."""
    import jax.numpy as jnp

    return jnp.log(z + jnp.sqrt(z - 1) * jnp.sqrt(z + 1))


ROWS = [
    *map(unary, FUNCTIONS.split()),
    replace(unary("arccosh"), jax=arccosh_by_logarithm),
    unary("abs", 2),
    unary("sign", 0),
    Op("arithmetic", lambda xp, z, w: (z + w) * xp.conj(z) / (w - 2j) - z**2, "a,b b", COMPLEX),
    Op("power", lambda xp, z, w: z**w, "a a", COMPLEX, domain=(-1, 1), ulps=16),
    Op("parts", lambda xp, z: z.real * z.imag + 1j * z.astype("complex64").real, "a", COMPLEX, order=0),
    Op("compare", lambda xp, z, w: (z == w, z != z, z < w, xp.where(z.real > 0, z, w)), "a a", COMPLEX),
    Op(
        "order",
        lambda xp, z: (z.round().max(0), z.round().argmin(), xp.maximum(z, 1), z.clip(0, 1)),
        "5,7",
        COMPLEX,
        order=0,
    ),
    Op("reductions", lambda xp, z: (z.sum(0), z.prod(1), z.mean(), z.var()), "a,5", COMPLEX, ulps=16),
    Op("matmul", lambda xp, z, w: (z @ w, xp.vdot(z[0], w[:, 0])), "9,8 8,9", COMPLEX),
    Op("layout", lambda xp, z: xp.concatenate([xp.pad(z.T, 1)[::-1, 1:].ravel(), z[0]]), "a,b", COMPLEX),
]
