"""Fine-tuning on labelled tasks. A mixture draws from them in proportion to their sizes."""

import dataclasses
import logging
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from longchar.batch import Batch, Example, pack
from longchar.checkpoints.provenance import TRAINING_DATA, dev_key, records_fingerprint
from longchar.checkpoints.tasks_file import write_task_definitions, write_task_facts
from longchar.config import RunConfig
from longchar.data.finetuning import labelled_batches
from longchar.data.tokenizer import Tokenizer
from longchar.errors import UserError
from longchar.inference.model import Model
from longchar.inference.prediction import evaluate_tasks, require_fitting_head
from longchar.inference.runner import Runner
from longchar.mesh import row_shards
from longchar.models.capacity import require_lengths
from longchar.models.front_ends import FRONT_ENDS, finds_borders, front_end_of
from longchar.models.losses import LossTerm, cross_entropy
from longchar.models.transformer import Transformer
from longchar.tasks.borders import WithBorders
from longchar.tasks.catalog import definitions_of, scored_tasks, tasks_of
from longchar.tasks.examples import training_examples
from longchar.tasks.metrics import mean_score
from longchar.tasks.outputs import Choice
from longchar.tasks.own_file import found_labels
from longchar.tasks.task import Task, head_slices
from longchar.training.defaults import log_choices, with_head, with_schedule
from longchar.training.objectives.base import Objective
from longchar.training.setup import Launch

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TaskLoss:
    """Each task's loss function, with the first and the end of its outputs. A decoder has none.

    It is a value, so that runs on tasks of one shape share their compiled step.
    """

    heads: tuple[tuple[Callable[..., Any], int, int], ...]

    def __call__(self, model: Transformer, batch: Batch) -> dict[str, LossTerm]:
        outputs = model(batch)
        if not self.heads:
            return {"task": cross_entropy(outputs, batch)}
        total = count = jnp.zeros(())
        for loss, first, stop in self.heads:
            losses, counts = loss(outputs[..., first:stop], batch), batch.head_offsets == first
            if jnp.shape(losses) not in (counts.shape, batch.targets.shape):
                raise UserError(f"{loss.__qualname__} must give a loss for each row or each target")
            if losses.ndim == 2:
                counts = counts[:, None] & (batch.target_segments != 0)
            total, count = total + losses.sum(where=counts), count + counts.sum()
        return {"task": LossTerm(total, count)}


class Supervised(Objective):
    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        # The examples' borders are found once, so what finds them must not change.
        name, front_end = config.model.front_end_name, FRONT_ENDS[config.model.front_end_name]
        self.frozen = (*self.frozen, *(f"{name}/{part}" for part in front_end.border_weights))

    def load(self, launch: Launch, mesh: Mesh) -> None:
        data, tokenizer = launch.config.data, self.tokenizer
        if not (data.path or data.tasks):
            raise UserError("nothing to train on: set data.tasks, or data.path to a labelled file")
        if data.path:
            launch = launch.with_defaults({f"data.{k}": v for k, v in found_labels(data).items()})
            data = launch.config.data
        self._tasks, scored = tasks_of(data), scored_tasks(data)
        launch = with_head(launch, self._tasks, scored)
        for task in scored:
            require_fitting_head(launch.config.model, self._tasks, task)

        self._dev = [(task, task.read_labelled("validation", data.dir)) for task in scored]
        distinct = {task.training_set or task.name: task for task in self._tasks}
        training = {name: task.read_labelled("train", data.dir) for name, task in distinct.items()}
        self._labels = {name: [r.label for r in records] for name, records in training.items()}
        self.fingerprints = {dev_key(t.name): records_fingerprint(dev) for t, dev in self._dev}
        self.fingerprints[TRAINING_DATA] = records_fingerprint(*training.values())

        defaults: dict[str, Any] = {}
        for name, task in distinct.items():
            for key, value in task.output.defaults(
                training[name], launch.config, tokenizer
            ).items():
                defaults[key] = max(value, defaults.get(key, value))
            if summary := task.output.describe(self._labels[name]):
                log.info("%s: %s", task.title, summary)
        launch = launch.with_defaults(defaults, settles=True)
        examples: list[Example] = []
        with_borders = _border_finder(launch, mesh)
        for name, task in distinct.items():
            examples += training_examples(
                launch.config, tokenizer, self._tasks, task, training[name], with_borders
            )
        self.config = config = with_schedule(launch, examples, row_shards(mesh))
        log_choices(launch, config)

        longest_target = max(len(example.targets) for example in examples)
        if any(task.output.is_free_text for task in scored):
            longest_target = max(longest_target, config.data.target_length)
        require_lengths(config.model, config.data.input_length, longest_target)
        self.batches = labelled_batches(examples, config, mesh)

    @property
    def loss(self) -> TaskLoss:  # type: ignore[override]
        if self.config.model.has_decoder:
            return TaskLoss(())
        outputs, slices = {t.prefix: t.output for t in self._tasks}, head_slices(self._tasks)
        return TaskLoss(tuple((outputs[p].loss, own.start, own.stop) for p, own in slices.items()))

    def evaluate(self, model: Model) -> dict[str, float]:
        """Each task's results, and as "score" the mean over trained tasks of their mean metric."""
        results, _ = evaluate_tasks(model, self._dev)
        means = [mean_score({m: results[t.name][m] for m in t.metrics}) for t in self._tasks]
        row = {f"{task}/{k}": v for task, values in results.items() for k, v in values.items()}
        return row | {"score": statistics.fmean(means)}

    def largest_batch(self) -> Batch:
        """Of a task with two classes, and with every global slot in use."""
        self._tasks = [Task("", "", ("text",), Choice(("no", "yes")), (), lambda *_: [])]
        head = {} if self.config.model.has_decoder else {"head": "mean", "head_outputs": 2}
        self.config = config = self.config.updated({"model": head})
        targets = config.data.target_length if config.model.has_decoder else 0
        rows: Sequence[Any] = [[]] * config.train.batch_size
        model, length, latents = config.model, config.data.input_length, 0
        if finds_borders(model):
            latents = -(-length // front_end_of(model).ids_per_latent(model))
        return pack(rows, length, targets, slots=model.global_slots or 1, latents=latents)

    def describe(self, workdir: Path) -> None:
        facts: dict[str, dict[str, Any]] = {}
        for task, dev in self._dev:
            facts[task.name] = {"dev": len(dev)}
            if training := self._labels.get(task.training_set or task.name):
                labels, guess = [record.label for record in dev], task.output.baseline(training)
                majority = {} if guess is None else task.score(labels, [guess] * len(labels))
                facts[task.name] |= {"train": len(training), "majority": majority}
        write_task_facts(workdir, facts)
        write_task_definitions(workdir, definitions_of(self.config.data))


def _border_finder(launch: Launch, mesh: Mesh) -> WithBorders:
    model, parent = launch.config.model, launch.parent
    if not finds_borders(model):
        return list
    if not parent or parent.config.model.front_end_name != model.front_end_name:
        raise UserError(f"the front end {model.front_end_name} needs an init_from that has it")
    finder = parent.config.model.updated({"merge": model.merge, "attention": model.attention})
    return Runner(finder, parent.read_params(mesh), mesh).with_borders
