"""Runs the commands at the top of each how-to page, as written but for their size."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from longchar.checkpoints.config_file import read_config
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import COMMANDS, main
from longchar.data.python_docs import python_docs
from longchar.tasks import catalog
from tests.glue_files import write_glue
from tests.helpers import (
    ROOT,
    SMALL_MODEL,
    free_port,
    marked_rows,
    run_python,
    sentences,
    write_table,
)

SMALL_RUN = {"data.input_length": 64, "train.steps": 2, "train.batch_size": 8}
SMALL_NEW_MODEL = {f"model.{key}": value for key, value in SMALL_MODEL.items()}
SMALL_SWEEP = {"sweep.data.tasks": "glue/rte", "sweep.seed": "(0,)"}


def blocks(page, until="\n## "):
    text = (ROOT / "docs" / page).read_text().partition(until)[0]
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def shrunk(arguments, changes):
    if arguments[0] not in ("train", "sweep"):
        return arguments
    is_new = not any("init_from" in argument for argument in arguments)
    small = SMALL_RUN | (SMALL_NEW_MODEL | changes if is_new else {})
    small |= SMALL_SWEEP if arguments[0] == "sweep" else {}
    return [*arguments, *(f"--config.{key}={value}" for key, value in small.items())]


def follow(page, names=None, **changes):
    for language, code in blocks(page):
        if language == "python":
            exec(code, {"__name__": __name__} | (names or {}))
            continue
        for line in filter(None, code.replace("\\\n", " ").splitlines()):
            program, *arguments = shlex.split(line, comments=True)
            assert program == "longchar"
            main(shrunk(arguments, changes))


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_pretrain_on_my_own_text(capsys):
    write("my_texts/a book.txt", "\n".join(sentences(200)))
    write("other_texts/café.txt", "\n".join(sentences(9, seed=1)))
    follow("pretraining.md")
    output = capsys.readouterr().out
    assert output.count("context_gain") == 3
    assert "s u b w o r d" in output


@pytest.mark.slow
def test_pretrain_on_a_mixture():
    write("web/a.txt", "\n".join(sentences(200)))
    write("code/a.jsonl", "".join(json.dumps({"content": t}) + "\n" for t in sentences(99, 1)))
    [code] = (code for _, code in blocks("pretraining.md", "## Batches") if "mixture" in code)
    main(shrunk(shlex.split(code.replace("\\\n", " "))[1:], {}))
    assert "train/epochs/corpus2" in read_metrics(Path("runs/mixed"))[-1]


@pytest.mark.slow
def test_finetune_on_my_csv_and_predict(pretrained):
    rows = (f"review {i},{text * 9},{i % 3}\n" for i, text in enumerate(sentences(40)))
    write("reviews.csv", "title,body,stars\n" + "".join(rows))
    write("new.csv", 'title,body\n=1+1,"two\nlines"\n')
    shutil.copytree(pretrained, "runs/base")
    write_glue(Path("glue_data"))
    follow("finetuning.md")
    written = Path("predictions.csv").read_text("utf-8-sig")
    assert re.fullmatch('title,body,prediction\n\'=1\\+1,"two\nlines",[012]\n', written)
    results = json.loads(Path("results.json").read_text())["own"]
    assert results["examples"] == results["truncated"] == 4
    assert "eval/glue/sst2/accuracy" in read_metrics(Path("runs/sst2"))[-1]


@pytest.mark.slow
def test_the_readmes_route_from_the_quickstart_to_labels(capsys):
    """The parent differs from the child's preset, and the texts are longer than the input."""
    write("my_texts/a.txt", "\n".join(sentences(200)))
    rows = (f"{i} {text * 9},{i % 2}\n" for i, text in enumerate(sentences(40)))
    write("reviews.csv", "text,label\n" + "".join(rows))
    write("new.csv", f"id,text\n7,{'long ' * 99}\n")
    readme = (ROOT / "README.md").read_text().replace("\\\n", " ")
    for line in re.findall(
        r"^(?:python|longchar) (.*runs/(?:mine|reviews).*)", readme, re.MULTILINE
    ):
        command, *flags = shlex.split(line.replace("configs/", f"{ROOT}/configs/"))
        main(shrunk([command.removesuffix(".py"), *flags], {}))
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["id"] == "7"
    config = read_config(Path("runs/reviews"))
    assert (config.init_from, config.model.width, config.model.downsample) == ("runs/mine", 32, 2)


@pytest.mark.slow
def test_reproduce_glue(corpus, capsys):
    write_glue(Path("glue_data"))
    follow("glue.md", **{"data.path": corpus})
    assert "glue/rte & accuracy" in capsys.readouterr().out
    assert Path("glue.zip").exists()


@pytest.mark.slow
def test_tag_label_and_transduce(capsys):
    for split in "train", "dev", "test":
        write(f"{split}.conll", "".join(f"{split}{i}\tO\nÅsa\tB-name\n\n" for i in range(9)))
        write(f"{split}.tsv", "".join(f"{split}{i}\ta b {i}\n" for i in range(9)))
    rows = (json.dumps({"text": f"t{i}", "label": ["a", "b"][: i % 3]}) for i in range(20))
    write("topics.jsonl", "\n".join(rows))
    follow("tagging.md")
    output = capsys.readouterr().out
    assert all(metric in output for metric in ("| f1 ", "eval/micro_f1", "| cer "))


@pytest.mark.slow
def test_bring_a_longformer():
    from tests import test_longformer as peer

    tokenizer = peer.transformers.AutoTokenizer.from_pretrained(peer.ROBERTA)
    peer.save(
        peer.small_bert("Longformer", "Model", attention_window=8), tokenizer, "my-longformer"
    )
    for index, text in enumerate(sentences(20)):
        write(f"movie_reviews/{['pos', 'neg'][index % 2]}/{index}.txt", text)
    follow("longformer.md")
    assert "eval/own/accuracy" in read_metrics(Path("runs/long"))[-1]


@pytest.mark.slow
def test_byteify_a_public_model(capsys):
    write("my_texts/docs.txt", b"\n".join(python_docs()).decode())
    write_glue(Path("glue_data"))
    for line in blocks("byteify.md")[0][1].replace("\\\n", " ").splitlines():
        arguments = shlex.split(line)[1:]
        small = ["--config.train.steps=1", "--config.eval.max_examples=2"]
        main([*arguments, *small] if arguments[0] == "train" else arguments)
    output = capsys.readouterr().out
    assert all(part in output for part in ("noisy_agreement", "read as: ", "| glue/sst2 "))


def test_use_the_modules_in_my_own_model():
    assert "assert logits.shape" in blocks("modules.md")[0][1]
    follow("modules.md")


@pytest.mark.slow
def test_add_a_task(monkeypatch, capsys):
    rows = (f"{text},{['sad', 'glad'][i % 2]}\n" for i, text in enumerate(sentences(9)))
    table = "tweet,mood\n" + "".join(rows)
    for split in "train", "validation", "test":
        write(f"moods/{split}.csv", table)
    monkeypatch.setitem(catalog.TASKS, "moods", None)  # So that it is removed afterwards.
    follow("tasks.md", vars(catalog))
    assert "| moods | accuracy" in capsys.readouterr().out


@pytest.mark.slow
def test_launch_on_a_tpu_slice(corpus, tmp_path):
    """What each host runs, with a slice of one on loopback and a folder for the bucket."""
    [code] = (code for _, code in blocks("accelerators.md", "## Planning") if "gcloud" in code)
    on_a_host = shlex.split(code)[-1].replace("\\\n", " ").rpartition("python train.py")[2]
    cluster = f"--coordinator=127.0.0.1:{free_port()} --hosts=1 --host=0"
    flags = on_a_host.replace("gs://my-bucket", str(tmp_path)).replace("--multi_host", cluster)
    changes = {"model.dilation": "(2,)", "model.dilated_heads": 1, "data.path": corpus}
    run_python("train.py", *shrunk(["train", *shlex.split(flags)], changes)[1:])
    assert read_metrics(tmp_path / "base")[-1]["step"] == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"\n  longchar {command} " in capsys.readouterr().out


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page, name, anchor)


@pytest.mark.slow
def test_the_notebook():
    from tests.peers import saved

    saved("parent", "Bert", "Model")
    table = write_table(Path("a.csv"), marked_rows(), ("sentence", "label"))
    names, small = {}, {"PARENT": "parent", "LABELLED": str(table), "STEPS": 2}
    cells = json.loads((ROOT / "docs/tour.ipynb").read_text())["cells"]
    _, *codes = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    for code in codes:  # All but the one that installs.
        if code.startswith("!longchar"):
            main(shlex.split(code)[1:])
        else:
            exec(code, names)
            names |= small
    assert names["predictions"] == names["model"].predict(["a dull, overlong mess"])
