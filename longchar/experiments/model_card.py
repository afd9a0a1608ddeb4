"""The README of an export: what the model is, and how to give it its input."""

import re
from collections.abc import Sequence
from pathlib import Path

from longchar.atomic import write_atomically
from longchar.checkpoints.metrics_file import best_row, read_metrics
from longchar.checkpoints.saved import SavedModel
from longchar.checkpoints.sources import split_step
from longchar.experiments.tables import Table
from longchar.tasks.task import Task
from longchar.terminal import printable

_LONGFORMER = (
    "It was trained with a global first token, or with a global question. Where the class does not "
    "set that itself, pass it as `global_attention_mask`."
)


def write_model_card(folder: Path, saved: SavedModel, tasks: Sequence[Task], name: str) -> None:
    """It names no local path, and users' text in it stays text."""
    usage = [
        f"from transformers import AutoTokenizer, {name}\n",
        'tokenizer = AutoTokenizer.from_pretrained("FOLDER")',
        f'model = {name}.from_pretrained("FOLDER")',
    ]
    parts = [
        "---\nlibrary_name: transformers\ntags:\n- longchar\n---",
        f"# {name}",
        "This model was exported from longchar. The licence of the checkpoint that it began as, "
        "and that of its training data, apply to it.",
        _fenced("\n".join(usage), "python"),
        *([_LONGFORMER] if saved.config.model.has_globals else []),
    ]
    if tasks and saved.config.data.template != "pair":
        prompts = (task.format([field.upper() for field in task.fields]) for task in tasks)
        lines = map(printable, dict.fromkeys(prompts))
        parts += ["## Input", "Give it this prompt, with your texts for the capitals:"]
        parts.append(_fenced("\n".join(lines), "text"))
    if scores := _scores(saved):
        parts += ["## Dev scores", Table(scores).markdown().strip()]
    write_atomically(folder / "README.md", "\n\n".join(parts) + "\n")


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _scores(saved: SavedModel) -> list[dict[str, object]]:
    """Of the exported step, if it is a run's and was scored."""
    rows = read_metrics(split_step(saved.source)[0])
    row = best_row(row for row in rows if row["step"] == saved.step) or {}
    names = {key: key.removeprefix("eval/") for key in row if key.startswith("eval/")}
    return [{"metric": name, "value": row[key]} for key, name in names.items()]
