"""Fits loss against compute to a ladder of sizes, and says what a larger budget should buy."""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from longchar.config import RunConfig
from longchar.data.tokenizer import ByteTokenizer
from longchar.errors import UserError
from longchar.experiments.plots import plot_to
from longchar.experiments.results import FolderResults, Setting
from longchar.experiments.sweep import case_of
from longchar.experiments.tables import Table
from longchar.models.config import ModelConfig
from longchar.models.transformer import param_declarations, param_shapes
from longchar.training.objectives import objective_for

# A law has three numbers, and one more rung tests it.
LEAST_RUNGS = 4
# The rungs of one ladder differ in nothing else.
_SIZE_KEYS = (
    *("model.width", "model.heads", "model.head_dim", "model.mlp_width", "model.ngram_rows"),
    *("model.encoder_layers", "model.decoder_layers", "model.remat", "model.scan"),
    *("train.", "optimizer.learning_rate", "optimizer.warmup_steps"),
    *("seed", "eval.every", "checkpoint.", "mesh."),
)


class Rung(NamedTuple):
    """`weights` are those of the layers' matrices, and `loss` is the mean over seeds."""

    name: str
    weights: int
    flops: float
    loss: float


class Law(NamedTuple):
    """`loss = floor + scale * flops ** -exponent`."""

    floor: float
    scale: float
    exponent: float

    @classmethod
    def fit(cls, rungs: Sequence[Rung]) -> "Law":
        """By least squares, which is linear once the exponent is given. No term is negative."""
        from scipy.optimize import nnls

        flops, losses = np.array([(rung.flops, rung.loss) for rung in rungs]).T
        fits = []
        for exponent in np.geomspace(0.005, 2, 1000).tolist():
            terms = np.stack([np.ones_like(flops), (flops / flops[0]) ** -exponent], axis=1)
            (floor, scale), error = nnls(terms, losses)
            fits.append((error, cls(float(floor), float(scale * flops[0] ** exponent), exponent)))
        return min(fits)[1]

    def loss(self, flops: Any) -> Any:
        return self.floor + self.scale * flops**-self.exponent


@dataclasses.dataclass(frozen=True)
class Ladder:
    """One recipe at several sizes, from the least compute to the most."""

    name: str
    metric: str
    config: RunConfig
    rungs: list[Rung]

    @functools.cached_property
    def law(self) -> Law:
        return Law.fit(self.rungs)

    def weights_for(self, flops: float) -> float:
        """Continues the ladder's own division of compute between size and steps."""
        compute, weights = np.log([(rung.flops, rung.weights) for rung in self.rungs]).T
        return math.exp(np.polyval(np.polyfit(compute, weights, deg=1), math.log(flops)))


def matrix_weights(model: ModelConfig) -> int:
    shapes, declared = flatten_dict(param_shapes(model)), param_declarations(model)
    return sum(shapes[path].size for path, weight in declared.items() if weight.role == "matrix")


def step_flops(config: RunConfig) -> int:
    objective = objective_for(config, ByteTokenizer())
    return objective.flops(config.model, objective.largest_batch())


def find_ladders(folders: Sequence[FolderResults]) -> list[Ladder]:
    recipes = collections.defaultdict(list)
    for gathered in folders:
        for task, settings in gathered.tasks.items():
            for setting in settings:
                config = setting.results[0].config
                if not (config.data.is_supervised or config.init_from or config.train.stages):
                    rest = (v for k, v in config.flat().items() if not k.startswith(_SIZE_KEYS))
                    recipes[task, *rest].append(setting)
    ladders = [ladder for settings in recipes.values() if (ladder := _ladder(settings))]
    if not ladders:
        raise UserError(
            f"a ladder takes finished pre-training runs of one recipe at {LEAST_RUNGS} or more "
            "sizes; see --config=scaling"
        )
    return sorted(ladders, key=lambda ladder: ladder.rungs[-1].loss)


def _ladder(settings: Sequence[Setting]) -> Ladder | None:
    """Where a size was run at several rates, the best one counts."""
    best: dict[float, Rung] = {}
    for setting in sorted(settings, key=lambda setting: setting.selection_score):
        config = setting.results[0].config
        flops = float(step_flops(config) * config.train.steps)
        loss = -statistics.fmean(result.selection_score for result in setting.results)
        best[flops] = Rung(setting.name, matrix_weights(config.model), flops, loss)
    rungs, first = [best[flops] for flops in sorted(best)], settings[0].results[0]
    if len({rung.weights for rung in rungs}) < LEAST_RUNGS:
        return None
    # Cases such as "longchar-64" name their ladder.
    stems = {case_of(setting.results[0].folder).rpartition("-")[0] for setting in settings}
    name = stems.pop() if len(stems) == 1 and all(stems) else first.config.optimizer.name
    return Ladder(name, next(iter(first.scores)), first.config, rungs)


def scaling_table(ladders: Sequence[Ladder]) -> Table:
    rows, notes = [], ["weights are those of the layers' matrices."]
    for ladder in ladders:
        (*smaller, largest), law = ladder.rungs, ladder.law
        rows += [
            {"ladder": ladder.name, "setting": rung.name, "weights": rung.weights}
            | {"FLOPs": f"{rung.flops:.2e}", ladder.metric: rung.loss}
            | {"fitted": law.loss(rung.flops)}
            for rung in ladder.rungs
        ]
        predicted = Law.fit(smaller).loss(largest.flops)
        notes.append(
            f"{ladder.name}: {ladder.metric} = {law.floor:.3f} + {law.scale:.4g} x FLOPs^"
            f"-{law.exponent:.3f}. Without the largest rung, the fit predicts {predicted:.3f} "
            f"for it, an error of {predicted / largest.loss - 1:+.1%}."
        )
    return Table(rows, notes, decimals=3)


def plot_ladders(ladders: Sequence[Ladder], path: Path) -> None:
    with plot_to(path, 6, 4) as figure:
        axes = figure.add_subplot(xscale="log", xlabel="training FLOPs", ylabel=ladders[0].metric)
        axes.xaxis.set_major_formatter("{x:.0e}")
        axes.xaxis.set_minor_formatter("")
        lines = []
        for ladder in ladders:
            flops, losses = np.array([(rung.flops, rung.loss) for rung in ladder.rungs]).T
            between = np.geomspace(flops[0], flops[-1])
            lines += axes.plot(between, ladder.law.loss(between))
            axes.plot(flops, losses, "o", color=lines[-1].get_color())
        axes.legend(lines, [ladder.name for ladder in ladders], frameon=False)
