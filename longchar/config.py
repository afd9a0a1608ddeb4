"""The settings of a run. `docs/configs.md` explains every key."""

import bisect
import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict, FieldReference

from longchar.limits import INPUT_IDS, require_within
from longchar.models.config import ModelConfig
from longchar.settings import Settings, positive, signed

LANGUAGE = "{language}"

NoiseKind = Literal["swap", "drop", "repeat", "keyboard", "case", "space", "insert", "replace"]
TYPOS: tuple[NoiseKind, ...] = "swap", "drop", "repeat", "keyboard", "case", "space"


@dataclasses.dataclass(frozen=True)
class DataConfig(Settings):
    path: str = ""
    eval_path: str = ""
    input_length: int = positive(1024)
    text_field: str = "text"
    noise_density: float = positive(0.15)
    mean_span: float = positive(20.0)
    numbered_sentinels: bool = False
    stream: Literal["auto", "always", "never"] = "auto"
    languages: tuple[str, ...] = ()
    mixture: tuple[str, ...] = ()
    weights: tuple[float, ...] = positive(())
    temperature: float = positive(10 / 3)

    tasks: tuple[str, ...] = ()
    eval_tasks: tuple[str, ...] = ()
    target_length: int = positive(256)
    dir: str = ""
    text_columns: tuple[str, ...] = ("text",)
    label_column: str = ""
    target: str = "class"
    labels: tuple[str, ...] = ()
    label_range: tuple[float, ...] = signed(())
    unanswerable: bool = False
    whole_words: bool = False
    optional_pair: bool = False
    template: Literal["prompt", "pair", "verbatim"] = "prompt"

    @property
    def is_supervised(self) -> bool:
        return bool(self.tasks or self.label_column)

    def check(self) -> None:
        self.require(self.noise_density < 1, "noise_density must be below 1")
        self.require(self.mean_span >= 1, "mean_span must be at least 1")
        self.require(self.input_length >= 4, "input_length must be at least 4")
        require_within(INPUT_IDS, self.input_length, "data.input_length")
        self.require(len(self.text_columns) > 0, "text_columns is empty")
        self.require(
            not (self.tasks and self.eval_path and not self.path),
            "eval_path is not used by built-in tasks; score the file with `longchar eval`",
        )
        self.require(self.target_length >= 2, "target_length must be at least 2")
        self.require(
            bool(self.languages) == (LANGUAGE in self.path) or not self.path,
            f"languages and a data.path with {LANGUAGE} in it need each other",
        )
        self.require(
            not (self.is_supervised and self.languages),
            "languages is for pre-training; a task names its language, as xnli/de does",
        )
        self.require(
            not self.mixture or not (self.is_supervised or self.languages),
            "mixture is for pre-training, and cannot be joined with data.languages",
        )
        self.require(
            len(self.weights) in (0, len(self.mixture or self.languages)),
            "weights needs one for each of data.mixture or data.languages",
        )
        self.require(self.is_supervised or not self.eval_tasks, "eval_tasks needs data.tasks")
        bounds = self.label_range
        self.require(
            not bounds or (len(bounds) == 2 and bounds[0] < bounds[1]), "label_range is (low, high)"
        )
        self.require(
            not (self.tasks and self.path and not self.label_column),
            "tasks is set beside a corpus in data.path; to fine-tune, use the finetune config",
        )


@dataclasses.dataclass(frozen=True)
class NoiseConfig(Settings):
    train: float = 0.0
    eval: float = 0.0
    kinds: tuple[NoiseKind, ...] = TYPOS

    def check(self) -> None:
        self.require(max(self.train, self.eval) <= 1, "train and noise.eval must be at most 1")
        self.require(len(self.kinds) > 0, "kinds is empty")


@dataclasses.dataclass(frozen=True)
class TrainConfig(Settings):
    steps: int = positive(1000)
    batch_size: int = positive(32)
    epochs: float = 0.0
    accumulation: int = positive(1)
    log_every: int = positive(50)
    trackers: tuple[str, ...] = ()
    profile_step: int = 0
    stages: tuple[int, ...] = positive(())
    span_warmup: float = 0.0
    next_byte_weight: float = 0.0
    patience: int = 0
    freeze: tuple[str, ...] = ()
    freeze_layers: int = 0

    def check(self) -> None:
        self.require(self.stages == tuple(sorted(set(self.stages))), "stages must increase")
        self.require(self.span_warmup <= 1, "span_warmup must be at most 1")

    def stage_of(self, step: int) -> int:
        return bisect.bisect_left(self.stages, step)


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Settings):
    name: Literal["muon", "adamw", "adafactor"] = "muon"
    learning_rate: float = positive(3e-3)
    embedding_factor: float = positive(10.0)
    transfer: bool = False
    schedule: Literal["linear", "cosine", "inverse_sqrt", "constant"] = "linear"
    warmup_steps: int = 100
    decay_fraction: float = positive(0.5)
    weight_decay: float = 0.0
    decay_all: bool = False
    clip_norm: float = 1.0

    def check(self) -> None:
        self.require(self.decay_fraction <= 1, "decay_fraction must be at most 1")


@dataclasses.dataclass(frozen=True)
class EvalConfig(Settings):
    every: int = positive(1000)
    max_examples: int = positive(1024)
    stride: int = positive(512)


@dataclasses.dataclass(frozen=True)
class CheckpointConfig(Settings):
    every: int = positive(1000)
    keep: int = 3


@dataclasses.dataclass(frozen=True)
class MeshConfig(Settings):
    fsdp: int = 1
    sequence: int = positive(1)
    tensor: int = positive(1)


@dataclasses.dataclass(frozen=True)
class RunConfig(Settings):
    seed: int = 0
    init_from: str = ""
    objective: str = ""
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    noise: NoiseConfig = NoiseConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    mesh: MeshConfig = MeshConfig()

    def check(self) -> None:
        self.require(self.seed < 2**31, "seed must be below 2**31")
        is_supervised = self.data.is_supervised
        self.require(not (is_supervised and self.train.stages), "train.stages is for pre-training")
        self.require(is_supervised or not self.noise.train, "noise.train is for fine-tuning")
        self.require(is_supervised or not self.train.patience, "train.patience is for fine-tuning")

    def in_stage(self, stage: int) -> Self:
        """Each stage doubles the length and the encoder's windows, and halves the rate."""
        factor = 2**stage
        return self.updated(
            {
                "model": {"radius": tuple(factor * radius for radius in self.model.radius)},
                "data": {"input_length": factor * self.data.input_length},
                "optimizer": {"learning_rate": self.optimizer.learning_rate / factor},
                "train": {"stages": ()},
            }
        )

    def at_step(self, step: int) -> Self:
        return self.in_stage(self.train.stage_of(step))


def default_config(model: ModelConfig | None = None) -> ConfigDict:
    """Every key with its default, locked, for a config file to start from.

    The model's keys follow `config.preset`, which holds `model`, until they are assigned. Only
    assigned ones can change the model of `init_from`. Without `model`, they are None.
    """
    values = flatten_dict(dataclasses.asdict(RunConfig(model=model or ModelConfig())))
    # A reference keeps its type when it is set to None, so that a flag can still set it.
    config = ConfigDict(unflatten_dict({k: FieldReference(v) for k, v in values.items()}))
    # A run that is resumed goes on reading as it began.
    config.data.update(stream=None, numbered_sentinels=None)
    config.preset = {key: FieldReference(value) for key, value in config.model.items()}
    for key in config.preset:
        config.model[key] = config.preset.get_oneway_ref(key)
        if model is None:
            config.preset[key] = None
    return config.lock()


def with_sweep(config: ConfigDict) -> ConfigDict:
    """Adds `config.sweep`, which has every key again, as an empty tuple of values to try.

    `sweep.cases` is one more axis, for keys that change together: nested settings by name.
    """

    def no_values(section: Mapping[str, Any]) -> dict[str, Any]:
        return {k: no_values(v) if isinstance(v, dict) else () for k, v in section.items()}

    with config.unlocked():
        axes = no_values(dataclasses.asdict(RunConfig()))
        config.sweep = ConfigDict(axes | {"one_at_a_time": False, "as_published": False})
        config.sweep.cases = {}
    return config


def settings_of(config: ConfigDict) -> dict[str, Any]:
    """A config as plain data. Under `init_from`, the model's keys are None unless assigned.

    The preset stays in it only where it has something to fill in.
    """
    settings = config.to_dict()
    preset = {key: value for key, value in settings.pop("preset", {}).items() if value is not None}
    parents = settings.get("sweep", {}).get("init_from") or [settings.get("init_from")]
    if preset and any(parents):
        config.preset.update(dict.fromkeys(preset))
        settings["model"] = config.model.to_dict()
        config.preset.update(preset)
    if not all(parents) and any(settings["model"][key] is None for key in preset):
        settings["preset"] = preset
    return settings
