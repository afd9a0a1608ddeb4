"""Starts a command's hosts together, and ends them all when one of them fails."""

import argparse
import concurrent.futures
import contextlib
import os
import signal
import sys
import time
import traceback
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from longchar.atomic import remove_own_drafts
from longchar.errors import UserError
from longchar.periodic import every

_POLL_SECONDS = 1.0


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("many hosts, which all run the same command").add_argument
    add("--multi_host", action="store_true", help="find the others, on a TPU slice or under Slurm")
    add("--coordinator", metavar="ADDRESS:PORT", help="elsewhere: where host 0 listens")
    add("--hosts", type=int, help="with --coordinator: how many there are")
    add("--host", type=int, help="with --coordinator: which one this is, from 0")


def join_hosts(flags: argparse.Namespace) -> bool:
    """Whether the flags name a cluster, which this process has then joined."""
    explicit = [getattr(flags, name, None) for name in ("coordinator", "hosts", "host")]
    is_explicit = explicit != [None] * 3
    if not is_explicit and not getattr(flags, "multi_host", False):
        return False
    if is_explicit and (None in explicit or not 0 <= flags.host < flags.hosts):
        raise UserError("give --coordinator, --hosts, and a --host from 0 to one less than that")
    import jax

    if jax.distributed.is_initialized():
        return True
    # Processes on one machine have no need to listen on its network.
    is_loopback = (flags.coordinator or "").startswith(("127.", "localhost:"))
    # In a thread, so that this one can take a signal while the others are awaited.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        joining = thread.submit(
            jax.distributed.initialize,
            flags.coordinator,
            flags.hosts,
            flags.host,
            cluster_detection_method="deactivate" if is_explicit else None,
            coordinator_bind_address=flags.coordinator if is_loopback else None,
        )
        while not concurrent.futures.wait([joining], 0.1).done:
            pass
    try:
        joining.result()
    except ValueError as error:
        raise UserError(f"found no cluster to join: {error}") from None
    return True


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Without this, the others would wait for minutes in a collective, and never learn why."""
    from jax.experimental.multihost_utils import sync_global_devices

    from longchar import cluster

    def look() -> None:
        for host, cause in cluster.announced_failures().items():
            if host != cluster.own_host():
                _leave(f"error: on host {host}: {cause}")

    def interrupted(number: int, frame: object) -> None:
        cluster.announce_failure("interrupted by Ctrl-C")
        _leave("Interrupted", 128 + number)

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupted)
    try:
        with every(_POLL_SECONDS, look):
            yield
            sync_global_devices("finished")
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code == cluster.STOPPED:
            raise
        is_explained = isinstance(error, SystemExit)
        message = str(error) if is_explained else traceback.format_exc().rstrip()
        with contextlib.suppress(Exception):  # The coordinator may be what has failed.
            cause = str(error).removeprefix("error: ") if is_explained else repr(error)[:500]
            cluster.announce_failure(cause)
        _leave(message)


def _leave(message: str, status: int = 1) -> NoReturn:
    """An ordinary exit would wait for the other hosts."""
    from longchar.cluster import own_host

    print(message, file=sys.stderr, flush=True)
    remove_own_drafts()
    # Gone too soon, it would break the others before they have read the cause. Host 0 holds it.
    time.sleep(_POLL_SECONDS * (2 if own_host() else 4))
    os._exit(status)


def is_seen_by_all_hosts(folder: str) -> bool:
    import jax

    from longchar.cluster import exchange

    is_bucket, marker = "://" in folder, Path(folder, f".{uuid.uuid4().hex}")
    if jax.process_index() == 0 and not is_bucket:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    first_hosts = exchange("marker", folder if is_bucket else marker.name)[0]
    is_seen = first_hosts == folder if is_bucket else Path(folder, first_hosts).exists()
    answers = exchange("seen", str(is_seen))
    marker.unlink(missing_ok=True)
    return set(answers) == {"True"}
