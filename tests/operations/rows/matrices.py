import numpy as np

from tests.operations.table import Arg, Op

ONE = ("float64",)
TWO = ("int8", "float64")
MOVES = {"dtypes": TWO, "ulps": 0, "order": 1}


def filled(x, y):
    np.fill_diagonal(x := x.copy(), y)
    return x


def windows(xp, x):
    return xp.lib.stride_tricks.sliding_window_view(x, (2, 3))


def windows_in_jax(x):
    import jax.numpy as jnp

    rows, columns = x.shape[0] - 1, x.shape[1] - 2
    return jnp.stack([jnp.stack([x[i : i + rows, j : j + columns] for j in range(3)], -1) for i in range(2)], -2)


ROWS = [
    Op("linspace", lambda xp, x, y: xp.linspace(x, y, 6, axis=1), "a ()", order=1),
    Op(
        "logspace, geomspace",
        lambda xp, x, y: (xp.logspace(x, y, 4), xp.geomspace(x, y, 5)),
        "a ()",
        ONE,
        (0.5, 2),
        ulps=32,
    ),
    Op("meshgrid", lambda xp, x, y: list(xp.meshgrid(x, y)), "a b", **MOVES),
    Op("eye, tri", lambda xp, x: x * xp.eye(*x.shape, 1) + xp.tri(*x.shape), dtypes=ONE, order=0),
    Op("tril, triu", lambda xp, x: (xp.tril(x, -1), xp.triu(x)), "2,a,b", **MOVES, special=True),
    Op(
        "diag, diagonal, trace",
        lambda xp, x: (xp.diag(x[0], -1), xp.diagonal(x, 1), xp.trace(x.T)),
        dtypes=TWO,
        order=1,
    ),
    Op("fill_diagonal", lambda xp, x, y: xp.fill_diagonal(x, y, inplace=False), "a,b 2", **MOVES, numpy=filled),
    Op("vander", lambda xp, x: xp.vander(x, 4), "a", ONE),
    Op("kron", lambda xp, x, y: xp.kron(x, y), "a,b 2,3", TWO),
    Op("cross", lambda xp, x, y: xp.cross(x, y), "a,3 3", TWO),
    Op(
        "vecdot, matvec",
        lambda xp, x, y: (xp.vecdot(x, y), xp.matvec(x, y)),
        "a,b b",
        ("complex64", "float64"),
        order=1,
    ),
    Op(
        "block, column_stack",
        lambda xp, x, y: (xp.block([[x, x], [y, y]]), xp.column_stack([y, x.T])),
        "a,b b",
        **MOVES,
    ),
    Op("tile, resize", lambda xp, x: (xp.tile(x, (2, 3)), xp.resize(x, (3, 13))), **MOVES),
    Op(
        "repeat",
        lambda xp, x: (xp.repeat(x, 3, 0), xp.repeat(x, [2, 0, 1], 1)),
        "a,3",
        **MOVES,
        jax=lambda x: (x.repeat(3, 0), x[:, [0, 0, 2]]),
    ),
    Op("delete, insert", lambda xp, x: (xp.delete(x, 1, 0), xp.insert(x, 1, 7, 1)), **MOVES),
    Op("roll, rot90", lambda xp, x: (xp.roll(x, (1, -1), (0, 1)), xp.roll(x, 3), xp.rot90(x)), **MOVES),
    Op("roll by a traced shift", lambda xp, x, n: xp.roll(x, n, 1), ["a,b", Arg("()", (-9, 9), "int32")], **MOVES),
    Op(
        "pad, computed",
        lambda xp, x: [xp.pad(x, (1, 2), mode) for mode in ("mean", "maximum", "linear_ramp")],
        dtypes=ONE,
        order=1,
    ),
    Op("pad, odd", lambda xp, x: xp.pad(x, (1, 7), "reflect", reflect_type="odd"), "4", ONE, order=1),
    Op("sliding_window_view", windows, "a,7", **MOVES, jax=windows_in_jax),
    Op("view", lambda xp, x: (x.view("uint8"), x.view("int64")), "a,2", ("float32",), order=0),
    Op(
        "packbits, unpackbits",
        lambda xp, x: (xp.packbits(x > 99, 1), xp.unpackbits(x, 0)),
        "a,11",
        ("uint8",),
        (0, 256),
    ),
    Op("select", lambda xp, x, y: xp.select([x > 1, x > 0], [x * y, y], 2), "a,b b", TWO),
    Op(
        "choose",
        lambda xp, n, x, y: xp.choose(n, [x, y], mode="wrap"),
        [Arg("a,b", dtype="int32"), "a,b", "b"],
        **MOVES,
    ),
    Op("piecewise", lambda xp, x: xp.piecewise(x, [x < 0, x > 1], [xp.exp, xp.sin, 2.0]), "a", ONE),
    Op("apply_along_axis", lambda xp, x: xp.apply_along_axis(lambda row: row[1:] * row.sum(), 0, x), dtypes=ONE),
    Op("vectorize", lambda xp, x, y: xp.vectorize(lambda p, q: p * p * q)(x, y), "a,b b", ONE),
    Op(
        "unravel_index",
        lambda xp, n: xp.ravel_multi_index(xp.unravel_index(n, (3, 4, 5))[::-1], (5, 4, 3)),
        "a",
        ("int64",),
        (0, 60),
    ),
]
