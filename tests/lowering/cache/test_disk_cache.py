import errno
import os
import stat
import time

import pytest

from cinn.lowering.cache import disk_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CINN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files(folder):
    return sorted(folder.glob("*.cinn"))


def path_of(folder, key):
    return folder / (disk_cache._digest(key).hex() + ".cinn")


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def refuse(number):
    def call(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return call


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
    (entry,) = files(folder)
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(entry.stat().st_mode)) == (0o700, 0o600)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: b"",
        lambda data: data[:-1] + b"?",
        lambda data: data + b"?",
        lambda _: b"foreign" * 99,
    ],
)
def test_a_damaged_entry_is_made_again(folder, damage):
    disk_cache.store("key", b"code")
    (entry,) = files(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("key", lambda: b"fresh") == b"fresh"
    assert disk_cache.load("key") == b"fresh"


def test_one_entry_cannot_pass_for_another(folder):
    disk_cache.store("a", b"code of a")
    disk_cache.store("b", b"code of b")
    first, second = files(folder)
    second.write_bytes(first.read_bytes())
    assert [disk_cache.load("a"), disk_cache.load("b")] in ([b"code of a", None], [None, b"code of b"])


def test_an_entry_that_others_may_write_is_ignored(folder):
    disk_cache.store("key", b"code")
    files(folder)[0].chmod(0o666)
    assert disk_cache.load("key") is None


def test_an_unusable_folder_only_means_making_it_again(folder):
    folder.write_text("a file, not a folder")
    assert [cached("key", lambda made=made: made) for made in (b"1", b"2")] == [b"1", b"2"]


def test_a_failed_write_leaves_nothing_behind(folder, monkeypatch):
    monkeypatch.setattr(os, "replace", refuse(errno.ENOSPC))
    assert cached("key", lambda: b"code") == b"code"
    assert disk_cache.entries() == []


def test_a_read_only_folder_is_still_read(folder, monkeypatch):
    disk_cache.store("old", b"code")
    age(path_of(folder, "old"), 10**6)
    real = os.open  # Permissions would not stop root.
    monkeypatch.setattr(os, "open", lambda *a, **k: (refuse(errno.EROFS) if a[1] & os.O_WRONLY else real)(*a, **k))
    monkeypatch.setattr(os, "utime", refuse(errno.EROFS))
    disk_cache.store("new", b"code")
    assert disk_cache.load_all(["old", "new"]) == {"old": b"code"}


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink(path.parent.parent / "elsewhere", path)])
def test_what_is_no_regular_file_is_no_entry(folder, make):
    disk_cache.store("key", b"code")
    path_of(folder, "key").rename(elsewhere := folder.parent / "elsewhere")
    before = elsewhere.read_bytes()
    make(path_of(folder, "key"))
    assert cached("key", lambda: b"fresh") == b"fresh"
    assert elsewhere.read_bytes() == before


@pytest.mark.parametrize("fault", ["group", "world", "owner"])
def test_a_folder_that_others_can_write_to_is_refused_with_one_warning(folder, monkeypatch, fault):
    disk_cache.store("key", b"code")
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        folder.chmod({"group": 0o770, "world": 0o1707}[fault])
    with pytest.warns(UserWarning, match="Another user can write to") as caught:
        assert disk_cache.load("key") is None
        disk_cache.store("other", b"code")
    assert len(caught) == 1 and len(files(folder)) == 1


@pytest.mark.parametrize("links", [True, False])
def test_an_entry_answers_to_each_of_its_keys(folder, monkeypatch, links):
    disk_cache.store("b", b"earlier")
    if not links:
        monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    disk_cache.store(["a", "b", "c"], b"module")
    assert [disk_cache.load(key) for key in "abcd"] == [b"module"] * 3 + [None]
    found = disk_cache.load_all("acd")
    assert list(found) == ["a", "c"] and found["a"] is found["c"]
    assert len(disk_cache.entries()) == (1 if links else 3)


def test_it_stays_within_its_limit_and_is_seldom_listed(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 100 * 4096)
    listings, real = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda home: listings.append(home) or real(home))
    for number in range(300):
        disk_cache.store([f"{number}", f"{number} too"], bytes(3000))
        assert len(real(folder)) <= 2 * 100 + 1
    assert len(listings) <= 10 and len(disk_cache.entries()) >= 75


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 8 * 4096)
    for number in range(8):
        disk_cache.store(f"{number}", b"code")
        age(path_of(folder, f"{number}"), 10**6 - number)
    disk_cache.load("0")
    disk_cache.store("8", b"code")
    assert sorted(disk_cache.load_all("012345678")) == list("0345678")


def test_a_lost_tally_is_counted_again_and_abandoned_drafts_go(folder, monkeypatch):
    for number in range(20):
        disk_cache.store(f"{number}", b"code")
    abandoned, in_progress = (folder / (digit * 64 + ".cinn-draft") for digit in "01")
    abandoned.write_bytes(b"half")
    age(abandoned, 10**6)
    in_progress.write_bytes(b"half")
    (folder / "blocks.cinn-tally").unlink()
    disk_cache.store("new", b"code")
    assert (abandoned.exists(), in_progress.exists()) == (False, True)
    assert (folder / "blocks.cinn-tally").stat().st_size == len(disk_cache.entries()) == 22


def test_an_entry_that_would_crowd_out_the_rest_is_not_kept(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 8 * 4096)
    disk_cache.store("key", bytes(3 * 4096))
    assert disk_cache.load("key") is None


def test_eviction_and_clearing_leave_other_files_alone(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 4 * 4096)
    (folder / "inner").mkdir(parents=True)
    folder.chmod(0o700)
    like_ours = "a" * 64 + ".cinn"
    others = [folder / name for name in ("notes.txt", "model.cinn", like_ours + ".bak", f"inner/{like_ours}")]
    for path in others:
        path.write_bytes(bytes(10**5))
        age(path, 10**7)
    (folder / like_ours).symlink_to(others[0])
    before = set(folder.rglob("*"))
    for number in range(20):
        disk_cache.store(f"{number}", b"code")
    assert disk_cache.clear()
    assert set(folder.rglob("*")) == before
