"""Turns signals and preemption notices into a request to stop, on all hosts at one step."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from longchar.cluster import is_preempted, saving_before_exit

log = logging.getLogger(__name__)


@contextlib.contextmanager
def watching_for_preemption() -> Iterator[Callable[[], bool]]:
    """Gives a function to call after every step, which says whether to stop there.

    Once asked to stop, it leaves by an exception, so that nothing takes the run for finished.
    """
    received: list[int] = []
    earlier: dict[int, Any] = {}

    def note(number: int, frame: object) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, earlier[number])
            log.warning("Stopping after this step, to save it. Ctrl-C again stops at once")

    def must_stop() -> bool:
        if is_preempted():
            received.append(signal.SIGTERM)
        return bool(received)

    # Under `jax.distributed`, JAX handles SIGTERM, and has the hosts agree on a step.
    if (
        not jax.distributed.is_initialized()
        and threading.current_thread() is threading.main_thread()
    ):
        for number in signal.SIGTERM, signal.SIGINT:
            if signal.getsignal(number) != signal.SIG_IGN:
                earlier[number] = signal.signal(number, note)
    try:
        with saving_before_exit():
            yield must_stop
    finally:
        for known, handler in earlier.items():
            signal.signal(known, handler)
    if must_stop():
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
