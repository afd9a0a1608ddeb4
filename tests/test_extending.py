"""The package from Python, plain Flax inside it, and plug-ins from one file outside it."""

import graphlib
import json
import re
import shlex
import sys
import types
from pathlib import Path

import grimp
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import longchar
from longchar.batch import pack
from longchar.checkpoints.metrics_file import read_metrics
from longchar.checkpoints.store import saved_steps
from longchar.cli.main import main
from longchar.config import RunConfig, default_config
from longchar.errors import UserError
from longchar.experiments.results import gather
from longchar.inference.runner import Runner
from longchar.models.config import ModelConfig
from longchar.models.transformer import init_params, param_declarations, param_shapes
from longchar.training.objectives.supervised import Supervised
from tests.helpers import (
    ROOT,
    SMALL_MODEL,
    assert_trees_close,
    marked_rows,
    on_file,
    random_params,
    sentences,
    small_run,
    train,
    train_flags,
    write_table,
)
from tests.test_journeys import blocks, shrunk, write

TABLES = longchar.TASKS, longchar.OUTPUTS, longchar.OBJECTIVES, longchar.FRONT_ENDS
BUILT_IN = [set(table) for table in TABLES]


def forget_plugins():
    for table, names in zip(TABLES, BUILT_IN, strict=True):
        for name in table.keys() - names:
            del table[name]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    forget_plugins()


@pytest.mark.slow
def test_the_docs_plugin_trains_saves_loads_and_scores(capsys):
    page = blocks("extending.md", until="\n## Looking inside")
    write("my_plugin.py", "\n".join(code for language, code in page if language == "python"))
    write("my_texts/a.txt", "\n".join(sentences(200)))
    write_table(Path("counts.csv"), marked_rows(labels=(1, 4)))
    for split in "train", "validation", "test":
        write_table(
            Path(f"moods/{split}.csv"), marked_rows(labels=("sad", "glad")), ("tweet", "mood")
        )
    script = "".join(code for language, code in page if language == "sh").replace("\\\n", " ")
    printed = []
    for line in filter(None, script.splitlines()):
        forget_plugins()  # As in a new process.
        arguments = shrunk(shlex.split(line)[1:], {})
        main([*arguments, "--config.train.steps=200"] if "finetune" in line else arguments)
        printed.append(capsys.readouterr().out)
    _, text_scores, _, _, count_scores, _, mood_scores, moods, report = printed
    assert re.search(r"with_z_loss +\| bits_per_byte", text_scores)
    assert float(re.search(r"exact +\| ([\d.]+)", count_scores)[1]) > 60  # A constant gets 50.
    assert re.search(r"accuracy +\| 100\.00", mood_scores)
    assert all(row["mood"] == row["prediction"] for row in map(json.loads, moods.splitlines()))
    assert all(name in report for name in ("moods", "exact", "with_z_loss"))

    row = read_metrics(Path("runs/pairs"))[-1]
    terms = [row[f"train/loss/{name}"] for name in ("cross_entropy", "z", "size")]
    assert (sum(terms), min(terms) > 0) == (pytest.approx(row["train/loss"]), True)
    with pytest.raises(UserError, match=r"unknown front end 'pairs'.*--plugin"):
        longchar.load("counter")
    with pytest.raises(SystemExit, match=r"no source for the task moods.*--plugin"):
        main(["eval", "--model=runs/moods"])
    main(["export", "--model=runs/moods", "--output=moody"])
    main(["eval", "--model=moody", "--tasks=moods/test.csv", "--label_column=mood"])
    assert "100.00" in capsys.readouterr().out
    exec(Path("my_plugin.py").read_text(), {"__name__": __name__})
    params = longchar.load("runs/pairs").runner.params
    assert (params["decoder"]["norm"]["scale"] == 1).all()
    assert (params["encoder"]["norm"]["scale"] != 1).any()


@pytest.mark.parametrize(
    ("code", "flag", "message"),
    [
        (None, "", "mine.py: there is no such file"),
        ("1 / 0", "", "mine.py, line 2: ZeroDivisionError"),
        ("longchar.OUTPUTS['x'] = dict", "", "line 2: .* must be a subclass of longchar.Output"),
        (
            "class F(longchar.FrontEnd):\n def __call__(*_): pass\nlongchar.FRONT_ENDS['x'] = F",
            "",
            "line 4: the front end 'x' must define F.max_latents",
        ),
        ("", "objective=x", "unknown objective 'x'.*--plugin"),
        (
            "class F(longchar.FRONT_ENDS['lookup']):\n max_latents = staticmethod(lambda c, n: 7)\n"
            "longchar.FRONT_ENDS['x'] = F",
            "model.front_end=x",
            r"F.__call__ must give longchar.Latents of the shapes",
        ),
        (
            "class O(longchar.OBJECTIVES['span_corruption']):\n def loss(*_): return 1.0\n"
            "longchar.OBJECTIVES['x'] = O",
            "objective=x",
            "O.loss must give a dict of longchar.LossTerm",
        ),
    ],
)
def test_a_plugin_that_is_missing_or_breaks_its_contract_gets_one_line(corpus, code, flag, message):
    if code is not None:
        write("mine.py", f"import longchar\n{code}")
    flags = [*train_flags(small_run(corpus), "run"), *([f"--config.{flag}"] if flag else [])]
    with pytest.raises(SystemExit, match=message) as stop:
        main(["train", "--plugin=mine.py", *flags])
    assert "\n" not in str(stop.value)


def test_a_saved_model_causes_no_import(pretrained, tmp_path, monkeypatch):
    main(["export", f"--model={pretrained}", "--output=model"])
    write("tripwire.py", "")
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads(Path("model/config.json").read_text())
    config["model"]["front_end"] = "tripwire"
    write("model/config.json", json.dumps(config))
    with pytest.raises(UserError, match="unknown front end"):
        longchar.load("model")
    assert "tripwire" not in sys.modules


def test_training_from_python_gives_the_loaded_model(pretrained, corpus):
    config = default_config(ModelConfig())
    config.update_from_flattened_dict(small_run(corpus))
    assert_trees_close(
        longchar.train(config, "a").runner.params, longchar.load(pretrained).runner.params
    )
    with pytest.raises(UserError, match="nothing to train on"):
        longchar.train("finetune:tiny", "b")
    with pytest.raises(UserError, match="describes a sweep"):
        longchar.train("glue:cpu", "b")


def test_hidden_states_end_in_the_encoders_output(pretrained):
    model, texts = longchar.load(pretrained), ["café", "long text " * 9]
    for states, latents in zip(model.hidden_states(texts), model.encode(texts), strict=True):
        assert states.shape == (2, *latents.shape)
        np.testing.assert_allclose(states[-1], latents, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"scan": True, "remat": True}])
def test_the_docs_capture_every_layer_scanned_or_not(changes):
    config = ModelConfig(**SMALL_MODEL).updated({"encoder_layers": 3, "radius": (2, 4)} | changes)
    params, batch = random_params(config), pack([[longchar.Example(np.arange(3, 23))]], 24, 1)
    model = longchar.Model(RunConfig(model=config), None, Runner(config, params, None))
    [code] = (code for language, code in blocks("extending.md", "\0") if language == "py")
    names = {"longchar": types.SimpleNamespace(load=lambda _: model), "batch": batch}
    exec(code, names)
    layers = names["state"]["intermediates"]["encoder"]["layers"]
    [inputs], [(attended, _)] = layers["hidden_state"], layers["attention"]["__call__"]
    assert names["mlp_outputs"].shape == (3, 1, 12, 32)
    np.testing.assert_allclose(
        (inputs + attended + names["mlp_outputs"])[:-1], inputs[1:], atol=1e-4
    )


@pytest.mark.parametrize(
    "changes", [{}, {"block": "bert", "positions": "learned", "token_types": 1}]
)
def test_every_weight_declares_an_axis_for_each_dimension(changes):
    config = ModelConfig(**SMALL_MODEL).updated(changes)
    declarations, sizes = param_declarations(config), {"width": 32, "mlp": 128, "layers": 1}
    for path, array in flatten_dict(param_shapes(config)).items():
        axes = dict(zip(declarations[path].axes, array.shape, strict=True))
        assert all(sizes.get(axis, size) == size for axis, size in axes.items())
        assert declarations[path].is_stacked == ("layers" in path)
        assert (declarations[path].role == "matrix") == ("layers" in path and array.ndim == 3)


def test_patience_ends_a_run_for_good(monkeypatch, tmp_path):
    scores = iter([10, 70, 50, 70, 99])
    results = {"own/accuracy": 1.0}
    monkeypatch.setattr(Supervised, "evaluate", lambda *_: results | {"score": next(scores)})
    settings = on_file(write_table(Path("a.csv"), marked_rows())) | {
        "eval.every": 2,
        "train.patience": 2,
        "checkpoint.keep": 1,
    }
    for _ in range(2):
        train(settings, tmp_path / "run")
        assert saved_steps(tmp_path / "run/checkpoints") == [4, 8]
    assert not gather(tmp_path / "run").unfinished
    train(settings | {"init_from": "run", "train.steps": 1}, tmp_path / "child")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("freeze", "moved"),
    [
        ({"train.freeze": ("front end",)}, {"encoder", "head"}),
        ({"train.freeze": ("front_end", "encoder")}, {"head"}),
        ({"train.freeze_layers": 1}, {"encoder", "head", "gbst", "ngrams"}),
    ],
)
def test_frozen_parts_stay_as_they_are_even_under_weight_decay(freeze, moved, tmp_path):
    settings = on_file(write_table(Path("a.csv"), marked_rows())) | {"model.encoder_layers": 2}
    settings |= {"optimizer.weight_decay": 0.1, "train.steps": 4} | freeze
    model = train(settings, tmp_path / "run")
    before = jax.jit(init_params, static_argnums=0)(model.config.model, jax.random.key(0))
    differs = jax.tree.map(np.not_equal, before, model.runner.params)
    assert {path[0] for path, flags in flatten_dict(differs).items() if flags.any()} == moved
    by_layer = differs["encoder"]["layers"]["mlp"]["up"]["kernel"].any((1, 2)).tolist()
    assert by_layer == [
        "encoder" in moved and "train.freeze_layers" not in freeze,
        "encoder" in moved,
    ]
    with pytest.raises(UserError, match="unknown part to freeze 'encodr'"):
        train(settings | {"train.freeze": "encodr"}, tmp_path / "other")


def test_the_package_has_no_import_cycle():
    graph = grimp.build_graph("longchar", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_the_walk_through_a_step_names_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/training-step.md").read_text())
    assert len(paths) > 20
    assert [path for path in paths[1:] if not (ROOT / "longchar" / path).exists()] == []
