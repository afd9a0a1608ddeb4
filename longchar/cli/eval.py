"""Score a model on tasks, or on raw text.

examples:
  longchar eval --model=google-t5/t5-small --tasks=glue/sst2,glue/rte --output=results.json
  longchar eval --model=runs/reviews --tasks=more_reviews.csv --all_checkpoints
  longchar eval --model=runs/glue --submission=glue.zip
  longchar eval --model=runs/pretrained --text=held_out/
"""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longchar.atomic import write_json
from longchar.cli.hosts import add_host_arguments
from longchar.cli.overwriting import refuse_overwriting, with_other_splits
from longchar.cli.process import start_process
from longchar.cli.shared_flags import add_model_arguments, add_runtime_arguments, output_file
from longchar.errors import UserError
from longchar.paths import to_path

if TYPE_CHECKING:
    from longchar.inference.model import Model
    from longchar.tasks.task import Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_runtime_arguments(parser)
    add = parser.add_argument
    add("--all_checkpoints", action="store_true", help="score every checkpoint of a run")
    add("--tasks", help="task names and labelled files, by commas; by default the model's own")
    add(
        "--text", help="a corpus for the pre-training objective; by default the run's held-out text"
    )
    add("--data_dir", help="the tasks' official folders, or TFDS data")
    add("--split", choices=["train", "validation", "test"], default="validation")
    add("--decoding", choices=["greedy", "beam", "choices"], help="default: greedy")
    add("--input_length", type=int, help="cut inputs to this many ids; by default as in training")
    add("--noise", type=float, help="the chance of a typo at each character of a task's inputs")
    add("--target", help="a file's kind of label, as data.target")
    add("--text_columns", help="a labelled file's text columns, by commas")
    add("--label_column", help="a labelled file's label column")
    add("--output", type=output_file, help="a JSON file for the scores")
    add(
        "--predictions",
        type=output_file,
        help="a JSON Lines, CSV or TSV file; by default beside --output",
    )
    add("--submission", type=output_file, help="write GLUE's zip instead; --model may be a sweep")
    add_host_arguments(parser)


def run(flags: argparse.Namespace) -> None:
    start_process()
    from longchar.checkpoints.sources import split_step
    from longchar.checkpoints.store import saved_steps
    from longchar.data.files import noting_reads
    from longchar.experiments.evaluation import require_same_dev_set, score_text
    from longchar.experiments.record_files import require_writable_format
    from longchar.inference.prediction import evaluate_tasks

    if flags.submission:
        _submit(flags)
        return
    path = _predictions_file(flags)
    require_writable_format(path)
    folder, _ = split_step(flags.model)
    checkpoints = saved_steps(folder / "checkpoints")
    if flags.all_checkpoints and not checkpoints:
        raise UserError(f"--all_checkpoints needs a run with checkpoints, and {flags.model} is not")
    steps = checkpoints if flags.all_checkpoints else [flags.step]
    model = _load(flags, flags.model, steps[0])
    data = model.config.data
    splits, inputs = [], [flags.text]
    for task in _tasks(flags, model):
        with noting_reads() as read:
            splits.append((task, task.read(flags.split, data.dir)))
        inputs += read if task.file else with_other_splits(read)
    refuse_overwriting([path, flags.output], inputs, model.config.data)
    if flags.split == "validation":
        require_same_dev_set(folder, splits)
    unlabelled = ", ".join(task.title for task, records in splits if records[0].label is None)
    refusal = f"cannot score {unlabelled}: the {flags.split} split has no labels"
    if unlabelled and not path:
        raise UserError(f"{refusal}; use --predictions or --submission")

    results = {}
    predictions: list[dict[str, Any]] = []
    for step in steps:
        model = model if step == steps[0] else _load(flags, flags.model, step)
        results[step], rows = evaluate_tasks(model, splits, flags.decoding or "greedy")
        if flags.text or not splits:
            results[step] |= score_text(model, flags.text, folder)
        predictions += [{"step": step} | row for row in rows] if flags.all_checkpoints else rows
    _write_predictions(path, predictions)
    if unlabelled and flags.output:
        raise UserError(f"{refusal}; the predictions are in {path}")
    _show(flags, results, {task.name: task.title for task, _ in splits})


def _predictions_file(flags: argparse.Namespace) -> Path | None:
    path, output = flags.predictions, flags.output
    # Nothing belongs beside a device, such as /dev/stdout.
    if not path and output and not str(output).startswith("/dev/"):
        path = output.with_suffix(".predictions.jsonl")
    return path


def _load(flags: argparse.Namespace, source: str, step: int | None = None) -> "Model":
    from longchar.inference.model import load

    model = load(source, step=step, attention=flags.attention, precision=flags.precision)
    data = {"input_length": flags.input_length, "dir": flags.data_dir}
    config = model.config.updated({"data": data, "noise": {"eval": flags.noise}})
    return dataclasses.replace(model, config=config)


def _tasks(flags: argparse.Namespace, model: "Model") -> "list[Task]":
    from longchar.experiments.evaluation import FileFormat, named_tasks
    from longchar.tasks.catalog import scored_tasks

    columns = tuple(flags.text_columns.split(",")) if flags.text_columns else None
    file = FileFormat(columns, flags.label_column, flags.target)
    if flags.tasks:
        return named_tasks(flags.tasks.split(","), model.config.data, file, model.task_definitions)
    if any(file):
        raise UserError("--text_columns, --label_column and --target describe a file in --tasks")
    return [] if flags.text else scored_tasks(model.config.data, model.task_definitions)


def _submit(flags: argparse.Namespace) -> None:
    from longchar.checkpoints.config_file import CONFIG_FILE
    from longchar.experiments import submission
    from longchar.tasks.catalog import TASKS

    folder = to_path(flags.model)
    load = functools.lru_cache(maxsize=1)(lambda source: _load(flags, source, flags.step))
    if folder.is_dir() and not (folder / CONFIG_FILE).exists():
        sources = submission.best_runs(folder)
    else:
        own = _tasks(flags, load(flags.model)) or TASKS.values()
        sources = {task.prefix: flags.model for task in own}
    if not sources:
        raise UserError(f"{folder} has no finished run on a GLUE task")
    model = load(next(iter(sources.values())))
    data = model.config.data
    tasks = _tasks(flags, model) if flags.tasks else submission.submitted_tasks(sources)
    if untrained := [task.name for task in tasks if task.prefix not in sources]:
        raise UserError(f"{folder} has no finished run on {', '.join(untrained)}")
    refuse_overwriting([flags.submission], data=data)
    submission.write_submission(
        flags.submission,
        tasks,
        lambda task: load(sources[task.prefix]),
        data.dir,
        flags.decoding or "choices",
    )


def _show(flags: argparse.Namespace, results: dict[Any, Any], titles: dict[str, str]) -> None:
    import jax

    from longchar.experiments.tables import Table
    from longchar.inference.prediction import COUNTS, TRUNCATED_SHARE, truncated_share

    if jax.process_index() != 0:
        return
    if flags.output:
        by_step = results if flags.all_checkpoints else results[flags.step]
        write_json(flags.output, by_step)
    rows = [
        {
            "step": step,
            "task": titles.get(task, task),
            "metric": metric,
            "score": scores.get(metric),
        }
        | {name: scores.get(name) for name in COUNTS}
        | {TRUNCATED_SHARE: truncated_share(scores)}
        for step, tasks in results.items()
        for task, scores in tasks.items()
        for metric in [name for name in scores if name not in COUNTS] or ["no labels"]
    ]
    print(Table(rows).markdown(), end="")


def _write_predictions(path: Path | None, rows: list[dict[str, Any]]) -> None:
    import jax

    from longchar.experiments.record_files import write_records

    if path and rows and jax.process_index() == 0:
        write_records(path, list(rows[0]), rows)
