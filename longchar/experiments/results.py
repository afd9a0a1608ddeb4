"""Gathers the runs under a folder, and picks each task's best setting by its mean over seeds."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longchar.checkpoints.config_file import CONFIG_FILE, read_config
from longchar.checkpoints.metrics_file import (
    METRICS_FILE,
    SCORE,
    best_row,
    has_finished,
    is_evaluated,
    read_metrics,
)
from longchar.checkpoints.provenance import (
    HELD_OUT_TEXT,
    PARENT,
    TRAINING_DATA,
    dev_key,
    read_provenance,
)
from longchar.checkpoints.store import saved_steps
from longchar.checkpoints.tasks_file import read_task_facts
from longchar.config import RunConfig
from longchar.errors import UserError
from longchar.experiments.sweep import ERROR_FILE, case_of
from longchar.inference.prediction import COUNTS, truncated_share
from longchar.tasks.catalog import TASKS
from longchar.tasks.metrics import mean_score
from longchar.tasks.own_file import OWN
from longchar.training.objectives import objective_name

# Runs that differ only in these keys are repeats of one setting.
_NOT_A_SETTING = (
    "seed",
    "data.dir",
    "train.log_every",
    "train.trackers",
    "train.accumulation",
    "checkpoint.",
    "mesh.",
)
SPEED = "bytes_per_second"


@dataclasses.dataclass(frozen=True)
class Result:
    """One run's outcome on one task: at its best step, or for pre-training, at its last."""

    folder: Path
    config: RunConfig
    task: str
    scores: dict[str, float]
    curve: list[tuple[int, float]]
    facts: dict[str, Any]
    fingerprints: dict[str, str]

    @property
    def source(self) -> str:
        """Names the data that was scored, unless a built-in task does."""
        data = self.config.data
        path = data.eval_path or " + ".join(data.mixture) or data.path
        return "" if self.task in TASKS else f"{path} {data.label_column}".strip()

    @property
    def scored_data(self) -> str | None:
        return self.fingerprints.get(dev_key(self.task)) or self.fingerprints.get(HELD_OUT_TEXT)

    @property
    def selection_score(self) -> float:
        """What settings are chosen by. A task that was only evaluated has no say."""
        if not self.config.data.is_supervised:
            return -next(iter(self.scores.values()))
        return self.facts.get("chosen_by", self.mean_score)

    @property
    def mean_score(self) -> float:
        return mean_score(self.scores)


@dataclasses.dataclass(frozen=True)
class Setting:
    """The runs of one setting, named by their case and by the keys in which a task's differ."""

    name: str
    results: list[Result]

    @property
    def selection_score(self) -> float:
        return statistics.fmean(result.selection_score for result in self.results)


@dataclasses.dataclass(frozen=True)
class FolderResults:
    """For each task, its settings from best to worst; and the runs that are left out."""

    folder: Path
    tasks: dict[str, list[Setting]]
    unfinished: list[Path]


def gather(folder: Path) -> FolderResults:
    runs = {path.parent for name in (METRICS_FILE, ERROR_FILE) for path in folder.rglob(name)}
    if not runs:
        raise UserError(f"there are no runs in {folder}")
    finished, unfinished = [], []
    for run in sorted(runs):
        results = _results_of(run)
        unfinished += [] if results else [run]
        finished += results
    # Runs on different data are not rival settings, even where their task has the same name.
    sources = {(result.task, result.source) for result in finished}
    names = []
    for result in finished:
        is_shared = sum(task == result.task for task, _ in sources) > 1
        name = f"{result.task} {result.source}" if is_shared else result.task
        names.append(result.source if result.task == OWN else name)
    by_task = collections.defaultdict(list)
    for name, result in zip(
        _told_apart(names, [r.scored_data for r in finished]), finished, strict=True
    ):
        by_task[name].append(result)
    order = [task for task in dict.fromkeys([*TASKS, *by_task]) if task in by_task]
    return FolderResults(folder, {task: _settings(by_task[task]) for task in order}, unfinished)


def _told_apart(names: Sequence[str], fingerprints: Sequence[str | None]) -> list[str]:
    """Adds the fingerprint to a name that has stood for more than one content."""
    pairs = list(zip(names, fingerprints, strict=True))
    contents = collections.Counter(name for name, fingerprint in set(pairs) if fingerprint)
    return [f"{name} ({str(mark)[:6]})" if contents[name] > 1 else name for name, mark in pairs]


def _results_of(folder: Path) -> list[Result]:
    try:
        return _read_results(folder)
    except KeyError as error:
        raise UserError(f"{folder / METRICS_FILE} is damaged: a row has no {error}") from None


def _read_results(folder: Path) -> list[Result]:
    if not (folder / CONFIG_FILE).exists():
        return []
    config, rows = read_config(folder), read_metrics(folder)
    if not rows or not has_finished(config, rows, rows[-1]["step"]) or not is_evaluated(rows[-1]):
        return []
    if saved_steps(folder / "checkpoints")[-1:] not in ([], [rows[-1]["step"]]):
        return []
    fingerprints = read_provenance(folder).fingerprints
    if not config.data.is_supervised:
        keys = [key for key in rows[-1] if key.startswith("eval/") and "examples" not in key]
        scores = {key.removeprefix("eval/"): rows[-1][key] for key in keys}
        if speeds := [row[f"train/{SPEED}"] for row in rows if f"train/{SPEED}" in row]:
            scores[SPEED] = statistics.median(speeds)
        name = objective_name(config)
        return [Result(folder, config, name, scores, _curve(rows, keys[:1]), {}, fingerprints)]
    best, facts, results = best_row(rows) or {}, read_task_facts(folder), []
    # The log names the tasks and their metrics, so a report needs no plug-in.
    keys_by_task: dict[str, list[str]] = {name: [] for name in facts}
    for key in best:
        name, _, metric = key.removeprefix("eval/").rpartition("/")
        if key.startswith("eval/") and name and metric not in COUNTS:
            keys_by_task.setdefault(name, []).append(key)
    for name, keys in keys_by_task.items():
        if not keys:
            raise KeyError(f"score for {name}")
        scores = {key.rpartition("/")[2]: best[key] for key in keys}
        counts = {count: best.get(f"eval/{name}/{count}", 0) for count in ("truncated", "examples")}
        known = facts.get(name, {}) | {"truncated": truncated_share(counts)}
        known |= {} if "train" in known else {"chosen_by": best[SCORE]}
        results.append(
            Result(folder, config, name, scores, _curve(rows, keys), known, fingerprints)
        )
    return results


def _curve(rows: list[dict[str, Any]], keys: list[str]) -> list[tuple[int, float]]:
    return [
        (row["step"], mean_score({key.rpartition("/")[2]: row[key] for key in keys}))
        for row in rows
        if all(key in row for key in keys)
    ]


def _settings(results: list[Result]) -> list[Setting]:
    configs = [result.config.flat() for result in results]
    for key, name in ("init_from", PARENT), ("data.path", TRAINING_DATA):
        marks = [result.fingerprints.get(name) for result in results]
        for config, value in zip(
            configs, _told_apart([c[key] for c in configs], marks), strict=True
        ):
            config[key] = value
    # A case's name stands for the keys that only cases vary.
    cases = [case_of(result.folder) for result in results]
    varied = [
        key
        for key in configs[0]
        if not key.startswith(_NOT_A_SETTING)
        and len({(case, c[key]) for case, c in zip(cases, configs, strict=True)}) > len({*cases})
    ]
    # In an ablation, a setting is named by its one change.
    usual = {key: statistics.mode(c[key] for c in configs) for key in varied if len(varied) > 3}
    groups = collections.defaultdict(list)
    for result, case, config in zip(results, cases, configs, strict=True):
        shown = (key for key in varied if key not in usual or config[key] != usual[key])
        name = ", ".join(filter(None, [case, *(f"{key}={config[key]}" for key in shown)]))
        groups[name or ("base" if usual else "")].append(result)
    settings = (Setting(*group) for group in groups.items())
    # A setting that only evaluates the task has its selection_score from another, and comes last.
    return sorted(settings, key=lambda s: ("chosen_by" in s.results[0].facts, -s.selection_score))
