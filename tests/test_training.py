import json
import logging
import shutil

import filelock
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import longchar
from longchar.batch import pack
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.config import OptimizerConfig
from longchar.errors import UserError
from longchar.inference.runner import Runner
from longchar.mesh import make_mesh
from longchar.models.config import ModelConfig
from longchar.models.weights import Declaration
from longchar.training import loop
from longchar.training.objectives.span_corruption import span_scores
from longchar.training.optimizer import UpdateRule, learning_rate, make_optimizer
from tests.helpers import (
    SMALL_MODEL,
    adamw_trainer,
    assert_trees_close,
    marked_rows,
    on_file,
    random_params,
    run_python,
    sentences,
    small_run,
    train,
    train_flags,
    write_table,
)
from tests.test_model import corrupted


def params_of(workdir, **options):
    return longchar.load(workdir, **options).runner.params


def column(workdir, name):
    return [row[name] for row in read_metrics(workdir)]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def copied(pretrained, tmp_path):
    return shutil.copytree(pretrained, tmp_path / "copy")


def test_a_run_learns_and_leaves_its_records(pretrained):
    rows = read_metrics(pretrained)
    assert [row["step"] for row in rows] == list(range(1, 11))
    assert rows[-1]["train/loss"] < rows[0]["train/loss"] - 1
    assert {"train/bytes_per_second", "eval/bits_per_byte", "eval/context_gain"} <= set(rows[-1])
    assert json.loads((pretrained / "config.json").read_text())["train"]["steps"] == 10
    assert sorted(path.name for path in (pretrained / "checkpoints").iterdir()) == ["10", "4", "8"]
    assert b"eval/context_gain" in next((pretrained / "tensorboard").iterdir()).read_bytes()


@pytest.mark.slow
def test_resuming_in_a_new_process_is_bit_identical(pretrained, corpus, tmp_path):
    train(small_run(corpus) | {"train.steps": 4}, tmp_path)
    result = run_python("train.py", *train_flags(small_run(corpus), tmp_path))
    assert_trees_close(params_of(tmp_path), params_of(pretrained))
    assert column(tmp_path, "train/loss") == column(pretrained, "train/loss")
    assert "filled by the model" in result.stdout
    assert json.loads((tmp_path / "config.1.json").read_text())["train"]["steps"] == 4


@pytest.mark.slow
def test_eight_sharded_devices_follow_one_and_their_checkpoint_loads_anywhere(
    pretrained, corpus, tmp_path
):
    settings = small_run(corpus) | {"mesh.fsdp": 0}
    run_python("train.py", *train_flags(settings, tmp_path), devices=8)
    np.testing.assert_allclose(
        column(tmp_path, "train/loss"), column(pretrained, "train/loss"), 1e-4
    )
    ours, theirs = read_metrics(tmp_path)[-1], read_metrics(pretrained)[-1]
    assert ours["eval/bits_per_byte"] == pytest.approx(theirs["eval/bits_per_byte"], 1e-3)
    script = (
        "import sys, jax, longchar, numpy\n"
        "numpy.savez(sys.argv[2], *jax.tree.leaves(longchar.load(sys.argv[1]).runner.params))"
    )
    run_python("-c", script, tmp_path, tmp_path / "on_two.npz", devices=2)
    on_two = list(np.load(tmp_path / "on_two.npz").values())
    assert_trees_close(on_two, jax.tree.leaves(params_of(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adafactor", "adamw"])
def test_the_other_optimizers_learn_and_resume(corpus, tmp_path, name):
    settings = small_run(corpus) | {"optimizer.name": name, "optimizer.learning_rate": 0.05}
    settings |= {"optimizer.weight_decay": 0.1}
    train(settings | {"train.steps": 4}, tmp_path)
    train(settings, tmp_path)
    losses = column(tmp_path, "train/loss")
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_the_embedding_factor_scales_only_the_embeddings_steps(name):
    params = {"embedding": np.ones((4, 2)), "layers": np.ones((1, 2, 2)), "scale": np.ones(2)}
    declared = {("embedding",): Declaration("embedding")}
    declared["layers",] = Declaration("matrix", ("inputs", "outputs")).stacked()
    plain, tripled = (
        optimizer.update(params, optimizer.init(params), params)[0]
        for optimizer in (
            make_optimizer(UpdateRule(name, 0.0, 0.0, k), 0.1, declared) for k in (1.0, 3.0)
        )
    )
    assert_trees_close(tripled, plain | {"embedding": 3 * plain["embedding"]})
    assert (plain["embedding"] < 0).all()


@pytest.mark.slow
def test_accumulation_weights_every_target_alike():
    config = ModelConfig(**SMALL_MODEL)
    rows = [[corrupted(text)] for text in sentences(8)]
    rows[1] = rows[5] = []  # The second micro-batch is all padding.
    results = []
    for accumulation in 1, 4:
        trainer = adamw_trainer(config, accumulation)
        state = trainer.init(0)._replace(params=random_params(config))
        state, metrics = trainer.step(state, pack(rows, 96, 48), 0, 1, 0.01)
        results.append((metrics, state.optimizer))
    assert_trees_close(*results, atol=1e-5)


@pytest.mark.slow
def test_accumulation_serves_an_encoder_head(tmp_path):
    table = write_table(tmp_path / "a.csv", marked_rows())
    settings = on_file(table) | {"model.head": "mean", "model.dropout": 0.0, "train.steps": 3}
    for parts in "1", "2":
        train(settings | {"train.accumulation": int(parts)}, tmp_path / parts)
    whole, halves = (column(tmp_path / parts, "train/loss") for parts in "12")
    assert halves == pytest.approx(whole, rel=1e-4)


def test_global_projections_start_as_copies_and_get_a_gradient_after_one_step():
    config = ModelConfig(**SMALL_MODEL)
    trainer = adamw_trainer(config)
    state, batch = trainer.init(0), pack([[corrupted(text)] for text in sentences(8)], 96, 48)
    start = jax.tree.map(np.array, state.params["encoder"]["layers"]["attention"])
    for step in 1, 2:
        state, _ = trainer.step(state, batch, 0, step, 0.01)
    for name in "query", "key", "value":
        np.testing.assert_array_equal(start[f"global_{name}"], start[name]["kernel"])
        trained = state.params["encoder"]["layers"]["attention"][f"global_{name}"]
        assert (trained != start[f"global_{name}"]).any()


def test_evaluation_is_the_same_at_any_batch_size():
    config, examples = ModelConfig(**SMALL_MODEL), [corrupted(text) for text in sentences(13)]
    params = random_params(config)
    one, three, eight = (
        span_scores(Runner(config, params, make_mesh(), rows * (128 + 64)), examples)
        for rows in (1, 3, 8)
    )
    assert three == pytest.approx(one, abs=1e-5)
    assert eight == pytest.approx(one, abs=1e-5)


def test_a_model_that_knows_nothing_scores_log_vocabulary_bits_and_no_gain():
    config, examples = ModelConfig(**SMALL_MODEL), [corrupted(text) for text in sentences(13)]
    zeros = jax.tree.map(np.zeros_like, random_params(config))
    scores = span_scores(Runner(config, zeros, make_mesh()), examples)
    assert scores == pytest.approx({"bits_per_byte": np.log2(384), "context_gain": 0}, abs=1e-5)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.1, 1, 1, 1]),
        ("linear", [0.1, 1, 0.5, 0.02]),
        ("cosine", [0.1, 1, 0.5, 0.001]),
        ("inverse_sqrt", [1, 0.5, (10 / 76) ** 0.5, 0.1**0.5]),
    ],
)
def test_schedules(schedule, expected):
    config = OptimizerConfig(learning_rate=1.0, schedule=schedule, warmup_steps=10)
    rates = [learning_rate(config, step, 100) for step in (1, 40, 76, 100)]
    assert rates == pytest.approx(expected, abs=1e-4)


def test_a_kill_during_the_first_save_starts_cleanly(copied, pretrained, corpus):
    checkpoints = copied / "checkpoints"
    shutil.rmtree(checkpoints / "8")
    shutil.rmtree(checkpoints / "10")
    (checkpoints / "4").rename(checkpoints / "4.orbax-checkpoint-tmp")
    with (copied / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "tr')
    train(small_run(corpus), copied)
    assert column(copied, "step") == list(range(1, 11))
    assert len((copied / "metrics.abandoned.jsonl").read_text().splitlines()) == 10
    assert_trees_close(params_of(copied), params_of(pretrained))


@pytest.mark.parametrize("steps", [11, 20])
def test_a_failed_background_save_fails_the_command(copied, pretrained, corpus, monkeypatch, steps):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", full_disk)
    with pytest.raises(SystemExit, match=r"cannot save a checkpoint.*No space left"):
        main(["train", *train_flags(small_run(corpus) | {"train.steps": steps}, copied)])
    assert_trees_close(params_of(copied), params_of(pretrained))
    assert params_of(copied, step=4)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(copied, pretrained, corpus):
    changes = {"train.steps": 20, "optimizer.learning_rate": 1e30, "checkpoint.every": 1}
    with pytest.raises(UserError, match=r"non-finite .* at step 1[12]"):
        train(small_run(corpus) | changes, copied)
    assert_trees_close(params_of(copied), params_of(pretrained))


def test_relaunching_a_finished_run_changes_nothing(copied, corpus):
    before = snapshot(copied)
    train(small_run(corpus), copied)
    assert {path: snapshot(copied)[path] for path in before} == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.width": 64}, "holds a different run.*model.width was 32, now 64"),
        ({"seed": 1}, "holds a different run"),
        ({"optimizer.learning_rate": 0.5}, "has finished"),
        ({"model.dropout": 0.3}, "has finished"),
        ({"train.steps": 5}, "already at step 10"),
    ],
)
def test_a_workdir_keeps_its_run(copied, corpus, changes, message):
    before = snapshot(copied)
    with pytest.raises(UserError, match=message):
        train(small_run(corpus) | changes, copied)
    assert snapshot(copied) == before


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl"])
def test_files_of_another_program_are_not_overwritten(corpus, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=name):
        train(small_run(corpus), tmp_path)
    assert snapshot(tmp_path) == {tmp_path / name: b"{}"}


def test_a_second_launch_is_refused(copied, corpus):
    with filelock.FileLock(copied / ".lock"), pytest.raises(UserError, match="another run"):
        train(small_run(corpus), copied)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.stpes=3", "unknown config key 'train.stpes'; did you mean train.steps"),
        ("--config.train.steps=many", "train.steps"),
        ("--config.train.steps=0", "train.steps must be a whole number above 0"),
        ("--config.optimizer.name=sgd", "optimizer.name must be one of"),
        ("--config.model.radius=wide", "model.radius must be a whole number"),
        ("--config.data.path=nowhere", "no files found at 'nowhere'"),
        ("--config.data.input_length=4096", "too short"),
        ("--config.train.accumulation=3", "train.batch_size=8 is not a multiple"),
        ("--config.mesh.fsdp=3", "does not divide"),
        ("--config.init_from=./nowhere", "no model folder"),
        ("--config=quikstart", "did you mean quickstart"),
        ("--config=pretrain:huge", "unknown size 'huge'"),
        ("--steps=3", "steps"),
    ],
)
def test_mistakes_stop_before_compiling_with_one_line(corpus, tmp_path, monkeypatch, flag, message):
    monkeypatch.delattr(loop, "_Run")
    with pytest.raises(SystemExit, match=message) as stop:
        main(["train", *train_flags(small_run(corpus), tmp_path / "run"), flag])
    assert "\n" not in str(stop.value)
    assert not (tmp_path / "run").exists()


def test_init_from_continues_from_the_weights_at_step_zero(pretrained, corpus, tmp_path, caplog):
    settings = {key: value for key, value in small_run(corpus).items() if "model." not in key}
    settings |= {"init_from": str(pretrained), "train.steps": 1}
    logging.getLogger("longchar").propagate = True
    with caplog.at_level(logging.INFO, "longchar"):
        train(settings, tmp_path / "a")
    assert column(tmp_path / "a", "step") == [1]
    assert column(tmp_path / "a", "train/loss")[0] < column(pretrained, "train/loss")[0] - 1
    assert "New: nothing" in caplog.text
    with pytest.raises(
        UserError, match=r"layers/mlp/up/kernel is \(1, 32, 128\), not \(1, 32, 64\)"
    ):
        train(settings | {"model.mlp_width": 64}, tmp_path / "b")


def test_eval_repeats_the_score_of_the_run(pretrained, tmp_path):
    main(["eval", f"--model={pretrained}", f"--output={tmp_path}/scores.json"])
    scores = json.loads((tmp_path / "scores.json").read_text())["span_corruption"]
    assert scores["bits_per_byte"] == read_metrics(pretrained)[-1]["eval/bits_per_byte"]


@pytest.mark.slow
def test_a_loaded_model_encodes_generates_and_fills(pretrained):
    model = longchar.load(pretrained)
    empty, short, long = model.encode(["", "café", "long text " * 30])
    assert (empty.shape, short.shape, long.shape) == ((1, 32), (3, 32), (151, 32))
    np.testing.assert_allclose(model.encode(["café"])[0], short, atol=1e-5)
    assert model.generate(["café"], 12) == model.generate(["café", "long text " * 30], 12)[:1]
    assert len(model.fill(["the ", " reads a ", "."])) == 2
    assert model.encode([]) == []
    with pytest.raises(UserError, match="list of texts"):
        model.encode("one string")


def test_a_damaged_or_newer_checkpoint_is_refused(copied):
    for path in (copied / "checkpoints/10/params").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=r"cannot read the checkpoint .*/10"):
        longchar.load(copied)
    config = copied / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format 99"):
        longchar.load(copied)


@pytest.mark.parametrize("rows_kept", [0, 9])
def test_a_run_cut_back_to_a_checkpoint_ends_there(copied, corpus, rows_kept):
    shutil.rmtree(copied / "checkpoints/10")
    lines = (copied / "metrics.jsonl").read_text().splitlines(keepends=True)
    (copied / "metrics.jsonl").write_text("".join(lines[:rows_kept]))
    train(small_run(corpus) | {"train.steps": 8}, copied)
    assert column(copied, "step") == (list(range(1, 9)) if rows_kept else [8])
    assert "eval/bits_per_byte" in read_metrics(copied)[-1]


@pytest.mark.parametrize(
    ("name", "content"), [("a.json", "{}"), ("a.py", "def f(:"), ("a.py", "import absent")]
)
def test_a_config_that_does_not_run_is_named(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(SystemExit, match=f"{name}.*Python"):
        main(["train", f"--config={path}", f"--workdir={tmp_path}"])
