"""A wheel and a git URL each install the one name `cinn`, which works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ["cinn", "prim", "tracer", "lowering"]
PROGRAM = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
import numpy as np, cinn
for target in ("cpu", "cuda-sim"):
    slope = cinn.jit(cinn.grad(lambda x: (np.clip(x @ x, 0, 99) ** 2).sum()), target=target)(np.eye(32))
    assert slope[0, 0] == 4, slope
print(cinn.prim.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_is_complete_and_works_elsewhere(way, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    for name in SOURCES:
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    files = {path.relative_to(copy) for name in SOURCES[1:] for path in (copy / name).rglob("*") if path.is_file()}
    files |= {Path(top, name).relative_to(copy / "cinn") for top, _, names in os.walk(copy / "cinn") for name in names}

    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if way == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, copy)
        (source,) = tmp_path.glob("cinn-*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *command)
        source = f"git+{copy.as_uri()}"
    run(*pip, "install", *offline, "--no-compile", "--target", site, source)

    assert [path.name for path in site.iterdir() if not path.name.endswith("dist-info")] == ["cinn"]
    assert {path.relative_to(site / "cinn") for path in (site / "cinn").rglob("*") if path.is_file()} == files
    printed = run(sys.executable, "-c", PROGRAM, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert printed.startswith(str(site))
