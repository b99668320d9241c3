"""Writes operations.md, beside this file, from the table of functions: `python docs/write_operations.py`."""

import pathlib
import textwrap

import numpy as np

import cinn.numpy
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.entries import TABLE
from cinn.tracer.dispatch.methods import _LIKE_FUNCTIONS as LIKE_FUNCTIONS

PAGE = pathlib.Path(__file__).with_name("operations.md")
SERIES = {"polynomial": "poly", "chebyshev": "cheb", "legendre": "leg", "laguerre": "lag", "hermite": "herm"}
SERIES["hermite_e"] = "herme"

# The sections of NumPy's reference. A name that appears in several of them is listed once.
REFERENCE = {
    "Array creation": """
        empty empty_like eye identity ones ones_like zeros zeros_like full full_like array asarray asanyarray
        ascontiguousarray asmatrix astype copy frombuffer from_dlpack fromfunction fromiter arange linspace logspace
        geomspace meshgrid mgrid ogrid diag diagflat tri tril triu vander bmat""",
    "Array manipulation": """
        copyto ndim shape size reshape ravel moveaxis rollaxis swapaxes transpose permute_dims matrix_transpose
        atleast_1d atleast_2d atleast_3d broadcast broadcast_to broadcast_arrays expand_dims squeeze asfortranarray
        asarray_chkfinite require concatenate concat stack block vstack row_stack hstack dstack column_stack split
        array_split dsplit hsplit vsplit unstack tile repeat delete insert append resize trim_zeros pad flip fliplr
        flipud roll rot90""",
    "Bit-wise operations": """
        bitwise_and bitwise_or bitwise_xor invert bitwise_not bitwise_invert left_shift bitwise_left_shift right_shift
        bitwise_right_shift bitwise_count packbits unpackbits""",
    "Mathematical functions": """
        sin cos tan arcsin asin arccos acos arctan atan hypot arctan2 atan2 degrees radians unwrap deg2rad rad2deg sinh
        cosh tanh arcsinh asinh arccosh acosh arctanh atanh round around rint fix floor ceil trunc prod sum nanprod
        nansum cumulative_sum cumulative_prod cumprod cumsum nancumprod nancumsum diff ediff1d gradient cross trapezoid
        exp expm1 exp2 log log10 log2 log1p logaddexp logaddexp2 i0 sinc signbit copysign frexp ldexp nextafter spacing
        lcm gcd add reciprocal positive negative multiply divide power pow subtract true_divide floor_divide
        float_power fmod mod modf remainder divmod angle real imag conj conjugate maximum max amax fmax nanmax minimum
        min amin fmin nanmin convolve clip sqrt cbrt square absolute abs fabs sign heaviside nan_to_num real_if_close
        interp""",
    "Mathematics with an automatic domain": [f"lib.scimath.{name}" for name in np.emath.__all__],
    "Logic": """
        all any isfinite isinf isnan isneginf isposinf iscomplex iscomplexobj isfortran isreal isrealobj isscalar
        logical_and logical_or logical_not logical_xor allclose isclose array_equal array_equiv greater greater_equal
        less less_equal equal not_equal""",
    "Statistics": """
        ptp percentile nanpercentile quantile nanquantile median average mean std var nanmedian nanmean nanstd nanvar
        corrcoef correlate cov histogram histogram2d histogramdd bincount histogram_bin_edges digitize""",
    "Sorting, searching and counting": """
        sort lexsort argsort sort_complex partition argpartition argmax nanargmax argmin nanargmin argwhere nonzero
        flatnonzero where searchsorted extract count_nonzero""",
    "Sets": """
        unique unique_all unique_counts unique_inverse unique_values intersect1d isin setdiff1d setxor1d union1d""",
    "Indexing": """
        c_ r_ indices ix_ ravel_multi_index unravel_index diag_indices diag_indices_from mask_indices tril_indices
        tril_indices_from triu_indices triu_indices_from take take_along_axis choose compress diagonal select place put
        put_along_axis putmask fill_diagonal nditer ndenumerate nested_iters iterable
        lib.stride_tricks.sliding_window_view lib.stride_tricks.as_strided""",
    "Linear algebra": [
        *[
            "dot",
            "vdot",
            "vecdot",
            "inner",
            "outer",
            "matmul",
            "matvec",
            "vecmat",
            "tensordot",
            "einsum",
            "einsum_path",
            "kron",
            "trace",
        ],
        *(f"linalg.{name}" for name in np.linalg.__all__ if name != "LinAlgError"),
    ],
    "Fourier transforms": [f"fft.{name}" for name in np.fft.__all__],
    "Functional programming": "apply_along_axis apply_over_axes vectorize frompyfunc piecewise",
    "Methods of ufuncs": "ufunc.reduce ufunc.accumulate ufunc.reduceat ufunc.outer ufunc.at",
    "Polynomials": [
        *[
            "poly1d",
            "polyval",
            "poly",
            "roots",
            "polyfit",
            "polyder",
            "polyint",
            "polyadd",
            "polydiv",
            "polymul",
            "polysub",
        ],
        *(
            f"polynomial.{module}.{prefix}{name}"
            for module, prefix in SERIES.items()
            for name in ("val", "vander", "fit", "der", "int")
        ),
    ],
    "Windows": "bartlett blackman hamming hanning kaiser",
    "Types and memory": "can_cast result_type common_type min_scalar_type shares_memory may_share_memory",
    "Methods and attributes of arrays": [f"ndarray.{name}" for name in dir(np.ndarray) if not name.startswith("_")],
}
# NumPy's other functions. They take no array of numbers, or make text or files of one.
NOT_ON_ARRAYS = """
    array2string array_repr array_str base_repr binary_repr broadcast_shapes busday_count busday_offset
    datetime_as_string datetime_data format_float_positional format_float_scientific fromfile fromregex fromstring
    genfromtxt get_include get_printoptions getbufsize geterr geterrcall info is_busday isdtype isnat issubdtype load
    loadtxt mintypecode printoptions promote_types save savetxt savez savez_compressed set_printoptions setbufsize
    seterr seterrcall show_config show_runtime test typename"""
# Their entries are there only to refuse.
REFUSED = {"shares_memory", "may_share_memory"}
DATA_DEPENDENT = {
    *[
        "nonzero",
        "flatnonzero",
        "argwhere",
        "extract",
        "compress",
        "trim_zeros",
        "unique",
        "unique_all",
        "unique_counts",
        "unique_inverse",
    ],
    *[
        "unique_values",
        "union1d",
        "intersect1d",
        "setdiff1d",
        "setxor1d",
        "real_if_close",
        "roots",
        "polymul",
        "polydiv",
    ],
    *("ndarray.nonzero", "ndarray.compress", *REFERENCE["Mathematics with an automatic domain"]),
}

INTRODUCTION = """\
# Operations

<!-- Written by docs/write_operations.py. Edit that file and run it. -->

Each function below can be called on traced values: as `np.name` or `cp.name` in plain NumPy or CuPy code, and as
`cinn.numpy.name`. It runs on every target, under `vmap`, and under `grad` where it is differentiable.
`cinn.numpy`, which is also a traced array's `__array_namespace__()`, has all of the Python array API standard
{version} apart from data-dependent shapes.

A function that is missing, or that is given an argument which cinn does not honour, [runs as Python](python.md).

## Coverage of NumPy's reference

{coverage}

Also missing: the rest of the functions of `np.polynomial`, `np.matrix`, `np.ma`, and arrays of strings, dates,
records or objects. [Tracing](tracing.md#scipy) lists what compiles of SciPy.

## Shapes that depend on the data

The shape or the dtype of the result of a function marked † depends on the values that it is given. It
[runs as Python](python.md#branches-and-lengths-from-the-data) between compiled stages. The forms below compile, and also work in
`vmap` and in loop bodies. `np.roots`, `np.polydiv` and the functions of `np.emath` have no derivative.

| Instead of | Compiled |
|---|---|
| `nonzero`, `flatnonzero`, `argwhere`, `where(m)`, `compress`, `extract`, `unique`, the set routines | JAX's `size=` and `fill_value=` |
| `repeat` with traced counts | JAX's `total_repeat_length=` |
| `bincount(x)` | `minlength=n` gives length `n` and raises if a value does not fit; JAX's `length=n` drops such values |
| `histogram(x, "auto")` | a number of bins, or their edges; the range may depend on the data |
| `polymul`, `polydiv`, `roots` | those of `cinn.numpy`, which keep leading zeros (`roots` with `strip_zeros=False`) |
| `delete`, `insert`, `ufunc.reduceat` | positions that do not depend on an array argument |

`x[m]`, `x[m, 0]` and `np.nonzero(m)` for a traced mask `m` are selections, whose length is never needed for:

- elementwise functions, `interp`, `polyval`, `digitize`, `searchsorted` and `isin`, and assignment through the same mask;
- `sum`, `prod`, `mean`, `var`, `std`, `min`, `max`, `any`, `all`, `median`, `quantile` and `percentile`, the nan- forms
  of these, `argmin`, `argmax`, `ptp`, `count_nonzero`, `average`, `linalg.norm`, `dot`, `cov`, `corrcoef`, `polyfit`,
  `histogram` and `bincount`;
- use as an index (`x[np.where(m)] = 0`, `table[labels[m]]`, `np.add.at(total, bins[m], weights[m])`);
- `len`, `.size`, one element (`x[m][0]`), and views such as `x[m][:, 0]`.

## Where NumPy leaves a choice, or cinn refuses

| Function | Behaviour |
|---|---|
| `empty`, `empty_like`, `pad(mode="empty")` | The elements are zeros. |
| `sort`, `argsort`, `partition`, `argpartition`, `unique_values` | They sort fully and stably. |
| `overwrite_input=True` | The input is left as it was. |
| Errors that depend on values, as for weights that sum to zero | They are raised when the compiled function runs. `check_bounds=False` leaves these checks out. |
| Warnings, as for the mean of an empty slice | None is given. |
| `vectorize`, `apply_along_axis` | The function is traced and mapped, so it cannot write to its argument, and its branches must compile. |
| `poly` | It takes real roots, not complex ones or a matrix. |
| `np.polynomial.Polynomial` and the other series | A call, `fit`, `deriv`, `integ` and `Polynomial.convert()` take traced values. Arithmetic and the other methods need known coefficients. |
| `poly1d` of traced coefficients | It can be called, and has `deriv` and `integ`. |
| `sliding_window_view`, `as_strided` | The views are read-only. `as_strided` must stay within a C-contiguous array. |
| `scipy.stats.norm` | `pdf`, `cdf`, `sf`, their logarithms and `ppf` take traced values. [Tracing](tracing.md#scipy) lists the rest of SciPy that does. |
| `pad` | Every named mode compiles. With a function as the mode, it runs as Python. |

## NumPy's functions
"""  # noqa: E501


def names_in(section: str) -> list[str]:
    names = REFERENCE[section]
    return names.split() if isinstance(names, str) else names


def has_member(name: str) -> bool:
    return f"ndarray.{name}" in TABLE or (name in LIKE_FUNCTIONS and name in TABLE) or name in vars(Tracer)


def is_there(name: str) -> bool:
    if name.startswith("ndarray."):
        return has_member(name.removeprefix("ndarray."))
    return name in TABLE and name not in REFUSED


def listed(names: list[str], prefix: str = "") -> str:
    shown = (name.removeprefix(prefix).replace("lib.scimath.", "emath.") for name in names)
    return " ".join(f"`{short}`{'†' if name in DATA_DEPENDENT else ''}" for name, short in zip(names, shown))


def paragraph(title: str, text: str) -> str:
    return f"### {title}\n\n{textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)}\n"


def other_namespaces() -> dict[str, list[str]]:
    """The rest of the table, by the module that offers it."""
    numpys = {name for section in REFERENCE for name in names_in(section)}
    modules = {}
    for name in sorted({key.removeprefix("cinn.") for key in TABLE} - numpys):
        module, _, short = name.rpartition(".")
        if module and module not in ("ndarray", "debug") and short.isidentifier():
            if module.startswith("scipy.stats."):
                module, short = "scipy.stats", name.removeprefix("scipy.stats.")
            title = {"at": "`x.at[...]`", "scipy.integrate": "`scipy.integrate`"}.get(module, f"`cinn.{module}`")
            modules.setdefault(title, []).append(short)
    return modules


def page() -> str:
    rows, sections = ["| Section | Names | Compiled | Shaped by the data † | Missing |", "|---|--:|--:|--:|---|"], []
    for section in REFERENCE:
        names = names_in(section)
        there, missing = [n for n in names if is_there(n)], [n for n in names if not is_there(n)]
        dependent = len(DATA_DEPENDENT.intersection(there))
        cells = section, len(names), len(there) - dependent, dependent or "", listed(missing, "ndarray.")
        rows.append(f"| {' | '.join(map(str, cells))} |")
        sections.append(paragraph(section, listed(there, "ndarray.")))
    others = [paragraph(title, " ".join(f"`{n}`" for n in names)) for title, names in other_namespaces().items()]
    introduction = INTRODUCTION.format(version=cinn.numpy.__array_api_version__, coverage="\n".join(rows))
    return "\n".join(
        [
            introduction,
            *sections,
            "## Other functions\n\nThe transforms and the control flow are not listed.\n",
            *others,
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
