from tests.operations.table import FLOATS, Op

DOMAINS = {
    **dict.fromkeys(["exp", "exp2", "expm1", "sin", "cos", "arctan", "sinh", "cosh", "tanh", "arcsinh"], (-3, 3)),
    **dict.fromkeys(["sqrt", "cbrt", "log", "log2", "log10", "log1p"], (0.1, 9)),
    **dict.fromkeys(["arcsin", "arccos", "arctanh", "tan"], (-0.9, 0.9)),
    **{"arccosh": (1.1, 9), "deg2rad": (-9, 9), "rad2deg": (-9, 9), "fabs": (-3, 3)},
}

ROWS = [
    *(
        Op(name, lambda xp, x, name=name: getattr(xp, name)(x), domain=domain, ulps=4, special=True)
        for name, domain in DOMAINS.items()
    ),
    *(
        Op(name, lambda xp, x, y, name=name: getattr(xp, name)(x, y), "a,b b", ulps=4, special=True)
        for name in ("arctan2", "hypot", "copysign", "logaddexp", "logaddexp2")
    ),
    Op("of other dtypes", lambda xp, x: xp.exp(x), dtypes=("int8", "int32", "bool", "float16", "bfloat16"), order=0),
    Op("angle", lambda xp, z: (xp.angle(z), xp.angle(z.real, deg=True)), dtypes=("complex64", "complex128")),
    Op("nextafter", lambda xp, x, y: xp.nextafter(x, y), "a,b b", FLOATS, order=0, ulps=0),
]
