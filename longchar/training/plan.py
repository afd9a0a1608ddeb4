"""What a run will cost, from its real step compiled for stand-in devices."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import jax

from longchar.batch import Batch
from longchar.config import RunConfig
from longchar.data.tokenizer import ByteTokenizer, Tokenizer
from longchar.hardware import Accelerator
from longchar.models.kernel_check import backend_of
from longchar.training.objectives import Objective, objective_for
from longchar.training.setup import mesh_for, resolve, splittable
from longchar.training.step import trainer_for


def plan(settings: Mapping[str, Any], device: Accelerator, utilization: float) -> dict[str, str]:
    """Memory is that of the last stage, which is the largest."""
    launch = resolve(settings)
    config, tokenizer = launch.config, launch.parent.tokenizer if launch.parent else ByteTokenizer()
    if config.model.precision == "auto":
        config = config.updated({"model": {"precision": "bfloat16"}})
    backend = ": ".join(backend_of(config.model, device.platform))
    borders = [0, *(s for s in config.train.stages if s < config.train.steps), config.train.steps]
    stages = [_stage(config, index, tokenizer) for index in range(len(borders) - 1)]
    flops = [objective.flops(objective.config.model, batch) for objective, batch in stages]
    total = sum(f * (b - a) for f, a, b in zip(flops, borders, borders[1:], strict=False))

    (objective, batch), mesh = stages[-1], mesh_for(config)
    with jax.set_mesh(mesh):
        trainer = trainer_for(objective.config, objective, mesh)
        lowered = trainer.step.lower(trainer.shapes, splittable(batch, config), 0, 1, 0.1)
        quickly: Any = {"xla_backend_optimization_level": 0}
        memory: Any = lowered.compile(quickly).memory_analysis()
    state, scratch = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    verdict = "fits in" if state + scratch < device.memory else "may not fit in"
    by_shards: Any = collections.Counter()
    for leaf in jax.tree.leaves(trainer.shapes.params):
        by_shards[leaf.size // math.prod(leaf.sharding.shard_shape(leaf.shape))] += leaf.size
    speed = device.flops * mesh.size * utilization
    return {
        "parameters": f"{by_shards.total():,}",
        "batch": "{} rows of {} inputs and {} targets".format(len(batch.inputs), *_lengths(batch)),
        "FLOPs per step": f"{flops[-1]:.3g}",
        "mesh": ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items()),
        "sharding": ", ".join(
            f"{count:,} parameters " + (f"split {shards} ways" if shards > 1 else "on every device")
            for shards, count in sorted(by_shards.items(), reverse=True)
        ),
        "memory per device": f"{state / 1e9:.2f} GB of state and input + {scratch / 1e9:.2f} GB of "
        f"scratch; {verdict} {device.memory / 1e9:.0f} GB",
        "attention": backend,
        "time": f"{flops[-1] / speed:.3g} s a step and {total / speed / 3600:.3g} hours in all, "
        f"at {utilization:.0%} utilization",
    }


def _stage(config: RunConfig, index: int, tokenizer: Tokenizer) -> tuple[Objective, Batch]:
    objective = objective_for(
        config.in_stage(index).updated({"model": {"attention": "xla"}}), tokenizer
    )
    return objective, objective.largest_batch()


def _lengths(batch: Batch) -> tuple[int, int]:
    return batch.inputs.shape[1], batch.targets.shape[1]
