"""Models that are fine-tuned here give the same outputs in transformers."""

import numpy as np
import pytest

import longchar
from longchar.cli.main import main
from longchar.inference import programs
from tests.helpers import (
    assert_trees_close,
    finetune,
    marked_rows,
    write_json_lines,
    write_squad,
    write_table,
)
from tests.peers import TEXTS, decoded, saved, tensors_of, torch, transformers

WINDOWS = {"model__radius": "(2,4)", "model__global_slots": 8, "model__max_positions": 200}


def exported(tmp_path, family, head, changes=None, **settings):
    saved(tmp_path / "parent", family, head, **changes or {})
    brief = {"train__steps": 2, "train__batch_size": 4, "optimizer__learning_rate": 0.02}
    finetune(tmp_path / "run", init_from=tmp_path / "parent", eval__every=2, **brief | settings)
    return export(tmp_path / "run", tmp_path / "out")


def export(source, folder):
    main(["export", f"--model={source}", f"--output={folder}", "--format=transformers"])
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    peer, facts = kind.from_pretrained(folder, output_loading_info=True)
    assert not (facts["missing_keys"] or facts["unexpected_keys"]), facts
    assert str(folder.parent) not in "".join(path.read_text() for path in folder.glob("[Rc]*"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return longchar.load(source), peer.eval().requires_grad_(False), tokenizer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [("Roberta", {}, "Roberta"), ("Roberta", WINDOWS, "Longformer"), ("Bert", {}, "Bert")],
)
def test_a_classifier_of_pairs(family, settings, name, tmp_path):
    rows = [(text, text[::-1], label) for text, label in marked_rows(labels=("no", "`yes`"))]
    table = write_table(tmp_path / "a.csv", rows, ("a", "b", "label"))
    settings = settings | {"data__path": table, "data__text_columns": "a,b"}
    model, peer, _ = exported(tmp_path, family, "ForMaskedLM", **settings)
    assert type(peer).__name__ == f"{name}ForSequenceClassification"
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    ours = model.predict(pairs, probabilities=True)
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "out"))
    theirs = pipeline([{"text": first, "text_pair": second} for first, second in pairs])
    assert [row["label"] for row in theirs] == [row["prediction"] for row in ours]
    scores = [row["score"] for row in theirs]
    np.testing.assert_allclose(scores, [row["probability"] for row in ours], atol=1e-4)
    assert "accuracy" in (tmp_path / "out/README.md").read_text()
    again = longchar.load(tmp_path / "out")
    assert again.predict(pairs) == model.predict(pairs)
    assert_trees_close(again.runner.params, model.runner.params)


@pytest.mark.slow
def test_numbers_come_out_on_their_own_scale(tmp_path):
    table = write_table(tmp_path / "a.csv", marked_rows(labels=(3, 8)))
    model, peer, tokenizer = exported(
        tmp_path, "XLMRoberta", "Model", data__path=table, data__target="number"
    )
    expected = peer(**tensors_of(tokenizer, TEXTS)).logits[:, 0]
    np.testing.assert_allclose(model.predict(TEXTS), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tags", "answer"])
def test_heads_for_each_id(target, tmp_path):
    rows = [{"text": text, "label": [[0, 1, "number"]]} for text, _ in marked_rows()]
    path = write_json_lines(tmp_path / "a.jsonl", rows)
    path = path if target == "tags" else write_squad(tmp_path / "a.json", 40)
    model, peer, tokenizer = exported(
        tmp_path, "Bert", "Model", data__path=path, data__target=target
    )
    result = peer(**tensors_of(tokenizer, TEXTS[:1]))
    expected = result.logits if target == "tags" else torch.stack(result.to_tuple(), -1)
    examples = map(longchar.Example, model.tokenizer.encode(TEXTS[:1]))
    [ours] = model.runner.map(programs.head_outputs, [*examples])
    np.testing.assert_allclose(ours[: expected.shape[1]], expected[0], atol=1e-4)
    assert target == "answer" or peer.config.id2label == {0: "O", 1: "B-number", 2: "I-number"}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["T5", "LED"])
def test_a_decoder_writes_the_same_labels(family, tmp_path):
    table = write_table(tmp_path / "a.csv", marked_rows())
    model, peer, tokenizer = exported(
        tmp_path, family, "ForConditionalGeneration", data__path=table
    )
    prompt = "text: " * (family == "T5") + TEXTS[0]
    assert ("text: TEXT" in (tmp_path / "out/README.md").read_text()) == (family == "T5")
    inputs = dict(tensors_of(tokenizer, [prompt]))
    if family == "LED":
        inputs["global_attention_mask"] = torch.eye(*inputs["input_ids"].shape).long()
    choices = tensors_of(tokenizer, ["a"]).input_ids, tensors_of(tokenizer, ["b"]).input_ids
    scores = torch.stack([-peer(**inputs, labels=ids).loss * ids.shape[1] for ids in choices])
    np.testing.assert_allclose(model.score([prompt], ["a", "b"])[0], scores, rtol=1e-4)
    [row] = model.predict(TEXTS[:1], probabilities=True)
    assert row["probability_a"] == pytest.approx(float(scores.softmax(0)[0]), abs=1e-4)
    assert model.generate([prompt], 5) == decoded(
        tokenizer, peer.generate(**inputs, max_new_tokens=5)
    )


@pytest.mark.slow
@pytest.mark.parametrize("source", ["google/flan-t5-small", "Bart", "MT5"])
def test_a_checkpoint_comes_back_as_it_was(source, tmp_path):
    if "/" not in source:
        saved(tmp_path / "parent", source, "ForConditionalGeneration")
        source = tmp_path / "parent"
    model, peer, tokenizer = export(source, tmp_path / "out")
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained(source).eval()
    inputs = tensors_of(tokenizer, TEXTS[:1])
    assert inputs.input_ids[0].tolist() == model.tokenizer.encode(TEXTS[:1])[0].tolist()
    logits = [one(**inputs, labels=inputs.input_ids).logits.detach() for one in (peer, original)]
    np.testing.assert_allclose(*logits, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model__head": "mean"}, "model.head=mean on a roberta"),
        (WINDOWS | {"model__dilation": "(2,)"}, r"model.dilation=\(2,\)"),
        (None, "model.tokenizer=bytes"),
    ],
)
def test_what_transformers_has_no_class_for_is_named(settings, named, pretrained, tmp_path):
    table = write_table(tmp_path / "a.csv", marked_rows())
    with pytest.raises(SystemExit, match=f"{named}.*transformers has no class"):
        if settings:
            exported(tmp_path, "Roberta", "Model", data__path=table, **settings)
        export(pretrained, tmp_path / "out")
    assert not (tmp_path / "out").exists()
