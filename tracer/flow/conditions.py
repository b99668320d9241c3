"""The truth of a thing, and the expressions that depend on it. Where it is known, they are Python's own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.core.evaluator import unknown_inputs
from cinn.prim.ops.literals import uniform_value
from cinn.prim.symbolic.sizes import is_certainly
from cinn.tracer.core.bailing import Statement
from cinn.tracer.core.frames import active_frame, can_look_at, current_frame, is_known
from cinn.tracer.core.interfaces import Buffered, is_opaque, over_choices
from cinn.tracer.core.locations import located, noted, user_location
from cinn.tracer.core.scalars import PythonScalar
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.methods import in_python
from cinn.tracer.flow import numbers
from cinn.tracer.flow.attempts import note_fallback
from cinn.tracer.flow.branching import branch, negated
from cinn.tracer.flow.either import UNSET, Either
from cinn.tracer.flow.regions import Unstageable, raised

Truth = bool | Tracer
Later = Callable[[], Any]


def traced_truth(x: Any) -> Truth:
    """A bool, or a traced one if `x` is traced."""
    kind = type(x)
    if kind is bool or current_frame.get() is None:
        return bool(x)
    if kind is Either:
        return traced_truth(x.apply(traced_truth))
    if issubclass(kind, Buffered) and not is_opaque(x):
        return traced_truth(x.length())
    if kind is not Tracer or not is_certainly(x.size, 1):
        return bool(x)
    if isinstance(x.weak, PythonScalar):
        return x if x.weak.python_type is bool else in_python(bool, x)
    flag = _nonzero(x)
    return flag if (known := uniform_value(flag.read())) is None else bool(known)


@located
def _nonzero(x: Tracer) -> Tracer:
    if x.weak and x.dtype == dtypes.bool_:
        return x
    scalar: Any = x.reshape(()) if x.shape else x
    return numbers.traced((scalar if x.dtype == dtypes.bool_ else scalar != 0).read(), True)


def truth(x: Any) -> Truth:
    """The same, but a condition on Python's numbers alone is decided now, and guarded."""
    flag = traced_truth(x)
    if isinstance(flag, bool):
        return flag
    frame = active_frame()
    if isinstance(scalar := flag.weak, PythonScalar) and frame.region:
        frame.region.assumed.append(scalar)
        return frame.trace.outside.decide(lambda: bool(scalar.number))
    value = flag.read()
    if frame.trace.eager and frame.trace.flow.is_off:
        return bool(flag)
    is_settled = is_known(value) and not any(source.shape for source in unknown_inputs(value, frame.trace.known))
    return bool(flag) if is_settled else flag


def decide(statement: Statement, flag: Tracer, error: Unstageable) -> bool:
    """The fallback for a statement that cannot be compiled: Python needs the condition."""
    if not can_look_at(flag.read()):
        raise noted(error) from None
    note_fallback(statement, error, "decided by Python")
    return bool(flag)


def fork(
    flag: Truth,
    if_true: Later,
    if_false: Later,
    others: Sequence[Any] = (),
    statement: Statement | None = None,
) -> Any:
    """For an expression. The two functions may reach the `others` too."""
    if not isinstance(flag, bool):
        statement = statement or Statement("This condition", user_location())
        try:
            return branch(statement, flag.read(), (if_true, if_false), (if_true, if_false, *others))
        except Unstageable as error:
            failure = error
        flag = decide(statement, flag, failure)
    return later(if_true if flag else if_false)


def later(function: Later) -> Any:
    """Runs a piece of the user's function, to which a variable that is unset is still a local one."""
    try:
        return function()
    except NameError as error:
        if type(error) is not NameError or "free variable" not in str(error):
            raise
        raise _unbound(error.name or "a variable").with_traceback(error.__traceback__) from None


def _unbound(name: str) -> UnboundLocalError:
    return UnboundLocalError(f"The local variable {name!r} is read before it has a value.")


def choose(test: Any, if_true: Later, if_false: Later) -> Any:
    return fork(truth(test), if_true, if_false)


def and_(first: Any, *rest: Later) -> Any:
    return fork(truth(first), lambda: and_(later(rest[0]), *rest[1:]), lambda: first, (first, rest)) if rest else first


def or_(first: Any, *rest: Later) -> Any:
    return fork(truth(first), lambda: first, lambda: or_(later(rest[0]), *rest[1:]), (first, rest)) if rest else first


def all_of(first: Any, *rest: Later) -> Truth:
    """`and`, where only its truth matters."""
    if not rest:
        return traced_truth(first)
    return fork(truth(first), lambda: all_of(later(rest[0]), *rest[1:]), lambda: False, rest)


def any_of(first: Any, *rest: Later) -> Truth:
    if not rest:
        return traced_truth(first)
    return fork(truth(first), lambda: True, lambda: any_of(later(rest[0]), *rest[1:]), rest)


def not_(x: Any) -> Truth:
    flag = truth(x)
    return not flag if isinstance(flag, bool) else numbers.traced(located(negated)(flag.read()), True)


def _is(a: Any, b: Any) -> Any:
    if a is b or current_frame.get() is None:
        return a is b
    if (result := over_choices(_is, (a, b), {})) is not NotImplemented:
        return result
    for x, other in ((a, b), (b, a)):
        if type(x) is Tracer and x.weak and x.dtype == dtypes.bool_ and type(other) is bool:
            return x if other else not_(x)
        if type(x) is type(other) is Tracer and x.parent is other.parent is None and x.storage.links:
            return next(
                (numbers.traced(flag.read(), True) for y, flag in x.storage.links.twins if y is other.storage), False
            )
    return False


def _contains(item: Any, container: Any) -> Any:
    if type(item) is Either:
        return item.apply(lambda x: _contains(x, container))
    if type(container) is Tracer and not container.scalar and numbers.is_scalar(item):
        return traced_truth((container == item).any())
    if type(container) in (tuple, list, set, frozenset) and 0 < len(container) <= 64:
        things = [item, *container]
        if all(map(numbers.is_scalar, things)) and any(type(x) is Tracer and not is_known(x.read()) for x in things):
            return traced_truth(reduce(np.logical_or, (item == x for x in container)))
    return item in container


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{"Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt},
    **{"GtE": operator.ge, "Is": _is, "In": _contains},
    **{"IsNot": lambda a, b: not_(_is(a, b)), "NotIn": lambda a, b: not_(_contains(a, b))},
}


def compare(kinds: tuple[str, ...], left: Any, right: Any, *rest: Later) -> Any:
    result = _COMPARISONS[kinds[0]](left, right)
    if not rest:
        return result
    further = lambda: compare(kinds[1:], right, later(rest[0]), *rest[1:])  # noqa: E731
    return fork(truth(result), further, lambda: result, (right, rest, result))


def present(x: Any, name: str) -> Any:
    """For the read of a variable that may be unset."""
    if x is UNSET:
        raise raised(_unbound(name))
    if type(x) is not Either or all(thing is not UNSET for _, thing in x.options):
        return x
    flag = next(flag for flag, thing in x.options if thing is UNSET)
    fork(flag, partial(present, UNSET, name), lambda: None)
    options = [option for option in x.options if option[1] is not UNSET]
    return Either(options) if len(options) > 1 else options[0][1]


def resolved(x: Any) -> Any:
    return x.resolved() if type(x) is Either else x


def _apply(either: Either, function: Callable[[Any], Any], *others: Any) -> Any:
    def on(thing: Any) -> Any:
        if thing is not None or not active_frame().region:
            return function(present(thing, "a variable"))
        try:
            return function(None)
        except (TypeError, AttributeError):  # An earlier test has probably ruled it out.
            raise raised(UnsupportedError("A value that was taken to be there is None.", user_location())) from None

    def among(options: Sequence[tuple[Tracer, Any]]) -> Any:
        (flag, thing), *rest = options
        statement = Statement("A value whose type depends on the run", user_location(), len(rest))
        roots = function, others, either
        return fork(flag, partial(on, thing), partial(among, rest), roots, statement) if rest else on(thing)

    return among(either.options)


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(x: Either, *others: Any) -> Any:
        return x.apply(lambda y: function(*others, y) if reflected else function(y, *others), others)

    return method


def _resolving(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *others: function(x.resolved(), *others)


def _attribute(x: Either, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    if any(callable(getattr(kind, name, None)) for kind in (np.ndarray, float, int, list, dict)):
        return lambda *args, **kwargs: x.apply(lambda y: getattr(y, name)(*args, **kwargs), args, kwargs)
    return x.apply(lambda y: getattr(y, name))


def _install() -> None:
    methods: dict[str, Any] = {"apply": _apply, "__getattr__": _attribute, "__array_ufunc__": None}
    for name in (
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "matmul",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ):
        methods[f"__{name}__"] = _operator(getattr(operator, f"__{name}__"))
        methods[f"__r{name}__"] = _operator(getattr(operator, f"__{name}__"), reflected=True)
        methods[f"__i{name}__"] = _operator(getattr(operator, f"__i{name}__"))
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem", "setitem"):
        methods[f"__{name}__"] = _operator(getattr(operator, f"__{name}__"))
    methods |= {"__round__": _operator(round), "__divmod__": _operator(divmod), "__rdivmod__": _operator(divmod, True)}
    for function in (bool, int, float, complex, str, format, hash, iter, len, operator.index, operator.call):
        methods[f"__{function.__name__}__"] = _resolving(function)
    for name, method in methods.items():
        setattr(Either, name, method)


_install()
