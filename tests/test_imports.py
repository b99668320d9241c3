import ast
import graphlib
import pathlib
import subprocess
import sys
import tomllib
from collections import Counter

import pytest

ROOT = pathlib.Path(__file__).parent.parent
MAY_IMPORT = {"prim": {"prim"}, "tracer": {"prim", "tracer"}, "lowering": {"prim", "lowering"}}
# The folders of each package. One imports only those before it, and the files beside them come last.
LAYERS = {
    "prim": "base symbolic core ops transforms composites routines control distributed passes",
    "tracer": "core transforms control dispatch numpy lax scipy nn random syntax capture flow staging distributed "
    "jaxpr",
    "tracer.numpy": "basics arrays numerics",
    "lowering": "ir cache library passes fusion memory strips loops report cpu cuda",
    "lowering.cpu": "llvm math codegen schedule matmul fourier runtime",
    "lowering.cuda": "codegen schedule simulator compile runtime",
}
MODULES = {
    ".".join(("cinn", *path.relative_to(ROOT).with_suffix("").parts[top == "cinn" :])).removesuffix(".__init__"): path
    for top in ("cinn", *MAY_IMPORT)
    for path in (ROOT / top).rglob("*.py")
}


def imported(module, with_types=True):
    """The modules of ours that one imports, inside functions too."""
    tree = ast.parse(MODULES[module].read_text())
    if not with_types:
        tree.body = [x for x in tree.body if not (isinstance(x, ast.If) and ast.unparse(x.test) == "TYPE_CHECKING")]
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names += [name if (name := f"{node.module}.{x.name}") in MODULES else node.module for x in node.names]
    return {name for name in names if name in MODULES}


def edges(package):
    """The imports that the modules of a package make."""
    return [(a, b) for a in MODULES if f"{a}.".startswith(f"cinn.{package}.") for b in imported(a)]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_the_packages_below_it(package):
    assert edges(package)
    assert [(a, b) for a, b in edges(package) if f"{b}.".split(".")[1] not in MAY_IMPORT[package]] == []


@pytest.mark.parametrize("package", LAYERS)
def test_a_folder_imports_only_the_folders_before_it(package):
    order, prefix = LAYERS[package].split(), f"cinn.{package}."
    assert set(order) == {path.parent.name for path in MODULES[prefix[:-1]].parent.glob("*/__init__.py")}

    def rank(module):
        folder = module.removeprefix(prefix).partition(".")[0]
        return order.index(folder) if folder in order else len(order)

    assert [(a, b) for a, b in edges(package) if b.startswith(prefix) and rank(b) > rank(a)] == []


def test_no_modules_import_each_other():
    """Only to name a type may a module import one that imports it."""
    order = graphlib.TopologicalSorter({module: imported(module, with_types=False) - {module} for module in MODULES})
    assert set(order.static_order()) == set(MODULES)


def test_no_folder_has_more_than_25_files():
    files = [*MODULES.values(), *(ROOT / "tests").rglob("*.py"), *(ROOT / "bench").rglob("*.py")]
    assert {folder: count for folder, count in Counter(path.parent for path in files).items() if count > 25} == {}


def test_each_class_name_has_one_meaning():
    classes = [x for path in MODULES.values() for x in ast.parse(path.read_text()).body if isinstance(x, ast.ClassDef)]
    counts = Counter(cls.name for cls in classes if not cls.name.startswith("_"))
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {module for module, path in MODULES.items() if path.name == "__init__.py"} == set(listed)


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
