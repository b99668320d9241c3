import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cinn.__main__ import main
from cinn.lowering.cache import disk_cache


def test_it_shows_versions_and_says_what_a_target_lacks(tmp_path):
    hidden = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "CINN_CACHE_DIR": str(tmp_path)}
    command, root = [sys.executable, "-m", "cinn"], Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, env=os.environ | hidden, capture_output=True, text=True, check=True)
    facts = dict(line.split(None, 1) for line in output.stdout.splitlines() if line.startswith("  "))
    assert facts["numpy"] == np.__version__ and facts["folder"] == str(tmp_path)
    assert facts["cpu"].startswith("usable")
    assert facts["cuda"].startswith("not usable: The target 'cuda' needs")
    assert facts["cuda-sim"].startswith("not usable") and "g++" in facts["cuda-sim"]


def test_it_shows_and_clears_the_cache_and_nothing_else(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CINN_CACHE_DIR", str(tmp_path))
    (tmp_path / "thesis.tex").write_text("years of work")
    disk_cache.store(["a", "b"], b"code")
    disk_cache.store("c", b"code")
    assert main(["cache"]) == 0 and "2 entries (8.19 kB)" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and "Deleted 2 entries" in capsys.readouterr().out
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_a_folder_that_does_not_exist_is_empty_and_is_not_made(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CINN_CACHE_DIR", str(tmp_path / "absent"))
    assert main(["cache", "show"]) == main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.count("0 entries") == 2 and not os.listdir(tmp_path)


@pytest.mark.parametrize("action", ["show", "clear"])
def test_a_refused_folder_is_an_error(tmp_path, monkeypatch, capsys, action):
    monkeypatch.setenv("CINN_CACHE_DIR", str(tmp_path))
    tmp_path.chmod(0o777)
    assert main(["cache", action]) == 1 and "chmod go-w" in capsys.readouterr().err
