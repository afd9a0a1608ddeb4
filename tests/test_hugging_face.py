"""Hugging Face's own code is the oracle. These tests need the `peers` extra."""

import copy
import json

import jax
import numpy as np
import pytest

import longchar
from longchar.batch import Example, pack
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.errors import UserError
from longchar.models.transformer import Transformer
from tests.glue_files import write_glue
from tests.helpers import train

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = [
    "translate English to German: The house is wonderful, isn't it?",
    "sst2 sentence: it 's a charming  and often affecting journey . ",
    "summarize: " + "The committee met on Tuesday, and argued about the budget until dawn. " * 11,
    "Café?",
]


def save_byt5(folder, max_shard_size="1GB", dtype="float32"):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 3, "num_decoder_layers": 2}
    config = transformers.T5Config(
        vocab_size=384,
        num_layers=3,
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        decoder_start_token_id=0,
        **sizes,
    )
    model = transformers.T5ForConditionalGeneration(config)
    with torch.no_grad():
        # Otherwise the model only repeats its last token.
        model.shared.weight.mul_(0.2)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=["byt5", "google-t5/t5-small", "google/flan-t5-small"])
def pair(request, tmp_path_factory):
    source = request.param
    if source == "byt5":
        source = save_byt5(tmp_path_factory.mktemp("byt5"), max_shard_size="50KB")
    peer = transformers.T5ForConditionalGeneration.from_pretrained(source).eval()
    return longchar.load(source), peer, transformers.AutoTokenizer.from_pretrained(source)


@pytest.mark.slow
def test_logits_equal_those_of_transformers(pair):
    model, peer, tokenizer = pair
    inputs, targets = (
        tokenizer(t, padding=True, return_tensors="pt") for t in (TEXTS, TEXTS[::-1])
    )
    ids = model.tokenizer.encode(TEXTS)
    assert [row.tolist() for row in ids] == tokenizer(TEXTS).input_ids
    with torch.no_grad():
        # In float32, its own rounding differs between processors by most of the tolerance.
        expected = copy.deepcopy(peer).double()(**inputs, labels=targets.input_ids).logits.numpy()
    rows = [[Example(*both)] for both in zip(ids, ids[::-1], strict=True)]
    batch = pack(rows, expected.shape[1], expected.shape[1])
    logits = jax.jit(Transformer(model.config.model).apply)({"params": model.runner.params}, batch)
    real = batch.target_segments != 0
    # The logits of T5 reach 70, where rounding in float32 alone comes to 1e-4.
    np.testing.assert_allclose(logits[real], expected[real], atol=1e-4, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 4])
def test_generated_text_equals_that_of_transformers(pair, beams):
    model, peer, tokenizer = pair
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = peer.generate(**inputs, max_new_tokens=24, num_beams=beams, do_sample=False)
    texts = model.generate(TEXTS, 24, beams=beams)
    if model.config.model.tokenizer == "byt5":
        # transformers drops broken UTF-8, where longchar marks it.
        texts = [text.replace("\ufffd", "") for text in texts]
    assert texts == tokenizer.batch_decode(
        expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


def test_choice_scores_equal_the_loss_of_transformers(pair):
    model, peer, tokenizer = pair
    choices = ["positive", "not_entailment"]
    expected = []
    for choice in choices:
        labels = tokenizer([choice], return_tensors="pt").input_ids
        loss = peer(**tokenizer(TEXTS[1:2], return_tensors="pt"), labels=labels).loss
        expected.append(-loss.item() * labels.shape[1])
    np.testing.assert_allclose(model.score(TEXTS[:2], choices)[1], expected, atol=1e-3)


@pytest.mark.slow
def test_t5_fine_tunes_and_exports_with_its_tokenizer(tmp_path):
    source = tmp_path / "t5"
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(source)
    transformers.AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(source)
    settings = {"init_from": str(source), "data.tasks": "glue/sst2", "train.steps": 160}
    settings |= {"data.dir": str(write_glue(tmp_path)), "train.batch_size": 4}
    settings |= {"optimizer.learning_rate": 0.03, "optimizer.warmup_steps": 1}
    train(settings, tmp_path / "run")
    assert read_metrics(tmp_path / "run")[-1]["eval/glue/sst2/invalid"] == 0
    main(["export", f"--model={tmp_path}/run", f"--output={tmp_path}/export"])
    [text] = longchar.load(tmp_path / "export").generate(["sst2 sentence: a1"], 4)
    assert text in ("positive", "negative")
    (tmp_path / "own.csv").write_text("text,label\na,好\nb,坏\nc,好\n", "utf-8")
    own = {"data.path": str(tmp_path / "own.csv"), "data.label_column": "label"}
    with pytest.raises(UserError, match="the tokenizer cannot write"):
        train({"init_from": str(source)} | own, tmp_path / "own")


def test_bfloat16_weights_load(tmp_path):
    exact = longchar.load(save_byt5(tmp_path / "a")).runner.params["embedding"]
    rounded = longchar.load(save_byt5(tmp_path / "b", dtype="bfloat16")).runner.params["embedding"]
    np.testing.assert_array_equal(rounded, exact.astype("bfloat16").astype("float32"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' model"),
        ({"d_ff": 64}, r"mlp/down/kernel is \(2, 48, 32\), not \(2, 64, 32\)"),
        ({"num_layers": 4}, "encoder.block.3"),
        ({"num_layers": 2}, "encoder.block.2"),
        ({"relative_attention_max_distance": 64}, "relative_attention_max_distance"),
        (None, "Pickled weights"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, change, message):
    save_byt5(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | (change or {})))
    if change is None:
        (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match=message):
        longchar.load(tmp_path)


@pytest.mark.slow
def test_t5_small_scores_on_glue_what_it_scores_in_transformers(real_data, tmp_path):
    flags = f"--data_dir={real_data}/glue", f"--output={tmp_path}/scores.json"
    main(["eval", "--model=google-t5/t5-small", "--tasks=glue/sst2,glue/stsb", *flags])
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["glue/sst2"]["accuracy"] == pytest.approx(89.68, abs=0.15)
    assert scores["glue/stsb"]["pearson"] == pytest.approx(85.36, abs=0.15)
    assert scores["glue/stsb"]["spearman"] == pytest.approx(85.15, abs=0.15)
