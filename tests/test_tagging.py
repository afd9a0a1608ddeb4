"""Tags, multi-label classification and transduction, against the field's own scorers."""

import json
import random

import numpy as np
import pytest
from seqeval.metrics import f1_score as seqeval_f1
from sklearn.metrics import average_precision_score, f1_score

import longchar
from longchar.checkpoints.metrics_file import read_metrics
from longchar.checkpoints.sources import open_saved
from longchar.cli.main import main
from longchar.config import DataConfig, NoiseConfig
from longchar.data.tokenizer import ByteTokenizer
from longchar.errors import UserError
from longchar.tasks.outputs import Labels, Tags, Text
from longchar.tasks.records import Record
from longchar.tasks.tagged_files import read_tagged
from tests.helpers import on_file, sentences, train, write_json_lines, write_table
from tests.test_defaults import settled
from tests.test_labelled_files import records, task_of

ZOE = [{"start": 0, "end": 7, "label": "PER"}, {"start": 11, "end": 15, "label": "LOC"}]
WORDS, BIO = ["Zoë", "Roy", "in", "Köln"], ["B-PER", "I-PER", "O", "B-LOC"]


def write_conll(path, tagged):
    lines = ("".join(f"{word}\t{tag}\n" for word, tag in sentence) for sentence in tagged)
    path.write_text("\n".join(lines), "utf-8")
    return path


def tagged_sentences(count, seed=0):
    rng, tagged = random.Random(seed), []
    for text in sentences(count, seed):
        sentence = [(word, "O") for word in text.split()[:6]]
        entity = rng.choice([[("ÅSA", "B-name"), ("BERG", "I-name")], [("2027", "B-year")]])
        at = rng.randrange(len(sentence) + 1)
        tagged.append(sentence[:at] + entity + sentence[at:])
    return tagged


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "Zoë\tB-PER\nRoy\tI-PER\nin\tO\nKöln\tB-LOC\n\t\n"),
        ("a.txt", "-DOCSTART- -X- O\n\nZoë NNP B-PER\nRoy NNP I-PER\nin IN O\nKöln  NNP B-LOC"),
        ("a.bio", "# sent_id = 1\nZoë B-PER\r\nRoy E-PER\r\nin O\r\nKöln S-LOC\r\n"),
        ("a.jsonl", json.dumps({"text": "Zoë Roy in Köln", "spans": ZOE[::-1]})),
        (
            "a.jsonl",
            json.dumps({"text": "Zoë Roy in Köln", "label": [[0, 8, "PER"], [11, 15, "LOC"]]}),
        ),
        ("a.jsonl", json.dumps({"tokens": WORDS, "ner_tags": BIO})),
        ("a.csv", f"text,label\nZoë Roy in Köln,{' '.join(BIO)}\n"),
    ],
)
def test_every_format_gives_the_same_spans(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    task = task_of(tmp_path / name, target="tags")
    assert task.read("validation") == [(("Zoë Roy in Köln",), ZOE)]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[0, 3, "a"], [2, 5, "a"]], "the span from 2 to 5 overlaps the one before it"),
        ([[4, 9, "a"]], "the span from 4 to 9 is empty, or outside its text of 7"),
        ([{"start": 0, "end": 3}], "a span has a start, an end and a label"),
        (["O", "B-a", "O"], "expected a tag such as B-PER for each of the 2 words"),
        (None, "the text has no tags"),
    ],
)
def test_bad_spans_are_named_with_their_line(tmp_path, spans, message):
    rows = [{"text": f"one {i:03}", "label": [[0, 3, "a"]]} for i in range(30)]
    rows[1]["label"] = spans
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: {message}"):
        task = task_of(write_json_lines(tmp_path / "a.jsonl", rows), target="tags")
        task.read("train") + task.read("validation")


def test_an_inside_tag_without_a_start_begins_an_entity_and_is_logged(tmp_path, log):
    path = write_conll(tmp_path / "a.conll", [[("a", "O"), ("b", "I-x"), ("c", "I-x")]])
    assert read_tagged(path, "text", "")[0].label == [{"start": 2, "end": 5, "label": "x"}]
    assert "a.conll, line 2: an I- tag continues no entity, and so begins one" in log.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a O\nb\n", "line 2: expected a word and its tag"),
        (
            "word tag\na B-x\n",
            "line 1: the last column must be O or a tag such as B-PER, not 'tag'",
        ),
        ("O a\nB-x b\n", "line 1: the last column must be"),
    ],
)
def test_a_bad_conll_line_is_named(tmp_path, content, message):
    (tmp_path / "a").write_text(content)
    with pytest.raises(UserError, match=message):
        read_tagged(tmp_path / "a", "text", "")


def test_f1_is_seqevals(tmp_path):
    for rng in map(random.Random, range(20)):
        tags = ["O", "O", "B-a", "I-a", "B-b", "I-b"]
        truth = [rng.choices(tags, k=rng.randrange(1, 9)) for _ in range(20)]
        guesses = [[rng.choice([tag, tag, rng.choice(tags)]) for tag in row] for row in truth]
        spans = []
        for rows in truth, guesses:
            path = write_conll(tmp_path / "a", [[("w", tag) for tag in row] for row in rows])
            spans.append([row.label for row in read_tagged(path, "text", "")])
        assert Tags(("a", "b")).score(*spans, ())["f1"] == pytest.approx(
            100 * seqeval_f1(truth, guesses)
        )


def assert_round_trip(task, tokenizer, data, record):
    """A head that gives exactly its targets predicts exactly the spans."""
    [passages], _ = task.output.passages(task.encoder(tokenizer, data), [record.texts])
    outputs = []
    for passage in passages:
        example = task.output.head_example(passage, record.label)
        outputs.append(logits := np.zeros((len(example.inputs), task.output.head_size)))
        logits[example.target_positions, example.targets] = 9
    assert task.output.from_passages(passages, outputs, data) == record.label


def test_any_spans_survive_targets_windows_and_decoding(tmp_path):
    task = task_of(write_conll(tmp_path / "a", [zip(WORDS, BIO, strict=True)]), target="tags")
    for rng in map(random.Random, range(100)):
        text = " " * rng.randrange(2) + "".join(rng.choices("ab é猫😀", k=rng.randrange(1, 200)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=8))
        spans = [
            [*cuts[i : i + 2], rng.choice(["PER", "LOC"])]
            for i in range(0, 7)
            if cuts[i] < cuts[i + 1]
        ]
        [row] = read_tagged(
            write_json_lines(tmp_path / "a.jsonl", [{"text": text, "label": spans}]),
            "text",
            "label",
        )
        data = DataConfig(input_length=rng.choice([64, 1024]))
        assert_round_trip(task, ByteTokenizer(), data, Record((text,), task.output.parse(row)))


@pytest.mark.parametrize("model", ["FacebookAI/roberta-base", "google-t5/t5-small"])
def test_real_entities_survive_a_subword_tokenizer(real_data, model):
    pytest.importorskip("transformers")
    saved = open_saved(model)
    task = task_of(real_data / "tagging/wnut17/wnut17train.conll", target="tags")
    data = saved.config.data.updated({"whole_words": True, "input_length": 32})
    for record in task.read("validation"):
        assert_round_trip(task, saved.tokenizer, data, record)


def test_typos_keep_spans_on_their_characters(tmp_path):
    task = task_of(write_conll(tmp_path / "a", tagged_sentences(99)), target="tags")
    noise = NoiseConfig(kinds=("swap", "drop", "repeat", "space"))
    noisy = task.with_noise(task.read("train"), noise, 0.3)
    for (text,), spans in noisy:
        inside = "".join(text[span["start"] : span["end"]] for span in spans)
        assert inside.replace(" ", "") == "".join(c for c in text if c.isupper() or c.isdigit())
    assert noisy != task.read("train")


@pytest.mark.slow
@pytest.mark.parametrize("front_end", ["gbst", "lookup"])
def test_a_tagger_learns_and_predicts_spans(tmp_path, front_end):
    path = write_conll(tmp_path / "a.conll", tagged_sentences(200))
    settings = on_file(path) | {"data.target": "tags", "model.front_end": front_end}
    train(settings | {"train.steps": 150, "data.input_length": 64}, tmp_path / "run")
    assert read_metrics(tmp_path / "run")[-1]["eval/own/f1"] == 100
    long = "the text of " * 20
    assert longchar.load(tmp_path / "run").predict(["", f"{long}ÅSA BERG reads 2027"]) == [
        [],
        [{"start": 240, "end": 248, "label": "name"}, {"start": 255, "end": 259, "label": "year"}],
    ]
    new = write_conll(tmp_path / "new.conll", [[("a", "O"), ("2027", "O")]])
    main(["predict", f"--model={tmp_path}/run", f"--input={new}", f"--output={tmp_path}/a.json"])
    assert json.loads((tmp_path / "a.json").read_text()) == [
        {"text": "a 2027", "prediction": [{"start": 2, "end": 6, "label": "year"}]}
    ]


def test_multi_label_metrics_are_scikit_learns():
    rng, output = np.random.default_rng(0), Labels(("a", "b", "c"))
    truth, logits = rng.random((50, 3)) < 0.3, rng.standard_normal((50, 3))
    labels, guesses = ([*map(output.from_head, rows)] for rows in (truth, logits))
    assert output.score(labels, guesses, list(logits)) == pytest.approx(
        {
            "micro_f1": 100 * f1_score(truth, logits > 0, average="micro"),
            "macro_f1": 100 * f1_score(truth, logits > 0, average="macro"),
            "auc_pr": 100 * average_precision_score(truth, logits),
        }
    )


@pytest.mark.slow
def test_several_labels_are_read_from_lists_and_cells_and_learned(tmp_path):
    kinds = [([], ".."), (["ask"], "??"), (["shout"], "!!"), (["ask", "shout"], "?!")]
    rows = [(f"{i} the {kinds[i % 4][1] * 3}", kinds[i % 4][0]) for i in range(80)]
    listed = write_json_lines(tmp_path / "a.jsonl", [{"text": t, "label": x} for t, x in rows])
    for spell in "; ".join, repr:
        table = write_table(tmp_path / "a.csv", [(text, spell(label)) for text, label in rows])
        assert records(table, target="labels") == records(listed, target="labels") == sorted(rows)
    model = train(on_file(listed) | {"data.target": "labels", "train.steps": 100}, tmp_path / "run")
    assert model.predict([f"7 the {marks * 3}" for _, marks in kinds]) == [x for x, _ in kinds]
    row = read_metrics(tmp_path / "run")[-1]
    assert [row[f"eval/own/{name}"] for name in Labels.metrics] == [100] * 3


def test_transduction_metrics_by_hand():
    scores = Text().score(["a b ɔ̃", "abcd"], ["a b ɔ̃", "abxde"], ())
    assert (scores["exact_match"], scores["cer"]) == (50, pytest.approx(100 * 2 / 10))
    assert 0 < scores["chrf"] < Text().score(["abcd"], ["abcd"], ())["chrf"] == 100


@pytest.mark.slow
def test_rewriting_words_gets_a_decoder_that_sees_each_letter(tmp_path):
    words = write_table(tmp_path / "a.csv", [(f"mot{i}", f"m o {i}") for i in range(20)])
    model = settled(tmp_path, "finetune:tiny", data__path=words, data__target="text").model
    assert (model.head, model.downsample, model.ngram_rows) == ("decoder", 1, 0)
    given = {"data__path": words, "data__target": "text", "model__downsample": 2}
    assert settled(tmp_path, "finetune:tiny", **given).model.downsample == 2
    papers = write_table(tmp_path / "b.csv", [(f"{i} {'text ' * 99}", "short") for i in range(20)])
    model = settled(tmp_path, "finetune:tiny", data__path=papers, data__target="text").model
    assert (model.downsample, model.ngram_rows) == (4, 65536)
