"""Compiled code kept on disk between runs. Any failure just means compiling again."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("CINN_CACHE_DIR") or platformdirs.user_cache_dir("cinn"))


def load(key: str) -> bytes | None:
    """What was stored under `key`, if it is there and intact. A key must hold all that its content depends on."""
    name = _name(key)
    with suppress(OSError), open(folder() / name, "rb") as file:
        # The content will be run, so it must not be something that another user could have written.
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            checksum, content = file.read(_DIGEST_BYTES), file.read()
            if checksum == _checksum(name, content):
                return content
    return None


def store(key: str, content: bytes) -> None:
    name, home = _name(key), folder()
    with suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=home, suffix=".draft")  # readable by its owner alone
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(name, content) + content)
            os.replace(draft, home / name)
        except BaseException:
            os.unlink(draft)
            raise


def _name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest() + ".bin"


def _checksum(name: str, content: bytes) -> bytes:
    """Covers the name too, so that one entry cannot pass for another."""
    return hashlib.sha256(name.encode() + content).digest()
