"""A run's numbers as TensorBoard's events. There is no thread to die, and no queue to fill up."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto import event_pb2

from longchar.atomic import append
from longchar.config import RunConfig
from longchar.errors import UserError
from longchar.paths import make_folder
from longchar.tfrecord import framed
from longchar.training.writers.base import Writer

log = logging.getLogger(__name__)


class Events(Writer):
    """A failed write loses its events, and not the run."""

    def __init__(self, workdir: Path, config: RunConfig, start: int) -> None:
        self._folder, self._unwritten = workdir / "tensorboard", list[bytes]()
        self._path: Path | None = None
        self._has_warned = False
        # It hides what an earlier launch logged after its last checkpoint.
        self._unwritten.append(_event(step=start + 1, session_log={"status": "START"}))

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._unwritten.append(_event(step=step, summary={"value": values}))

    def flush(self) -> None:
        events, self._unwritten = self._unwritten, []
        if not events:
            return
        if self._path is None:
            self._path = self._folder / f"events.out.tfevents.{time.time():.6f}"
            events.insert(0, _event(file_version="brain.Event:2"))
        try:
            make_folder(self._folder)
            append(self._path, b"".join(events))
        except (OSError, UserError) as error:
            self._path = None  # It may end in half an event.
            if not self._has_warned:
                log.warning("TensorBoard will lack some steps: %s", error)
            self._has_warned = True


def _event(**fields: Any) -> bytes:
    return framed(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
