"""RoBERTa, Longformer and LED against Hugging Face's own code. These tests need `peers`."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import longchar
from longchar.batch import Example, pack
from longchar.checkpoints.metrics_file import read_metrics
from longchar.checkpoints.sources import open_saved
from longchar.cli.config_flags import read_config_flags
from longchar.cli.main import main
from longchar.errors import UserError
from longchar.inference.runner import Runner
from longchar.mesh import make_mesh
from longchar.models.transformer import Transformer, init_params
from tests.glue_files import write_glue
from tests.helpers import sentences, train, write_squad

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ROBERTA = "FacebookAI/roberta-base"
TEXTS = [" ".join(sentences(5)), "A short one, in a café.", " ".join(sentences(3, seed=1))]
GLOBALS = [[0, 3, 40], [], [7]]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(ROBERTA)


def save(model, tokenizer, folder):
    """Biases and norms start out trivial, and would hide mistakes."""
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if tensor.is_floating_point():
                tensor.add_(torch.randn_like(tensor) * (0.02 if "norm" in name.lower() else 0.2))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def small_bert(kind, head, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 32}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=50265, num_hidden_layers=2, **{"max_position_embeddings": 130} | sizes | changes
    )
    return getattr(transformers, kind + head)(config)


@pytest.fixture(scope="module")
def longformer(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("longformer")
    model = small_bert("Longformer", "ForMaskedLM", attention_window=[4, 16])
    return folder, save(model, tokenizer, folder)


def small_led(positions=128):
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 3, "ffn_dim": 32}
    config = transformers.LEDConfig(
        d_model=24,
        attention_window=[8, 4],
        max_encoder_position_embeddings=positions,
        max_decoder_position_embeddings=positions * 5 // 8,
        **{f"{stack}_{k}": v for stack in ("encoder", "decoder") for k, v in sizes.items()},
    )
    return transformers.LEDForConditionalGeneration(config)


@pytest.fixture(scope="module")
def led(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("led")
    return folder, save(small_led(), tokenizer, folder)


def peer_inputs(tokenizer, global_positions):
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    flags = torch.zeros_like(inputs.input_ids)
    for row, positions in enumerate(global_positions):
        flags[row, positions] = 1
    return {**inputs, "global_attention_mask": flags}


def assert_rows_close(rows, padded):
    for row, expected in zip(rows, padded.detach().numpy(), strict=True):
        np.testing.assert_allclose(row, expected[: len(row)], atol=1e-4, rtol=0)


def logits_of(model, examples):
    length = max(len(ids) for example in examples for ids in example[:2])
    batch = pack([[example] for example in examples], length, length, slots=4)
    config = model.config.model
    logits = jax.jit(Transformer(config).apply)({"params": model.runner.params}, batch)
    return [row[: len(e.targets)] for row, e in zip(np.asarray(logits), examples, strict=True)]


def unmasked(ids, global_positions=()):
    places = {"global_positions": global_positions, "target_positions": np.arange(len(ids))}
    return Example(ids, ids, **places)


@pytest.mark.parametrize("chosen", [None, GLOBALS])
def test_longformer_encodes_as_in_transformers(longformer, tokenizer, chosen):
    folder, peer = longformer
    expected = peer.longformer(**peer_inputs(tokenizer, chosen or [[0]] * 3)).last_hidden_state
    assert_rows_close(longchar.load(folder).encode(TEXTS, global_positions=chosen), expected)


def test_longformer_has_the_same_masked_token_logits(longformer, tokenizer):
    model, expected = longchar.load(longformer[0]), longformer[1](**peer_inputs(tokenizer, GLOBALS))
    examples = list(map(unmasked, model.tokenizer.encode(TEXTS), GLOBALS))
    assert_rows_close(logits_of(model, examples), expected.logits)


def test_led_has_the_same_logits(led, tokenizer):
    model, inputs = longchar.load(led[0]), peer_inputs(tokenizer, GLOBALS)
    expected = led[1](**inputs, labels=inputs["input_ids"].flip(0)).logits
    ids = model.tokenizer.encode(TEXTS)
    examples = [Example(ids[i], ids[2 - i], global_positions=GLOBALS[i]) for i in range(3)]
    assert_rows_close(logits_of(model, examples), expected)


@pytest.mark.parametrize("beams", [1, 3])
def test_led_generates_the_same_text(led, tokenizer, beams):
    inputs = peer_inputs(tokenizer, [[0]] * 3)
    expected = led[1].generate(**inputs, max_new_tokens=12, num_beams=beams)
    assert longchar.load(led[0]).generate(TEXTS, 12, beams=beams) == tokenizer.batch_decode(
        expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


@pytest.mark.slow
def test_the_real_roberta_is_the_same_here_and_after_the_conversion(tokenizer):
    peer = transformers.RobertaModel.from_pretrained(ROBERTA, add_pooling_layer=False).eval()
    expected = peer(**tokenizer(TEXTS, padding=True, return_tensors="pt")).last_hidden_state
    model, saved, mesh = longchar.load(ROBERTA), open_saved(ROBERTA), make_mesh()
    assert_rows_close(model.encode(TEXTS), expected)

    config = saved.config.updated(read_config_flags("longformer", []))
    params = saved.load_into(init_params(config.model, jax.random.key(0)), config, mesh)
    converted = dataclasses.replace(model, config=config, runner=Runner(config.model, params, mesh))
    assert_rows_close(converted.encode(TEXTS), expected)
    table = np.asarray(params["encoder"]["positions"])
    np.testing.assert_array_equal(
        table, np.tile(model.runner.params["encoder"]["positions"], (8, 1))
    )
    [long] = converted.encode([" long" * 4094])
    assert long.shape == (4096, 768)
    assert np.isfinite(long).all()


@pytest.mark.slow
def test_the_conversion_trains_on_masked_tokens(tokenizer, corpus, tmp_path):
    save(
        small_bert("Roberta", "ForMaskedLM", max_position_embeddings=18), tokenizer, tmp_path / "r"
    )
    changes = {"init_from": tmp_path / "r", "data.path": corpus, "data.input_length": 40}
    changes |= {"model.max_positions": 40, "model.radius": "(4,)", "train.steps": 20}
    changes |= {"train.batch_size": 4, "optimizer.learning_rate": 0.05, "optimizer.warmup_steps": 1}
    flags = [f"--config.{key}={value}" for key, value in changes.items()]
    main(["train", "--config=longformer", f"--workdir={tmp_path}/run", *flags])
    assert read_metrics(tmp_path / "run")[-1]["eval/bits_per_token"] < 10
    with pytest.raises(SystemExit, match=r"41 positions .* \(model.max_positions=40\)"):
        longer = "--config.data.input_length=41"
        main(["train", "--config=longformer", f"--workdir={tmp_path}/other", *flags, longer])


@pytest.mark.slow
def test_an_encoder_gets_the_head_that_its_task_needs(tokenizer, tmp_path):
    save(small_bert("Longformer", "Model", attention_window=8), tokenizer, tmp_path / "bare")
    settings = {"init_from": str(tmp_path / "bare"), "data.input_length": 64, "train.steps": 40}
    settings |= {"train.batch_size": 8, "optimizer.name": "adamw", "optimizer.warmup_steps": 1}
    glue = {"data.tasks": "glue/sst2", "data.dir": str(write_glue(tmp_path)), "train.steps": 1}
    assert train(settings | glue, tmp_path / "a").config.model.head == "first"
    questions = {"data.path": str(write_squad(tmp_path / "q.json")), "data.target": "answer"}
    questions |= {"data.label_column": "answers", "optimizer.learning_rate": 0.03}
    model = train(settings | questions, tmp_path / "b")
    assert model.predict([("which one?", "the window of café Ωmega reads a text")]) == ["Ωmega"]


def test_the_older_tokenizer_files_give_the_same_ids(led, tokenizer, tmp_path):
    for name in "config.json", "model.safetensors":
        (tmp_path / name).symlink_to(led[0] / name)
    with pytest.raises(UserError, match=r"no tokenizer\.json, nor vocab\.json"):
        open_saved(str(tmp_path))
    tokenizer.backend_tokenizer.model.save(str(tmp_path))
    ours = open_saved(str(tmp_path)).tokenizer
    assert [ids.tolist() for ids in ours.encode(TEXTS)] == tokenizer(TEXTS).input_ids
    assert ours.decode(ours.encode(TEXTS)[1]) == TEXTS[1]


def test_what_a_position_table_cannot_hold_is_refused(led, longformer):
    assert len(longchar.load(longformer[0]).encode([" a" * 126])[0]) == 128
    with pytest.raises(UserError, match=r"input of 129 positions .*max_positions=128"):
        longchar.load(longformer[0]).encode([" a" * 127])
    with pytest.raises(UserError, match=r"output of 81 positions .*decoder_max_positions=80"):
        longchar.load(led[0]).generate(["a"], 81)


def test_unsupported_settings_are_named(longformer, tmp_path):
    for name in "tokenizer.json", "model.safetensors":
        (tmp_path / name).symlink_to(longformer[0] / name)
    settings = json.loads((longformer[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"hidden_act": "silu"}))
    with pytest.raises(UserError, match="silu"):
        longchar.load(tmp_path)


def test_hidden_states_are_those_of_transformers(longformer, tokenizer):
    folder, peer = longformer
    expected = peer(**peer_inputs(tokenizer, GLOBALS), output_hidden_states=True).hidden_states
    states = longchar.load(folder).hidden_states(TEXTS, global_positions=GLOBALS)
    assert len(states[0]) == len(expected)
    for layer, padded in enumerate(expected):
        assert_rows_close([row[layer] for row in states], padded)
