"""The table of operations. Each file in `rows/` is a section, with a list `ROWS` of `Op`.

All the rows of a section are compiled as one program, so keep a section to about 40 rows.
"""

import dataclasses
import importlib
import pathlib
from collections.abc import Callable

import ml_dtypes
import numpy as np

FLOATS = ("float32", "float64")
HALVES = ("float16", "bfloat16")
COMPLEX = ("complex64", "complex128")
INTEGERS = ("int8", "uint8", "int32", "int64", "uint64")
BITS = ("bool", *INTEGERS)
REALS = (*FLOATS, "float16", *INTEGERS)
ORDERED = ("bool", *REALS)
ALL = (*ORDERED, "complex64")


@dataclasses.dataclass(frozen=True)
class Arg:
    """An argument that needs a domain or a dtype of its own, such as an index."""

    shape: str
    domain: tuple[float, float] | None = None
    dtype: str | None = None


@dataclasses.dataclass(frozen=True)
class Op:
    """`call(xp, *arrays)` is run with `xp` as cinn.numpy, as numpy and as jax.numpy, unless it has a twin for that.

    `args` is a list of `Arg`, or their shapes with spaces between: "a,b b 3,1 ()". Hypothesis picks each letter's size,
    from 2 up. Values come from `domain`, whose upper end is left out for integers.
    """

    name: str
    call: Callable
    args: str | list = "a,b"
    dtypes: tuple = FLOATS  # whose values are compared; derivatives and vmap use the widest
    domain: tuple[float, float] = (-3, 3)
    numpy: Callable | None = None  # `numpy(*arrays)`
    jax: Callable | None = None  # `jax(*arrays)`; import jax inside it
    order: int = 2  # of the derivatives to compare
    ulps: float = 8  # allowed error, in units of the last place of each element (see `comparing.reference`)
    normwise: bool = False  # whether terms cancel inside its formula, so that only the largest element bounds the error
    special: bool = False  # whether values are also compared with NaN, infinities and zeros among the inputs
    prepare: Callable | None = None  # `prepare(*arrays)` gives better inputs, such as sorted ones
    vmap: bool = True
    on_gpu: bool = True  # False if it needs a routine that CuPy lacks

    def inputs(self, dtype, sizes, rng):
        specs = [Arg(shape) for shape in self.args.split()] if isinstance(self.args, str) else self.args
        specs = [Arg(spec) if isinstance(spec, str) else spec for spec in specs]
        arrays = [_drawn(_shape(x.shape, sizes), x.dtype or dtype, x.domain or self.domain, rng) for x in specs]
        return list(self.prepare(*arrays)) if self.prepare else arrays

    @property
    def widest(self):
        return next((dtype for dtype in ("float64", "complex128") if dtype in self.dtypes), self.dtypes[-1])


def _shape(text, sizes):
    return tuple(int(size) if size.isdigit() else sizes[size] for size in text.strip("()").split(",") if size)


def _drawn(shape, name, domain, rng):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    low, high = domain
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        low = max(int(np.ceil(low)), np.iinfo(dtype).min)
        return np.asarray(rng.integers(low, max(int(high), low + 1), shape)).astype(dtype)
    real, imaginary = rng.uniform(low, high, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def section_names():
    return sorted(path.stem for path in (pathlib.Path(__file__).parent / "rows").glob("*.py"))


def rows_of(section, on_gpu=False):
    return [op for op in importlib.import_module(f"tests.operations.rows.{section}").ROWS if op.on_gpu or not on_gpu]
