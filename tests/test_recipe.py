"""The parts of the pre-training recipe, and the reports that measure it."""

import csv
import dataclasses
import io
import json
import shutil

import jax
import jiwer
import numpy as np
import pytest
import sacrebleu
from flax.traverse_util import flatten_dict
from scipy import stats

import longchar
from longchar import vocabulary
from longchar.batch import pack
from longchar.checkpoints.config_file import read_config, write_config
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.config import RunConfig
from longchar.config_files import read_settings
from longchar.data.corruption import SpanCorruption
from longchar.data.tokenizer import ByteTokenizer
from longchar.experiments.comparison import Scored, paired_rows
from longchar.experiments.scaling import step_flops
from longchar.experiments.sweep import expand
from longchar.mesh import make_mesh
from longchar.models.config import ModelConfig
from longchar.models.transformer import Transformer
from longchar.tasks.outputs.text import Text
from longchar.training.objectives import objective_for
from longchar.training.recipes import recipe_for
from longchar.training.setup import resolve
from tests.helpers import (
    SMALL_MODEL,
    marked_rows,
    on_file,
    run_python,
    sentences,
    small_run,
    train,
    trainer_of,
    write_table,
)

TEXT = np.random.default_rng(0).integers(97, 123, 40_000).astype(np.uint8)


def report(capsys, *arguments):
    capsys.readouterr()
    main(["report", *map(str, arguments), "--format=csv"])
    printed = capsys.readouterr()
    return list(csv.DictReader(io.StringIO(printed.out))), printed.err


@pytest.mark.parametrize(("spec", "distinct"), [("pretrain:tiny", 1), ("charformer:tiny", 125)])
def test_only_a_decoder_without_anchors_gets_numbered_sentinels(spec, distinct):
    config = resolve(read_settings(spec, ["--config.data.input_length=20000"])).config
    example = SpanCorruption.of(config)(TEXT[:20000], np.random.default_rng(0))
    assert len(np.unique(example.inputs[example.inputs >= vocabulary.FIRST_SENTINEL])) == distinct


@pytest.mark.parametrize("length", [12, 48, 252, 1024, 4096])
def test_spans_grow_to_their_mean_in_rows_of_one_shape(length):
    config = RunConfig().updated({"data": {"input_length": length}, "train": {"span_warmup": 0.5}})
    objective, final = objective_for(config, ByteTokenizer()), SpanCorruption.of(config)
    makers = [objective.maker_at(final, step) for step in range(0, 1000, 25)]
    assert (makers[0].mean_span, makers[20:]) == (3, [final] * 20)
    assert np.all(np.diff([maker.mean_span for maker in makers[:21]]) > 0)
    for maker in makers:
        row = maker.fill_row([TEXT[: final.raw_length]], 1, np.random.default_rng(0))
        batch = pack([row], maker.input_length, maker.target_length)
        assert batch.targets.shape[1] == final.target_length
        assert length < 252 or min(batch.input_segments.mean(), batch.target_segments.mean()) > 0.93


@pytest.mark.slow
def test_the_next_byte_loss_is_logged_and_a_run_with_it_resumes(corpus, tmp_path):
    settings = small_run(corpus) | {"train.span_warmup": 0.7, "train.next_byte_weight": 0.5}
    train(settings := settings | {"data.mean_span": 6.0}, tmp_path)
    first, *_, last = read_metrics(tmp_path)
    assert last["train/loss/next_byte"] < 0.8 * first["train/loss/next_byte"]
    shutil.rmtree(tmp_path / "checkpoints/10")
    train(settings, tmp_path)
    assert read_metrics(tmp_path)[-1]["eval/bits_per_byte"] == last["eval/bits_per_byte"]


def test_the_embeddings_guess_cannot_see_the_byte_that_it_guesses(pretrained):
    model, ids = longchar.load(pretrained), vocabulary.encode("the long byte reads")[None]
    bound = Transformer(model.config.model).bind({"params": model.runner.params})
    other = np.where(np.arange(ids.shape[1]) == 9, 50, ids)
    logits, changed = (bound.embedding_logits(x, np.ones_like(x)) for x in (ids, other))
    assert np.flatnonzero(np.abs(logits - changed).max(-1)[0]).min() == 9


def updates_of(optimizer, model):
    config = RunConfig(model=ModelConfig(**SMALL_MODEL | model)).updated({"optimizer": optimizer})
    batch = pack([[SpanCorruption(0.3, 3, 48)(TEXT[:40], np.random.default_rng(0))]], 48, 20)
    with jax.set_mesh(mesh := make_mesh()):
        state = (trainer := trainer_of(config, mesh)).init(0)
        before = flatten_dict(jax.tree.map(np.array, state.params), sep="/")
        after = flatten_dict(trainer.step(state, batch, 0, 1, 0.01)[0].params, sep="/")
    return {name: np.asarray(after[name]) - before[name] for name in before}, before


@pytest.mark.slow
def test_transfer_scales_each_step_by_its_rule_and_leaves_decay_alone():
    model, decay = {"encoder_layers": 6}, {"weight_decay": 0.5}
    (plain, weights), (scaled, _) = (
        updates_of(decay | {"transfer": on}, model) for on in (False, True)
    )
    # The width is a quarter of the tiny preset's, the encoder twice as deep, and the decoder half.
    for name, factor, decays in [
        ("decoder/layers/mlp/down/kernel", 2 * 2, True),
        ("decoder/layers/mlp/up/kernel", 2, True),
        ("logits/kernel", 4, False),
        ("embedding", 1, False),
    ]:
        shrinking = -0.01 * 0.5 * weights[name] * decays
        expected = factor * (plain[name] - shrinking) + shrinking
        np.testing.assert_allclose(scaled[name], expected, atol=1e-6)


@pytest.fixture
def ladders(tmp_path):
    """The shipped sweep's folders, with losses that follow a known law."""
    for name, cell in expand(read_settings("scaling")).items():
        config, folder = resolve(cell).config, tmp_path / "scaling" / name
        flops = step_flops(config) * config.train.steps
        loss = (1.5 if "longchar" in name else 2.0) + 300 * flops**-0.2
        folder.mkdir(parents=True)
        write_config(folder, config)
        row = {"step": config.train.steps, "eval/bits_per_byte": loss, "eval/context_gain": 0.3}
        (folder / "metrics.jsonl").write_text(json.dumps(row) + "\n")
    return tmp_path / "scaling"


def test_the_report_finds_each_ladders_law(ladders, capsys):
    rows, notes = report(capsys, ladders, "--scaling", f"--plot={ladders}/plot.svg")
    assert [row["ladder"] for row in rows] == ["longchar"] * 5 + ["charformer"] * 5
    assert all(abs(float(row["fitted"]) - float(row["bits_per_byte"])) < 2e-3 for row in rows)
    assert notes.count("FLOPs^-0.200") == notes.count("0.0%") == 2
    assert "charformer" in (ladders / "plot.svg").read_text()
    rows, _ = report(capsys, ladders)
    assert (len(rows), rows[0]["setting"], rows[0]["context_gain"]) == (10, "longchar-128", "0.300")
    with pytest.raises(SystemExit, match="4 or more sizes"):
        report(capsys, ladders / "case=longchar-64", "--scaling")


@pytest.mark.slow
def test_plan_spends_a_budget(ladders):
    flags = f"--ladder={ladders}", "--hours=0.0001", "--device=h100"
    lines = run_python("-m", "longchar", "plan", *flags).stdout.splitlines()
    said = {line[:18].strip(): line[19:] for line in lines}
    flops = 0.36 * 989e12 * 0.4
    spec, *overrides = said["suggestion"].removeprefix("--config=").split()
    config = resolve(read_settings(spec, overrides)).config
    assert (spec, config.train.steps >= 10_000) == ("pretrain:tiny", True)
    assert step_flops(config) * config.train.steps == pytest.approx(flops, rel=1e-3)
    assert float(said["prediction"].split()[1][:-1]) == pytest.approx(
        1.5 + 300 * flops**-0.2, abs=0.01
    )
    assert "times the compute of the largest rung" in said["extrapolation"]


@pytest.mark.parametrize("spec", ["ablation:recipe", "ablation:paper", "scaling:rates"])
def test_every_shipped_case_is_another_run(spec):
    cells = expand(read_settings(spec))
    assert len({resolve(cell).config for cell in cells.values()}) == len(cells)


def test_the_interval_is_scipys_paired_one():
    rng = np.random.default_rng(0)
    first = rng.normal(0, 10, 400)
    second = first + rng.normal(0.3, 1, 400)
    sides = ([Scored(400, "", lambda at, x=x: {"mean": x[at].mean()})] for x in (first, second))
    [row] = paired_rows("task", *sides)
    expected = stats.bootstrap((second - first,), np.mean, method="percentile", rng=rng)
    assert (row["low"], row["high"]) == pytest.approx(expected.confidence_interval, abs=0.015)


@pytest.mark.slow
def test_two_pretrained_runs_are_compared_on_the_same_passages(
    pretrained, corpus, tmp_path, capsys
):
    train(small_run(corpus) | {"seed": 1}, tmp_path)
    [row], _ = report(capsys, pretrained, tmp_path, "--compare")
    scores = [read_metrics(run)[-1]["eval/bits_per_byte"] for run in (pretrained, tmp_path)]
    assert [float(row["first"]), float(row["second"])] == pytest.approx(scores, abs=1e-3)
    assert float(row["low"]) <= float(row["difference"]) <= float(row["high"])
    config = read_config(tmp_path)
    write_config(
        tmp_path, dataclasses.replace(config, data=config.data.updated({"noise_density": 0.4}))
    )
    with pytest.raises(SystemExit, match="not scored on the same examples"):
        report(capsys, pretrained, tmp_path, "--compare")


@pytest.mark.slow
def test_fine_tuned_seeds_are_compared_on_dev_and_on_a_file(tmp_path, capsys):
    table = write_table(tmp_path / "a.csv", marked_rows(100))
    for name, steps in ("a/0", 1), ("a/1", 1), ("b", 60):
        train(on_file(table, **{"train.steps": steps, "seed": int(name == "a/1")}), tmp_path / name)
    [accuracy, _], _ = report(capsys, tmp_path / "a", tmp_path / "b", "--compare")
    seeds = [read_metrics(tmp_path / run)[-1]["eval/own/accuracy"] for run in ("a/0", "a/1")]
    assert float(accuracy["first"]) == pytest.approx(np.mean(seeds), abs=1e-3)
    test = write_table(tmp_path / "test.csv", marked_rows(200, seed=1))
    [accuracy, _], _ = report(
        capsys, tmp_path / "a", tmp_path / "b", "--compare", f"--tasks={test}"
    )
    assert (accuracy["examples"], float(accuracy["low"]) > 0) == ("200", True)
    with pytest.raises(SystemExit, match="would be overwritten"):
        report(
            capsys,
            tmp_path / "b",
            tmp_path / "b",
            "--compare",
            f"--tasks={test}",
            f"--output={test}",
        )


def test_a_sample_of_texts_scores_as_it_would_alone():
    labels, guesses = sentences(20), sentences(10, seed=1) + sentences(20)[10:]
    sample = np.random.default_rng(0).integers(20, size=20)
    scores = Text().sample_scorer(labels, guesses, ())(sample)
    labels, guesses = ([texts[at] for at in sample] for texts in (labels, guesses))
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(guesses, [labels]).score)
    assert scores["cer"] == pytest.approx(100 * jiwer.cer(labels, guesses))


@pytest.mark.parametrize(("steps", "rate"), [(20_000, 1e-2), (10, 6e-3)])
def test_a_pretrained_tiny_model_is_fine_tuned_at_a_rate_for_its_weights(steps, rate):
    parent = resolve(read_settings("pretrain:tiny", [f"--config.train.steps={steps}"])).config
    assert recipe_for(parent).settings["optimizer.learning_rate"] == rate
