"""Locks between processes, which the system releases however their holder ends."""

import contextlib
import errno
import fcntl
from collections.abc import Iterator
from pathlib import Path

_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


@contextlib.contextmanager
def file_lock(path: Path, waits: bool) -> Iterator[bool]:
    """Gives False on a file system without locks, such as Lustre by default.

    Unless it `waits`, it raises `BlockingIOError` where another holds the lock.
    """
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            is_locked = True
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            is_locked = False
        yield is_locked
