"""What an imported family is: its settings, the names of its tensors, and its tokenizer."""

import abc
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from longchar.data.tokenizer import Tokenizer
from longchar.errors import UserError
from longchar.models.config import ModelConfig


class Tensor(NamedTuple):
    """A weight's name here and in transformers, and how the two differ. It reads both ways.

    Attributes:
      theirs: with `layers`, it has "{}" for the layer's number, and ours stacks them.
      skipped_rows: how many of their first rows we lack.
      scale: ours is theirs times this.
      absent_zeros: the size of ours, all zeros, if they may leave it out. Theirs is one row.
      picked_rows: their row for each of ours, if the order differs. -1 is a row of `filler`.
    """

    ours: str
    theirs: str
    layers: int = 0
    transposed: bool = False
    skipped_rows: int = 0
    scale: float = 1.0
    absent_zeros: int = 0
    picked_rows: tuple[int, ...] = ()
    filler: float = 0.0

    def imported(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        if self.absent_zeros:
            return tensors.get(self.theirs, np.zeros(self.absent_zeros)).ravel()
        if not self.layers:
            return self._as_ours(tensors[self.theirs])
        if (beyond := self.theirs.format(self.layers)) in tensors:
            raise ValueError(f"'{beyond}' is beyond the last layer")
        return np.stack([self._as_ours(tensors[self.theirs.format(i)]) for i in range(self.layers)])

    def exported(self, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        array = weights[self.ours]
        if self.absent_zeros:
            return {self.theirs: array[None]}
        layers = enumerate(array if self.layers else [array])
        return {self.theirs.format(i): self._as_theirs(layer) for i, layer in layers}

    def _as_ours(self, tensor: np.ndarray) -> np.ndarray:
        array = np.asarray(tensor, np.float32)[self.skipped_rows :]
        if self.picked_rows:
            array = np.concatenate([array, np.full_like(array[:1], self.filler)])
            array = array[list(self.picked_rows)]
        array = array.T if self.transposed else array
        return array if self.scale == 1 else array * self.scale

    def _as_theirs(self, array: np.ndarray) -> np.ndarray:
        array = (array.T if self.transposed else array) / self.scale
        return np.concatenate([np.zeros((self.skipped_rows, *array.shape[1:]), array.dtype), array])


class Family(abc.ABC):
    """Made from a checkpoint's `config.json`, as `settings`, and the names of its tensors.

    Attributes:
      prefix: what a model with a head puts before the names of the base model's tensors.
      template: how its tasks join their texts, as `data.template`.
      aliases: for a tied tensor, the other names under which it may be stored.
      classes: for an export, the class of transformers for each `model.head`.
    """

    prefix: ClassVar[str] = ""
    template: ClassVar[str] = "prompt"
    aliases: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    classes: ClassVar[Mapping[str, str]] = {}

    def __init__(self, source: str, settings: Mapping[str, Any], names: Collection[str]) -> None:
        self.source, self.settings, self.names = source, settings, names

    @abc.abstractmethod
    def model_settings(self) -> dict[str, Any]:
        """The keys of `ModelConfig` in which it differs from a plain Transformer."""

    @abc.abstractmethod
    def tensors(self, model: ModelConfig) -> list[Tensor]: ...

    @abc.abstractmethod
    def tokenizer(self, folder: Path) -> Tokenizer: ...

    def data_settings(self) -> dict[str, Any]:
        """The keys of `DataConfig` that say what its head predicts."""
        return {}

    @classmethod
    def settings_for(cls, model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any] | None:
        """For an export, the reverse of `model_settings`; or None if this is not its family."""
        return None

    def inert_tensors(self, model: ModelConfig) -> dict[str, np.ndarray]:
        """Those that transformers expects, and that change no prediction."""
        return {}

    def require(self, supported: Mapping[str, Collection[Any]]) -> None:
        """Refuses a setting that is given and has none of its supported values."""
        found = {key: self.settings.get(key) for key in supported}
        if unusual := {k: v for k, v in found.items() if v is not None and v not in supported[k]}:
            raise UserError(f"{self.source} has a layout that is not supported: {unusual}")


def with_bias(ours: str, theirs: str, layers: int = 0) -> list[Tensor]:
    """A dense layer's or a norm's two tensors."""
    name = "scale" if ours.endswith("norm") else "kernel"
    return [
        Tensor(f"{ours}/{name}", f"{theirs}.weight", layers, transposed=True),
        Tensor(f"{ours}/bias", f"{theirs}.bias", layers),
    ]
