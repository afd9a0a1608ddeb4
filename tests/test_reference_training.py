"""Imported models fine-tune as they do in transformers. These tests need `peers`."""

import json

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

import longchar
from longchar.batch import pack
from longchar.checkpoints.metrics_file import read_metrics
from longchar.checkpoints.sources import open_saved
from longchar.cli.config_flags import read_config_flags
from longchar.experiments.sweep import expand
from longchar.models.transformer import Transformer
from longchar.training.loop import prepare
from tests.glue_files import write_glue
from tests.helpers import finetune, sentences, train, write_json_lines, write_squad, write_table

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")

STEPS, WARMUP, RATE = 20, 4, 3e-3


def save(model, tokenizer, folder):
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 32}
    config = transformers.RobertaConfig(
        vocab_size=50265,
        num_hidden_layers=2,
        max_position_embeddings=66,
        type_vocab_size=1,
        **sizes,
    )
    model = transformers.RobertaForMaskedLM(config)
    return save(model, "FacebookAI/roberta-base", tmp_path_factory.mktemp("roberta"))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.T5Config(
        d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config)
    return save(model, "google-t5/t5-small", tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    rows = zip(sentences(64), sentences(64, seed=1), strict=True)
    labelled = [(a, b, "yes" if "café" in b else "no") for a, b in rows]
    return write_table(tmp_path_factory.mktemp("pairs") / "a.csv", labelled, ("z", "a", "label"))


def settings_for(parent, pairs, **changes):
    data = {"data.path": str(pairs), "data.text_columns": ("z", "a"), "data.label_column": "label"}
    return data | {"init_from": parent, "train.log_every": 1, "eval.every": STEPS} | changes


def peer_losses(peer, settings, workdir, labels_of):
    """transformers' model and schedule, with PyTorch's AdamW, on longchar's batches."""
    batches = prepare(unflatten_dict(settings, sep="."), workdir).objective.batches
    optimizer = torch.optim.AdamW(peer.eval().parameters(), RATE, (0.9, 0.98), weight_decay=0)
    # Its schedule counts updates from 0, and longchar's from 1.
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, WARMUP, STEPS + 1)
    losses = []
    for step in range(STEPS):
        schedule.step()
        batch = jax.tree.map(lambda array: torch.tensor(array).long(), batches[step])
        is_real = batch.input_segments != 0
        ids = torch.where(is_real, batch.inputs, peer.config.pad_token_id)
        loss = peer(ids, attention_mask=is_real, labels=labels_of(batch)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


RUN = {"model.precision": "float32", "model.dropout": 0.0}
RUN |= {"train.steps": STEPS, "train.batch_size": 8}
RUN |= {"optimizer.learning_rate": RATE, "optimizer.warmup_steps": WARMUP}


@pytest.mark.slow
def test_roberta_follows_the_losses_of_transformers(roberta, pairs, tmp_path):
    settings = settings_for(roberta, pairs, **RUN)
    unmoved = settings | {"train.steps": 1, "optimizer.learning_rate": 1e-30}
    head = jax.device_get(train(unmoved, tmp_path / "start").runner.params["head"])
    assert head["pooler"]["kernel"].std() == pytest.approx(0.02, 0.15)
    assert head["kernel"].std() == pytest.approx(0.02, 0.4)
    peer = transformers.RobertaForSequenceClassification.from_pretrained(roberta)
    with torch.no_grad():
        peer.classifier.dense.weight.copy_(torch.tensor(head["pooler"]["kernel"].T))
        peer.classifier.out_proj.weight.copy_(torch.tensor(head["kernel"].T))
    expected = peer_losses(peer, settings, tmp_path / "run", lambda batch: batch.labels[:, 0])
    train(settings, tmp_path / "run")
    losses = [row["train/loss"] for row in read_metrics(tmp_path / "run")]
    np.testing.assert_allclose(losses, expected, atol=1e-4)
    assert np.ptp(expected) > 0.05


@pytest.mark.slow
def test_t5_follows_the_losses_of_transformers(t5, pairs, tmp_path):
    def labels_of(batch):
        return torch.where(batch.target_segments != 0, batch.targets, -100)

    settings = settings_for(t5, pairs, **RUN)
    peer = transformers.T5ForConditionalGeneration.from_pretrained(t5)
    expected = peer_losses(peer, settings, tmp_path, labels_of)
    train(settings, tmp_path)
    losses = [row["train/loss"] for row in read_metrics(tmp_path)]
    np.testing.assert_allclose(losses, expected, atol=1e-3)
    assert expected[-1] < expected[0] - 1


@pytest.mark.parametrize("length", [64, 13, 12])
def test_roberta_joins_and_cuts_two_texts_as_its_tokenizer_does(roberta, pairs, tmp_path, length):
    settings = settings_for(roberta, pairs, **{"data.input_length": length, "train.batch_size": 8})
    batch = prepare(unflatten_dict(settings, sep="."), tmp_path).objective.batches[0]
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(roberta), sentences(64)
    # Of an odd number of ids, either text may get the spare one.
    expected = tokenizer(texts, sentences(64, seed=1), truncation=True, max_length=length).input_ids
    for ids, segments in zip(batch.inputs, batch.input_segments, strict=True):
        row = ids[segments != 0].tolist()
        assert row in expected or (length % 2 and len(row) == length and row.count(2) == 3)


@pytest.mark.parametrize("family", ["roberta", "t5"])
def test_dropout_disturbs_the_outputs_as_much_as_in_transformers(family, request):
    source = request.getfixturevalue(family)
    model, peer = longchar.load(source), transformers.AutoModel.from_pretrained(source).train()
    [example] = model._examples(sentences(1))
    encode = jax.jit(
        lambda key: Transformer(model.config.model).apply(
            {"params": model.runner.params},
            pack([[example]] * 512, len(example.inputs), 1),
            method="encode",
            rngs={"dropout": key},
        )
    )
    ours = np.asarray(encode(jax.random.key(0)).latents)
    with torch.no_grad():
        encoder = peer.encoder if family == "t5" else peer
        theirs = encoder(torch.tensor(example.inputs).long().repeat(512, 1))[0].numpy()
    assert ours.var(0).mean() == pytest.approx(theirs.var(0).mean(), 0.03)
    places = {"roberta": ("attention",), "t5": ("attention", "activations")}
    assert model.config.model.dropout_on == places[family]


@pytest.mark.slow
def test_finetune_needs_only_roberta_and_a_task(roberta, tmp_path):
    glue = write_glue(tmp_path)
    config = finetune(
        tmp_path / "run", init_from=roberta, data__tasks="glue/mrpc", data__dir=glue, train__steps=3
    )
    assert (config.data.input_length, config.optimizer.learning_rate) == (64, 3e-5)
    assert (config.model.head, config.model.pooler, config.data.template) == ("first", True, "pair")
    assert longchar.load(tmp_path / "run").predict([("long " * 99, "b")])[0].endswith("equivalent")


@pytest.mark.slow
def test_roberta_finds_an_answer_in_any_window(roberta, tmp_path):
    data = {"data__path": write_squad(tmp_path / "a.json"), "data__target": "answer"}
    run = {"train__steps": 60, "optimizer__learning_rate": 0.01, "eval__every": 60}
    finetune(tmp_path / "run", init_from=roberta, **data, **run)
    context = " ".join([*sentences(30), "Ωmega", *sentences(9)])
    assert longchar.load(tmp_path / "run").predict([("which one?", context)]) == ["Ωmega"]


def test_the_glue_grid_suits_each_parent(roberta, t5):
    cells = expand(read_config_flags("glue", [f"--config.sweep.init_from={roberta},{t5}"]))
    grids = {roberta: set(), t5: set()}
    for cell in cells.values():
        grids[cell["init_from"]].add(
            (cell["optimizer"]["name"], cell["optimizer"]["learning_rate"])
        )
    assert len(cells) == 2 * 81
    assert grids[roberta] == {(None, 1e-5), (None, 2e-5), (None, 3e-5)}
    assert grids[t5] == {("adafactor", 3e-4), ("adafactor", 1e-3), ("adafactor", 3e-3)}


def test_a_target_that_t5_cannot_write_is_refused(t5, tmp_path):
    rows = [{"text": f"t{i}", "label": {"town": "Łódź"}} for i in range(20)]
    data = {"data__path": write_json_lines(tmp_path / "a.jsonl", rows), "data__target": "text"}
    with pytest.raises(SystemExit, match=r"cannot write 18 of the targets.*Łódź.* would become"):
        finetune(tmp_path / "run", init_from=t5, **data)


@pytest.mark.slow
def test_other_weights_under_the_parents_name_are_refused(t5, pairs, tmp_path):
    peer = transformers.T5ForConditionalGeneration.from_pretrained(t5)
    parent = save(peer, t5, tmp_path / "t5")
    data = {"data__path": pairs, "data__text_columns": "z,a", "train__steps": 1}
    finetune(tmp_path / "run", init_from=parent, **data)
    finetune(tmp_path / "run", init_from=t5, **data)
    peer.shared.weight.data[0, 0] += 1
    save(peer, t5, parent)
    with pytest.raises(SystemExit, match="the model in init_from has changed"):
        finetune(tmp_path / "run", init_from=parent, **data)
    assert open_saved(str(tmp_path / "run")).config.init_from == t5
    assert json.loads((tmp_path / "run/config.1.json").read_text())["init_from"] == parent
