"""How texts become inputs: what is cut, what is read in windows, and what is stripped."""

import random

import numpy as np
import pytest

import longchar
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.config import DataConfig
from longchar.data.tokenizer import ByteTokenizer
from longchar.errors import UserError
from longchar.tasks.catalog import TASKS
from longchar.tasks.outputs import Answers
from longchar.tasks.outputs.answer import best_answer, locate
from tests.helpers import marked_rows, on_file, sentences, train, write_json_lines, write_table

BYTES = ByteTokenizer()


def encoder(task, length, **data):
    return TASKS[task].encoder(BYTES, DataConfig(input_length=length, **data))


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (("p" * 99, "hyp"), "mnli hypothesis: hyp premise: ppppppp"),
        (("pre", "h" * 99), "mnli hypothesis: hhhhhhh premise: pre"),
        (("p" * 99, "h" * 50), "mnli hypothesis: hhhhh premise: ppppp"),
        (("  pre\n", "\thyp  "), "mnli hypothesis: hyp premise: pre"),
    ],
)
def test_the_longest_field_is_cut_first(texts, expected):
    [example], truncated = encoder("glue/mnli_matched", 38).examples([texts])
    assert (BYTES.decode(example.inputs), example.inputs[-1]) == (expected, 1)
    assert truncated == (len(expected) == 37)


def test_a_length_without_room_for_the_texts_is_refused():
    with pytest.raises(UserError, match="input_length=28 leaves no room"):
        encoder("glue/mnli_matched", 28).examples([("a", "b")])


def test_a_title_is_read_beside_a_long_body_and_the_cut_is_reported(tmp_path, capsys):
    rows = [(title, "long body " * 20, label) for title, label in marked_rows()]
    table = write_table(tmp_path / "a.csv", rows, ("title", "body", "label"))
    settings = on_file(table) | {"data.text_columns": ("title", "body"), "data.input_length": 64}
    train(settings, tmp_path / "run")
    assert read_metrics(tmp_path / "run")[-1]["eval/own/accuracy"] == 100
    for command in ["report", f"{tmp_path}/run"], ["eval", f"--model={tmp_path}/run"]:
        main(command)
        header, _, row, *_ = (line.split("|") for line in capsys.readouterr().out.splitlines())
        cells = {name.strip(): cell.strip() for name, cell in zip(header, row, strict=True)}
        assert cells["% truncated"] == "100.00"
        assert "a.csv" in cells["task"]


@pytest.mark.slow
def test_outer_spaces_teach_nothing_and_change_nothing(tmp_path):
    rows = [(text + "  " * (i % 2), i % 2) for i, text in enumerate(sentences(60))]
    model = train(on_file(write_table(tmp_path / "a.csv", rows)), tmp_path / "run")
    texts = sentences(40, seed=1)
    assert model.predict(texts) == model.predict([f"\t{text}  " for text in texts])
    assert len(set(model.predict([f"{text}  " for text in texts]))) == 2


@pytest.mark.parametrize("template", ["prompt", "pair"])
def test_some_window_holds_any_answer_whole(template):
    for rng in map(random.Random, range(60)):
        context = " " * rng.randrange(3) + "".join(rng.choices("aé猫 ", k=rng.randrange(9, 900)))
        start, size = rng.randrange(len(context) - 8), rng.randrange(1, 9)
        if not (answer := context[start : start + size]).strip():
            continue
        reader = encoder("squad", length := rng.randrange(90, 500), template=template)
        [passages], was_cut = reader.windows([("Who?", context)])
        assert not was_cut
        assert sum(len(p.example.inputs) for p in passages) < 4 * len(context.encode()) + length
        places = [(p, locate(p, Answers((answer,), start))) for p in passages]
        assert any(place for _, place in places)
        for passage, place in places:
            assert len(passage.example.inputs) <= length
            assert BYTES.decode(passage.example.inputs[passage.example.global_positions]).endswith(
                "Who?"
            )
            if place:
                logits = np.zeros((2, length))
                logits[[0, 1], place] = 1
                assert best_answer(passage, logits.T)[:2] == (2, answer.strip())


@pytest.mark.slow
def test_an_oracle_head_points_at_every_real_answer_at_the_default_length(real_data):
    for language in "en", "hi", "zh":
        for texts, label in TASKS[f"xquad/{language}"].read("test", f"{real_data}/multilingual"):
            [passages], _ = encoder("squad", 1024).windows([texts])
            passage, logits = next(p for p in passages if locate(p, label)), np.zeros((2, 1024))
            logits[[0, 1], locate(passage, label)] = 1
            assert best_answer(passage, logits.T)[1] == label.texts[0].strip()


def test_an_answer_is_found_by_any_of_its_names():
    [[passage]], _ = encoder("squad", 64).windows([("who?", "A bobcat met BOB.")])
    first, last = locate(passage, Answers(("Robert", "Bob")))
    assert BYTES.decode(passage.example.inputs[first : last + 1]) == "BOB"
    assert locate(passage, Answers(("cat",))) is None


@pytest.mark.slow
@pytest.mark.parametrize(("head", "steps"), [("mean", 100), ("decoder", 400)])
def test_a_model_learns_to_answer_from_past_the_first_window(tmp_path, head, steps):
    def context(seed, answer):
        return " ".join([*sentences(2 + seed % 3, seed), answer, *sentences(seed % 2, seed)])

    records = [
        {"question": "Who won the game?", "context": context(i, "ΩΩ"), "answers": ["ΩΩ"]}
        for i in range(60)
    ]
    settings = on_file(write_json_lines(tmp_path / "a.jsonl", records))
    settings |= {"data.target": "answer", "data.input_length": 96, "data.target_length": 8}
    if head == "decoder":  # At a higher rate, it sometimes never learns to read its input.
        settings |= {"optimizer.name": "muon", "optimizer.learning_rate": 0.003}
        settings |= {"optimizer.embedding_factor": 10.0}
    train(settings | {"model.head": head, "train.steps": steps}, tmp_path / "run")
    row = read_metrics(tmp_path / "run")[-1]
    assert (row["eval/own/exact_match"], row["eval/own/truncated"]) == (100, 0)
    question = "Who won the game?", " ".join([*sentences(20), "ΩΩ", *sentences(20)])
    assert longchar.load(tmp_path / "run").predict([question]) == ["ΩΩ"]


@pytest.mark.slow
@pytest.mark.parametrize("head", ["mean", "decoder"])
def test_numbers_keep_their_precision_beside_an_outlier(tmp_path, head):
    rows = [*marked_rows(200, labels=(10.25, 40)), ("far out", 2500)]
    settings = on_file(write_table(tmp_path / "a.csv", rows)) | {"data.target": "number"}
    model = train(settings | {"model.head": head, "train.steps": 200}, tmp_path / "run")
    texts, labels = zip(*rows[100:110], strict=True)
    assert model.predict(texts) == pytest.approx(labels, abs=0 if head == "decoder" else 3)


def test_fill_has_a_guess_of_whole_characters_for_every_gap(pretrained):
    model = longchar.load(pretrained)
    guesses = model.fill([text[:16] for text in sentences(51)], max_length=5)
    assert len(guesses) == 50
    assert all(0 < len(guess.encode()) <= 5 for guess in guesses)
    assert model.fill([]) == model.fill(["no gap"]) == []


def test_fill_writes_valid_utf8_whatever_the_weights(pretrained):
    model, rng = longchar.load(pretrained), np.random.default_rng(0)
    kernel = model.runner.params["logits"]["kernel"]
    everything = ""
    for _ in range(5):
        model.runner.params["logits"]["kernel"] = rng.standard_normal(kernel.shape, np.float32)
        guesses = model.fill([text[:16] for text in sentences(51)], max_length=5)
        assert all(0 < len(guess.encode()) <= 5 and "\ufffd" not in guess for guess in guesses)
        everything += "".join(guesses)
    assert not everything.isascii()
