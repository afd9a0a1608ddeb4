"""A run's numbers as `metrics.jsonl`, which longchar itself reads back."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from longchar.atomic import append, write_atomically
from longchar.checkpoints.metrics_file import METRICS_FILE, complete_lines, read_metrics
from longchar.config import RunConfig
from longchar.training.writers.base import Writer

log = logging.getLogger(__name__)


class JsonLines(Writer):
    def __init__(self, workdir: Path, config: RunConfig, start: int) -> None:
        self._path, self._unwritten = workdir / METRICS_FILE, ""
        _rewind(workdir, start)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._unwritten += json.dumps({"step": step, **metrics}) + "\n"

    def flush(self) -> None:
        rows, self._unwritten = self._unwritten, ""
        if rows:
            append(self._path, rows.encode())


def _rewind(workdir: Path, step: int) -> None:
    """Sets aside the rows of steps that no checkpoint covers, since they will be run again."""
    lines = [line + "\n" for line in complete_lines(workdir)]
    kept = sum(row["step"] <= step for row in read_metrics(workdir))
    if abandoned := lines[kept:]:
        path = workdir / "metrics.abandoned.jsonl"
        log.warning("Moved %d row(s) from after step %d to %s", len(abandoned), step, path)
        append(path, "".join(abandoned).encode())
    write_atomically(workdir / METRICS_FILE, "".join(lines[:kept]))
