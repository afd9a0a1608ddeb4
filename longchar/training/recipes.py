"""How each kind of parent is fine-tuned, wherever the config leaves a key unset."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from longchar.config import RunConfig
from longchar.models.config import ModelConfig
from longchar.models.front_ends import front_end_of

WARMUP_SHARE = 0.06
EVALUATIONS = 8
_LONGEST_INPUT = 16384
_BRIEF_BYTES = 32_000_000
# Adafactor's steps are relative to the weights, so one rate serves every model.
_ADAFACTOR_RATE = 1e-3


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Settings are under dotted keys.

    Attributes:
      epochs: the length of a run, unless that is below `least_steps`.
      head: the encoder head for whole texts, and `pooler` whether that is RoBERTa's.
      writes: whether a model with a decoder writes what an encoder head could also learn.
      rates: what a sweep tries, with `sweep_settings` in force.
    """

    name: str
    settings: Mapping[str, Any]
    epochs: float
    least_steps: int
    rates: tuple[float, ...]
    head: str = "mean"
    pooler: bool = False
    writes: bool = False
    sweep_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def _optimizer(name: str, rate: float, batch_size: int, embedding_factor: float = 1.0) -> Any:
    return {
        "optimizer.name": name,
        "optimizer.learning_rate": rate,
        "optimizer.embedding_factor": embedding_factor,
        "train.batch_size": batch_size,
    }


_CHARFORMER_PAPER = _optimizer("adafactor", _ADAFACTOR_RATE, 64) | {
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 0,
    "optimizer.clip_norm": 0.0,
    "train.steps": 200_000,
    "train.epochs": 30.0,
    "eval.every": 200,
}

# fmt: off
SCRATCH = Recipe(
    "a model from scratch", _optimizer("muon", 2e-3, 128, 10.0),
    epochs=0, least_steps=800, rates=(1e-3, 2e-3, 4e-3))
LONGCHAR = Recipe(
    "longchar's models", _optimizer("muon", 2e-3, 32, 50.0),
    epochs=3, least_steps=800, rates=(1e-3, 2e-3, 4e-3))
# Minutes at the rates of `pretrain` leave a tiny model with large weights, which small steps hardly
# move. Its n-grams are best moved little, or they learn the examples by heart.
TINY = Recipe(
    "the tiny preset, pre-trained", _optimizer("muon", 1e-2, 32, 3.0),
    epochs=3, least_steps=800, rates=(5e-3, 1e-2, 2e-2))
# What so little text has taught lets a model learn its examples by heart. Decay keeps only the part
# of it that the task goes on using.
BRIEF = Recipe(
    "briefly pre-trained models",
    _optimizer("muon", 6e-3, 32, 10.0)
    | {"optimizer.weight_decay": 0.5, "optimizer.decay_all": True},
    epochs=3, least_steps=800, rates=(3e-3, 6e-3, 1.2e-2))
T5 = Recipe(
    "T5 and Charformer", _optimizer("adamw", 3e-4, 32),
    epochs=3, least_steps=500, writes=True, rates=(3e-4, 1e-3, 3e-3),
    sweep_settings=_CHARFORMER_PAPER)
ROBERTA = Recipe(
    "BERT, BART and their relatives", _optimizer("adamw", 3e-5, 16) | {"data.template": "pair"},
    epochs=3, least_steps=300, rates=(1e-5, 2e-5, 3e-5),
    head="first", pooler=True, writes=True, sweep_settings={"train.epochs": 10.0})
# fmt: on


def recipe_for(parent: RunConfig | None) -> Recipe:
    if parent is None:
        return SCRATCH
    model = parent.model
    if not model.style.pre_norm and model.has_subwords:
        return _slowed(ROBERTA, 1 / 3) if model.width > 768 else ROBERTA
    if not model.zero_init_outputs:
        return T5
    if model.width > ModelConfig.width:
        return _slowed(LONGCHAR, ModelConfig.width / model.width)
    bytes_read = parent.train.steps * parent.train.batch_size * parent.data.input_length
    if bytes_read < _BRIEF_BYTES and not parent.data.is_supervised:
        return BRIEF
    return TINY if parent.optimizer.transfer else LONGCHAR


def _slowed(recipe: Recipe, factor: float) -> Recipe:
    """Wider models need lower rates."""
    key = "optimizer.learning_rate"
    rate, *rates = (float(f"{factor * rate:.1g}") for rate in (recipe.settings[key], *recipe.rates))
    return dataclasses.replace(recipe, settings={**recipe.settings, key: rate}, rates=tuple(rates))


def parent_defaults(config: RunConfig, parent: RunConfig | None) -> dict[str, Any]:
    """What can be settled before the data is read. `config` holds the settings that were given."""
    recipe, model = recipe_for(parent), config.model
    settings = {"optimizer.decay_fraction": 1.0, **recipe.settings}
    if config.optimizer.name == "adafactor":
        settings["optimizer.learning_rate"] = _ADAFACTOR_RATE
    if not parent or parent.model.tokenizer == "bytes":
        settings["model.dropout"] = model.dropout or 0.1
    if not parent:
        return settings
    if parent.data.is_supervised:
        settings["data.template"] = "pair" if parent.data.template == "pair" else "prompt"
    # Batches are padded only to their own texts, so a generous limit costs nothing.
    if model.positions == "learned":
        length = model.max_positions * front_end_of(model).ids_per_latent(model)
    elif model.radius:
        length = max(_LONGEST_INPUT, parent.data.input_length)
    else:
        length = max(512 if model.tokenizer == "subwords" else 1024, parent.data.input_length)
    return settings | {"data.input_length": length}
