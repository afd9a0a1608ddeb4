"""Turns a budget of compute into a size and a number of steps, by way of a scaling ladder."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from longchar.config import RunConfig
from longchar.errors import UserError
from longchar.experiments.results import gather
from longchar.experiments.scaling import find_ladders, matrix_weights, step_flops
from longchar.training.setup import resolve

# With fewer, a smaller batch learns more from the same compute.
_ENOUGH_STEPS = 10_000


def spend(
    flops: float, devices: int, folder: Path, candidates: Mapping[str, dict[str, Any]]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings of the candidate whose size suits best, fitted to the budget; and the advice."""
    configs = {name: resolve(settings).config for name, settings in candidates.items()}
    optimizers = {config.optimizer.name for config in configs.values()}
    ladders = find_ladders([gather(folder)])
    ladder = min(ladders, key=lambda ladder: ladder.config.optimizer.name not in optimizers)
    wanted = ladder.weights_for(flops)
    sizes = {name: matrix_weights(config.model) for name, config in configs.items()}
    name = min(sizes, key=lambda name: abs(math.log(sizes[name] / wanted)))
    changes = _schedule(flops, devices, configs[name])
    reach = flops / ladder.rungs[-1].flops
    advice = {
        "budget": f"{flops:.3g} FLOPs",
        "size": f"{wanted:,.0f} weights in the layers suit it, and {name} has {sizes[name]:,}",
        "suggestion": " ".join(
            [f"--config={name}", *(f"--config.{k}={v}" for k, v in changes.items())]
        ),
        "prediction": f"{ladder.metric} {ladder.law.loss(flops):.3f}, on the text of the ladder "
        f"{ladder.name}",
        "extrapolation": f"{reach:.3g} times the compute of the largest rung"
        + ("; so far out, all of this is a rough guess" if reach > 100 else ""),
    }
    return unflatten_dict(flatten_dict(candidates[name], sep=".") | changes, sep="."), advice


def _schedule(flops: float, devices: int, config: RunConfig) -> dict[str, int]:
    train = config.train
    rows, size = flops / step_flops(config) * train.batch_size, train.batch_size
    while rows / size < _ENOUGH_STEPS and size % (2 * devices * train.accumulation) == 0:
        size //= 2
    if not (steps := int(rows / size)):
        raise UserError(f"{flops:.3g} FLOPs do not pay for one step")
    warmup = round(config.optimizer.warmup_steps * steps / train.steps)
    return {"train.steps": steps, "train.batch_size": size, "optimizer.warmup_steps": warmup}
