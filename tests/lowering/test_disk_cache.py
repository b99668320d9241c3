import stat

import pytest

from cinn.lowering import disk_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CINN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def cached(key, make):
    if (content := disk_cache.load(key)) is None:
        disk_cache.store(key, content := make())
    return content


def test_an_entry_is_made_once(folder):
    assert cached("key", lambda: b"first") == b"first"
    assert cached("key", lambda: b"second") == b"first"
    assert cached("other", lambda: b"second") == b"second"


def test_only_the_owner_can_read_it(folder):
    disk_cache.store("key", b"code")
    (entry,) = folder.iterdir()
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(entry.stat().st_mode)) == (0o700, 0o600)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_made_again(folder, damage):
    disk_cache.store("key", b"code")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("key", lambda: b"fresh") == b"fresh"
    assert disk_cache.load("key") == b"fresh"


def test_one_entry_cannot_pass_for_another(folder):
    disk_cache.store("a", b"code of a")
    disk_cache.store("b", b"code of b")
    first, second = folder.iterdir()
    second.write_bytes(first.read_bytes())
    assert [disk_cache.load("a"), disk_cache.load("b")] in ([b"code of a", None], [None, b"code of b"])


def test_an_entry_that_others_may_write_is_ignored(folder):
    disk_cache.store("key", b"code")
    next(folder.iterdir()).chmod(0o666)
    assert disk_cache.load("key") is None


def test_an_unusable_folder_only_means_making_it_again(folder):
    folder.write_text("a file, not a folder")
    assert [cached("key", lambda made=made: made) for made in (b"1", b"2")] == [b"1", b"2"]


def test_a_failed_write_leaves_nothing_behind(folder, monkeypatch):
    def full(*paths):
        raise OSError("No space left on device")

    monkeypatch.setattr(disk_cache.os, "replace", full)
    assert cached("key", lambda: b"code") == b"code"
    assert not list(folder.iterdir())
