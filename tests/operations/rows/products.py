from tests.operations.table import Op

SHAPES = ["a,b b,c", "b b", "b d,b,c", "d,a,b b", "d,1,a,b 2,b,c"]

ROWS = [
    *(Op(f"matmul of {shapes}", lambda xp, x, y: x @ y, shapes, domain=(0, 3)) for shapes in SHAPES),
    Op("matmul of other dtypes", lambda xp, x, y: x @ y, "a,b b,c", ("bool", "int32", "float16")),
    Op("dot", lambda xp, x, y, s: (xp.dot(x, y), x.dot(s)), "d,a,b 2,b,c ()"),
    Op("tensordot", lambda xp, x, y: xp.tensordot(x, y, ((0, 2), (1, 0))), "a,b,c c,a"),
    Op("inner, outer", lambda xp, x, y: (xp.inner(x, y), xp.outer(x, y)), "a,b b"),
    Op("vdot", lambda xp, x, y: xp.vdot(x, y), "a,b b,a", ("float64",), (0, 3)),
]
