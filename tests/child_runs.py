"""Runs Python, or pytest, in another process."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]


def child(*arguments, **variables):
    """The output of a run that must succeed. The driver's double can be imported there."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests/lowering/cuda"), str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": path} | variables, "timeout": 400}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]
    return result.stdout


def assert_cases_pass(cases, on_double, **variables):
    """On the double, every test in the file must run. A real GPU skips those that look inside the double."""
    with tempfile.TemporaryDirectory() as folder:
        report, plugins = Path(folder, "report.xml"), ["-p", "driver_double"] * on_double
        child("-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *plugins, cases, **variables)
        found = ElementTree.parse(report).findall(".//testcase")
    skipped = [case.get("name") for case in found if case.find("skipped") is not None]
    assert len(skipped) < len(found) and not (on_double and skipped), f"{cases} skipped {skipped}"
