from tests.operations.table import FLOATS, Arg, Op

SOME = ("float32", "int8", "bool")


def compared(xp, x, y):
    return x == y, x != y, x < y, x <= y, x > y, x >= y


def logic(xp, x, y):
    return xp.logical_and(x, y), xp.logical_or(x, y), xp.logical_xor(x, y), xp.logical_not(x)


ROWS = [
    Op("comparisons", compared, "a,b b", SOME, order=0, special=True),
    Op("int64 against uint64", compared, ["a,b", Arg("b", dtype="uint64")], ("int64",)),
    Op("against ints out of range", lambda xp, x: (x < 300, x == -1, x > -200), dtypes=("uint8", "int8")),
    Op("logic", logic, "a,b b", SOME, order=0, special=True),
    Op("classes", lambda xp, x: (xp.isnan(x), xp.isinf(x), xp.isfinite(x)), dtypes=SOME, order=0, special=True),
    Op("signbit", lambda xp, x: xp.signbit(x), order=0, special=True),
    Op("rounding", lambda xp, x: (xp.floor(x), xp.ceil(x), xp.trunc(x), xp.rint(x)), dtypes=(*FLOATS, "int8")),
    Op("round", lambda xp, x: (xp.round(x), x.round(2), xp.round(x, -1)), domain=(-99, 99), special=True),
]
