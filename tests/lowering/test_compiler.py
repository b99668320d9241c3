import numpy as np
import pytest

import cinn

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


def graph_of(bound=1.0):
    return cinn.make_graph(lambda x: np.clip(x, -bound, bound).sum(1))(X)


def test_a_graph_is_found_by_its_key():
    compiler, graph = cinn.Compiler(), graph_of()
    key = compiler.add_graph(graph)
    assert compiler.find_graph(key) is graph
    assert compiler.add_graph(graph_of()) == key != compiler.add_graph(graph_of(2.0))


def test_an_unknown_key_raises():
    with pytest.raises(KeyError, match="nothing"):
        cinn.Compiler().find_graph("nothing")
    with pytest.raises(KeyError):
        cinn.Compiler().compile("nothing", target="cpu")


def test_what_is_no_graph_is_refused():
    with pytest.raises(TypeError, match="make_graph"):
        cinn.Compiler().add_graph(lambda x: x)


def test_the_same_graph_and_target_give_the_same_object(target):
    compiler = cinn.Compiler()
    compiled = compiler.compile(compiler.add_graph(graph_of()), target=target)
    assert compiler.compile(graph_of(), target=target) is compiled
    assert compiler.compile(graph_of(2.0), target=target) is not compiled
    np.testing.assert_allclose(compiled(X)[0], np.clip(X, -1, 1).sum(1), atol=1e-6)


def test_an_unknown_target_names_the_known_ones():
    with pytest.raises(cinn.errors.TargetError, match="cuda-sim"):
        cinn.Compiler().compile(graph_of(), target="tpu")


def test_clip_is_a_composite_until_it_is_decomposed():
    composite, primitive = str(graph_of()), str(cinn.decompose(graph_of()))
    assert "clip(" in composite
    assert "clip(" not in primitive
    assert primitive.index("maximum(") < primitive.index("minimum(")


@pytest.mark.parametrize(("device", "mark"), [("cpu", "define void @"), ("cuda", "__global__")])
def test_lowering_shows_the_ir_the_source_the_instructions_and_a_graph(device, mark):
    lowered = cinn.jit(lambda x, w: np.tanh(x @ w)).lower(
        np.ones((64, 32), "f4"), np.ones((32, 16), "f4"), target=device
    )
    (kernel,) = lowered.kernels
    assert mark in lowered.source
    assert all(kernel.name in text for text in (lowered.source, lowered.as_text(), lowered.to_dot()))
    assert "call matmul(in0, in1)  # test_compiler.py:" in lowered.as_text()
    assert lowered.to_dot().startswith("digraph")
    assert lowered.to_dot().count("->") == 5
    assert len(lowered.instructions) == 2
