"""The product of one of SciPy's sparse matrices and a traced array, in compiled code."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from cinn.prim.base.errors import ShapeError
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.frames import active_frame, runs_once
from cinn.tracer.core.locations import user_location
from cinn.tracer.core.operands import as_sizes
from cinn.tracer.dispatch.fallback import call_out
from cinn.tracer.dispatch.registry import TABLE


def multiplies(special: str, cls: type) -> bool:
    """Whether this operator of this class is the product with a sparse matrix."""
    if not cls.__module__.startswith("scipy.sparse.") or not hasattr(cls, "tocsr"):
        return False
    return special == "matmul" or (special == "mul" and not issubclass(cls, sys.modules["scipy.sparse"].sparray))


def product(matrix: Any, x: Any, on_the_left: bool) -> Any:
    """`matrix @ x` or `x @ matrix`, for an opaque matrix."""
    given = matrix, not on_the_left, not runs_once(active_frame())
    call = CallOut("the entries of a sparse matrix", _entries, given, effect=Effect.READ, only_reads=True)
    shape, rows, columns, data = call_out(call)
    (height, width), x = as_sizes(shape), x if on_the_left else x.T
    if x.ndim > 2 or width != x.shape[0]:
        raise ShapeError(f"A sparse matrix of shape {(height, width)} cannot multiply {x!r}.", user_location())
    across, dtype = (..., *[None] * (x.ndim - 1)), np.result_type(data.dtype, x.dtype)
    terms = x[columns] * data[across]
    if columns.ndim == 2:
        result = TABLE["where"](rows[across], terms, dtype.type(0)).sum(1, dtype)
    else:
        result = TABLE["zeros"]((height, *x.shape[1:]), dtype)
        TABLE["ufunc.at"](TABLE["add"], result, rows, terms)
    return result if on_the_left else result.T


def _entries(matrix: Any, transposed: bool, is_reused: bool) -> tuple[Any, ...]:
    """The shape, and the row, the column and the value of each entry.

    Rows of much the same length are padded to one, if that pays: the product is then a sum that fuses. In place of
    the rows comes a mask of the real entries.
    """
    matrix = (matrix.T if transposed else matrix).tocsr()
    counts = np.diff(matrix.indptr)
    width = counts.max(initial=0)
    if not is_reused or not width or width * len(counts) > 2 * matrix.nnz:
        rows = np.repeat(np.arange(len(counts)), counts)
        return matrix.shape, rows, matrix.indices[: matrix.nnz], matrix.data[: matrix.nnz]
    present = np.arange(width) < counts[:, None]
    places = np.where(present, matrix.indptr[:-1, None] + np.arange(width), 0)
    return matrix.shape, present, matrix.indices[places], matrix.data[places]
