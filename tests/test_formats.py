"""Folders written by a release must open, with the same outputs, in every later one.

Never regenerate `tests/formats`. A new format version adds folders beside the old ones.
"""

import json
import shutil

import numpy as np
import pytest

import longchar
from longchar.checkpoints.config_file import read_config
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.training.loop import train
from tests.helpers import ROOT

FORMATS = ROOT / "tests/formats"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "export"])
def test_format_1_gives_the_same_outputs(name):
    model, expected = (
        longchar.load(FORMATS / "1" / name),
        json.loads((FORMATS / "1/outputs.json").read_text()),
    )
    np.testing.assert_allclose(model.encode([expected["text"]])[0], expected["latents"], atol=1e-4)
    scores = model.score([expected["text"]], expected["choices"])
    np.testing.assert_allclose(scores[0], expected["scores"], atol=1e-3)


@pytest.mark.slow
def test_a_format_1_run_resumes(tmp_path):
    run = shutil.copytree(FORMATS / "1/run", tmp_path / "run")
    settings = json.loads((run / "config.json").read_text())
    del settings["format_version"]
    settings["train"]["steps"] += 1
    train(settings, run)
    before, after = read_metrics(run)
    assert after["step"] == before["step"] + 1
    assert after["eval/bits_per_byte"] < 6


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_classifier_reads_its_fields_as_its_release_did(version):
    """Format 1 keeps outer spaces and cuts the end, and format 2 does neither."""
    expected = json.loads((FORMATS / version / "classifier.json").read_text())
    model = longchar.load(FORMATS / version / "classifier")
    assert model.predict(expected["inputs"]) == pytest.approx(expected["predictions"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1", "2"])
def test_a_classifier_resumes_under_the_command_that_began_it(version, tmp_path, monkeypatch):
    run = shutil.copytree(FORMATS / version / "classifier", tmp_path / "run")
    flags = json.loads((FORMATS / version / "classifier.json").read_text())["flags"]
    monkeypatch.chdir(FORMATS)
    before = read_config(run)
    for steps in 21, 22:
        main(["train", *flags, f"--workdir={run}", f"--config.train.steps={steps}"])
        assert read_config(run) == before.updated({"train": {"steps": steps}})
    assert [row["step"] for row in read_metrics(run)][-3:] == [20, 21, 22]
