"""What an objective is: a run's examples, its loss, its frozen weights and its evaluation."""

import abc
import functools
from pathlib import Path
from typing import Any

import grain
from jax.sharding import Mesh

from longchar.batch import Batch
from longchar.checkpoints.saved import SavedModel
from longchar.config import RunConfig
from longchar.data.tokenizer import Tokenizer
from longchar.inference.model import Model
from longchar.models.config import ModelConfig
from longchar.models.flops import training_flops
from longchar.models.losses import LossTerm
from longchar.models.transformer import Transformer
from longchar.training.setup import Launch

_row_flops = functools.cache(training_flops)


class Objective(abc.ABC):
    """Making one is cheap, and `load` reads the data.

    Attributes:
      frozen: weights that it leaves as they are, named as in `train.freeze`.
      config: the run's. `load` completes it with what only the data can tell.
      batches: after `load`, item n is this host's share of the batch for step n + 1.
      fingerprints: after `load`, of the data, by name.
    """

    frozen: tuple[str, ...] = ()
    batches: grain.MapDataset[Batch]
    fingerprints: dict[str, str]

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer

    @abc.abstractmethod
    def load(self, launch: Launch, mesh: Mesh) -> None: ...

    @abc.abstractmethod
    def loss(self, model: Transformer, batch: Batch) -> dict[str, LossTerm]:
        """Named terms, whose sum is minimized. Runs share a compiled step if this is static."""

    @abc.abstractmethod
    def evaluate(self, model: Model) -> dict[str, float]:
        """Scores by name. If there is a "score", the checkpoint with the highest one is kept."""

    @abc.abstractmethod
    def largest_batch(self) -> Batch:
        """An empty one, for `longchar plan`, which reads no data. It may complete `config`."""

    def check_parent(self, parent: SavedModel) -> None:
        parent.check_fits(self.config)

    def first_weights(self) -> dict[str, Any]:
        """Arrays that take the place of some initial weights, in a tree like the parameters."""
        return {}

    def bookmarks(self, step: int) -> Any:
        """Plain data for a checkpoint, with which the batches after `step` are found quickly."""
        return None

    def resume(self, step: int, bookmarks: Any) -> None:  # noqa: B027
        """Takes back what `bookmarks` gave."""

    def progress(self, step: int) -> dict[str, float]:
        """Figures about the data, which are logged with each evaluation."""
        return {}

    def flops(self, model: ModelConfig, batch: Batch) -> int:
        """Of a step on this batch."""
        rows, texts = batch.packed.rows if batch.packed else batch, len(batch.inputs)
        positions = len(rows.inputs) * rows.room.latents if rows.room else rows.inputs.size
        return texts * _row_flops(model, positions // texts, batch.targets.shape[1])

    def describe(self, workdir: Path) -> None:  # noqa: B027
        """Writes what a report needs beyond the config."""

    def show(self, model: Model) -> str:
        """Something to print when training ends."""
        return ""
