from tests.operations.table import FLOATS, Arg, Op

SOME = (*FLOATS, "int8", "bool")
CUBE = "a,b,c"
MASKED = [CUBE, Arg("b,c", dtype="bool")]


def over_axes(name, dtypes, **options):
    def call(xp, x):
        return getattr(xp, name)(x), getattr(x, name)(axis=(2, 0), keepdims=True)

    return Op(name, call, CUBE, dtypes, **options)


ROWS = [
    over_axes("sum", (*SOME, "uint8", "float16"), ulps=64),
    Op("prod", lambda xp, x: (x.prod(0), xp.prod(x, -1)), dtypes=SOME, special=True),
    over_axes("max", SOME, special=True),
    over_axes("min", SOME, special=True),
    over_axes("mean", (*SOME, "bfloat16"), domain=(0, 3)),
    over_axes("var", (*FLOATS, "int8")),
    over_axes("any", ("bool", "float32"), order=0),
    over_axes("all", ("bool", "float32"), order=0),
    Op("std", lambda xp, x: x.std(1, ddof=1)),
    Op("argmax", lambda xp, x: (x.argmax(), xp.argmin(x, 0, keepdims=True)), dtypes=SOME, order=0, special=True),
    Op("sum where", lambda xp, x, m: xp.sum(x, 1, where=m, initial=2), MASKED),
    Op("max where", lambda xp, x, m: xp.max(x, 1, where=m, initial=-1), MASKED),
    Op("mean where", lambda xp, x, m: (xp.mean(x, where=m), xp.var(x, where=m)), MASKED, domain=(0, 3)),
    Op("sum in a dtype", lambda xp, x: xp.sum(x, 0, dtype=xp.int8), dtypes=("int32",), domain=(0, 99)),
]
