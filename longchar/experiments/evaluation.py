"""Scores a saved model on tasks, or on raw text."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from longchar.checkpoints.provenance import (
    HELD_OUT_TEXT,
    dev_key,
    read_provenance,
    records_fingerprint,
)
from longchar.config import LANGUAGE, DataConfig, RunConfig
from longchar.data.corpus import FlatCorpus, corpora_fingerprint
from longchar.data.sources import open_held_out
from longchar.errors import UserError
from longchar.inference.model import Model
from longchar.inference.prediction import Scores
from longchar.tasks.catalog import GROUPS, TASKS, Definitions, find_tasks
from longchar.tasks.outputs import OUTPUTS
from longchar.tasks.own_file import OWN, FileSource, has_own_task, own_task, with_labels_found
from longchar.tasks.records import Record
from longchar.tasks.task import Task
from longchar.training.objectives import OBJECTIVES, TextObjective, objective_name


class FileFormat(NamedTuple):
    """Where a labelled file differs from the one that the model was trained on."""

    text_columns: tuple[str, ...] | None = None
    label_column: str | None = None
    target: str | None = None


def named_tasks(
    names: Sequence[str],
    data: DataConfig,
    file: FileFormat = FileFormat(),  # noqa: B008
    stored: Definitions | None = None,
) -> list[Task]:
    """Tasks by name, and labelled files by path. `data` and `stored` are the model's own."""
    tasks = []
    for name in names:
        is_known = name in TASKS or name in GROUPS or name in (stored or {})
        is_file = not is_known and (Path(name).suffix or Path(name).exists())
        tasks += [_file_task(name, data, file, stored)] if is_file else find_tasks([name], stored)
    return tasks


def _file_task(path: str, data: DataConfig, file: FileFormat, stored: Definitions | None) -> Task:
    changes: dict[str, Any] = {"path": path, "eval_path": path, "tasks": ()}
    changes |= {"languages": (), "mixture": (), "weights": ()}
    changes |= file._asdict() | {"label_column": file.label_column or data.label_column or "label"}
    named = find_tasks(data.tasks, stored)
    if len({task.prefix for task in named}) == 1 and not has_own_task(data) and not file.target:
        # The file holds more examples of the task that the model learned.
        task, changes["text_columns"] = named[0], file.text_columns or named[0].fields
        source = FileSource(data.updated(changes), type(task.output))
    else:
        settings = with_labels_found(data.updated(changes))
        task, source = own_task(settings), FileSource(settings, OUTPUTS[settings.target])
        if has_own_task(data) and not data.optional_pair:
            # The prompt keeps the names that the model learned, whatever this file calls them.
            task = dataclasses.replace(task, fields=task.output.fields(data))
    return dataclasses.replace(task, name=path, file=path, source=lambda *_: source.rows(path))


def require_same_dev_set(run: Path, splits: Sequence[tuple[Task, list[Record]]]) -> None:
    """What is held out of a file that has changed may well have been trained on."""
    for task, records in splits:
        if task.name == OWN:
            _require_same(run, dev_key(OWN), records_fingerprint(records), "--tasks")


def _require_same(run: Path, name: str, fingerprint: str, flag: str) -> None:
    if read_provenance(run).differences({name: fingerprint}):
        raise UserError(
            f"the {name} of {run} has changed since training; name the data to score, as {flag}"
        )


def score_text(model: Model, text: str | None, run: Path) -> Scores:
    """The pre-training objective on `text`, or else on the run's own held-out text."""
    objective, texts = text_to_score(model, text, run)
    limit = None if objective.scores_all_text else model.config.eval.max_examples
    return {_objective_name(model.config): objective.scores_by_corpus(model, texts, limit)}


def _objective_name(config: RunConfig) -> str:
    """A fine-tuned model has the objective that its head allows."""
    return objective_name(RunConfig(model=config.model) if config.data.is_supervised else config)


def text_to_score(
    model: Model, text: str | None, run: Path
) -> tuple[TextObjective, Mapping[str, FlatCorpus]]:
    config = model.config
    data = config.data
    if not (text or data.path or data.mixture):
        raise UserError("say what to score: --tasks, or --text for the pre-training objective")
    name = _objective_name(config)
    if not isinstance(objective := OBJECTIVES[name](config, model.tokenizer), TextObjective):
        raise UserError(f"the objective {name} scores no raw text; give --tasks")
    if text:
        languages = data.languages if LANGUAGE in text else ()
        changes = {"path": text, "eval_path": text, "languages": languages}
        stream = "never" if objective.scores_all_text else "auto"
        data = data.updated(changes | {"mixture": (), "weights": (), "stream": stream})
    texts = open_held_out(data)
    if not text:
        _require_same(run, HELD_OUT_TEXT, corpora_fingerprint(texts.values()), "--text")
    return objective, texts
