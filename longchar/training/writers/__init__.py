"""The table of trackers, which `train.trackers` chooses from."""

from longchar.config import RunConfig
from longchar.registry import Registry
from longchar.training.writers.base import Writer
from longchar.training.writers.json_lines import JsonLines
from longchar.training.writers.tensorboard import Events
from longchar.training.writers.weights_and_biases import WeightsAndBiases

TRACKERS: Registry[Writer] = Registry("tracker", Writer, {"wandb": WeightsAndBiases})


def writers_of(config: RunConfig) -> list[type[Writer]]:
    """The first two write only to the run's folder."""
    return [JsonLines, Events, *(TRACKERS[name] for name in config.train.trackers)]
