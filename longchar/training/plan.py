"""What a run will cost, from its real step compiled for stand-in devices."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from longchar.attention.backends import Chip
from longchar.attention.stand_ins import standing_in_for
from longchar.batch import Batch
from longchar.config import RunConfig
from longchar.data.tokenizer import ByteTokenizer, Tokenizer
from longchar.hardware import Accelerator
from longchar.models.kernel_check import backend_of
from longchar.models.transformer import param_declarations
from longchar.training import muon
from longchar.training.collectives import Collective, collectives_in
from longchar.training.objectives import Objective, objective_for
from longchar.training.setup import mesh_for, resolve, splittable
from longchar.training.step import OPTIMIZER_SCOPE, Trainer, trainer_for

# What one host's pipeline is taken to sustain. `python -m benchmarks.rehearsal` measures it.
INPUT_BYTES_PER_SECOND = 25e6


def plan(settings: Mapping[str, Any], device: Accelerator, utilization: float) -> dict[str, str]:
    """All but the total time is that of the last stage, which is the largest."""
    launch = resolve(settings)
    config, tokenizer = launch.config, launch.parent.tokenizer if launch.parent else ByteTokenizer()
    if config.model.precision == "auto":
        config = config.updated({"model": {"precision": "bfloat16"}})
    backend, reason = backend_of(config.model, Chip(device.platform, device.generation))
    config = config.updated({"model": {"attention": "xla"}})  # Where the stand-in will be.
    borders = [0, *(s for s in config.train.stages if s < config.train.steps), config.train.steps]
    stages = [_stage(config, index, tokenizer) for index in range(len(borders) - 1)]
    flops = [objective.flops(objective.config.model, batch) for objective, batch in stages]
    total = sum(f * (b - a) for f, a, b in zip(flops, borders, borders[1:], strict=False))

    (objective, batch), mesh = stages[-1], mesh_for(config)
    trainer, compiled = _compiled_step(objective, batch, mesh, backend)
    memory, traffic = compiled.memory_analysis(), collectives_in(compiled.as_text())
    state, scratch = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    verdict = "fits in" if state + scratch < device.memory else "may not fit in"
    optimizer_bytes = sum(one.size for one in traffic if f"/{OPTIMIZER_SCOPE}/" in one.source)
    optimizer_flops = _muon_flops(trainer, mesh) if config.optimizer.name == "muon" else 0

    speed = device.flops * utilization
    optimizer = optimizer_flops / speed + optimizer_bytes / device.bandwidth
    input_bytes = batch.text_bytes.sum(dtype=float) / math.ceil(mesh.size / device.per_host)
    # At best these overlap, and the slowest sets the pace. The optimizer overlaps with nothing.
    seconds = {
        "arithmetic": flops[-1] / mesh.size / speed + optimizer,
        "communication": sum(one.size for one in traffic) / device.bandwidth,
        "input": input_bytes / INPUT_BYTES_PER_SECOND,
    }
    step = max(seconds.values())
    bottleneck = "the optimizer" if optimizer > step / 2 else max(seconds, key=seconds.__getitem__)
    report = {
        "parameters": f"{sum(leaf.size for leaf in jax.tree.leaves(trainer.shapes.params)):,}",
        "batch": "{} rows of {} inputs and {} targets".format(len(batch.inputs), *_lengths(batch)),
        "FLOPs per step": f"{flops[-1]:.3g}",
        "mesh": ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items()),
        "sharding": _sharding(trainer),
        "attention": f"{backend}: {reason}",
        "memory per device": f"{state / 1e9:.2f} GB of state and input + {scratch / 1e9:.2f} GB of "
        f"scratch; {verdict} {device.memory / 1e9:.0f} GB",
        "communication": f"{_by_kind(traffic)}; {seconds['communication']:.3g} s",
        "optimizer": f"{optimizer_bytes / 1e9:.2f} GB of that, and {optimizer_flops:.3g} FLOPs a "
        f"device; {optimizer / step:.0%} of a step",
        "input": f"{input_bytes / step / 1e6:.3g} MB/s of text for each host",
        "bottleneck": bottleneck,
        "time": f"{step:.3g} s a step and {total / flops[-1] * step / 3600:.3g} hours in all, "
        f"at {flops[-1] / mesh.size / step / device.flops:.0%} utilization",
    }
    if not input_bytes:  # Fine-tuning has its examples in memory.
        del report["input"]
    return report


def _compiled_step(
    objective: Objective, batch: Batch, mesh: Mesh, backend: str
) -> tuple[Trainer, Any]:
    with jax.set_mesh(mesh), standing_in_for(backend):
        trainer = trainer_for(objective.config, objective, mesh)
        lowered = trainer.step.lower(trainer.shapes, splittable(batch, objective.config), 0, 1, 0.1)
        quickly: Any = {"xla_backend_optimization_level": 0}
        return trainer, lowered.compile(quickly)


def _muon_flops(trainer: Trainer, mesh: Mesh) -> int:
    declared = param_declarations(trainer.model)
    trained = flatten_dict(trainer.frozen.trained(trainer.shapes.params))
    weights = ((array.shape, declared[path]) for path, array in trained.items())
    return muon.flops_per_device((pair for pair in weights if pair[1].role == "matrix"), mesh)


def _sharding(trainer: Trainer) -> str:
    by_shards = collections.Counter[int]()
    for leaf in jax.tree.leaves(trainer.shapes.params):
        by_shards[leaf.size // math.prod(leaf.sharding.shard_shape(leaf.shape))] += leaf.size
    return ", ".join(
        f"{count:,} parameters " + (f"split {shards} ways" if shards > 1 else "on every device")
        for shards, count in sorted(by_shards.items(), reverse=True)
    )


def _by_kind(traffic: Sequence[Collective]) -> str:
    sizes = collections.Counter[str]()
    for collective in traffic:
        sizes[collective.kind] += collective.size
    parts = ", ".join(f"{kind} {size / 1e9:.2f}" for kind, size in sizes.most_common())
    return f"{sizes.total() / 1e9:.2f} GB a device" + (f" ({parts})" if parts else "")


def _stage(config: RunConfig, index: int, tokenizer: Tokenizer) -> tuple[Objective, Batch]:
    objective = objective_for(
        config.in_stage(index).updated({"model": {"attention": "xla"}}), tokenizer
    )
    return objective, objective.largest_batch()


def _lengths(batch: Batch) -> tuple[int, int]:
    return batch.inputs.shape[1], batch.targets.shape[1]
