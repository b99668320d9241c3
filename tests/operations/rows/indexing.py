import functools

import numpy as np

import cinn
from tests.operations.table import Arg, Op

QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
KINDS = ("float64", "int32")
INSIDE, ANYWHERE, START = Arg("6", (-4, 4), "int32"), Arg("6", (-7, 7), "int64"), Arg("()", (-7, 7), "int64")


def as_in_jax(name, call, args, dtypes=KINDS, **options):
    """A row for `call(framework, *arrays)`, whose values come from JAX too."""

    def in_jax(*arrays):
        import jax

        return call(jax, *map(jax.numpy.asarray, arrays))

    @functools.cache
    def compiled():
        import jax

        return jax.jit(in_jax, compiler_options=QUICKLY)

    def reference(*arrays):
        return cinn.tree.map(np.asarray, compiled()(*arrays))

    return Op(name, lambda xp, *arrays: call(cinn, *arrays), args, dtypes, numpy=reference, jax=in_jax, **options)


def at(method, mode=None, dtypes=KINDS, **options):
    def call(fw, x, i, v):
        return getattr(x.at[1:, i], method)(v, mode=mode)

    return as_in_jax(f"at.{method} {mode}", call, ["3,4", ANYWHERE if mode else INSIDE, "2,6"], dtypes, **options)


def assigned(xp, x, i, v):
    x = x.copy()
    x[i] = v
    return x


def put(xp, x, i, v):
    x, y = x.copy(), x.copy()
    xp.put(x, i, v, mode="wrap")
    xp.put_along_axis(y, i[None, :2] % 4, v[:2], 1)
    return x, y


def ufuncs_at(xp, x, i, v):
    x = x.copy()
    for ufunc in (xp.subtract, xp.maximum, xp.multiply):
        ufunc.at(x, i, v)
    xp.negative.at(x, [0, 2])
    return x


def segments(name, **options):
    return as_in_jax(name, lambda fw, x, i: getattr(fw.ops, name)(x, i, 4), ["6,a", ANYWHERE], **options)


def gathered(fw, x, i):
    numbers = fw.lax.GatherDimensionNumbers((0, 2), (0,), (2, 0))
    return fw.lax.gather(x, i, numbers, (1, 2, 3), mode="clip"), fw.lax.gather(x, i, numbers, (1, 3, 1), mode="fill")


def scattered(fw, x, i, v):
    return fw.lax.scatter_add(x, i, v, fw.lax.ScatterDimensionNumbers((1, 3), (), (1,), (0,), (0,)))


ROWS = [
    Op("getitem", lambda xp, x, i: x[i, :, i[::-1]], ["4,a,5", INSIDE], (*KINDS, "bool", "float16", "complex64")),
    Op("setitem", assigned, ["4,a", INSIDE, "6,a"], (*KINDS, "complex64"), jax=lambda x, i, v: last_wins(x, i, v)),
    Op("put", put, ["a,4", ANYWHERE, "4"], KINDS, order=0),
    Op("ufunc.at", ufuncs_at, ["4", INSIDE, "6"], KINDS, order=0),
    *(
        Op(f"take {mode}", lambda xp, x, i, mode=mode: xp.take(x, i, 1, mode=mode), ["a,4", ANYWHERE], KINDS)
        for mode in ("clip", "wrap")
    ),
    Op("take_along_axis", lambda xp, x, i: xp.take_along_axis(x, i, 1), ["a,4", Arg("a,b", (-4, 4), "int64")], KINDS),
    at("set", "drop", order=0),
    at("add", dtypes=(*KINDS, "complex64")),
    at("subtract", "clip"),
    at("multiply", "drop", order=0),
    at("divide", dtypes=("float64",), order=0),
    at("max"),
    at("min", "drop"),
    as_in_jax("at.get fill", lambda fw, x, i: x.at[i].get(mode="fill", fill_value=7), ["4,a", ANYWHERE]),
    as_in_jax("at with a slice", lambda fw, x: x.at[-1, ::2].multiply(x[0, 0]).at[9].set(0, mode="drop"), ["a,b"]),
    as_in_jax("dynamic_slice", lambda fw, x, i: fw.lax.dynamic_slice(x, (i, 1, -i), (2, 2, 3)), ["4,3,5", START]),
    as_in_jax(
        "dynamic_update_slice",
        lambda fw, x, v, i: fw.lax.dynamic_update_slice(x, v, (1, 0, i)),
        ["4,a,5", "2,a,3", START],
    ),
    as_in_jax("dynamic_index_in_dim", lambda fw, x, i: fw.lax.dynamic_index_in_dim(x, i, 1, False), ["a,b", START]),
    as_in_jax("lax.gather", gathered, ["5,3,4", Arg("6,2", (-1, 5), "int32")]),
    as_in_jax("lax.scatter_add", scattered, ["3,5,4", Arg("3,6,1", (-1, 5), "int32"), "3,2,6,4"]),
    segments("segment_sum"),
    segments("segment_prod", order=0),
    segments("segment_max"),
]


def last_wins(x, i, v):
    for n in range(len(i)):
        x = x.at[i[n]].set(v[n])
    return x
