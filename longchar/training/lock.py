"""Keeps a second launch out of a workdir."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from longchar.errors import UserError
from longchar.paths import is_remote
from longchar.periodic import every

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10.0
_RELEASED = b"released"


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(
                _lease(workdir / "leases")
                if is_remote(workdir)
                else filelock.FileLock(workdir / ".lock", blocking=False)
            )
        except (filelock.Timeout, FileExistsError):
            raise UserError(f"another run is using {workdir}") from None
        yield


@contextlib.contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """A bucket has no locks. The highest numbered file holds it for as long as that file changes.

    Only one launch can create the next number.
    """
    number = max((int(path.name) for path in folder.glob("*") if path.name.isdecimal()), default=0)
    if number and (beat := (folder / str(number)).read_bytes()) != _RELEASED:
        log.info("Waiting to see whether the last launch is still running")
        time.sleep(3 * HEARTBEAT_SECONDS)
        if (folder / str(number)).read_bytes() not in (beat, _RELEASED):
            raise FileExistsError
    own, successor = folder / str(number + 1), folder / str(number + 2)
    with own.open("xb") as file:
        file.write(b"started")

    def keep_beating() -> None:
        with contextlib.suppress(Exception):  # The next beat may get through.
            if successor.exists():
                log.error("error: another run has taken over %s", folder.parent)
                os._exit(1)  # Unwinding would finish a save, into the other run's folder.
            own.write_bytes(str(time.time()).encode())

    try:
        with every(HEARTBEAT_SECONDS, keep_beating):
            yield
    finally:
        own.write_bytes(_RELEASED)
