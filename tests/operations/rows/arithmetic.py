import numpy as np

from tests.operations.table import BITS, FLOATS, INTEGERS, ORDERED, REALS, Arg, Op

SOME = (*FLOATS, "int32")


def binary(name, dtypes, **options):
    return Op(name, lambda xp, x, y: getattr(xp, name)(x, y), "a,b b", dtypes, **{"special": True, **options})


def unary(name, dtypes, **options):
    return Op(name, lambda xp, x: getattr(xp, name)(x), "a,b", dtypes, **{"special": True, **options})


ROWS = [
    binary("add", (*ORDERED, "bfloat16"), ulps=0),
    binary("subtract", (*SOME, "uint8"), ulps=0),
    binary("multiply", (*SOME, "bool", "int8", "float16"), domain=(-100, 100), ulps=0),
    binary("divide", SOME, ulps=0),
    binary("floor_divide", REALS, domain=(-9, 9), ulps=0),
    binary("remainder", REALS, domain=(-9, 9), ulps=0),
    binary("fmod", SOME, ulps=0),
    binary("divmod", SOME, ulps=0),
    binary("maximum", (*SOME, "bool"), ulps=0),
    binary("minimum", (*SOME, "bool"), ulps=0),
    binary("fmax", SOME),
    binary("fmin", SOME),
    binary("power", SOME, domain=(0.5, 4), special=False),
    unary("negative", (*SOME, "uint8")),
    unary("absolute", (*SOME, "bool")),
    unary("sign", (*SOME, "uint8")),
    unary("square", SOME),
    unary("reciprocal", FLOATS),
    Op("integer powers", lambda xp, x: (x**0, x**1, x**3, x**8, x**-2, x**-12), special=True),
    Op("fractional powers", lambda xp, x: (x**0.5, x**-1.5, 2**x), domain=(0.1, 4)),
    Op("by powers of two", lambda xp, x: (x // 4, x % 8, x // 1), dtypes=INTEGERS, domain=(-99, 99)),
    Op("weak scalars", lambda xp, x: (x + 1, 2.5 * x, x / 2, True * x), dtypes=(*SOME, "uint8", "float16")),
    Op("mixed dtypes", lambda xp, x, n: x * n, ["a", Arg("a", dtype="int32")], (*FLOATS, "uint8", "uint64")),
    Op("clip", lambda xp, x, low, high: xp.clip(x, low, high), "a,b b a,1", (*SOME, "bool"), special=True),
    Op("clip, one bound", lambda xp, x: (xp.clip(x, None, 1), xp.clip(x, -1, None)), dtypes=SOME, special=True),
    Op("where", lambda xp, m, x, y: xp.where(m, x, y), [Arg("a,1", dtype="bool"), "a,b", "b"], SOME),
    Op("astype", lambda xp, x: [x.astype(t) for t in (bool, np.int16, np.float64)], dtypes=ORDERED),
    Op("bits", lambda xp, x, y: (x & y, x | y, x ^ y, ~x), "a,b b", BITS, (-99, 99)),
    Op("shifts", lambda xp, x, n: (x << n, x >> n), ["a,b", Arg("b", (0, 70))], INTEGERS, (-99, 99)),
]
