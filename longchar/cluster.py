"""What the hosts of one job tell each other, outside the compiled programs."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Int

from longchar.errors import UserError

STOPPED = 143
_FAILURES = "longchar/failures/"
_WAIT_MILLISECONDS = 600_000

# JAX stops all hosts at the highest number that any has given, plus one, and tests for equality.
# So these count the process's questions, whatever step or run it is in.
_questions = itertools.count()
_is_stopping = _saves_first = False


def require_joined() -> None:
    """A TPU slice's hosts find each other unasked, and would then fail at the first checkpoint."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(f"this job has {jax.process_count()} hosts; give each --multi_host")


def is_preempted() -> bool:
    """Whether any host has had SIGTERM or a notice. All must ask, and all get the same answer."""
    global _is_stopping
    if jax.distributed.is_initialized() and not _is_stopping:
        _is_stopping = multihost_utils.reached_preemption_sync_point(next(_questions))
    return _is_stopping


def exit_if_preempted() -> None:
    if not _saves_first and is_preempted():
        raise SystemExit(STOPPED)


@contextlib.contextmanager
def saving_before_exit() -> Iterator[None]:
    """Meanwhile `exit_if_preempted` does nothing, and the caller must ask `is_preempted`."""
    global _saves_first
    _saves_first = True
    try:
        yield
    finally:
        _saves_first = False


def from_every_host(array: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "hosts *shape"]:
    if jax.process_count() == 1:
        return array[None]
    # In halves, since JAX would narrow 64 bits to 32.
    halves = multihost_utils.process_allgather(array.astype(np.int64).view(np.int32))
    return np.ascontiguousarray(halves).view(np.int64)


def exchange(topic: str, text: str) -> list[str]:
    """Every host's text. It compiles nothing, and serves once for each topic."""
    _client().key_value_set(f"longchar/{topic}/{jax.process_index()}", text)
    return [
        _client().blocking_key_value_get(f"longchar/{topic}/{host}", _WAIT_MILLISECONDS)
        for host in range(jax.process_count())
    ]


def announce_failure(cause: str) -> None:
    _client().key_value_set(f"{_FAILURES}{own_host()}", cause, allow_overwrite=True)


def announced_failures() -> dict[int, str]:
    found = _client().key_value_dir_get(_FAILURES)
    return {int(key.rpartition("/")[2]): cause for key, cause in found}


def own_host() -> int:
    """As the coordinator numbers it. Unlike `jax.process_index`, it needs no devices."""
    return _state().process_id


def _client() -> Any:
    return _state().client


def _state() -> Any:
    # JAX has no public name for the coordinator's store. Orbax reaches it in the same way.
    from jax._src.distributed import global_state

    return global_state
