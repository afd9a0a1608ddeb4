"""Where a run's numbers go: to its writers, and to the terminal."""

import contextlib
import logging
import time
from pathlib import Path

import jax
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from longchar.checkpoints.metrics_file import (
    is_evaluated,
)
from longchar.config import RunConfig
from longchar.paths import is_remote
from longchar.terminal import bar_has_moved
from longchar.training.writers import Writer, writers_of

log = logging.getLogger(__name__)

# A file in a bucket cannot grow, and is written afresh.
UPLOAD_SECONDS = 60


class MetricsLog(contextlib.ExitStack):
    """Continues the log after `start`. Only the first host writes."""

    def __init__(self, workdir: Path, config: RunConfig, start: int, steps: int) -> None:
        super().__init__()
        self._writes, self._is_remote = jax.process_index() == 0, is_remote(workdir)
        self._writers, self._written_at = list[Writer](), time.monotonic()
        # `disable=None` hides the bar when standard error is not a terminal.
        hidden = None if self._writes else True
        self._bar = self.enter_context(
            tqdm(initial=start, total=steps, unit="step", smoothing=0.05, disable=hidden)
        )
        if not self._bar.disable:
            self.enter_context(logging_redirect_tqdm([logging.getLogger("longchar")]))
        for kind in writers_of(config) if self._writes else ():
            self._writers.append(writer := kind(workdir, config, start))
            self.callback(writer.close)

    def advance(self, loss: float, bytes_per_second: float) -> None:
        speed = tqdm.format_sizeof(bytes_per_second, "B/s")
        self._bar.set_postfix_str(f"loss {loss:.3f}, {speed}", refresh=False)
        self._bar.update()
        if not self._bar.disable:
            bar_has_moved()

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if not self._writes:
            return
        for writer in self._writers:
            writer.add(step, metrics)
        if not self._is_remote or time.monotonic() > self._written_at + UPLOAD_SECONDS:
            self.flush()
        if self._bar.disable or is_evaluated(metrics):
            shown = (
                f"{shown_name(k)} {v:{',.0f' if 1e3 <= v < 1e9 else '.4g'}}"
                for k, v in metrics.items()
            )
            log.info("Step %d: %s", step, ", ".join(shown))

    def flush(self) -> None:
        for writer in self._writers:
            writer.flush()
        self._written_at = time.monotonic()


def shown_name(metric: str) -> str:
    """The task of a user's file needs no name on the screen."""
    return metric.replace("eval/own/", "eval/")
