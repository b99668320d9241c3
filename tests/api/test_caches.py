import gc
import json
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import cinn
from cinn._private import dispatching
from cinn.lowering import compiler
from cinn.lowering.cache import disk_cache
from cinn.lowering.cpu.llvm import native

ROOT = Path(__file__).parents[2]
SCENES = ["reuse cpu", "reuse cuda", "reuse cuda-sim", "crowd", "interrupted SIG_DFL", "interrupted SIG_IGN"]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("cache_scenes.py"), *SCENES]
    environment, folder = os.environ | {"PYTHONPATH": str(ROOT)}, tmp_path_factory.mktemp("scenes")
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", ["cpu", "cuda", "cuda-sim"])
def test_a_later_process_compiles_only_kernels_that_no_program_has_had(outcomes, name):
    assert outcomes[f"reuse {name}"] == [3, 0, 0, 1, 2]


def test_eight_processes_at_once_are_right_and_leave_a_whole_cache(outcomes):
    counts, afterwards = outcomes["crowd"]
    assert len(counts) == 8 and set(counts) <= {0, 1, 2, 3} and max(counts) > 0 and afterwards == 0


def test_a_process_killed_while_writing_leaves_only_a_draft(outcomes):
    assert outcomes["interrupted SIG_DFL"] == [f"exit {-signal.SIGXFSZ}", [".cinn-draft", ".cinn-tally"], 3, 0]


def test_a_full_disk_changes_no_result_and_leaves_no_entry(outcomes):
    assert outcomes["interrupted SIG_IGN"] == [3, [".cinn-tally"], 3, 0]


def compiled_anew(number):
    """How many kernels a new function compiles, once nothing in memory can serve it."""
    gc.collect()
    f = cinn.jit(lambda x: x * number, target="cpu")
    assert f(np.ones(3)).tolist() == [number] * 3
    return f.cache_info().kernels_compiled


def test_a_truncated_kernel_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("CINN_CACHE_DIR", str(tmp_path))
    assert [compiled_anew(1.625), compiled_anew(1.625)] == [1, 0]
    for entry in tmp_path.glob("*.cinn"):
        os.truncate(entry, entry.stat().st_size // 2)
    assert [compiled_anew(1.625), compiled_anew(1.625)] == [1, 0]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (native.llvmlite, "__version__", "0.0"),
        (native, "_OPTIONS", (1, "pic", "small")),
        (native.HOST, "absent", {"?"}),
    ],
)
def test_another_compiler_or_processor_has_entries_of_its_own(tmp_path, monkeypatch, owner, name, value):
    monkeypatch.setenv("CINN_CACHE_DIR", str(tmp_path))
    assert compiled_anew(1.875) == 1
    monkeypatch.setattr(owner, name, value)
    assert compiled_anew(1.875) == 1


def test_a_folder_that_cannot_exist_turns_the_cache_off(monkeypatch):
    monkeypatch.setenv("CINN_CACHE_DIR", os.devnull)
    assert [compiled_anew(2.375), compiled_anew(2.375)] == [1, 1]


def test_the_default_folder_is_the_users(monkeypatch):
    monkeypatch.delenv("CINN_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert disk_cache.folder().is_relative_to(Path.home()) and disk_cache.folder().name == "cinn"


def test_a_dropped_function_frees_its_code_and_its_arrays(target):
    def make(captured):
        return cinn.jit(lambda x: x * captured + np.sqrt(np.arange(4001.0)) * 1.125)

    f, x = make(captured := np.ones(4001)), cinn.device_put(np.ones(4001))
    result = f(x)
    ((entry,),) = f._entries.values()
    executable = entry.lowered.compile()
    held = [captured, x, executable, entry.lowered.program, *entry.lowered.program.buffers]
    held += [step.code for step in executable.work] if target == "cpu" else getattr(executable, "_modules", {}).values()
    references = list(map(weakref.ref, held))
    del f, x, captured, entry, executable, held
    gc.collect()
    assert [reference() for reference in references if reference() is not None] == []
    assert cinn.device_put(result, "cpu")[4] == 3.25


def test_living_functions_with_one_graph_share_their_program():
    f, g = (cinn.jit(lambda x: x - 2.625, target="cpu") for _ in range(2))
    assert f(np.ones(2)).tolist() == g(np.ones(2)).tolist()
    assert len({entry.lowered for h in (f, g) for entries in h._entries.values() for entry in entries}) == 1


def test_a_function_keeps_a_bounded_number_of_traces(monkeypatch):
    monkeypatch.setattr(dispatching, "_MOST_SIGNATURES", 2)
    monkeypatch.setattr(dispatching, "_MOST_TRACES", 2)
    f = cinn.jit(lambda x, tag: x, target="cpu")
    for size, tag in [(1, "a"), (2, "a"), (3, "a"), (3, "b"), (3, "c")]:
        f(np.ones(size), tag)
    assert [len(entries) for entries in f._entries.values()] == [1, 2]


@pytest.mark.parametrize(("limit", "value"), [("RECENT_PROGRAMS", 2), ("RECENT_BYTES", 2 * 8000 + 100)])
def test_a_compiler_keeps_added_graphs_and_a_bounded_number_of_others(monkeypatch, limit, value):
    monkeypatch.setattr(compiler, limit, value)
    owner, constants = cinn.Compiler(), np.random.default_rng(0).random((5, 1000)).tolist()
    graphs = [cinn.make_graph(lambda x, numbers=numbers: x + np.array(numbers))(np.ones(1000)) for numbers in constants]
    owner.add_graph(graphs[0])
    references = [weakref.ref(owner.lower(graph)) for graph in graphs]
    gc.collect()
    assert [reference() is not None for reference in references] == [True, False, False, True, True]
