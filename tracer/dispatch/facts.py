"""What is known of an opaque object, and of the libraries that such objects come from."""

from __future__ import annotations

import dataclasses
from typing import Any

from cinn.tracer.core.callouts import Effect

# Their functions and methods give the same result for the same arguments, so that a loop's body may call them.
NUMERIC = {"numpy", "scipy", "numba", "pandas", "xarray", "builtins"}
# They show or record what they are given, and give nothing of it back.
SINKS = {"print", "logging", "warnings", "_warnings", "io", "_io", "pprint", "tqdm", "text"}
# These are known to need real arrays. Another library's function may take tracers through NumPy's protocols.
NEED_ARRAYS = {*NUMERIC, *SINKS, "torch", "jax", "jaxlib", "matplotlib", "cupy", "cupyx"}


@dataclasses.dataclass
class Facts:
    value: Any  # in the present call
    cls: type
    name: str  # for people
    source: str | None = None  # the script's name for it, unless it is the same in every call
    effect: Effect = Effect.ACT  # of calling it, or one of its methods
    package: str = ""
    is_result: bool = False  # whether a call-out gave it
    is_tainted: bool = False  # whether it was made from a value that is being differentiated
    owner: Any = None  # for a method: the opaque object whose attribute `attribute` it is
    attribute: str = ""


def facts_of(opaque: Any) -> Facts:
    facts: Facts = object.__getattribute__(opaque, "_value")
    return facts


def real_of(opaque: Any) -> Any:
    facts = facts_of(opaque)
    return facts.value if facts.owner is None else getattr(real_of(facts.owner), facts.attribute)


def package_of(thing: Any) -> str:
    """That of a function or a class, or of an instance's class."""
    module = getattr(thing, "__module__", None) if isinstance(thing, type) or callable(thing) else None
    return (module if type(module) is str else type(thing).__module__).partition(".")[0]
