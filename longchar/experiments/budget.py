"""Turns a budget of compute into a size and a number of steps, by way of a scaling ladder."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longchar.errors import UserError
from longchar.experiments.results import gather
from longchar.experiments.scaling import find_ladders, matrix_weights, step_flops
from longchar.training.setup import resolve


def spend(
    flops: float, folder: Path, candidates: Mapping[str, dict[str, Any]]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings of the candidate whose size suits best, with its steps; and the reasons."""
    configs = {name: resolve(settings).config for name, settings in candidates.items()}
    optimizers = {config.optimizer.name for config in configs.values()}
    ladders = find_ladders([gather(folder)])
    ladder = min(ladders, key=lambda ladder: ladder.config.optimizer.name not in optimizers)
    wanted, sizes = (
        ladder.weights_for(flops),
        {n: matrix_weights(c.model) for n, c in configs.items()},
    )
    name = min(sizes, key=lambda name: abs(math.log(sizes[name] / wanted)))
    if not (steps := int(flops // step_flops(configs[name]))):
        raise UserError(f"{flops:.3g} FLOPs do not pay for one step of {name}")
    warmup = round(configs[name].optimizer.warmup_steps * steps / configs[name].train.steps)
    reach = flops / ladder.rungs[-1].flops
    advice = {
        "budget": f"{flops:.3g} FLOPs",
        "size": f"{wanted:,.0f} weights in the layers suit it, and {name} has {sizes[name]:,}",
        "suggestion": f"--config={name} --config.train.steps={steps} "
        f"--config.optimizer.warmup_steps={warmup}",
        "prediction": f"{ladder.metric} {ladder.law.loss(flops):.3f}, on the text of the ladder "
        f"{ladder.name}",
        "extrapolation": f"{reach:.3g} times the compute of the largest rung"
        + ("; so far out, all of this is a rough guess" if reach > 100 else ""),
    }
    settings = candidates[name]
    train, optimizer = (
        settings["train"] | {"steps": steps},
        settings["optimizer"] | {"warmup_steps": warmup},
    )
    return settings | {"train": train, "optimizer": optimizer}, advice
