"""Each imported family, with its heads and its files, against transformers."""

import json
import shutil
import types
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from flax import serialization
from flax.traverse_util import unflatten_dict

import longchar
from longchar.checkpoints import tokenizer_files
from longchar.checkpoints.sources import open_saved
from longchar.cli.main import main
from longchar.errors import UserError
from longchar.models.decoding import likeliest
from tests.helpers import finished, free_port, start_python, write_table
from tests.peers import MINILM, T5_SMALL, TEXTS, decoded, saved, tensors_of, torch, transformers


def assert_rows_close(rows, padded):
    for row, expected in zip(rows, padded.numpy(), strict=True):
        np.testing.assert_allclose(row, expected[: len(row)], atol=1e-4, rtol=0)


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "head"),
    [("Bert", "Model"), ("XLMRoberta", "ForMaskedLM"), ("T5", "EncoderModel"), ("Bart", "Model")],
)
def test_encoders_give_the_same_outputs(family, head, tmp_path):
    peer, tokenizer = saved(tmp_path, family, head)
    if family == "Bart":
        peer = peer.encoder
        edit_weights(tmp_path, lambda all_: {k: v for k, v in all_.items() if "decoder" not in k})
    model, inputs = longchar.load(tmp_path), tensors_of(tokenizer, TEXTS)
    assert not model.config.model.has_decoder
    expected = peer(**inputs, output_hidden_states=True).hidden_states[-1]
    assert_rows_close(model.encode(TEXTS), expected)


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_masks_are_filled_alike_under_old_names_for_tied_weights(family, tmp_path):
    _, tokenizer = saved(tmp_path, family, "ForMaskedLM")
    text = f"The {tokenizer.mask_token} of the café."
    [expected, *_] = transformers.pipeline("fill-mask", str(tmp_path))(text)
    head = "cls.predictions" if family == "Bert" else "lm_head"

    def old_name(name):
        name = f"{head}.decoder.weight" if "word_embeddings" in name else name
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("Norm.bias", "Norm.beta")

    edit_weights(tmp_path, lambda weights: {old_name(k): v for k, v in weights.items()})
    assert longchar.load(tmp_path).fill(["The ", " of the café."]) == [
        expected["token_str"].strip()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Bert", "Roberta", "Longformer"])
def test_a_classifier_comes_with_its_labels_and_takes_texts_or_pairs(family, tmp_path):
    names = dict(enumerate(["maybe", "yes", "no"]))
    peer, tokenizer = saved(tmp_path, family, "ForSequenceClassification", id2label=names)
    model = longchar.load(tmp_path)
    for columns in [TEXTS], [TEXTS, TEXTS[::-1]]:
        expected = peer(**tensors_of(tokenizer, *columns)).logits.softmax(-1).numpy()
        rows = model.predict(zip(*columns, strict=True), probabilities=True)
        assert [row["prediction"] for row in rows] == [names[at] for at in expected.argmax(1)]
        chances = [[row[f"probability_{name}"] for name in names.values()] for row in rows]
        np.testing.assert_allclose(chances, expected, atol=1e-4)


def test_a_regression_head_gives_its_own_numbers(tmp_path):
    peer, tokenizer = saved(tmp_path, "Bert", "ForSequenceClassification", num_labels=1)
    model, expected = longchar.load(tmp_path), peer(**tensors_of(tokenizer, TEXTS)).logits[:, 0]
    np.testing.assert_allclose(model.predict(TEXTS), expected, atol=1e-4)
    with pytest.raises(UserError, match="no probabilities"):
        model.predict(TEXTS, probabilities=True)


def test_tags_in_any_order_give_the_pipelines_entities(tmp_path):
    names = dict(enumerate(["I-place", "B-name", "O", "I-name"]))
    peer, _ = saved(tmp_path, "Bert", "ForTokenClassification", id2label=names)
    peer.classifier.weight.mul_(1000)  # A trained tagger is sure, and then its tags decide.
    peer.save_pretrained(tmp_path)
    found = transformers.pipeline("ner", str(tmp_path), aggregation_strategy="simple")(TEXTS)
    expected = [[(e["start"], e["end"], e["entity_group"]) for e in own] for own in found]
    rows = longchar.load(tmp_path).predict(TEXTS, probabilities=True)
    spans = [row["prediction"] for row in rows]
    assert [[(s["start"], s["end"], s["label"]) for s in own] for own in spans] == expected
    assert min(span["probability"] for own in spans for span in own) > 0.9


def test_an_answer_head_points_at_the_same_stretch(tmp_path):
    peer, tokenizer = saved(tmp_path, "Bert", "ForQuestionAnswering")
    inputs = tensors_of(tokenizer, ["who reads?"], TEXTS[:1])
    result, own = peer(**inputs), [at for at, n in enumerate(inputs.sequence_ids()) if n == 1]
    starts, ends = (
        x[0, [0, *own]].softmax(0)[1:] for x in (result.start_logits, result.end_logits)
    )
    chances = torch.outer(starts, ends).triu()
    first, last = (inputs.token_to_chars(own[at]) for at in divmod(int(chances.argmax()), len(own)))
    [row] = longchar.load(tmp_path).predict([("who reads?", TEXTS[0])], probabilities=True)
    assert row["prediction"] == TEXTS[0][first.start : last.end]
    assert row["probability"] == pytest.approx(float(chances.max()), abs=1e-4)


def test_other_layouts_are_named_as_such(tmp_path, log):
    saved(tmp_path, "Bert", "ForMultipleChoice")
    assert open_saved(str(tmp_path)).config.model.head == "none"
    assert "BertForMultipleChoice's head that is not supported" in log.text
    edit_weights(tmp_path, lambda all_: {k.replace("self.", "fused."): v for k, v in all_.items()})
    with pytest.raises(UserError, match=r"layout that is not supported.*attention\.self\.query"):
        longchar.load(tmp_path)


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    peer, tokenizer = saved(folder, "Bart", "ForConditionalGeneration")
    # A few likely ids, EOS among them, make outputs that repeat and that end at different lengths.
    peer.final_logits_bias[0, [2, 100, 200, 300, 400]] += torch.tensor([9.0, 8, 8, 8, 8])
    rules = {"num_beams": 3, "min_length": 5, "max_length": 12, "no_repeat_ngram_size": 2}
    rules |= {"length_penalty": 2.0, "early_stopping": True, "forced_bos_token_id": 0}
    peer.generation_config.update(**rules, forced_eos_token_id=2)
    peer.save_pretrained(folder)
    return longchar.load(folder), peer, tokenizer


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beams": 1, "min_length": 9, "no_repeat_ngram_size": 3},
        {"length_penalty": -1.0, "early_stopping": False, "min_length": 2},
        {"length_penalty": 0.7, "early_stopping": "never", "no_repeat_ngram_size": 1},
    ],
)
def test_generation_follows_the_checkpoint_and_then_the_caller(bart, options):
    model, peer, tokenizer = bart
    names = {"beams": "num_beams", "min_length": "min_new_tokens"}
    theirs = {names.get(name, name): value for name, value in options.items()}
    expected = decoded(tokenizer, peer.generate(**tensors_of(tokenizer, TEXTS), **theirs))
    assert any(expected)
    assert model.generate(TEXTS, **options) == expected


@pytest.mark.slow
def test_top_p_keeps_the_ids_that_transformers_keeps(bart):
    logits = torch.randn(20, 50, generator=torch.Generator().manual_seed(0)) * 3
    for top_k, top_p in (0, 0.9), (7, 0.5), (0, 1e-6):
        expected = transformers.TopKLogitsWarper(top_k or 50)(None, logits)
        expected = transformers.TopPLogitsWarper(top_p)(None, expected)
        np.testing.assert_array_equal(likeliest(logits.numpy(), top_k, top_p), expected)
    model, *_ = bart
    assert model.generate(TEXTS, temperature=2.0, top_p=1e-6) == model.generate(TEXTS, beams=1)
    with pytest.raises(UserError, match="temperature"):
        model.generate(TEXTS, top_p=0.5)


def test_the_real_minilm_embeds_as_sentence_transformers_does(tmp_path):
    texts = [*TEXTS, "", "long " * 300]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(MINILM)(**inputs).last_hidden_state.detach()
    expected = torch.nn.functional.normalize((states * inputs.attention_mask[..., None]).sum(1))
    table = write_table(tmp_path / "a.csv", [(text, "x") for text in texts])
    main(["embed", f"--model={MINILM}", f"--input={table}", f"--output={tmp_path}/v.npy"])
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), expected, atol=1e-4)


@pytest.mark.slow
def test_t5_fills_gaps(capsys):
    main(["fill", f"--model={T5_SMALL}", "--max_length=6", "The ___ walks in ___ park."])
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5_SMALL)
    inputs = tensors_of(tokenizer, ["The <extra_id_0> walks in <extra_id_1> park."])
    peer = transformers.T5ForConditionalGeneration.from_pretrained(T5_SMALL)
    written = tokenizer.decode(peer.generate(**inputs, max_new_tokens=15)[0])
    first, second = (part.partition(">")[2].strip() for part in written.split("<extra_id_")[1:3])
    assert capsys.readouterr().out == f"The [{first}] walks in [{second}] park.\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "older"),
    [
        (T5_SMALL, tokenizer_files.T5_PIECES),
        ("FacebookAI/xlm-roberta-base", tokenizer_files.XLM_PIECES),
        (MINILM, tokenizer_files.WORD_PIECES),
    ],
)
def test_older_tokenizer_files_give_the_same_ids(source, older, tmp_path):
    shutil.copy(huggingface_hub.hf_hub_download(source, older.names[0]), tmp_path)
    ours, texts = tokenizer_files.read(tmp_path, older), [*TEXTS, "ﬁn  du 北京 <extra_id_3> 😀"]
    ours = ours if source == MINILM else ours.ignoring_extra_spaces()
    theirs = transformers.AutoTokenizer.from_pretrained(source)
    assert [ids.tolist() for ids in ours.encode(texts)] == theirs(texts).input_ids
    assert len(theirs("a", "b").input_ids) == len(ours.encode(["a b"])[0]) + len(ours.separator())


def as_flax(folder):
    def leaf(name, array):
        stem = name.removesuffix(".weight")
        if stem.endswith(("shared", "relative_attention_bias")):
            return f"{stem}.embedding", array
        return (f"{stem}.kernel", array.T.copy()) if array.ndim == 2 else (name, array)

    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    tree = unflatten_dict(dict(map(leaf, weights, weights.values())), sep=".")
    (folder / "flax_model.msgpack").write_bytes(serialization.msgpack_serialize(tree))


BPE = "tokenizer.json vocab.json merges.txt"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "head", "files"),
    [
        ("allenai/longformer-base-4096", "Longformer", "ForMaskedLM", BPE),
        ("allenai/led-base-16384", "LED", "ForConditionalGeneration", "vocab.json merges.txt"),
        ("google/mt5-small", "MT5", "ForConditionalGeneration", "spiece.model flax_model.msgpack"),
        ("google/byt5-small", "T5", "ForConditionalGeneration", "flax_model.msgpack"),
    ],
)
def test_stand_ins_for_the_papers_checkpoints(name, family, head, files, tmp_path, monkeypatch):
    """Their main branches have no safetensors."""
    changes = {"vocab_size": 384, "feed_forward_proj": "gated-gelu"} if "byt5" in name else {}
    peer, tokenizer = saved(whole := tmp_path / "whole", family, head, **changes)
    tokenizer.backend_tokenizer.model.save(str(whole))
    shutil.copy(huggingface_hub.hf_hub_download(T5_SMALL, "spiece.model"), whole)
    as_flax(whole)
    (whole / "pytorch_model.bin").write_text("never to be fetched")
    on_main = ["config.json", "pytorch_model.bin", *files.split()]
    revisions = {None: on_main, "refs/pr/7": [*on_main, "model.safetensors"]}

    def snapshot(repository, revision, allow_patterns):
        (folder := tmp_path / f"{family}-{len(revisions[revision])}").mkdir(exist_ok=True)
        for file in revisions[revision]:
            if any(map(Path(file).match, allow_patterns)):
                shutil.copy(whole / file, folder)
        return folder

    def commits(self, repository, revision=None):
        history = {None: "ba", "refs/pr/7": "cba", "refs/pr/8": "dba", "refs/pr/9": "ea"}[revision]
        return [types.SimpleNamespace(commit_id=commit) for commit in history]

    # Newest first: one of an older main branch, a stranger's, and the right one.
    requests = [
        types.SimpleNamespace(author=author, git_reference=f"refs/pr/{number}")
        for number, author in [(9, "SFconvertbot"), (8, "stranger"), (7, "SFconvertbot")]
    ]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_commits", commits)
    monkeypatch.setattr(huggingface_hub.HfApi, "get_repo_discussions", lambda *_, **__: requests)
    model = longchar.load(name)
    monkeypatch.delattr(huggingface_hub.HfApi, "list_repo_commits")  # The cache is enough now.
    assert open_saved(name).config == model.config
    assert not list(tmp_path.glob(f"{family}-*/*.bin"))

    [ids] = model.tokenizer.encode(TEXTS[:1])
    inputs = {"input_ids": torch.tensor(ids[None]).long()}
    if family in ("Longformer", "LED"):
        inputs["global_attention_mask"] = (torch.arange(len(ids)) == 0)[None].long()
    if family == "Longformer":
        assert_rows_close(model.encode(TEXTS[:1]), peer.longformer(**inputs).last_hidden_state)
    else:
        labels = torch.tensor(model.tokenizer.encode(TEXTS[1:2])[0][None]).long()
        expected = -peer(**inputs, labels=labels).loss.item() * labels.shape[1]
        assert model.score(TEXTS[:1], TEXTS[1:2])[0, 0] == pytest.approx(expected, rel=1e-4)


def test_without_the_hub_a_cached_model_loads_and_another_gives_one_line(tmp_path):
    open_saved(MINILM)
    nowhere = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}

    def export(source):
        flags = f"--model={source}", f"--output={tmp_path / 'export'}"
        return start_python("-m", "longchar", "export", *flags, **nowhere)

    [line] = finished(export("nobody/nothing"), code=1).stderr.splitlines()
    assert "the hub did not give it" in line
    finished(export(MINILM))
    assert json.loads((tmp_path / "export/config.json").read_text())["model"]["unit_vectors"]
