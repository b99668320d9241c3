"""Things that are one, or that only seem to be, stay as NumPy and Python have them."""

import copy
import sys
import types
import weakref

import numpy as np
import pytest

import cinn
from cinn.errors import UnsupportedError
from tests.tracer.agreement import assert_same


class Model:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.parametrize("convert", ["ascontiguousarray", "asfortranarray"])
@pytest.mark.parametrize("orders", ["FCF", "CFC"])
def test_a_write_through_a_conversion_follows_each_calls_layout(convert, orders, target):
    def clear(x):
        getattr(np, convert)(x)[0] = 0

    compiled = cinn.jit(clear)
    for order in orders:
        ours, theirs = np.ones((3, 4), order=order), np.ones((3, 4), order=order)
        compiled(ours), clear(theirs)
        assert_same(ours, theirs)


@pytest.mark.parametrize("ties", [(True, False, True), (False, True)])
@pytest.mark.parametrize("holder", [lambda a, b: Model(parts=[a, b]), lambda a, b: Model(parts=(a, b))])
def test_a_deep_copy_keeps_tied_arrays_tied(holder, ties):
    def scaled(model):
        twin = copy.deepcopy(model)
        twin.parts[0][...] *= 2
        return twin.parts[1].sum(), model.parts[0].sum()

    compiled = cinn.jit(scaled)
    for tied in ties:
        first = np.ones(3)
        model = holder(first, first if tied else np.ones(3))
        assert_same(compiled(model), scaled(model))


@pytest.mark.parametrize("kind", ["proxy", "ref"])
def test_state_behind_a_weak_reference_is_followed(kind):
    def step(child, x):
        parent = child.parent() if isinstance(child.parent, weakref.ref) else child.parent
        parent.total += x
        return x * parent.gain

    parent, x = Model(gain=2.0, total=np.zeros(3)), np.arange(3.0)
    child, compiled = Model(parent=getattr(weakref, kind)(parent)), cinn.jit(step)
    assert_same(compiled(child, x), 2 * x)
    parent.gain = 5.0
    assert_same(compiled(child, x), 5 * x)
    assert_same(parent.total, 2 * x)
    assert compiled.cache_info().misses == 1
    del parent
    with pytest.raises(AttributeError if kind == "ref" else ReferenceError):
        compiled(child, x)


def test_a_weak_reference_that_is_passed_on_stays_itself():
    parent = Model(gain=2.0)
    link = weakref.ref(parent)
    assert cinn.jit(lambda x, link: (x * link().gain, link))(np.ones(2), link)[1] is link


def test_a_tensor_with_a_lazy_sign_is_refused(monkeypatch):
    class Tensor:
        def __init__(self, negated):
            self.is_neg, self.memory = lambda: negated, np.ones(2)

        def __dlpack__(self, **options):
            return self.memory.__dlpack__(**options)

    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=Tensor))
    doubled = cinn.jit(lambda x: 2 * x, strict=True)
    assert_same(doubled(Tensor(False)), np.full(2, 2.0))
    with pytest.raises(UnsupportedError, match="resolve_neg"):
        doubled(Tensor(True))


def test_nodes_that_rebuild_themselves_through_unflatten_may_nest():
    class Group:
        def __init__(self, items):
            self.items = items

    cinn.tree_util.register_pytree_node(
        Group,
        lambda group: cinn.tree.flatten(group.items, lambda x: type(x) is not dict),
        lambda structure, leaves: Group(cinn.tree.unflatten(structure, leaves)),
    )
    nested = Group({"inner": Group({"w": np.arange(2.0)})})
    slope = cinn.jit(cinn.grad(lambda group: (group.items["inner"].items["w"] ** 2).sum()))(nested)
    assert_same(slope.items["inner"].items["w"], np.array([0.0, 2.0]))


def test_a_subclass_of_simple_namespace_can_be_returned():
    class Box(types.SimpleNamespace):
        pass

    assert_same(cinn.jit(lambda x: Box(w=2 * x))(np.ones(2)), Box(w=np.full(2, 2.0)))
