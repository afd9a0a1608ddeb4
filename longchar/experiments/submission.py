"""The zip that GLUE's leaderboard takes."""

import logging
import zipfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import jax

from longchar.atomic import replacing
from longchar.errors import UserError
from longchar.experiments.results import gather
from longchar.inference.model import Model
from longchar.inference.prediction import Decoding, predict_tasks
from longchar.tasks.catalog import TASKS
from longchar.tasks.glue import GlueSource
from longchar.tasks.task import Task

log = logging.getLogger(__name__)

_MNLI_FILES = {"_matched": "-m", "_mismatched": "-mm", "": ""}
FILES = {
    name: f"{task.source.folder}{_MNLI_FILES[task.source.variant]}.tsv"
    for name, task in TASKS.items()
    if isinstance(task.source, GlueSource)
}


def best_runs(sweep: Path) -> dict[str, str]:
    """For each task's prefix, the best seed of the best setting."""
    runs: dict[str, str] = {}
    for name, settings in gather(sweep).tasks.items():
        if name in FILES:
            best = max(settings[0].results, key=lambda result: result.selection_score)
            runs.setdefault(TASKS[name].prefix, str(best.folder))
    return runs


def submitted_tasks(prefixes: Collection[str]) -> list[Task]:
    return [TASKS[name] for name in FILES if TASKS[name].prefix in prefixes]


def write_submission(
    path: Path,
    tasks: Sequence[Task],
    model_for: Callable[[Task], Model],
    data_dir: str,
    decoding: Decoding = "choices",
) -> None:
    if not tasks or any(task.name not in FILES for task in tasks):
        raise UserError("a submission takes GLUE's tasks, and no others")
    # Read first, so that a missing file is found before hours of predicting.
    tests = [task.read("test", data_dir) for task in tasks]
    files = {}
    for task, records in zip(tasks, tests, strict=True):
        inputs = [record.texts for record in records]
        [(labels, cut, *_)] = predict_tasks(model_for(task), [(task, inputs)], decoding)
        counts = len(labels), cut["truncated"], labels.count(None)
        log.info("%s: %d predictions, %d truncated, %d invalid", task.name, *counts)
        output: Any = task.output  # Those of GLUE's tasks can all be spelt for its files.
        lines = (f"{index}\t{output.for_file(label)}\n" for index, label in enumerate(labels))
        files[FILES[task.name]] = "index\tprediction\n" + "".join(lines)
    if missing := [name for name in FILES.values() if name not in files]:
        log.warning("The leaderboard will also want %s", ", ".join(missing))
    if jax.process_index() == 0:
        with replacing(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in files.items():
                archive.writestr(name, text)
