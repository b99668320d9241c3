"""What is public stays so. `python tests/api/test_public_api.py` adds new names and parameters to the record."""

import functools
import importlib
import inspect
import pathlib
import textwrap
import types

import pytest

import cinn
from cinn.tracer.dispatch.entries import Ufunc

RECORD = pathlib.Path(__file__).with_name("public_api.txt")
# The public names that none of JAX, NumPy and SciPy has.
OUR_OWN = {
    "cinn": "Compiler custom_op decompose explain make_graph profile register_kernel testing",
    "cinn.debug": "find_nan",
    "cinn.distributed": """
        all_gather all_reduce all_to_all barrier broadcast cross_entropy embedding rank reduce_scatter scatter size
        split""",
    "cinn.errors": """
        CinnError CompileError ConcretizationError DisagreementError FixedSizeWarning TargetError UnsupportedError""",
    "cinn.nn": "cosine_similarity cross_entropy embedding group_norm layer_norm rms_norm",
    "cinn.numpy": "at row_stack",  # NumPy is retiring the second.
    "cinn.testing": "assert_matches_jax check_grads",
}
MEMBERS = {
    "jitted": (lambda: cinn.jit(abs), "cache_info clear_cache eval_shape lower"),
    "Compiler": (lambda: cinn.Compiler(), "add_graph compile find_graph"),
    "custom_jvp": (lambda: cinn.custom_jvp(abs), "defjvp defjvps"),
    "custom_vjp": (lambda: cinn.custom_vjp(abs), "defvjp"),
}


def public_names():
    """For each public module, its names with what they stand for."""
    found, modules = {}, [cinn]
    for module in modules:
        found[module.__name__] = {name: getattr(module, name) for name in dir(module)}
        modules += [x for x in found[module.__name__].values() if isinstance(x, types.ModuleType) and x not in modules]
    return found


def spelled(parameter):
    """`a`, `b=1`, `*args` or `**kwargs`; `/c` can be passed by position only, and `:d` by keyword only."""
    text, default = ("/", "", "*", ":", "**")[parameter.kind] + parameter.name, parameter.default
    if default is parameter.empty:
        return text
    return (
        f"{text}={repr(default).replace(' ', '_') if type(default) in (type(None), bool, int, float, str) else '...'}"
    )


def parameters(thing):
    """None for what is not a function of ours. A ufunc takes what NumPy's does."""
    code = thing.__init__ if isinstance(thing, type) else thing.func if type(thing) is functools.partial else thing
    if isinstance(thing, Ufunc) or not callable(thing) or not getattr(code, "__module__", "").startswith("cinn"):
        return None
    return list(map(spelled, inspect.signature(thing).parameters.values()))


def present():
    found = public_names()
    found |= {title: {n: getattr(make(), n) for n in names.split()} for title, (make, names) in MEMBERS.items()}
    return {title: {name: parameters(x) for name, x in names.items()} for title, names in found.items()}


def recorded():
    found = {}
    for title, *words in map(str.split, RECORD.read_text().split("\n\n")):
        parts = (word.removesuffix(")").partition("(") for word in words)
        found[title] = {name: list(filter(None, rest.split(","))) if called else None for name, called, rest in parts}
    return found


def takes_every_call_of(old, new):
    if old is None or new is None:
        return old is None
    before, after = ([p for p in each if p[0] not in "*:"] for each in (old, new))
    kept = [b in (a, a.lstrip("/")) or ("=" not in a and b.startswith(f"{a}=")) for a, b in zip(before, after)]
    named = all(p in new or p[1:] in new for p in old if p[0] in "*:")
    optional = all(
        "=" in p or p[0] == "*" for p in [*after[len(before) :], *(p for p in new if p[0] == ":" and p not in old)]
    )
    return len(after) >= len(before) and all(kept) and named and optional


def broken_promises():
    now = present()
    return [
        f"{title}.{name}"
        for title, names in recorded().items()
        for name, old in names.items()
        if name not in now.get(title, ()) or not takes_every_call_of(old, now[title][name])
    ]


def test_no_public_name_or_parameter_is_removed_renamed_moved_or_given_another_default():
    assert broken_promises() == []


@pytest.mark.parametrize(
    "replacement",
    [
        lambda f, argnums=0, has_aux=False, holomorphic=False: None,
        lambda fun, has_aux=False, argnums=0, holomorphic=False: None,
        lambda fun, argnums=1, has_aux=False, holomorphic=False: None,
        lambda fun, argnums=0, has_aux=False: None,
        lambda fun, argnums=0, has_aux=False, holomorphic=False, *, more: None,
    ],
)
def test_such_a_change_is_noticed(replacement):
    replacement.__module__ = "cinn"
    assert not takes_every_call_of(recorded()["cinn"]["jacfwd"], parameters(replacement))


def test_nothing_is_public_by_accident():
    def theirs(path):
        for package in ("jax", "numpy", "scipy") if path.startswith(("cinn.numpy", "cinn.scipy")) else ("jax",):
            head, *rest = path.replace(f"cinn.{package}", "cinn").replace("cinn", package).split(".")
            found = importlib.import_module(head)
            for part in rest:
                found = getattr(found, part, None)
            yield found

    importlib.import_module("jax.flatten_util")
    unknown = [
        f"{path}.{name}"
        for path, names in public_names().items()
        for name in names.keys() - OUR_OWN.get(path, "").split()
        if not any(hasattr(module, name) for module in theirs(path))
    ]
    assert unknown == []


def test_a_star_import_gives_the_public_names():
    for path, names in public_names().items():
        space = {}
        exec(f"from {path} import *", space)
        assert space.keys() - {"__builtins__"} == names.keys()


if __name__ == "__main__":
    assert not RECORD.exists() or not broken_promises(), broken_promises()
    sections = []
    for title, names in sorted(present().items()):
        words = (name if given is None else f"{name}({','.join(given)})" for name, given in names.items())
        lines = textwrap.wrap(" ".join(words), 120, break_long_words=False, break_on_hyphens=False)
        sections.append("\n".join([title, *lines]))
    RECORD.write_text("\n\n".join(sections) + "\n")
