"""The folder for what can be made again: indexed corpora and compiled programs."""

import contextlib
import os
import shutil
import time
from pathlib import Path

UNUSED_DAYS = 30


def cache_folder(name: str) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("LONGCHAR_CACHE") or user_cache / "longchar") / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def prune_cache(root: Path) -> None:
    """Removes what has not been used for `UNUSED_DAYS`."""
    oldest = time.time() - UNUSED_DAYS * 24 * 3600
    # Only longchar's own names, since the cache may be a folder with other things in it.
    digest = "[0-9a-f]" * 32
    for pattern in "compiled/*-cache", "compiled/*-atime", f"corpora/{digest}*", f"locks/{digest}":
        for entry in root.glob(pattern):
            with contextlib.suppress(OSError):  # Another process may be pruning too.
                facts = entry.stat()
                if max(facts.st_mtime, facts.st_atime if entry.is_file() else 0) < oldest:
                    remove(entry)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
