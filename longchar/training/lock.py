"""Keeps a second launch out of a workdir."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from longchar.errors import UserError
from longchar.locks import file_lock
from longchar.paths import is_remote, make_folder
from longchar.periodic import every

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10.0
_RELEASED = b"released"


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            if is_remote(workdir) or not stack.enter_context(file_lock(workdir / ".lock", False)):
                stack.enter_context(_lease(workdir / "leases"))
        except (BlockingIOError, FileExistsError):
            raise UserError(f"another run is using {workdir}") from None
        yield


@contextlib.contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """Where there are no locks, the highest numbered file holds it for as long as that changes.

    Only one launch can create the next number.
    """
    make_folder(folder)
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
