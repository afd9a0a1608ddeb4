"""The difference between two models on the same examples, with its paired bootstrap interval."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from longchar.checkpoints.config_file import CONFIG_FILE
from longchar.checkpoints.provenance import records_fingerprint
from longchar.data.corpus import corpora_fingerprint
from longchar.errors import UserError
from longchar.experiments.evaluation import named_tasks, require_same_dev_set, text_to_score
from longchar.experiments.results import gather
from longchar.experiments.tables import Table
from longchar.inference.model import Model, load
from longchar.inference.prediction import predict_tasks
from longchar.paths import to_path
from longchar.tasks.catalog import scored_tasks
from longchar.tasks.records import Record
from longchar.tasks.task import Task
from longchar.terminal import activity
from longchar.training.objectives import objective_name
from longchar.training.objectives.text import bits

RESAMPLES = 1000


class Scored(NamedTuple):
    """One model's answers. `score` gives the metrics of any sample of its examples."""

    examples: int
    fingerprint: object
    score: Callable[[Int[np.ndarray, "sample"]], Mapping[str, float]]


class Examples(NamedTuple):
    """Without `tasks`, each run's own."""

    tasks: Sequence[str]
    split: str
    data_dir: str | None


def comparison_table(first: str, second: str, examples: Examples) -> Table:
    """Each side is a model, or a folder of runs, whose best setting counts with all its seeds."""
    sides = [_side(source, examples) for source in (first, second)]
    if not (shared := [name for name in sides[0] if name in sides[1]]):
        raise UserError(f"{first} and {second} have no task in common; name some in --tasks")
    rows = [row for name in shared for row in paired_rows(name, *(side[name] for side in sides))]
    note = (
        f"first is {first}, and second {second}, each as the mean over its seeds. low and high "
        f"bound the 95% interval of second less first, from {RESAMPLES:,} resamples of the "
        "examples. It does not cover the variation between seeds."
    )
    return Table(rows, [note], decimals=3)


def paired_rows(task: str, first: list[Scored], second: list[Scored]) -> Iterator[dict[str, Any]]:
    if len({(scored.examples, scored.fingerprint) for scored in first + second}) > 1:
        raise UserError(f"the models were not scored on the same examples of {task}")
    count, rng = first[0].examples, np.random.default_rng(0)
    metrics = list(first[0].score(np.arange(count)))

    def means(side: list[Scored], sample: np.ndarray) -> np.ndarray:
        scores = [scored.score(sample) for scored in side]
        return np.array([statistics.fmean(row[name] for row in scores) for name in metrics])

    with activity(f"resampling {task}"):
        samples = (rng.integers(count, size=count) for _ in range(RESAMPLES))
        differences = [means(second, sample) - means(first, sample) for sample in samples]
    before, after = (means(side, np.arange(count)) for side in (first, second))
    low, high = np.percentile(differences, [2.5, 97.5], axis=0)
    columns = {"first": before, "second": after, "difference": after - before}
    columns |= {"low": low, "high": high}
    for at, metric in enumerate(metrics):
        row = {name: float(values[at]) for name, values in columns.items()}
        yield {"task": task, "metric": metric, **row, "examples": count}


def _side(source: str, examples: Examples) -> dict[str, list[Scored]]:
    side: dict[str, list[Scored]] = {}
    for run, chosen_for in _models(source, examples).items():
        model = load(run)
        for name, scored in _scored(model, to_path(run), chosen_for, examples):
            side.setdefault(name, []).append(scored)
    return side


def _models(source: str, examples: Examples) -> dict[str, set[str]]:
    """Each with the tasks for which it was chosen."""
    folder = to_path(source)
    if examples.tasks and (not folder.is_dir() or (folder / CONFIG_FILE).exists()):
        return {source: set()}
    chosen: dict[str, set[str]] = {}
    for best, *_ in gather(folder).tasks.values():
        for result in best.results:
            chosen.setdefault(str(result.folder), set()).add(result.task)
    if examples.tasks and len({frozenset(tasks) for tasks in chosen.values()}) > 1:
        raise UserError(f"{source} has runs on several tasks; with --tasks, give one task's folder")
    return chosen


def _scored(
    model: Model, run: Path, chosen_for: set[str], examples: Examples
) -> Iterator[tuple[str, Scored]]:
    data = model.config.data
    if examples.tasks:
        tasks = named_tasks(examples.tasks, data, stored=model.task_definitions)
    elif data.is_supervised:
        tasks = [t for t in scored_tasks(data, model.task_definitions) if t.name in chosen_for]
    else:
        yield objective_name(model.config), _on_text(model, run)
        return
    for task in tasks:
        records = task.read_labelled(examples.split, examples.data_dir or data.dir)
        require_same_dev_set(run, [(task, records)])
        yield task.title, _on_task(model, task, records)


def _on_task(model: Model, task: Task, records: Sequence[Record]) -> Scored:
    noisy = task.with_noise(records, model.config.noise, model.config.noise.eval)
    [(guesses, _, outputs, _)] = predict_tasks(model, [(task, [r.texts for r in noisy])], "greedy")
    scorer = task.output.sample_scorer([record.label for record in noisy], guesses, outputs)

    def score(sample: np.ndarray) -> Mapping[str, float]:
        scores = scorer(sample)
        return {name: scores[name] for name in task.metrics}

    return Scored(len(noisy), records_fingerprint(noisy), score)


def _on_text(model: Model, run: Path) -> Scored:
    """Where there are several corpora, all their passages are pooled."""
    objective, texts = text_to_score(model, None, run)
    limit = max(model.config.eval.max_examples // len(texts), 1)
    losses = [objective.passage_losses(model, text, limit) for text in texts.values()]
    nats, counts = np.concatenate(losses).T
    fingerprint = corpora_fingerprint(texts.values()), counts.tobytes()
    return Scored(
        len(nats),
        fingerprint,
        lambda sample: {"bits": bits(nats[sample].sum(), counts[sample].sum())},
    )
