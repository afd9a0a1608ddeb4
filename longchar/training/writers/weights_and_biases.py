"""A run's numbers in Weights & Biases, whose own variables say where: `WANDB_PROJECT` and so on."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path

from longchar.atomic import write_atomically
from longchar.cache import cache_folder
from longchar.config import RunConfig
from longchar.errors import UserError
from longchar.paths import is_remote
from longchar.training.writers.base import Writer

ID_FILE = "wandb_id.txt"


class WeightsAndBiases(Writer):
    """It sends the config and the metrics: no code, no terminal output and no text of the data."""

    def __init__(self, workdir: Path, config: RunConfig, start: int) -> None:
        try:
            import wandb
        except ImportError:
            raise UserError('train.trackers=wandb needs `pip install ".[wandb]"`') from None
        if not (path := workdir / ID_FILE).exists():
            write_atomically(path, uuid.uuid4().hex)
        try:
            self._run = wandb.init(
                id=path.read_text().strip(),
                resume="allow",
                reinit="create_new",
                project=os.environ.get("WANDB_PROJECT", "longchar"),
                name=os.environ.get("WANDB_NAME", "/".join(workdir.parts[-3:]).lstrip("/")),
                dir=cache_folder("trackers") if is_remote(workdir) else workdir,
                settings=wandb.Settings(console="off", save_code=False, disable_git=True),
            )
        except wandb.Error as error:
            raise UserError(f"Weights & Biases: {str(error).strip().splitlines()[0]}") from None
        self._run.config.update(config.flat(), allow_val_change=True)
        # Its own steps can only rise, and a resumed run repeats those after its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()
