import ast
import pathlib
import subprocess
import sys
import tomllib

import pytest

ROOT = pathlib.Path(__file__).parent.parent
MAY_IMPORT = {"prim": {"prim"}, "tracer": {"prim", "tracer"}, "lowering": {"prim", "lowering"}}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_each_layer_imports_only_the_layers_below_it(folder):
    ours = [
        (str(path.relative_to(ROOT)), name)
        for path in (ROOT / folder).rglob("*.py")
        for name in imported(path)
        if name.partition(".")[0] == "cinn"
    ]
    assert ours
    assert [pair for pair in ours if f"{pair[1]}.".split(".")[1] not in MAY_IMPORT[folder]] == []


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [
        path.parent.relative_to(ROOT) for top in ("cinn", *MAY_IMPORT) for path in (ROOT / top).rglob("__init__.py")
    ]
    assert {".".join(("cinn", *folder.parts)).replace("cinn.cinn", "cinn") for folder in folders} == set(listed)


def test_heavy_libraries_are_imported_only_when_needed():
    script = """
import sys, numpy as np, cinn, cinn.testing
loaded = lambda: sorted({"jax", "cupy", "scipy", "llvmlite", "ml_dtypes"} & set(sys.modules))
f = cinn.jit(cinn.grad(lambda x: cinn.numpy.sum(cinn.nn.relu(x))), target="cpu")
cinn.make_graph(f)(np.ones(3))
print(loaded())
f(np.ones(3))
print(loaded())
"""
    output = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert output.stdout.splitlines() == ["[]", "['llvmlite']"]
