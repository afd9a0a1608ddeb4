"""What the shipped configs choose for the keys that a user leaves alone."""

import jax
import numpy as np
import optax
import pytest

import longchar
from longchar.batch import Example, pack
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.config_flags import read_config_flags
from longchar.config import OptimizerConfig, RunConfig
from longchar.models.config import RUNTIME_KEYS, ModelConfig
from longchar.models.transformer import param_shapes
from longchar.models.weights import Declaration
from longchar.training.loop import prepare
from longchar.training.optimizer import UpdateRule, learning_rate, make_optimizer
from tests.helpers import (
    SMALL_MODEL,
    assert_trees_close,
    finetune,
    marked_rows,
    trainer_of,
    write_table,
)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("table") / "a.csv", marked_rows())


def settled(workdir, spec, **settings):
    flags = [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]
    return prepare(read_config_flags(spec, flags), workdir).objective.config


@pytest.mark.parametrize("spec", ["finetune", "finetune:base", "documents:reviews", "quickstart"])
def test_a_preset_never_changes_the_parents_model(pretrained, corpus, table, tmp_path, spec):
    path = {"data__path": table} if spec != "quickstart" else {"data__path": corpus}
    ours = settled(tmp_path, spec, init_from=pretrained, **path).model.flat()
    theirs = longchar.load(pretrained).config.model.flat()
    changed = {key.removeprefix("model.") for key in ours if ours[key] != theirs[key]}
    assert changed <= {"head", "head_outputs", *RUNTIME_KEYS}


def test_a_key_that_the_user_sets_counts_and_is_logged(pretrained, table, tmp_path, log):
    """Even where it has the preset's own value."""
    given = {"init_from": pretrained, "data__path": table}
    assert settled(tmp_path, "finetune:tiny", **given, model__downsample=4).model.downsample == 4
    assert "model.downsample=4 in place of its 2" in log.text
    (own := tmp_path / "own.py").write_text(
        "from longchar.configs import finetune\n"
        "def get_config():\n"
        "    config = finetune.get_config('tiny')\n"
        "    config.model.downsample = 4\n"
        "    return config\n"
    )
    model = settled(tmp_path, str(own), **given).model
    assert (model.downsample, model.width) == (4, 32)
    with pytest.raises(SystemExit, match=r"model\.width=128 in place of its 32.* does not fit"):
        finetune(tmp_path, "finetune:tiny", **given, model__width=128)


@pytest.mark.slow
def test_the_head_follows_the_target(pretrained, table, tmp_path):
    given = {"init_from": pretrained, "data__path": table}
    assert settled(tmp_path, "finetune", **given).model.head == "mean"
    assert settled(tmp_path, "finetune", **given, data__target="text").model.head == "decoder"
    assert settled(tmp_path, "finetune", **given, model__head="decoder").model.head == "decoder"


@pytest.mark.slow
def test_a_short_run_with_the_defaults_warms_up_and_learns(pretrained, table, tmp_path):
    given = {"init_from": pretrained, "data__path": table, "train__log_every": 1}
    config = finetune(tmp_path, **given, train__steps=40)
    rows = read_metrics(tmp_path)
    assert max(row["train/learning_rate"] for row in rows) == config.optimizer.learning_rate
    assert rows[-1]["eval/own/accuracy"] == 100
    assert sum("eval/score" in row for row in rows) == 8


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
@pytest.mark.parametrize("steps", [1, 2, 40, 150, 1000])
def test_any_warm_up_reaches_the_peak(schedule, steps):
    config = OptimizerConfig(schedule=schedule, warmup_steps=100, decay_fraction=1.0)
    rates = [learning_rate(config, step, steps) for step in range(1, steps + 1)]
    assert max(rates) == pytest.approx(config.learning_rate)
    assert min(rates) > 0


def test_long_inputs_and_targets_size_the_run(tmp_path):
    rows = [(f"{i} " + "x" * 20_000, "y" * 700) for i in range(10)]
    data = {"data__path": write_table(tmp_path / "a.csv", rows), "data__target": "text"}
    config = settled(tmp_path, "finetune:tiny", **data, data__input_length=16384)
    assert (config.data.target_length, config.train.accumulation) == (701, 8)


def test_adafactor_moves_each_stacked_layer_as_it_would_alone():
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((2, 130, 140), np.float32) * np.float32([[[0.01]], [[1]]])
    gradients = rng.standard_normal((2, 2, 130, 140), np.float32) ** np.float32([[[1]], [[3]]])

    def last_update(optimizer, params, gradients):
        state = optimizer.init(params)
        for gradient in gradients:
            update, state = optimizer.update(gradient, state, params)
        return update

    ours = make_optimizer(
        UpdateRule("adafactor", 0.0, 0.0, 1.0), 0.01, {("layers",): Declaration().stacked()}
    )
    stacked = last_update(ours, {"layers": weights}, [{"layers": g} for g in gradients])
    alone = [last_update(optax.adafactor(0.01), weights[i], gradients[:, i]) for i in range(2)]
    assert_trees_close(stacked["layers"], np.stack(alone), atol=1e-6)


@pytest.mark.parametrize("changes", [{}, {"head": "masked", "gbst": False, "block": "bert"}])
def test_float32_is_float32_in_every_matmul_of_a_step_for_a_tpu(changes):
    config = ModelConfig(**SMALL_MODEL).updated(changes)
    trainer = trainer_of(RunConfig(model=config))
    batch = pack([[Example(np.arange(3, 9))]], 2048, 16)
    exported = jax.export.export(trainer.step, platforms=["tpu"])(trainer.shapes, batch, 0, 1, 0.1)
    matmuls = [line for line in exported.mlir_module().splitlines() if ".dot_general" in line]
    assert len(matmuls) > 50
    assert all("[HIGHEST, HIGHEST]" in line for line in matmuls)


@pytest.mark.parametrize(
    ("size", "millions", "dropout", "steps"),
    [("small", 41, 0.2, 570_000), ("large", 102, 0.4, 395_000)],
)
def test_the_language_model_has_the_papers_settings(size, millions, dropout, steps):
    config = RunConfig().updated(read_config_flags(f"char_lm:{size}", []))
    count = sum(leaf.size for leaf in jax.tree.leaves(param_shapes(config.model)))
    assert count == pytest.approx(millions * 1e6, 0.01)
    assert (config.model.dropout, config.train.steps) == (dropout, steps)
    assert config.optimizer.weight_decay == 0.01
