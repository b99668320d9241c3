"""Saving a run's kernels to a file, and running the user's edited copy of that file in their place."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from cinn.prim.base.errors import CompileError
from cinn.prim.base.locks import Lock

SAVE_VARIABLES = ("CINN_SOURCE_CODE_SAVE_PATH", "FLAGS_cinn_source_code_save_path")
CUSTOM_VARIABLES = ("CINN_CUSTOM_CODE_PATH", "FLAGS_cinn_custom_code_path")
_SUFFIXES = {"//": ".cu", ";": ".ll"}

_lock = Lock()
_saved: dict[Path, tuple[str, dict[str, None], dict[str, str]]] = {}  # comment marker, shared pieces, kernels
_accounted_for: set[tuple[Path, str]] = set()  # files that have matched a kernel, or have been warned about


@dataclass(frozen=True)
class EditedFile:
    """The user's file. Compile `text` whole, and take the kernels in `names` from the result.

    Cache that result under `digest` or under the text, never under a kernel's name.
    """

    path: Path
    text: str
    names: frozenset[str]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Reports a compiler's complaint as one about this file."""
        try:
            yield
        except (CompileError, RuntimeError) as error:  # llvmlite raises the latter.
            message = error.problem if isinstance(error, CompileError) else error
            advice = f"Correct the file, or unset {CUSTOM_VARIABLES[0]}."
            raise CompileError(f"{self.path} does not compile:\n{message}", advice=advice) from None


def save(comment: str, kernels: Mapping[str, str], shared: Iterable[str] = ()) -> None:
    """Adds kernels, by name, to the saved file, if one was asked for.

    `shared` holds the declarations and helpers that they need. Equal pieces are written once, before all kernels.
    """
    path = _path(SAVE_VARIABLES)
    if path is None or path == _path(CUSTOM_VARIABLES):  # Saving there would destroy the user's edits.
        return
    with _lock:
        if path in _saved and _saved[path][0] != comment:  # One file cannot be valid in two languages.
            path = path.with_name(path.name + _SUFFIXES[comment])
        _, pieces, known = _saved.setdefault(path, (comment, {}, {}))
        pieces.update(dict.fromkeys(shared))
        known.update(kernels)
        header = f"{comment} Kernels saved by cinn. Edit their bodies, then set {CUSTOM_VARIABLES[0]} to this file."
        text = "\n\n".join(part.strip("\n") for part in (header, *pieces, *known.values())) + "\n"
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise CompileError(f"Cannot save the kernels' source to {path}: {error.strerror}.") from None


def edited(comment: str, names: Iterable[str]) -> EditedFile | None:
    """The user's file, if there is one in this language, with those of `names` that it defines (perhaps none)."""
    path = _path(CUSTOM_VARIABLES)
    wanted = frozenset(names)
    if path is None or not wanted:
        return None
    text = _read(path)
    foreign = text.lstrip().startswith(tuple(marker for marker in _SUFFIXES if marker != comment))
    code = "" if foreign else re.sub(rf"{comment}[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)
    file = EditedFile(path, text, wanted.intersection(re.findall(r'(\w+)"?\s*\(', code)))
    with _lock:
        first = (path, file.digest) not in _accounted_for
        _accounted_for.add((path, file.digest))
    if first and not file.names:
        examples = ", ".join(sorted(wanted)[:3])
        warnings.warn(
            f"{path} matches no kernel of this program ({examples}), so the generated kernels run. "
            f"Names change with shapes and dtypes: save the file again with {SAVE_VARIABLES[0]}.",
            stacklevel=2,
        )
    return None if foreign else file


def fingerprint() -> tuple[Path | None, str | None]:
    """What a cache of compiled programs must add to its keys, so that it neither hides an edit nor skips a save."""
    custom = _path(CUSTOM_VARIABLES)
    return _path(SAVE_VARIABLES), None if custom is None else hashlib.sha256(_read(custom).encode()).hexdigest()


def _path(variables: tuple[str, ...]) -> Path | None:
    value = next(filter(None, map(os.environ.get, variables)), None)
    return None if value is None else Path(os.path.realpath(os.path.expanduser(value)))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CompileError(f"Cannot read {path}, which {CUSTOM_VARIABLES[0]} names: {reason}.") from None
