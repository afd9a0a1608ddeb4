"""Writes that leave either the old file or the whole new one, and no drafts behind."""

import contextlib
import json
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longchar.cache import cache_folder, remove
from longchar.errors import UserError
from longchar.paths import is_remote

# After this long without a write, a draft from another machine counts as abandoned.
_ABANDONED_SECONDS = 24 * 3600
_DRAFT = re.compile(r"\..+?\.(\d{1,8})(?:@(.*))?\.partial")

_own_drafts: set[Path] = set()


@contextlib.contextmanager
def draft_beside(path: Path) -> Iterator[Path]:
    """A name for a scratch file or folder. If a kill leaves it, the next one there removes it."""
    for other in path.parent.glob(".*.partial"):
        with contextlib.suppress(OSError):
            if _is_abandoned(other):
                remove(other)
    draft = path.with_name(f".{path.name[:40]}.{os.getpid()}@{socket.gethostname()}.partial")
    _own_drafts.add(draft)
    try:
        remove(draft)
        yield draft
    finally:
        remove(draft)
        _own_drafts.discard(draft)


def remove_own_drafts() -> None:
    for draft in list(_own_drafts):
        remove(draft)


def _is_abandoned(draft: Path) -> bool:
    if not (match := _DRAFT.fullmatch(draft.name)):
        return False
    if match[2] == socket.gethostname():
        try:
            os.kill(int(match[1]), 0)
        except ProcessLookupError:
            return True
    written = max(path.stat().st_mtime for path in [draft, *draft.rglob("*")])
    return time.time() > written + _ABANDONED_SECONDS


@contextlib.contextmanager
def naming_failures(path: Path | str) -> Iterator[None]:
    """A failed write, such as one to a full disk, does not say where it went."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None


def append(path: Path, content: bytes) -> None:
    """A file in a bucket cannot grow, and is written afresh."""
    if not is_remote(path):
        with naming_failures(path), path.open("ab") as file:
            file.write(content)
        return
    try:
        path.write_bytes((path.read_bytes() if path.exists() else b"") + content)
    except Exception as error:  # The client has retried, and has classes of its own.
        raise UserError(f"cannot write {path}: {error}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` if nothing is raised."""
    with naming_failures(path):
        if is_remote(path):
            with draft_beside(cache_folder("scratch") / path.name) as draft:
                yield draft
                path.write_bytes(draft.read_bytes())
        elif is_stream(path):
            yield path
        else:
            target = path.resolve()  # A link stays a link.
            with draft_beside(target) as draft:
                yield draft
                if target.exists():
                    shutil.copymode(target, draft)
                draft.replace(target)


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which must be written and not replaced, even if it leads to a file."""
    is_descriptor = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (path.exists() and not path.is_file() and not path.is_dir())


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8")


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")
