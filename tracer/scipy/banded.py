"""Matrices that are given by their diagonals."""

from __future__ import annotations

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError
from cinn.prim.control.loop import scan
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, full_like, iota
from cinn.prim.ops.elementwise import eq, select
from cinn.prim.ops.indexing import gather
from cinn.prim.routines.cumulative import flipped
from cinn.prim.routines.fourier import conjugate
from cinn.tracer.core.promotion import inexact, promote
from cinn.tracer.dispatch.entries import function
from cinn.tracer.numpy.basics.elementwise import absolute
from cinn.tracer.numpy.basics.reductions import any_


@function("cinn.scipy.linalg.toeplitz", "scipy.linalg.toeplitz", new=True)
def toeplitz(c: Value, r: Value | None = None) -> Value:
    """The matrix with constant diagonals whose first column is `c`, and whose first row goes on as `r` does."""
    if r is None:
        r = conjugate(c) if c.dtype in dtypes.COMPLEX else c
    c, r = (x if x.ndim else layout.reshape(x, (1,)) for x in promote(c, r))
    batch, shape = layout.broadcast_shapes(c.shape[:-1], r.shape[:-1]), (c.shape[-1], r.shape[-1])
    c, r = (layout.move_axis(layout.broadcast_to(x, (*batch, x.shape[-1])), -1, 0) for x in (c, r))
    if 0 in shape:
        return full((*batch, *shape), 0, c.dtype)
    diagonals = layout.concatenate([flipped(c, 0), layout.slice_axis(r, 0, 1, shape[1] - 1)], 0)
    found = gather(diagonals, [iota(shape, 1) - iota(shape, 0) + (shape[0] - 1)], [0])
    return layout.transpose(found, (*range(2, found.ndim), 0, 1))


@function("lax.linalg.tridiagonal_solve")
def tridiagonal_solve(dl: Value, d: Value, du: Value, b: Value) -> Value:
    """Solves for the columns of `b` by elimination with row exchanges. `dl[..., 0]` and `du[..., -1]` are not used."""
    if not d.ndim or not dl.shape == d.shape == du.shape == b.shape[:-1]:
        raise ShapeError(f"The diagonals {dl.type}, {d.type} and {du.type} do not fit the columns {b.type}.")
    *diagonals, b = map(inexact, promote(dl, d, du, b))
    return eliminated(diagonals[0], diagonals[1], diagonals[2], b)[0] if d.shape[-1] else b


def eliminated(dl: Value, d: Value, du: Value, b: Value) -> tuple[Value, Value]:
    """The solution, and whether any pivot was zero."""
    size = d.shape[-1]
    columns = [layout.move_axis(x, -2, 0) for x in (*(layout.reshape(x, (*x.shape, 1)) for x in (dl, d, du)), b)]
    columns[2] = select(iota(columns[2].shape, 0) < size - 1, columns[2], 0)

    def eliminate(state: list[Value], below: list[Value]) -> list[Value]:
        """A row is three neighbouring elements and its right side. Gives what is left of one, and the pivot row."""
        above = [*state[:2], full_like(state[0], 0), state[2]]
        exchange = absolute(below[0]) > absolute(above[0])
        pivot = [select(exchange, y, x) for x, y in zip(above, below)]
        other = [select(exchange, x, y) for x, y in zip(above, below)]
        return [*(x - other[0] / pivot[0] * y for x, y in zip(other[1:], pivot[1:])), *pivot]

    def substitute(later: list[Value], row: list[Value]) -> list[Value]:
        x = (row[3] - row[2] * later[1] - row[1] * later[0]) * (1 / row[0])  # Only the last product waits for a step.
        return [x, later[0], x]

    first = [layout.reshape(layout.slice_axis(x, 0, 0, 1), x.shape[1:]) for x in columns[1:]]
    corner, _, right, *rows = scan(eliminate, first, [layout.slice_axis(x, 0, 1, size - 1) for x in columns], size - 1)
    last = right / corner
    rest = scan(substitute, [last, full_like(last, 0)], rows, size - 1, reverse=True)[2]
    x = layout.move_axis(layout.concatenate([rest, layout.reshape(last, (1, *last.shape))], 0), 0, -2)
    return x, any_(eq(corner, 0)) | any_(eq(rows[0], 0))
