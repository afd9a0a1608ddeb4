"""The keys of a fine-tuning that follow from its tasks and their size: head and schedule."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

from longchar.batch import Example
from longchar.config import RunConfig
from longchar.data.finetuning import are_short
from longchar.errors import UserError
from longchar.models.capacity import latent_count
from longchar.tasks.task import Task, head_slices
from longchar.training.recipes import EVALUATIONS, WARMUP_SHARE
from longchar.training.setup import Launch

log = logging.getLogger(__name__)

# Positions times width times layers on one device, which take about 8 GB in float32.
_ACTIVATIONS = 4096 * 768 * 12


def with_head(launch: Launch, trained: Sequence[Task], scored: Sequence[Task]) -> Launch:
    """A decoder serves every task that can be written. An encoder gets the head that they need."""
    model, recipe, parent = launch.config.model, launch.recipe, launch.parent
    if model.is_causal:
        raise UserError("a language model (model.head=next) cannot be fine-tuned on tasks")
    heads = [h for h in trained[0].output.heads if all(h in task.output.heads for task in scored)]
    if "model.head" in launch.settled:
        writes, liked = model.has_decoder, [model.head]
    else:
        # A parent that was fine-tuned goes on as it began.
        goes_on = parent is not None and parent.config.data.is_supervised
        can_write = model.has_decoder and all(task.output.is_written for task in scored)
        writes = can_write and (recipe.writes or goes_on or not heads)
        liked = [model.head, recipe.head]
    config = launch.config
    if not writes:
        heads = heads or list(trained[0].output.heads) or [model.head]
        head = next(head for head in [*liked, *heads] if head in heads)
        if "model.head" in launch.given and head != model.head:
            log.warning("%s needs model.head=%s, not %s", trained[0].title, head, model.head)
        usable = [task for task in trained if head in task.output.heads]
        outputs = max((own.stop for own in head_slices(usable).values()), default=0)
        config = config.updated({"model": {"head": head, "head_outputs": outputs}})
    defaults: dict[str, Any] = {}
    if not writes and not (parent and parent.config.model.head in ("mean", "first")):
        defaults["model.pooler"] = recipe.pooler
    if writes and len({task.prefix for task in trained}) > 1:
        defaults["data.template"] = "prompt"  # Only the prefix tells a decoder its task.
    return dataclasses.replace(launch, config=config).with_defaults(defaults)


def with_schedule(launch: Launch, examples: Sequence[Example], devices: int) -> RunConfig:
    """The run's length from the size of the data, and what follows from that length."""
    config, recipe = launch.config, launch.recipe
    model, train = config.model, config.train
    per_epoch = len(examples) / train.batch_size
    steps = math.ceil(train.epochs * per_epoch)
    if "train.steps" in launch.settled:
        steps = min(steps or train.steps, train.steps)
    steps = steps or max(math.ceil(recipe.epochs * per_epoch), recipe.least_steps)

    rows, sizes = train.batch_size // devices, [latent_count(model, e) for e in examples]
    latents = max(sizes)
    if config.mesh.sequence == 1 and are_short(examples, model):
        latents = min(latents, 2 * sum(sizes) // len(sizes))
    layers = 2 if model.remat else model.encoder_layers
    row_size = latents // config.mesh.sequence * model.width * layers
    parts = (n for n in range(1, rows) if rows % n == 0 and rows // n * row_size <= _ACTIVATIONS)
    launch = launch.with_defaults(
        {
            "optimizer.warmup_steps": math.ceil(WARMUP_SHARE * steps),
            "eval.every": math.ceil(steps / EVALUATIONS),
            "train.accumulation": next(parts, rows),
        }
    )
    launch = launch.with_defaults({"checkpoint.every": launch.config.eval.every})
    return launch.config.updated({"train": {"steps": steps}})


def log_choices(launch: Launch, config: RunConfig) -> None:
    keys = ["model.head", "model.dropout", "data.input_length", "data.template", "train.steps"]
    keys += ["train.batch_size", "train.accumulation", "optimizer.name", "optimizer.learning_rate"]
    keys += ["optimizer.weight_decay"]
    if not launch.parent:
        keys += ["model.downsample", "model.ngram_rows"]
    values = config.flat()
    if chosen := [f"{key}={values[key]}" for key in keys if key not in launch.given]:
        log.info("Defaults for %s: %s", launch.recipe.name, ", ".join(chosen))
