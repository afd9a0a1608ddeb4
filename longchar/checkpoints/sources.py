"""Tells run folders, exports and Hugging Face models apart."""

import functools
import logging
import re
from pathlib import Path
from typing import Any

from longchar.checkpoints import hub, hugging_face, store
from longchar.checkpoints.config_file import read_config
from longchar.checkpoints.export import WEIGHTS_FILE, read_weights
from longchar.checkpoints.generation_file import read_generation
from longchar.checkpoints.metrics_file import METRICS_FILE, best_row, has_finished, read_metrics
from longchar.checkpoints.saved import SavedModel
from longchar.checkpoints.tasks_file import read_task_definitions
from longchar.config import RunConfig
from longchar.data.byteified import ByteifiedTokenizer
from longchar.data.tokenizer import ByteTokenizer, SubwordTokenizer, Tokenizer
from longchar.errors import UserError
from longchar.paths import to_path

log = logging.getLogger(__name__)


def open_parent(source: str) -> SavedModel:
    """An unfinished run would be another model tomorrow, so it needs a step: `runs/a@1000`."""
    return open_saved(source, must_be_final=True)


def open_saved(source: str, step: int | None = None, must_be_final: bool = False) -> SavedModel:
    folder, step = split_step(source, step)
    if not folder.is_dir():
        folder = hub.download(source)
    is_imported = hugging_face.is_model(folder)
    is_export = (folder / WEIGHTS_FILE).exists() and not (folder / "checkpoints").exists()
    if step is not None and (is_imported or is_export):
        raise UserError(f"{source} is not a run folder, so it has no steps")
    if is_imported:
        return hugging_face.open_model(source, folder)
    config = read_config(folder)
    tokenizer = _read_tokenizer(folder, config)
    extras = read_task_definitions(folder), read_generation(folder)
    if is_export:
        weights = functools.partial(read_weights, folder)
        return SavedModel(source, config, tokenizer, weights, [folder / WEIGHTS_FILE], *extras)
    chosen = _choose_step(folder, config, step, must_be_final)

    def read(shapes: Any) -> Any:
        return store.restore(folder / "checkpoints", chosen, params=shapes)["params"]

    checksums = store.checksums_file(folder / "checkpoints", chosen)
    return SavedModel(source, config.at_step(chosen), tokenizer, read, [checksums], *extras, chosen)


def _read_tokenizer(folder: Path, config: RunConfig) -> Tokenizer:
    if not config.model.has_subwords:
        return ByteTokenizer()
    subwords = SubwordTokenizer.read(folder)
    return ByteifiedTokenizer(subwords) if config.model.tokenizer == "byteified" else subwords


def split_step(source: str, step: int | None = None) -> tuple[Path, int | None]:
    """The folder that `source` names, and `step` or else the step after an "@"."""
    match = re.fullmatch(r"(.+)@(\d+)", source)
    if match and not to_path(source).is_dir() and to_path(match[1]).is_dir():
        return to_path(match[1]), int(match[2]) if step is None else step
    return to_path(source), step


def best_step(folder: Path, config: RunConfig, last: int) -> int | None:
    """The step up to `last` with the best dev score, if the run has been scored."""
    best = best_row(row for row in read_metrics(folder) if row["step"] <= last)
    was_scored = last == config.train.steps or not (folder / METRICS_FILE).exists()
    if config.data.is_supervised and not best and was_scored:
        steps = store.saved_steps(folder / "checkpoints")
        raise UserError(
            f"{folder / METRICS_FILE} has lost the scores that tell which checkpoint is the best; "
            f"choose one of the steps {steps}, as {folder}@{last}"
        )
    return best["step"] if best else None


def _choose_step(folder: Path, config: RunConfig, step: int | None, must_be_final: bool) -> int:
    if not (steps := store.saved_steps(folder / "checkpoints")):
        raise UserError(f"{folder} has no checkpoint yet")
    if step is not None:
        if step not in steps:
            raise UserError(f"{folder} has no checkpoint at step {step}, only at {steps}")
        return step
    step = best_step(folder, config, steps[-1]) or steps[-1]
    if step not in steps:
        raise UserError(
            f"the best checkpoint of {folder}, at step {step}, is gone; "
            f"choose one of the steps {steps}, as {folder}@{steps[-1]}"
        )
    if not has_finished(config, read_metrics(folder), steps[-1]):
        progress = f"{folder} is unfinished, at step {steps[-1]} of {config.train.steps}"
        if must_be_final:
            raise UserError(f"{progress}; finish it, or name a step: init_from={folder}@{step}")
        log.warning("%s. Opening step %d", progress, step)
    return step
