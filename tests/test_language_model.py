"""Learning from raw text other than by span corruption, and in several languages."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest

import longchar
from longchar.batch import pack
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.config import DataConfig
from longchar.data.corpus import FlatCorpus
from longchar.data.pretraining import TrainingBatches
from longchar.data.sources import open_corpus, open_text
from longchar.data.tokenizer import ByteTokenizer
from longchar.errors import UserError
from longchar.models.config import ModelConfig
from longchar.models.transformer import Transformer, param_shapes
from longchar.training.objectives.language_model import NextByte, overlapping_windows
from longchar.training.objectives.masked_tokens import TokenMasking
from tests.helpers import (
    SMALL_MODEL,
    assert_trees_close,
    random_params,
    sentences,
    small_run,
    train,
)

CAUSAL = {"head": "next", "gbst": False, "encoder_layers": 2, "radius": (2, 4)}
CAUSAL |= {"dilation": (1, 3), "dilated_heads": 1}
CONFIG = ModelConfig(**SMALL_MODEL | CAUSAL)


def staged_run(folder):
    (folder / "text8").write_text(" ".join(sentences(100)))
    settings = small_run(f"raw:{folder}/text8") | {f"model.{k}": v for k, v in CAUSAL.items()}
    return settings | {"data.input_length": 16, "train.stages": (4,), "eval.stride": 8}


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    train(staged_run(folder), folder / "run")
    return folder


def test_gbst_never_feeds_a_causal_model():
    with pytest.raises(UserError, match="gbst looks ahead"):
        param_shapes(ModelConfig(head="next"))


def test_a_byte_is_predicted_from_earlier_ones_alone_with_or_without_a_cache():
    model, variables = Transformer(CONFIG), {"params": random_params(CONFIG)}
    texts = np.tile(np.arange(40, 80, dtype=np.uint8), (2, 1))
    texts[1, 20] = 0
    batch = pack([NextByte(40).fill_row([text], 1) for text in texts], 40, 40)
    logits = jax.jit(model.apply)(variables, batch)
    np.testing.assert_array_equal(logits[0, :21], logits[1, :21])
    assert (logits[0, 21] != logits[1, 21]).any()
    memory, state = model.apply(variables, batch, 40, method="start_decoding")
    step = jax.jit(functools.partial(model.apply, variables, memory, method="decode_step"))
    for position in range(40):
        output, state = step(state, batch.inputs[:, position - 1], position)
        np.testing.assert_allclose(output, logits[:, position], atol=1e-4)


@pytest.mark.parametrize(("length", "stride"), [(8, 3), (8, 4), (100, 1), (1, 1)])
def test_overlapping_windows_score_every_byte_once_with_its_context(length, stride):
    documents = [bytes(range(50)), b"\xff", bytes(range(100, 108))]
    windows = list(overlapping_windows(FlatCorpus.from_documents(documents), length, stride))
    assert b"".join(text[-count:].tobytes() for text, count in windows) == b"".join(documents)
    for text, count in windows:
        assert text[0] in (0, 255, 100) or len(text) - count >= length - stride


def test_raw_files_keep_their_bytes_and_split_as_enwik8_does(tmp_path):
    (tmp_path / "raw").write_bytes(raw := b"\xff\r\n" + bytes(range(197)))
    training, held_out = open_text(DataConfig(f"raw:{tmp_path}/raw"))
    test = open_corpus(f"raw:{tmp_path}/raw@test")
    assert [c.text.tobytes() for c in (training, held_out, test)] == [
        raw[:180],
        raw[180:190],
        raw[190:],
    ]


@pytest.mark.slow
def test_a_stage_doubles_length_and_window_and_halves_the_rate(staged):
    rates = [row["train/learning_rate"] for row in read_metrics(staged / "run")]
    assert rates[3:5] == [0.01, 0.005]
    first, last = (longchar.load(staged / "run", step=step).config for step in (4, 8))
    assert (first.model.radius, first.data.input_length) == ((2, 4), 16)
    assert (last.model.radius, last.data.input_length) == ((4, 8), 32)


def test_a_run_resumes_exactly_at_a_stages_border(staged, tmp_path):
    train(staged_run(staged) | {"train.steps": 4}, tmp_path)
    resumed = train(staged_run(staged), tmp_path)
    assert_trees_close(resumed.runner.params, longchar.load(staged / "run").runner.params)


def test_bits_per_byte_equal_one_pass_when_the_context_covers_the_models_reach(staged, tmp_path):
    text = f"raw:{staged}/text8@test"
    main(
        [
            "eval",
            f"--model={staged}/run",
            f"--text={text}",
            "--input_length=64",
            f"--output={tmp_path}/a.json",
        ]
    )
    model, raw = longchar.load(staged / "run"), open_corpus(text).text
    batch = pack([NextByte(len(raw)).fill_row([raw], 1)], len(raw), len(raw))
    logits = jax.jit(Transformer(model.config.model).apply)({"params": model.runner.params}, batch)
    nats = -jax.nn.log_softmax(logits[0])[np.arange(len(raw)), batch.inputs[0]].mean()
    scores = json.loads((tmp_path / "a.json").read_text())["language_model"]
    assert scores["examples"] > 10
    assert scores["bits_per_byte"] == pytest.approx(float(nats) / np.log(2), abs=1e-4)


def test_a_language_model_continues_its_prompt(staged):
    model = longchar.load(staged / "run")
    short, _ = model.generate(["the win", "a much longer prompt of text"], 6)
    assert len(short) == 6
    assert model.generate(["the win" + short[:2]], 4) == [short[2:]]


def test_masking_hides_replaces_and_keeps_in_berts_shares():
    raw = np.frombuffer(b"some text " * 2000, np.uint8)
    masking = TokenMasking(ByteTokenizer(), 0.15, 20002, raw)
    first, second = masking.fill_row([raw[:100], raw[100:]], 1, np.random.default_rng(0))
    batch = pack([[first, second]], 20002, masking.target_length)
    at, targets = (x[batch.target_segments != 0] for x in (batch.target_positions, batch.targets))
    shown = batch.inputs[0, at]
    assert len(at) == 3000
    assert [np.mean(shown == 259), np.mean(shown == targets)] == pytest.approx([0.8, 0.1], abs=0.02)
    batch.inputs[0, at] = targets
    assert ByteTokenizer().decode(batch.inputs[0]) == "some text " * 2000


@pytest.mark.parametrize(("temperature", "share"), [(1, 1 / 17), (2, 1 / 5), (4, 1 / 3)])
def test_languages_are_sampled_by_temperature(temperature, share):
    corpora = {
        x: FlatCorpus.from_documents([x.encode() * size]) for x, size in [("a", 64), ("b", 1024)]
    }
    batch = TrainingBatches(corpora, NextByte(4), 1, 0, 1000, range(1000), temperature)[3]
    assert np.mean(batch.inputs == ord("a") + 3) == pytest.approx(share, abs=0.005)


@pytest.mark.slow
def test_each_language_is_scored_and_a_missing_one_is_named(tmp_path):
    for language in "de", "en":
        (tmp_path / f"{language}.txt").write_text(language.join(sentences(40)))
    settings = small_run(tmp_path / "{language}.txt") | {"train.steps": 1}
    train(settings | {"data.languages": ("de", "en")}, tmp_path / "run")
    [row] = read_metrics(tmp_path / "run")
    each = [row[f"eval/{language}/bits_per_byte"] for language in ("de", "en")]
    assert row["eval/bits_per_byte"] == pytest.approx(np.mean(each))
    with pytest.raises(UserError, match="language 'xx': no files"):
        train(settings | {"data.languages": ("de", "xx")}, tmp_path / "other")
    with pytest.raises(UserError, match="need each other"):
        dataclasses.replace(DataConfig("corpus.txt"), languages=("de",))
