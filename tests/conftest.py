"""What all the tests share: the targets, a cache folder of their own, Hypothesis's settings, and the verifier."""

import os
import shutil
import tempfile

import hypothesis
import pytest

from cinn.lowering import pipeline
from cinn.lowering.ir.verify import verify
from cinn.prim.core import graph

TARGETS = os.environ.get("CINN_TEST_TARGETS", "cpu,cuda-sim").replace(",", " ").split()

hypothesis.settings.register_profile(
    "cinn",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    phases=["explicit", "generate"],  # Shrinking can take minutes. `python -m tests.fuzz` shrinks what it finds.
)
hypothesis.settings.load_profile("cinn")


def pytest_configure(config):
    folder = os.environ["CINN_CACHE_DIR"] = tempfile.mkdtemp(prefix="cinn-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("JAX_ENABLE_X64", "1")


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Runs the test once for each target, which is made the default."""
    monkeypatch.setenv("CINN_TARGET", request.param)
    return request.param


@pytest.fixture(autouse=True, scope="session")
def verify_every_graph_and_program():
    """Every trace, transform and pass on graphs ends by closing a scope, and the pipeline shows each program."""
    close = graph.Scope.close

    def close_and_verify(scope, inputs, outputs):
        made, captured = close(scope, inputs, outputs)
        graph.verify(made)
        return made, captured

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph.Scope, "close", close_and_verify)
        patch.setattr(pipeline, "observers", [verify])
        yield
