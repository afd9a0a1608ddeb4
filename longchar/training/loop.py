"""The training loop."""

import contextlib
import dataclasses
import logging
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh

from longchar.checkpoints import store
from longchar.checkpoints.generation_file import write_generation
from longchar.checkpoints.metrics_file import (
    SCORE,
    best_row,
    has_finished,
    is_evaluated,
    read_metrics,
)
from longchar.checkpoints.provenance import PARENT, Provenance, files_fingerprint
from longchar.checkpoints.saved import SavedModel, to_shape
from longchar.cluster import require_joined
from longchar.config import RunConfig
from longchar.data.tokenizer import ByteTokenizer
from longchar.errors import UserError
from longchar.inference.model import Model
from longchar.inference.runner import Runner
from longchar.mesh import to_devices
from longchar.models.kernel_check import check_kernel
from longchar.terminal import activity
from longchar.training.freezing import Frozen
from longchar.training.metrics_log import MetricsLog
from longchar.training.objectives import Objective, objective_for
from longchar.training.optimizer import learning_rate
from longchar.training.preemption import watching_for_preemption
from longchar.training.setup import mesh_for, resolve, splittable
from longchar.training.step import Trainer, TrainState, trainer_for
from longchar.training.step_meter import StepMeter, require_finite
from longchar.training.workdir import check_workdir, claim_workdir
from longchar.training.writers import writers_of

log = logging.getLogger(__name__)

PROFILED_STEPS = 3


class Prepared(NamedTuple):
    """A run that is ready to start, and that suits its workdir."""

    objective: Objective
    parent: SavedModel | None
    mesh: Mesh
    provenance: Provenance


def prepare(settings: Mapping[str, Any], workdir: Path) -> Prepared:
    """Finds every mistake that can be found before compiling, and writes nothing."""
    require_joined()
    with activity("reading the model and the data"):
        launch = resolve(settings, workdir)
        parent, mesh = launch.parent, mesh_for(launch.config)
        tokenizer = parent.tokenizer if parent else ByteTokenizer()
        objective = objective_for(launch.config, tokenizer)
        objective.load(launch, mesh)
        lineage = {PARENT: files_fingerprint(parent.identity)} if parent else {}
    provenance = Provenance(objective.fingerprints | lineage, sorted(launch.given))
    if not check_workdir(workdir, objective.config, provenance) and parent:
        objective.check_parent(parent)
    Frozen.of(objective.config, objective.frozen)
    writers_of(objective.config)
    return Prepared(objective, parent, mesh, provenance)


def train(settings: Mapping[str, Any], workdir: Path) -> Model:
    """Trains to the run's end, from the last checkpoint in `workdir`, and gives the last model."""
    return train_prepared(prepare(settings, workdir), workdir)


def train_prepared(prepared: Prepared, workdir: Path) -> Model:
    objective, parent, mesh, provenance = prepared
    config = objective.config
    check_kernel(config.model)

    with jax.set_mesh(mesh), claim_workdir(workdir, config, provenance) as start:
        if jax.process_index() == 0:
            objective.tokenizer.save(workdir)
            objective.describe(workdir)
            # A task teaches a model outputs of its own, which the parent's limits would spoil.
            if parent and not config.data.is_supervised:
                write_generation(workdir, parent.generation)
        run = _Run(config, objective, mesh, workdir)
        with activity("setting up the weights"):
            state = run.first_state(start, parent)
        if start and has_finished(config, read_metrics(workdir), start):
            return run.model(run.close(state, start), start)
        return run.model(*run.advance(state, start))


@dataclasses.dataclass(frozen=True)
class _Run:
    config: RunConfig
    objective: Objective
    mesh: Mesh
    workdir: Path

    def model(self, state: TrainState, step: int) -> Model:
        config = self.config.at_step(step)
        return Model(
            config, self.objective.tokenizer, Runner(config.model, state.params, self.mesh)
        )

    def first_state(self, start: int, parent: SavedModel | None) -> TrainState:
        config, mesh, (_, trainer) = self.config, self.mesh, self._stage(start)
        count = f"{sum(leaf.size for leaf in jax.tree.leaves(trainer.shapes.params)):,}"
        kind = jax.devices()[0].device_kind
        log.info("%s parameters on %d x %s, mesh %s", count, mesh.size, kind, dict(mesh.shape))
        if start:
            log.info("Resuming %s at step %d of %d", self.workdir, start, config.train.steps)
            folder = self.workdir / "checkpoints"
            try:
                items = store.restore(folder, start, **trainer.shapes._asdict())
                if bookmarks := store.read_bookmarks(folder, start):
                    self.objective.resume(start, bookmarks)
            except UserError as error:
                raise UserError(f"{error}. Move it away to resume from before it") from error
            return TrainState(**items)
        shapes = trainer.shapes.params
        loaded = flatten_dict(parent.load_into(shapes, config, mesh)) if parent else {}
        given = {path: x for path, x in loaded.items() if isinstance(x, jax.Array)}
        own, shape_at = flatten_dict(self.objective.first_weights()), flatten_dict(shapes)
        given |= {path: to_shape(array, shape_at[path]) for path, array in own.items()}
        return trainer.init(config.seed, unflatten_dict(given))

    def advance(self, state: TrainState, start: int) -> tuple[TrainState, int]:
        """The state at the run's last step, and that step."""
        config, steps = self.config, self.config.train.steps
        scored = [
            row for row in read_metrics(self.workdir) if SCORE in row and row["step"] <= start
        ]
        periods = config.train.log_every, config.eval.every, config.checkpoint.every
        with (
            watching_for_preemption() as must_stop,
            activity("compiling the first step") as report,
            store.CheckpointWriter(self.workdir / "checkpoints", config.checkpoint.keep) as writer,
            MetricsLog(self.workdir, config, start, steps) as metrics_log,
            contextlib.closing(
                self._steps(state, start, meter := StepMeter(metrics_log))
            ) as updates,
        ):
            for step, state, rate in updates:
                logs, evaluates, saves = (step % every == 0 or step == steps for every in periods)
                report(f"training, at step {step} of {steps}")
                stops = must_stop()
                if not (logs or evaluates or saves or stops):
                    continue
                meter.wait()
                if logs or evaluates:
                    progress = meter.summary() | {"learning_rate": rate}
                    progress |= self.objective.progress(step) if evaluates else {}
                    row = {f"train/{name}": value for name, value in progress.items()}
                    row |= self._evaluate(state, step) if evaluates else {}
                    metrics_log.write(step, row)
                    scored += [{"step": step, **row}] if SCORE in row else []
                best, is_last = best_row(scored), has_finished(config, scored, step)
                writer.best_step = best["step"] if best else None
                if saves or stops or is_last or step == writer.best_step:
                    norm = self._stage(step)[1].weight_norm(state.params)
                    require_finite(step, "weights", float(norm))
                    # Before the checkpoint, so that a kill in between cannot lose a row.
                    metrics_log.flush()
                    writer.save(step, self.objective.bookmarks(step), **state._asdict())
                if stops:
                    writer.wait()
                    log.warning(
                        "Asked to stop: saved step %d. The same command resumes there", step
                    )
                    break
                if is_last and step < steps:
                    log.info("Stopping early: nothing has beaten step %d", writer.best_step)
                    break
                meter.restart_clock()
        return state, step

    def close(self, state: TrainState, step: int) -> TrainState:
        """Where `train.steps` was cut back to a checkpoint, makes that step the log's last."""
        rows = read_metrics(self.workdir)
        row = next((row for row in rows if row["step"] == step), {"step": step})
        if jax.process_count() > 1:
            sync_global_devices("metrics read")
        if not is_evaluated(row) or row != rows[-1]:
            scores = self._evaluate(state, step)
            with MetricsLog(self.workdir, self.config, step - 1, step) as metrics_log:
                metrics_log.write(row.pop("step"), row | scores)
        return state

    def _steps(
        self, state: TrainState, start: int, meter: StepMeter
    ) -> Generator[tuple[int, TrainState, float], None, None]:
        """Each step's number, the state after it, and its learning rate."""
        config, steps = self.config, self.config.train.steps
        # One thread asks for the batches in order, which a stream needs. More would share a GIL.
        prefetch = grain.ReadOptions(num_threads=1, prefetch_buffer_size=8)
        remaining = self.objective.batches[start:steps].map(lambda batch: splittable(batch, config))
        with (
            contextlib.closing(iter(remaining.to_iter_dataset(prefetch))) as batches,
            contextlib.ExitStack() as profile,
        ):
            for step, local_batch in enumerate(batches, start + 1):
                if is_new_stage := step - 1 in (start, *config.train.stages):
                    stage, trainer = self._stage(step)
                batch = to_devices(self.mesh, local_batch)
                rows, length = batch.inputs.shape
                flops = self.objective.flops(stage.model, batch)
                if is_new_stage:
                    log.info("%.3g FLOPs in a step of %d x %d ids", flops, rows, length)
                if step == config.train.profile_step:
                    profile.enter_context(jax.profiler.trace(str(self.workdir / "tensorboard")))
                rate = learning_rate(stage.optimizer, step, steps)
                state, metrics = trainer.step(state, batch, config.seed, step, rate)
                meter.add(step, metrics, flops)
                if step + 1 == config.train.profile_step + PROFILED_STEPS:
                    meter.wait()
                    profile.close()
                yield step, state, rate

    def _stage(self, step: int) -> tuple[RunConfig, Trainer]:
        config = self.config.at_step(step)
        return config, trainer_for(config, self.objective, self.mesh)

    def _evaluate(self, state: TrainState, step: int) -> dict[str, float]:
        with activity(f"evaluating step {step}"):
            scores = self.objective.evaluate(self.model(state, step))
        require_finite(step, "evaluation", *scores.values())
        return {f"eval/{name}": score for name, score in scores.items()}
