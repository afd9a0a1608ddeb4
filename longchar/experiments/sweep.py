"""Runs a grid of configs, each in a run folder of its own."""

import itertools
import json
import logging
import math
import traceback
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from longchar.atomic import write_atomically
from longchar.checkpoints.sources import open_parent
from longchar.config import RunConfig
from longchar.errors import UserError
from longchar.limits import SWEEP_CELLS, require_within
from longchar.models.config import ModelConfig
from longchar.paths import make_folder
from longchar.tasks.catalog import find_tasks
from longchar.training.loop import prepare, train
from longchar.training.recipes import recipe_for

log = logging.getLogger(__name__)

FINISHED_FILE = "finished.json"
ERROR_FILE = "error.txt"
CASE = "case"
_RATE = "optimizer.learning_rate"


def expand(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each cell's folder and settings, checked. Seeds vary fastest.

    With `sweep.as_published`, the parent's recipe gives the rates and the unset keys.
    """
    base = flatten_dict({k: v for k, v in settings.items() if k != "sweep"}, sep=".")
    sweep = dict(settings.get("sweep", {}))
    cases = {name: flatten_dict(case, sep=".") for name, case in sweep.pop("cases", {}).items()}
    axes = {k: v for k, v in (flatten_dict(sweep, sep=".") | {CASE: tuple(cases)}).items() if v}
    one_at_a_time, as_published = axes.pop("one_at_a_time", False), axes.pop("as_published", False)
    if not axes and not as_published:
        raise UserError("the config has nothing in `sweep`; run it with `longchar train`")
    sources = [base.get("init_from"), *((base | case).get("init_from") for case in cases.values())]
    parents = {
        source: open_parent(source).config if source else None
        for source in [*sources, *axes.get("init_from", ())]
    }
    cells = {}
    for source, parent in parents.items():
        recipe = recipe_for(parent)
        rates = {_RATE: recipe.rates} if as_published and not base.get(_RATE) else {}
        for chosen in _grid(rates | axes, one_at_a_time):
            flat = base | cases.get(chosen.get(CASE), {}) | chosen
            flat.pop(CASE, None)
            if flat.get("init_from") != source:
                continue
            if as_published:
                flat |= {k: v for k, v in recipe.sweep_settings.items() if flat.get(k) is None}
            cell = unflatten_dict(flat, sep=".")
            model = parent.model if parent else ModelConfig().updated(cell.get("preset", {}))
            data = (
                RunConfig(model=model)
                .updated({k: v for k, v in cell.items() if k != "preset"})
                .data
            )
            find_tasks(data.tasks + data.eval_tasks)
            cells["/".join(itertools.starmap(_folder_name, chosen.items())) or "base"] = cell
    return cells


def _grid(axes: Mapping[str, Sequence[Any]], one_at_a_time: bool) -> Iterator[dict[str, Any]]:
    """Every combination; or the base and each single change, for every task and seed."""
    keys = sorted(axes, key=lambda key: (key != "data.tasks", key == "seed", key))
    alone = [key for key in keys if one_at_a_time and key not in ("data.tasks", "seed")]
    crossed = {key: axes[key] for key in keys if key not in alone}
    changes = [{}, *({key: value} for key in alone for value in axes[key])]
    count = len(changes) * math.prod(map(len, crossed.values()))
    require_within(SWEEP_CELLS, count, "the number of cells")
    for change, *values in itertools.product(changes, *crossed.values()):
        yield change | dict(zip(crossed, values, strict=True))


def case_of(run: Path) -> str:
    """The name in `sweep.cases` of the cell in this folder, if it has one."""
    names = [part.removeprefix(f"{CASE}=") for part in run.parts if part.startswith(f"{CASE}=")]
    return urllib.parse.unquote(names[-1]) if names else ""


def _folder_name(key: str, value: Any) -> str:
    text = "+".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    if key == "data.tasks":
        return urllib.parse.quote(text.replace("/", "-"), safe="+")
    return f"{key}={urllib.parse.quote(text, safe='+')}"


def run_cells(cells: Mapping[str, Mapping[str, Any]], workdir: Path) -> dict[str, str]:
    """Runs or resumes each unfinished cell, and gives the cause for each one that failed."""
    failures = {}
    for number, (name, settings) in enumerate(cells.items(), 1):
        folder, wanted = workdir / name, json.dumps(settings, indent=2, sort_keys=True)
        finished = folder / FINISHED_FILE
        is_done = finished.exists() and finished.read_bytes() == wanted.encode()
        log.info("Cell %d of %d: %s%s", number, len(cells), name, " is finished" if is_done else "")
        try:
            # Even a finished cell must still have the same data and parent.
            (prepare if is_done else train)(settings, folder)
        except Exception as error:
            if jax.process_count() > 1:
                raise  # The other hosts may not have failed, and cannot be told to move on.
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            failures[name] = kind + str(error).partition("\n")[0]
            log.error("Cell %s failed: %s", name, failures[name])
            make_folder(folder)
            write_atomically(folder / ERROR_FILE, traceback.format_exc())
        else:
            if jax.process_index() == 0:
                (folder / ERROR_FILE).unlink(missing_ok=True)
                write_atomically(finished, wanted)
    return failures
