"""The product of one of SciPy's sparse matrices, which is a constant of the trace, and a traced array."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import numpy as np

from cinn.prim.base.errors import ShapeError
from cinn.tracer.core.locations import located
from cinn.tracer.dispatch.entries import TABLE


def is_sparse(x: Any) -> bool:
    return type(x).__module__.startswith("scipy.sparse.") and sys.modules["scipy.sparse"].issparse(x)


def is_multiplying(frame: FrameType) -> bool:
    """Whether this is SciPy's product. It leaves the work to an operand that NumPy takes for a mere object."""
    return frame.f_code.co_name == "_matmul_dispatch" and frame.f_globals["__name__"].startswith("scipy.sparse.")


@located
def product(special: str, matrix: Any, x: Any, on_the_left: bool) -> Any:
    """`matrix @ x` or `x @ matrix`, and the same with `*` where that is the matrix product."""
    multiplies = special == "matmul" or (
        special == "mul" and not isinstance(matrix, sys.modules["scipy.sparse"].sparray)
    )
    if not multiplies or matrix.ndim != 2 or x.ndim not in (1, 2):
        return NotImplemented
    return _times(matrix.tocsr(), x) if on_the_left else _times(matrix.T.tocsr(), x.T).T


def _times(matrix: Any, x: Any) -> Any:
    if matrix.shape[1] != x.shape[0]:
        raise ShapeError(f"A sparse matrix of shape {matrix.shape} cannot multiply {x!r}.")
    dtype, counts, across = np.result_type(matrix.dtype, x.dtype), np.diff(matrix.indptr), (..., *[None] * (x.ndim - 1))
    width = counts.max(initial=0)
    if width * len(counts) > 2 * matrix.nnz or not width:
        result = TABLE["zeros"]((len(counts), *x.shape[1:]), dtype)
        terms = x[matrix.indices[: matrix.nnz]] * matrix.data[: matrix.nnz][across]
        TABLE["ufunc.at"](TABLE["add"], result, np.repeat(np.arange(len(counts)), counts), terms)
        return result
    # Rows of much the same length are padded to one, which makes the product a sum that fuses.
    present = np.arange(width) < counts[:, None]
    places = np.where(present, matrix.indptr[:-1, None] + np.arange(width), 0)
    terms = x[matrix.indices[places]] * matrix.data[places][across]
    return TABLE["where"](present[across], terms, dtype.type(0)).sum(1, dtype)
