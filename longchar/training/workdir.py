"""A run's folder: one run at a time, and only the run that it belongs to."""

import contextlib
import itertools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.multihost_utils import sync_global_devices

from longchar.checkpoints.config_file import CONFIG_FILE, read_config, write_config
from longchar.checkpoints.metrics_file import METRICS_FILE, has_finished, read_metrics
from longchar.checkpoints.provenance import Provenance, read_provenance, write_provenance
from longchar.checkpoints.sources import best_step
from longchar.checkpoints.store import saved_steps
from longchar.config import RunConfig
from longchar.errors import UserError
from longchar.models.config import RUNTIME_KEYS
from longchar.paths import make_folder
from longchar.training.lock import locked

log = logging.getLogger(__name__)

# Changing any of these would make the rest of the run another experiment.
_IDENTITY: tuple[str, ...] = ("model.", "data.", "noise.", "seed", "init_from", "optimizer.name")
_IDENTITY += ("train.batch_size", "train.stages", "train.freeze", "objective")
_FREE = ("data.dir", *(f"model.{key}" for key in RUNTIME_KEYS))
# Where there are fingerprints, these say only where things are.
_PATHS = ("data.path", "data.eval_path", "data.mixture", "init_from")
# These may change while steps remain. After that, a report would credit them with the old scores.
_TUNABLE = ("optimizer.", "model.dropout")
# Their defaults follow the hardware and the data of each launch.
_CHOSEN_AFRESH = (
    "train.accumulation",
    "train.trackers",
    "mesh.",
    "data.dir",
    "data.labels",
    *_PATHS,
)


def earlier_defaults(workdir: Path, given: Collection[str]) -> dict[str, Any]:
    """What earlier launches chose for unset keys, which another release might choose otherwise."""
    if not (workdir / CONFIG_FILE).exists() or not saved_steps(workdir / "checkpoints"):
        return {}
    chosen = read_config(workdir).flat().items()
    others = {*read_provenance(workdir).given}
    defaults = {k: v for k, v in chosen if k not in others and not k.startswith(_CHOSEN_AFRESH)}
    if "train.epochs" in {*given, *others}:
        defaults.pop("train.steps", None)
    return defaults


def check_workdir(workdir: Path, config: RunConfig, provenance: Provenance) -> int:
    """The step at which `config` resumes in `workdir`, or an error if it must not."""
    if not (workdir / CONFIG_FILE).exists():
        for name in METRICS_FILE, "checkpoints":
            if (workdir / name).exists():
                raise UserError(f"{workdir} has {name} but no {CONFIG_FILE}; use another workdir")
        return 0
    stored, recorded = read_config(workdir), read_provenance(workdir)
    changes, before, now = _changes(stored, config), stored.flat(), config.flat()
    moved = [
        key
        for key in _PATHS
        if (recorded.fingerprints and before[key] and now[key])
        or Path(str(before[key])) == Path(str(now[key]))
    ]
    fixed = [f"the {name} has changed" for name in recorded.differences(provenance.fingerprints)]
    fixed += [
        v for k, v in changes.items() if k.startswith(_IDENTITY) and k not in (*_FREE, *moved)
    ]
    if fixed:
        raise UserError(
            f"{workdir} holds a different run ({'; '.join(fixed)}); use another workdir"
        )
    step = max(saved_steps(workdir / "checkpoints"), default=0)
    if step > config.train.steps:
        raise UserError(
            f"{workdir} is already at step {step}, past train.steps={config.train.steps}"
        )
    late = [change for key, change in changes.items() if key.startswith(_TUNABLE)]
    if late and step and has_finished(config, read_metrics(workdir), step):
        raise UserError(f"{workdir} has finished ({'; '.join(late)}); use another workdir")
    return step


@contextlib.contextmanager
def claim_workdir(workdir: Path, config: RunConfig, provenance: Provenance) -> Iterator[int]:
    """Locks the folder, records the config, and gives the step to resume from."""
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0:
            make_folder(workdir)
            stack.enter_context(locked(workdir))
            if step := check_workdir(workdir, config, provenance):
                # Without its scores, the run would go on to delete its best checkpoint.
                best_step(workdir, read_config(workdir), step)
            write_provenance(workdir, provenance)
            _record(workdir, config)
        if jax.process_count() > 1:
            sync_global_devices("workdir claimed")
        yield check_workdir(workdir, config, provenance)


def _record(workdir: Path, config: RunConfig) -> None:
    if (current := workdir / CONFIG_FILE).exists():
        if not (changes := _changes(read_config(workdir), config)):
            return
        names = (workdir / f"config.{number}.json" for number in itertools.count(1))
        earlier = next(path for path in names if not path.exists())
        earlier.write_bytes(current.read_bytes())
        log.warning("Changed: %s. The old config is in %s", "; ".join(changes.values()), earlier)
    write_config(workdir, config)


def _changes(old: RunConfig, new: RunConfig) -> dict[str, str]:
    before = old.flat()
    return {k: f"{k} was {before[k]!r}, now {v!r}" for k, v in new.flat().items() if v != before[k]}
