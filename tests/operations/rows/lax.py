import numpy as np

from tests.operations.rows.indexing import as_in_jax
from tests.operations.table import Arg

DOUBLE, WORDS = ("float64",), ("int8", "uint32")
NHWC = ("NHWC", "HWIO", "NHWC")


def lax(name, args, *rest, dtypes=DOUBLE, order=2, **options):
    def call(fw, *arrays):
        return getattr(fw.lax, name)(*arrays, *rest, **options)

    return as_in_jax(f"{name} {rest} {options}", call, args, dtypes, order=order, ulps=16)


def pooling(name, start, *geometry, order=2, dtypes=DOUBLE):
    def call(fw, x):
        return fw.lax.reduce_window(x, np.array(start, x.dtype), getattr(fw.lax, name), *geometry)

    return as_in_jax(
        f"reduce_window {name} {geometry}", call, "4,21", dtypes, order=order, prepare=lambda x: [x.round()]
    )


ROWS = [
    lax("conv_general_dilated", "2,3,5,4 4,3,3,2", (2, 1), "SAME", dtypes=("float32", "float64")),
    lax("conv_general_dilated", "2,5,6,4 2,3,2,6", (1, 2), [(1, 2), (-1, 1)], (2, 1), (2, 1), NHWC, 2),
    lax("conv_general_dilated", "2,3,7 3,1,3", (2,), "VALID", feature_group_count=3),
    lax("conv_general_dilated", "4,5,2 2,2,4", (1,), "SAME_LOWER", None, None, ("NWC", "WIO", "NCW"), 1, 2, order=1),
    lax("conv_transpose", "1,3,2 3,2,2", (2,), "SAME", transpose_kernel=True, order=0),
    lax("conv_transpose", "1,3,2 2,2,2", (3,), "VALID", order=0),
    pooling("max", -np.inf, (2, 3), (2, 2), "SAME"),
    pooling("min", np.inf, (1, 19), (1, 2), "VALID", order=1),
    pooling("add", 0, (2, 11), (1, 3), [(1, 0), (2, 2)], (2, 1), (1, 2), dtypes=("float64", "int32")),
    as_in_jax(
        "reduce",
        lambda fw, x: fw.lax.reduce(x, 0.0, lambda a, b: a + b + a * b, [1]),
        "2,11",
        DOUBLE,
        order=0,
        domain=(0, 1),
    ),
    lax("rsqrt", [Arg("a", (0.1, 9))]),
    lax("div", ["a,b", Arg("a,b", (1, 4))], dtypes=("int32", "float64")),
    lax("clamp", "a a a"),
    lax("integer_pow", "a", -3),
    as_in_jax("round", lambda fw, x: fw.lax.round(x.round() / 2), "9", DOUBLE),
    lax("shift_right_logical", ["9", Arg("9", (0, 40))], dtypes=WORDS),
    lax("clz", "9", dtypes=WORDS),
    lax("bitcast_convert_type", "a,4", np.uint16, dtypes=("uint32",)),
    lax("bitcast_convert_type", "a,4", np.int32, dtypes=("int8",)),
    lax("select_n", [Arg("a", (0, 3), "int32"), "a", "a", "a"]),
    lax("pad", "3,4 ()", [(1, -1, 2), (-2, 3, 0)]),
    lax("broadcast_in_dim", "3,1", (2, 3, 4), (1, 2)),
    lax("slice_in_dim", "a,7", 1, -1, 2, 1),
    lax("index_in_dim", "a,b", -1, 1),
    lax("split", "5,a", (2, 3)),
    lax("reshape", "2,3", (6,), (1, 0)),
    lax("rev", "a,b", (1,)),
]
