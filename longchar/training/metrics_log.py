"""Where a run's numbers go: `metrics.jsonl`, TensorBoard and the terminal."""

import contextlib
import json
import logging
import time
from pathlib import Path

import jax
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from longchar.atomic import append, write_atomically
from longchar.checkpoints.metrics_file import (
    METRICS_FILE,
    complete_lines,
    is_evaluated,
    read_metrics,
)
from longchar.paths import is_remote
from longchar.terminal import bar_has_moved
from longchar.training.tensorboard import Events

log = logging.getLogger(__name__)

# A file in a bucket cannot grow, and is written afresh.
UPLOAD_SECONDS = 60


class MetricsLog(contextlib.ExitStack):
    """Continues the log after `start`. Only the first host writes."""

    def __init__(self, workdir: Path, start: int, steps: int) -> None:
        super().__init__()
        self._writes, self._path = jax.process_index() == 0, workdir / METRICS_FILE
        self._unwritten, self._written_at = "", time.monotonic()
        # `disable=None` hides the bar when standard error is not a terminal.
        hidden = None if self._writes else True
        self._bar = self.enter_context(
            tqdm(initial=start, total=steps, unit="step", smoothing=0.05, disable=hidden)
        )
        if not self._bar.disable:
            self.enter_context(logging_redirect_tqdm([logging.getLogger("longchar")]))
        if self._writes:
            _rewind(workdir, start)
            self._events = Events(workdir / "tensorboard", start)
            self.callback(self.flush)

    def advance(self, loss: float, bytes_per_second: float) -> None:
        speed = tqdm.format_sizeof(bytes_per_second, "B/s")
        self._bar.set_postfix_str(f"loss {loss:.3f}, {speed}", refresh=False)
        self._bar.update()
        if not self._bar.disable:
            bar_has_moved()

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if not self._writes:
            return
        self._unwritten += json.dumps({"step": step, **metrics}) + "\n"
        self._events.add(step, metrics)
        if not is_remote(self._path) or time.monotonic() > self._written_at + UPLOAD_SECONDS:
            self.flush()
        if self._bar.disable or is_evaluated(metrics):
            shown = (
                f"{shown_name(k)} {v:{',.0f' if 1e3 <= v < 1e9 else '.4g'}}"
                for k, v in metrics.items()
            )
            log.info("Step %d: %s", step, ", ".join(shown))

    def flush(self) -> None:
        if self._unwritten:
            rows, self._unwritten = self._unwritten, ""
            append(self._path, rows.encode())
            self._events.flush()
            self._written_at = time.monotonic()


def shown_name(metric: str) -> str:
    """The task of a user's file needs no name on the screen."""
    return metric.replace("eval/own/", "eval/")


def _rewind(workdir: Path, step: int) -> None:
    """Sets aside the rows of steps that no checkpoint covers, since they will be run again."""
    lines = [line + "\n" for line in complete_lines(workdir)]
    kept = sum(row["step"] <= step for row in read_metrics(workdir))
    if abandoned := lines[kept:]:
        path = workdir / "metrics.abandoned.jsonl"
        log.warning("Moved %d row(s) from after step %d to %s", len(abandoned), step, path)
        append(path, "".join(abandoned).encode())
    write_atomically(workdir / METRICS_FILE, "".join(lines[:kept]))
