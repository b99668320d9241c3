import os

import pytest

from cinn.lowering.cpu.llvm.host import HOST, X86_LEVELS, Host, pretend
from cinn.lowering.library.threads import cgroup_quota, thread_count
from cinn.prim.base.errors import TargetError


@pytest.mark.parametrize(
    ("level", "expected"), [("sse2", (16, 16, False)), ("avx2", (32, 16, True)), ("avx512", (64, 32, True))]
)
def test_vectors_follow_the_features(level, expected):
    host = Host("x86_64-unknown-linux-gnu", *X86_LEVELS[level])
    assert (host.vector_bytes, host.vector_registers, host.has_fma) == expected


def test_pretending_ends_with_its_block():
    real = HOST.key
    with pretend(Host("arm64-apple-darwin", "apple-m1", frozenset())):
        assert (HOST.vector_bytes, HOST.vector_registers, HOST.has_fma) == (16, 32, True)
    assert HOST.key == real


def test_thread_count_comes_from_the_environment_or_the_machine(monkeypatch):
    monkeypatch.setenv("CINN_NUM_THREADS", " 5 ")
    assert thread_count() == 5
    monkeypatch.delenv("CINN_NUM_THREADS")
    assert 1 <= thread_count() <= os.cpu_count()


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "1025", "²", "9" * 5000], ids=lambda text: text[:8])
def test_a_bad_thread_count_is_refused(monkeypatch, text):
    monkeypatch.setenv("CINN_NUM_THREADS", text)
    with pytest.raises(TargetError, match="CINN_NUM_THREADS"):
        thread_count()


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_container_quota_is_rounded_up(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cgroup_quota(tmp_path) == cores
