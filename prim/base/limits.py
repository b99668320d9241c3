"""The sizes past which a program is refused, because going on would exhaust time or memory. See docs/limits.md."""

from __future__ import annotations

from cinn.prim.base.errors import Location, UnsupportedError

MOST_OPERATIONS = 200_000  # arrays made or written to in one trace
MOST_NODES = 1_000_000  # in one graph, after differentiation and decomposition
MOST_NESTING = 32  # transforms, loops and branches, one inside another
MOST_AXES = 64  # as in NumPy


class LimitError(UnsupportedError):
    """The program as a whole is too large, and no single operation is to blame."""


def too_many_operations(location: Location | None) -> LimitError:
    return LimitError(
        f"The function has run more than {MOST_OPERATIONS:,} operations while it was traced. "
        "A Python loop that cannot be compiled is unrolled: each of its steps becomes a part of the program.",
        location,
        "Write the loop with cinn.lax.fori_loop, scan or while_loop, or apply cinn.jit to the loop's body.",
    )


def too_many_nodes(location: Location | None) -> LimitError:
    return LimitError(
        f"The program has grown to more than {MOST_NODES:,} operations.",
        location,
        "Write long loops with cinn.lax.scan, map over arrays with cinn.vmap, or take derivatives of a lower order.",
    )


def too_deep(kind: str, location: Location | None) -> LimitError:
    return LimitError(
        f"This `{kind}` is inside {MOST_NESTING} other transforms, loops and branches, which is too many.",
        location,
        "Every branch is traced, so recursion must end by a Python `if`. Use cinn.lax.while_loop in its place, "
        "and cinn.lax.switch for a long chain of conditions.",
    )
