"""What a report and a prediction need to know of a run's tasks, after their data has gone."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longchar.atomic import write_json
from longchar.errors import UserError

TASKS_FILE = "tasks.json"
DEFINITIONS_FILE = "task_definitions.json"


def write_task_facts(workdir: Path, facts: dict[str, dict[str, Any]]) -> None:
    write_json(workdir / TASKS_FILE, facts)


def read_task_facts(workdir: Path) -> dict[str, dict[str, Any]]:
    try:
        facts = json.loads((workdir / TASKS_FILE).read_bytes())
        for known in facts.values():
            sum(known.get("majority", {}).values(), known["dev"] + known.get("train", 0))
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{workdir / TASKS_FILE} is missing or damaged; launch the run again to restore it"
        ) from None
    return facts


def write_task_definitions(folder: Path, definitions: Mapping[str, Any]) -> None:
    if definitions:
        write_json(folder / DEFINITIONS_FILE, definitions)


def read_task_definitions(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / DEFINITIONS_FILE).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise UserError(f"{folder / DEFINITIONS_FILE} is damaged") from None
