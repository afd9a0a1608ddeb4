import json
import re

import pytest

from longchar.config import RunConfig
from tests.helpers import ROOT, run_python

PARAMETERS = {
    "pretrain:tiny": 9_718_528,
    "pretrain:small": 99_440_640,
    "pretrain:base": 270_088_704,
    "pretrain:large": 841_210_368,
    "charformer:small": 45_761_536,
    "charformer:base": 201_768_960,
    "charformer:tall": 133_860_352,
    "byte_t5:small": 44_253_696,
    "byte_t5:base": 198_524_160,
}


@pytest.mark.slow
def test_every_preset_lowers_for_tpu_with_its_pinned_size():
    report = json.loads(run_python("-m", "tests.lower_presets", *PARAMETERS, devices=8).stdout)
    assert {spec: row["parameters"] for spec, row in report.items()} == PARAMETERS
    assert all(row["donates"] for row in report.values())
    assert all(row["has_kernel"] == spec.startswith("pretrain") for spec, row in report.items())
    assert report["pretrain:base"]["share_per_device"] == pytest.approx(1 / 8, 0.01)


def test_the_docs_explain_every_key_and_no_other():
    page = (ROOT / "docs/configs.md").read_text().partition("## Keys")[2]
    assert set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)) == set(RunConfig().flat())
