"""The results table: mean and spread over seeds, the setting chosen, and GLUE's averages."""

import collections
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from longchar.experiments.results import SPEED, FolderResults, Setting
from longchar.experiments.tables import Table
from longchar.inference.prediction import TRUNCATED_SHARE
from longchar.tasks.catalog import GROUPS, TASKS

# The Charformer paper's average appears to leave these out.
_SMALL_TASKS = ("rte", "wnli")


def report_table(folders: Sequence[FolderResults], every_setting: bool = False) -> Table:
    rows, left_out_notes, has_tasks = [], [], False
    for gathered in folders:
        folder = {"folder": str(gathered.folder)} if len(folders) > 1 else {}
        for task, settings in gathered.tasks.items():
            if not settings[0].results[0].config.data.is_supervised:
                rows += [folder | _pretraining_row(task, setting) for setting in settings]
                continue
            has_tasks = True
            for setting in settings if every_setting else settings[:1]:
                rows += [folder | row for row in _task_rows(task, setting)]
        rows += [folder | row for row in _average_rows(gathered)]
        if left_out := [str(run.relative_to(gathered.folder)) for run in gathered.unfinished]:
            left_out_notes.append(f"Unfinished or failed, and left out: {', '.join(left_out)}.")
    scores = "Dev scores at each run's best step." if has_tasks else "Scores at the last step."
    notes = [f"{scores} std is the sample deviation over seeds.", *left_out_notes]
    return Table(rows, notes, decimals=2 if has_tasks else 3)


def _pretraining_row(task: str, setting: Setting) -> dict[str, Any]:
    row: dict[str, Any] = {"task": task, "setting": setting.name, "seeds": len(setting.results)}
    for metric in setting.results[0].scores:
        values = [result.scores[metric] for result in setting.results if metric in result.scores]
        summary = _mean_and_spread(values)
        if metric == SPEED:
            row[metric] = round(summary["mean"])
        else:
            row |= {metric: summary["mean"], f"{metric} std": summary["std"]}
    return row


def _task_rows(task: str, setting: Setting) -> Iterator[dict[str, Any]]:
    first = setting.results[0]
    for metric in first.scores:
        scored = [result.scores[metric] for result in setting.results if metric in result.scores]
        yield {
            "task": task,
            "metric": metric,
            **_mean_and_spread(scored),
            "majority": first.facts.get("majority", {}).get(metric),
            "train": first.facts.get("train"),
            "dev": first.facts.get("dev"),
            TRUNCATED_SHARE: first.facts.get("truncated"),
            "setting": setting.name,
        }


def _mean_and_spread(values: list[float]) -> dict[str, Any]:
    spread = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "std": spread, "seeds": len(values)}


def _average_rows(gathered: FolderResults) -> Iterator[dict[str, Any]]:
    """A task's metrics are averaged first, and so are MNLI's two dev sets."""
    best = collections.defaultdict(list)
    for name in GROUPS["glue"]:
        if name in gathered.tasks:
            best[TASKS[name].prefix].append(gathered.tasks[name][0])
    larger = [prefix for prefix in best if prefix not in _SMALL_TASKS]
    for covered in dict.fromkeys([tuple(best), tuple(larger)]):
        if len(covered) > 1:
            yield _average_row({prefix: best[prefix] for prefix in covered})


def _average_row(tasks: dict[str, list[Setting]]) -> dict[str, Any]:
    def average(value: Any) -> float:
        return statistics.fmean(statistics.fmean(map(value, parts)) for parts in tasks.values())

    def of_seed(setting: Setting, seed: int) -> float:
        return next(result.mean_score for result in setting.results if result.config.seed == seed)

    seeds = set.intersection(
        *({r.config.seed for r in setting.results} for parts in tasks.values() for setting in parts)
    )
    by_seed = [average(lambda setting, seed=seed: of_seed(setting, seed)) for seed in sorted(seeds)]
    has_majority = all("majority" in s.results[0].facts for parts in tasks.values() for s in parts)
    majority = has_majority and average(
        lambda setting: statistics.fmean(setting.results[0].facts["majority"].values())
    )
    return {
        "task": "GLUE average",
        "metric": f"{len(tasks)} of 9 tasks",
        **(_mean_and_spread(by_seed) if by_seed else {}),
        "mean": average(lambda setting: statistics.fmean(r.mean_score for r in setting.results)),
        "majority": majority if has_majority else None,
        "setting": ", ".join(tasks),
    }
