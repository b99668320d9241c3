from tests.operations.table import Op

EXACT = {"dtypes": ("float64",), "ulps": 0}
CUBE = "a,b,c"


def padded(mode):
    return Op(f"pad, {mode}", lambda xp, x: xp.pad(x, ((1, 9), (8, 0)), mode=mode), **EXACT, order=1)


def assigned(xp, x, y):
    x = x.copy()
    x[1:, ::-2] = y[::-2]
    x.T[0] *= x[:, -1]
    return x


def assigned_in_jax(x, y):
    x = x.at[1:, ::-2].set(y[::-2])
    return x.at[:, 0].set(x[:, 0] * x[:, -1])


ROWS = [
    Op("reshape", lambda xp, x: (x.reshape(-1, x.shape[0]), xp.reshape(x, (-1,), order="F")), CUBE, **EXACT),
    Op("ravel", lambda xp, x: (x.T.ravel(), x.flatten()), **EXACT),
    Op("transpose", lambda xp, x: (x.T, x.transpose(1, 2, 0), x.mT, xp.swapaxes(x, 0, -1)), CUBE, **EXACT),
    Op("moveaxis", lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)), CUBE, **EXACT),
    Op("squeeze", lambda xp, x: (xp.squeeze(x), x.squeeze(0), xp.expand_dims(x, (0, -1))), "1,a,1", **EXACT),
    Op("broadcast", lambda xp, x, y: (xp.broadcast_to(x, (2, *x.shape)), *xp.broadcast_arrays(x, y)), "a,1 b", **EXACT),
    Op("atleast", lambda xp, x, s: (xp.atleast_1d(s), xp.atleast_2d(x), xp.atleast_3d(x)), "a ()", **EXACT),
    Op("flip", lambda xp, x: (xp.flip(x), xp.flip(x, 1)), **EXACT),
    Op("slices", lambda xp, x: (x[1:], x[::-2, None, -1], x[..., 5:1:-1], x[0, 1, 1], x[-9:1, 3:1]), CUBE, **EXACT),
    Op("slice assignment", assigned, "a,b b", jax=assigned_in_jax, **EXACT),
    Op("concatenate", lambda xp, x, y: xp.concatenate([x, y, x], -1), "a,b a,c", ("float64", "bool")),
    Op("stack", lambda xp, x, y: xp.stack([x, y, x * y], 1) ** 2, "a,b a,b", **EXACT),
    Op("hstack, vstack", lambda xp, x, y: (xp.hstack([y, y]), xp.vstack([x, y])), "a,b b", **EXACT),
    Op("split", lambda xp, x: (*xp.split(x, 2), *xp.array_split(x, 3), *xp.split(x, [1], 1)), "4,b", **EXACT),
    Op("unstack", lambda xp, x: xp.unstack(x, axis=1), "a,2", **EXACT),
    Op("array of scalars", lambda xp, x: xp.array([[x[0], 1], [-x[1], x[0] * x[1]]]), "a", **EXACT),
    Op("filled", lambda xp, x, s: (xp.zeros_like(x), xp.full((2, 3), s), xp.ones(2) * s), "a ()", **EXACT),
    Op("arange", lambda xp, s: (xp.arange(7, 1, -2) * s, xp.arange(0.5, 3) + s), "()", **EXACT),
    Op("pad", lambda xp, x: (xp.pad(x, 1), xp.pad(x, (1, 2), constant_values=((1, 2), (3, 4)))), **EXACT),
    *map(padded, ("edge", "reflect", "symmetric", "wrap")),
]
