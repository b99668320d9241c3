"""Compiled code kept on disk between runs. Any failure just means compiling again.

An entry is one file: a checksum, the digests of the keys that it answers to, and the content. Kernels that were
compiled together share one entry, which has a hard link for each key. No process ever locks or waits.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 500_000_000

_FORMAT = b"cinn cache 1\n"
_DIGEST_BYTES = 32
_BLOCK_BYTES = 4096
_ENTRY, _DRAFT = ".cinn", ".cinn-draft"
_OURS = re.compile(rf"[0-9a-f]{{64}}(\{_ENTRY}|\{_DRAFT})")
# It grows by a byte for each block written, so its length tells when to evict, and nobody need list the folder.
_TALLY = "blocks.cinn-tally"
_LONG_AGO = 3600  # seconds; by then a draft's writer is dead, and a used entry's time is worth renewing

_warned_about: set[Path] = set()


class Entry(NamedTuple):
    """A file of ours, under all of its names."""

    names: list[str]
    nbytes: int
    last_used: float


class UnsafeFolder(OSError):
    """Another user could put code into the folder."""


def folder() -> Path:
    if chosen := os.environ.get("CINN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return Path(platformdirs.user_cache_dir("cinn"))


def load(key: str) -> bytes | None:
    """What was stored under `key`, if it is there and intact. A key must hold all that its content depends on."""
    return load_all([key]).get(key)


def load_all(keys: Iterable[str]) -> dict[str, bytes]:
    """The contents that are there. Keys of one entry cost one read, and give the same object."""
    wanted = {_digest(key): key for key in keys}
    found: dict[str, bytes] = {}
    with _tolerant(), _opened() as home:
        for digest, key in wanted.items():
            if key not in found:
                digests, content = _read(home, digest)
                found.update((wanted[other], content) for other in digests if other in wanted)
    return found


def store(keys: str | Sequence[str], content: bytes) -> None:
    """Keeps `content` under one key or several."""
    digests = [_digest(key) for key in ([keys] if isinstance(keys, str) else keys)]
    body = b"".join([len(digests).to_bytes(4, "little"), *digests, content])
    data = hashlib.sha256(_FORMAT + body).digest() + body
    if len(data) > MAX_BYTES // 4:
        return
    names = list(dict.fromkeys(digest.hex() + _ENTRY for digest in digests))
    with _tolerant(), _opened(create=True) as home:
        with _drafted(home, data, names[0]) as draft:
            unlinked = [name for name in names[1:] if not _link(home, draft, name)]
        for name in unlinked:  # Some file systems have no links.
            with _drafted(home, data, name):
                pass


def entries() -> list[Entry]:
    """Raises OSError if the folder exists and cannot be used."""
    with suppress(FileNotFoundError), _opened() as home:
        return _entries(home)
    return []


def clear() -> list[Entry]:
    """Deletes the entries, and nothing else, and gives them. Raises OSError if it cannot."""
    with suppress(FileNotFoundError), _opened() as home:
        found = _entries(home)
        for name in [*(name for entry in found for name in entry.names), _TALLY]:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=home)
        return found
    return []


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextmanager
def _tolerant() -> Iterator[None]:
    try:
        yield
    except UnsafeFolder as error:
        if (path := folder()) not in _warned_about:
            _warned_about.add(path)
            warnings.warn(f"Compiled kernels are not cached on disk. {error}", stacklevel=1)
    except OSError:
        pass


@contextmanager
def _opened(create: bool = False) -> Iterator[int]:
    """The folder's descriptor. Files are reached through it, so that the folder in use is the one that was checked."""
    if os.name != "posix":
        raise OSError("The disk cache needs POSIX permissions.")
    path = folder()
    if create and not path.exists():
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    home = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(os.fstat(home)):
            raise UnsafeFolder(
                f"Another user can write to {path}, and its entries are code. "
                "Run `chmod go-w` on it if it is yours, or set CINN_CACHE_DIR to a folder that is."
            )
        yield home
    finally:
        os.close(home)


def _open(home: int, name: str, flags: int) -> int:
    """Neither follows a symbolic link nor waits at a pipe."""
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=home)


def _read(home: int, digest: bytes) -> tuple[list[bytes], bytes]:
    """The digests and the content of an entry. There are no digests unless it is intact and answers to `digest`."""
    with suppress(OSError):
        descriptor = _open(home, digest.hex() + _ENTRY, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= MAX_BYTES:
                data = os.read(descriptor, status.st_size)
                checksum, body = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
                if checksum == hashlib.sha256(_FORMAT + body).digest():
                    end = 4 + _DIGEST_BYTES * int.from_bytes(body[:4], "little")
                    digests = [body[at : at + _DIGEST_BYTES] for at in range(4, min(end, len(body)), _DIGEST_BYTES)]
                    if digest in digests:
                        if time.time() - status.st_mtime > _LONG_AGO:
                            with suppress(OSError):
                                os.utime(descriptor)
                        return digests, body[end:]
        finally:
            os.close(descriptor)
    return [], b""


@contextmanager
def _drafted(home: int, data: bytes, name: str) -> Iterator[str]:
    """Writes a file and then renames it to `name`. Nothing is flushed: what a power cut tears, the checksum rejects."""
    _make_room(home, _blocks(len(data)))
    draft = os.urandom(_DIGEST_BYTES).hex() + _DRAFT
    try:
        with open(_open(home, draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
            file.write(data)
        yield draft
        os.replace(draft, name, src_dir_fd=home, dst_dir_fd=home)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=home)
        raise


def _link(home: int, draft: str, name: str) -> bool:
    with suppress(OSError):
        os.unlink(name, dir_fd=home)
    with suppress(OSError):
        os.link(draft, name, src_dir_fd=home, dst_dir_fd=home)
        return True
    return False


def _make_room(home: int, blocks: int) -> None:
    tally = _open(home, _TALLY, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    try:
        counted = os.fstat(tally).st_size
        if not counted or (counted + blocks) * _BLOCK_BYTES > MAX_BYTES:  # A new tally may follow a deleted one.
            os.ftruncate(tally, 0)  # Before the listing, so that another process's entry is counted twice at worst.
            blocks += _evict(home)
        os.write(tally, bytes(blocks))
    finally:
        os.close(tally)


def _evict(home: int) -> int:
    """Keeps the most recently used entries, up to three quarters of the limit, and gives their number of blocks."""
    seen = kept = 0
    for entry in sorted(_entries(home), key=lambda entry: -entry.last_used):
        abandoned = entry.names[0].endswith(_DRAFT) and time.time() - entry.last_used > _LONG_AGO
        seen += 0 if abandoned else entry.nbytes
        if abandoned or seen > MAX_BYTES * 3 // 4:
            for name in entry.names:
                with suppress(OSError):
                    os.unlink(name, dir_fd=home)
        else:
            kept = seen
    return _blocks(kept)


def _entries(home: int) -> list[Entry]:
    by_inode: dict[int, Entry] = {}
    for name in filter(_OURS.fullmatch, os.listdir(home)):
        with suppress(FileNotFoundError):
            status = os.stat(name, dir_fd=home, follow_symlinks=False)
            if stat.S_ISREG(status.st_mode):
                entry = Entry([], _blocks(status.st_size) * _BLOCK_BYTES, status.st_mtime)
                by_inode.setdefault(status.st_ino, entry).names.append(name)
    return list(by_inode.values())


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES)
