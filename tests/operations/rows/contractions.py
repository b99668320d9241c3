from tests.operations.rows.indexing import as_in_jax
from tests.operations.table import Op


def einsum(subscripts, args, dtypes=("float64", "int32")):
    return Op(subscripts, lambda xp, *arrays: xp.einsum(subscripts, *arrays), args, dtypes, ulps=16)


ROWS = [
    einsum("ij,jk", "a,b b,c", ("float32", "float64", "bool", "complex64", "float16")),
    einsum("bqhd,bkhd->bhkq", "2,9,3,8 2,10,3,8"),
    einsum("ijk,ij,j->ik", "a,b,c a,b b"),
    einsum("...ii,...->i...", "a,1,b,b c"),
    einsum("ab,bc,cd,d", "a,b b,c c,d d"),
    einsum("ij,kj->", "a,1 b,c"),
    einsum("jIk", "a,b,c"),
    Op("einsum with lists", lambda xp, x, y: xp.einsum(x, [0, ...], y, [0, 2], [..., 2]), "a,b a,c"),
    Op("multi_dot", lambda xp, *arrays: xp.linalg.multi_dot(arrays), "a a,b b,c", ulps=16),
    as_in_jax("dot_general", lambda fw, x, y: fw.lax.dot_general(x, y, (((0,), (2,)), ((2,), (0,)))), "a,b,c c,d,a"),
]
