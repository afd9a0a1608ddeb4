import json
import re

import numpy as np
import pytest

import longchar
from longchar.cli.main import main
from longchar.config import NoiseConfig
from longchar.data.noise import noisy_pieces
from longchar.experiments import heat_map
from longchar.tasks.catalog import TASKS
from longchar.tasks.records import Record
from tests.helpers import SMALL_FINETUNING, sentences, train, write_json_lines


def noisy(text, level, *kinds, seed=0):
    return "".join(
        noisy_pieces(text, level, kinds or NoiseConfig.kinds, np.random.default_rng(seed))
    )


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("swap", "aQp 猫é"),
        ("drop", " "),
        ("repeat", "QQaapp éé猫猫"),
        ("keyboard", "[WA][qwsz][ol] é猫"),
        ("case", "qAP É猫"),
        ("space", "Qapé猫"),
    ],
)
def test_each_kind_of_noise(kind, pattern):
    assert all(re.fullmatch(pattern, noisy("Qap é猫", 1, kind, seed=seed)) for seed in range(20))


def test_noise_is_seeded_and_hits_its_share():
    text = " ".join(sentences(400))
    assert noisy(text, 0) == text
    assert noisy(text, 0.1) == noisy(text, 0.1) != noisy(text, 0.1, seed=1)
    assert sorted(noisy(text, 0.5, "swap")) == sorted(text)
    assert len(noisy(text, 0.2, "drop", "space")) / len(text) == pytest.approx(0.8, abs=0.01)


def test_noise_reaches_every_field_but_a_questions_context():
    records = [Record(("one text", "another"), None)]
    [pair], [question] = (
        TASKS[name].with_noise(records, NoiseConfig(kinds=("case",)), 1)
        for name in ("glue/rte", "squad")
    )
    assert (pair.texts, question.texts) == (("ONE TEXT", "ANOTHER"), ("ONE TEXT", "another"))


@pytest.mark.slow
def test_one_sweep_compares_models_trained_with_and_without_noise(tmp_path):
    rows = [{"text": f"{'aA'[i % 2] * 4} {i // 2}", "label": i % 2} for i in range(40)]
    path = str(write_json_lines(tmp_path / "a.jsonl", rows[:10]))
    settings = SMALL_FINETUNING | {
        "data.path": str(write_json_lines(tmp_path / "train.jsonl", rows[10:])),
        "data.eval_path": path,
        "data.label_column": "label",
    }
    train(settings, tmp_path / "$clean$")
    train(settings | {"noise.train": 1.0, "noise.kinds": "case"}, tmp_path / "flipped")
    flags = [f"--model={tmp_path}/{name}" for name in ("$clean$", "flipped")]
    flags += [f"--output={tmp_path}/a.json", f"--plot={tmp_path}/a.svg", f"--tasks={path}"]
    main(["noise", *flags, "--levels=0,1", "--kinds=case"])
    scores = json.loads((tmp_path / "a.json").read_text())
    assert [row["score"] for row in scores if row["metric"] == "accuracy"] == [100, 0, 0, 100]
    assert "$clean$" in (tmp_path / "a.svg").read_text()


def test_segment_gives_weights_for_each_byte_and_draws_them(pretrained, tmp_path, capsys):
    text = "é 猫\033$x$"
    weights = longchar.load(pretrained).segment(text)
    assert weights.shape == (10, 4)
    np.testing.assert_allclose(weights.sum(1), 1, atol=1e-6)
    for name in "a.svg", "a.png":
        main(["segment", f"--model={pretrained}", f"--output={tmp_path}/{name}", text])
    assert capsys.readouterr().out.splitlines()[4] == "  é───  猫────· $ x $ "
    assert ">猫<" in (tmp_path / "a.svg").read_text()
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_heat_map_breaks_lines_between_characters():
    assert heat_map.as_text("ab猫", np.eye(2)[[0, 1, 1, 1, 0]], 10).splitlines() == [
        *("1 ██  ", "2   ██", "  a b ", ""),
        *("1     ██", "2 ████  ", "  猫────"),
    ]
