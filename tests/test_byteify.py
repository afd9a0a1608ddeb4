"""Byteifies small parents with both kinds of subwords. The parent is the oracle."""

import dataclasses
import itertools
import shutil

import jax
import numpy as np
import pytest
import tokenizers

import longchar
from longchar import vocabulary
from longchar.batch import Example, pack
from longchar.checkpoints.export import export
from longchar.checkpoints.metrics_file import read_metrics
from longchar.checkpoints.saved import SavedModel
from longchar.cli.main import main
from longchar.config import RunConfig
from longchar.data.byteified import ByteifiedTokenizer
from longchar.data.python_docs import python_docs
from longchar.data.subword_rows import SubwordRows
from longchar.data.tokenizer import SubwordTokenizer
from longchar.errors import UserError
from longchar.models.front_ends.chunks import cut
from longchar.models.transformer import Transformer
from tests.helpers import (
    assert_trees_close,
    finetune,
    marked_rows,
    on_two_hosts,
    random_params,
    run_python,
    write_json_lines,
    write_squad,
    write_table,
)

TEXTS = ["Return the number of items in the list.", "An object can be a key", "is"]
SMALL = {"data__path": "builtin:python-docs", "train__batch_size": 2, "eval__max_examples": 8}
RUN = SMALL | {"train__steps": 50, "checkpoint__every": 48, "checkpoint__keep": 0}
PLAIN = {"tokenizer": "subwords", "vocab_size": 610, "width": 32, "head_dim": 8, "mlp_width": 32}
PLAIN |= {"encoder_layers": 1, "decoder_layers": 1, "gbst": False, "ngram_rows": 0, "radius": ()}
PLAIN |= {"zero_init_outputs": False, "global_slots": 0, "decoder_radius": ()}
MODELS = {
    "unigram": PLAIN | {"positions": "relative"},
    "bpe": PLAIN
    | {
        "block": "bert",
        "head": "masked",
        "positions": "learned",
        "max_positions": 192,
        "eos_id": 2,
    },
}
SWEEP = """
from longchar.config import with_sweep
from longchar.configs.finetune import get_config as finetune

def get_config():
    config = with_sweep(finetune())
    config.sweep.train.accumulation = (1, 2)
    return config
"""


def subword_tokenizer(kind):
    """As T5's or RoBERTa's, but with 600 subwords."""
    parts, lines = tokenizers.pre_tokenizers, [text.decode() for text in python_docs()]
    if kind == "unigram":
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.pre_tokenizer = parts.Sequence([parts.WhitespaceSplit(), parts.Metaspace()])
        tokenizer.decoder = tokenizers.decoders.Metaspace()
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "$A </s>", "$A </s> $B </s>", [("</s>", 1)]
        )
        options = {"special_tokens": ["<pad>", "</s>", "<unk>"]}
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.pre_tokenizer = parts.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        options = {
            "special_tokens": ["<s>", "<pad>", "</s>", "<unk>"],
            "initial_alphabet": parts.ByteLevel.alphabet(),
        }
    tokenizer.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(vocab_size=600, **options))
    if kind == "unigram":
        # The library's own trainer for unigrams has no seed, and gives another result each time.
        ids = np.concatenate([line.ids for line in tokenizer.encode_batch(lines)])
        scores = np.log((np.bincount(ids, minlength=600) + 1) / len(ids))
        pieces = [(tokenizer.id_to_token(at), score) for at, score in enumerate(scores.tolist())]
        tokenizer.model = tokenizers.models.Unigram(pieces, unk_id=2)
    return SubwordTokenizer(tokenizer)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A function from a kind of subwords to a parent's folder and its byteified run."""
    made = {}

    def folders(kind):
        if kind not in made:
            folder = tmp_path_factory.mktemp(kind)
            data = {"input_length": 192, "template": "pair" if kind == "bpe" else "prompt"}
            config = RunConfig().updated({"model": MODELS[kind], "data": data})
            params = random_params(config.model)
            if kind == "bpe":
                # So that what a short text teaches also holds late in a long one.
                params["encoder"]["positions"] *= 0
            parent = SavedModel("", config, subword_tokenizer(kind), lambda _: params, [])
            export(parent, folder / "parent")
            finetune(folder / "bytes", "byteify", init_from=folder / "parent", **RUN)
            made[kind] = folder / "parent", folder / "bytes"
        return made[kind]

    return folders


@pytest.mark.parametrize("kind", MODELS)
def test_a_rows_targets_are_the_parents_subwords_however_noisy_it_is(kind):
    parent, rng = subword_tokenizer(kind), np.random.default_rng(0)
    tokenizer, text = ByteifiedTokenizer(parent), "Return  the\ncafé's 大 list, or a key. "
    piece, [expected] = np.frombuffer(text.encode(), np.uint8), parent.encode([text])
    [clean] = SubwordRows(tokenizer.subwords, 0.0).fill_row([piece], 1, rng)
    assert clean.inputs.tolist() == tokenizer.encode([text])[0].tolist()
    assert clean.targets.tolist() == expected.tolist()
    for level in 0.1, 0.5, 1.0, None:
        rows = SubwordRows(tokenizer.subwords, level).fill_row([piece] * 40, 1, rng)
        pack([rows], SubwordRows.input_length, 128, latents=SubwordRows.target_length)
        assert all(row.size == len(row.targets) for row in rows)
        if level:
            left = iter(expected)
            assert all(target in left for target in rows[0].targets)
            assert any(row.inputs.tolist() != clean.inputs.tolist() for row in rows[:-1])
    spans, ids = tokenizer.spans(text), clean.inputs
    for (start, end), byte in zip(spans, ids, strict=True):
        assert start == end or text[start].isspace() or byte in vocabulary.encode(text[start])


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_it_agrees_with_its_parent_and_keeps_its_weights(kind, family):
    parent, model = map(longchar.load, family(kind))
    row = read_metrics(family(kind)[1])[-1]
    assert row["eval/clean_agreement"] > 85
    assert row["eval/noisy_agreement"] > 55
    assert 1.5 < row["eval/clean_bytes_per_latent"] < 4
    kept = {name: part for name, part in model.runner.params.items() if name != "chunks"}
    assert_trees_close(kept, {name: parent.runner.params[name] for name in kept})
    [ours], [theirs] = model.encode([" of the of"]), parent.encode([" of the of"])
    np.testing.assert_allclose(ours, theirs, atol=0.3)
    if kind == "unigram":
        np.testing.assert_allclose(*(m.score(["the"], TEXTS) for m in (model, parent)), rtol=0.02)
        assert model.generate(["the"], 3) == parent.generate(["the"], 3)


@pytest.mark.slow
@pytest.mark.parametrize("merge", [0.0, 0.5])
def test_padding_neighbours_and_room_change_nothing(merge, family):
    model = longchar.load(family("unigram")[1])
    config = model.config.model.updated({"merge": merge})
    params = model.runner.params
    merger = {"merger": random_params(config)["chunks"]["merger"]} if merge else {}
    params = params | {"chunks": params["chunks"] | merger}
    runner = dataclasses.replace(model.runner, config=config, params=params)
    texts = [TEXTS[0] * 2, *TEXTS[1:]]
    alone = dataclasses.replace(model, runner=runner).encode(texts)
    assert (len(alone[0]) < len(model.encode(texts)[0])) == bool(merge)
    batch = pack([[*map(Example, model.tokenizer.encode(texts))]], 160, 0)
    encoded = jax.jit(
        lambda: Transformer(config).apply({"params": params}, batch, method="encode")
    )()
    for segment, expected in enumerate(alone, 1):
        own = encoded.latents[0, encoded.segments[0] == segment]
        np.testing.assert_allclose(own, expected, atol=1e-4)
    holders = encoded.segments[0, encoded.latent_of_id[0]]
    is_real = batch.input_segments[0] != 0
    assert (holders == batch.input_segments[0])[is_real].all()
    with pytest.raises(ValueError, match="room for 3"):
        pack([runner.with_borders([Example(batch.inputs[0, :70])])], 160, 0, latents=3)


@pytest.mark.slow
def test_what_the_parent_cannot_spell_has_vectors_of_its_own(family):
    parent, model = map(longchar.load, family("unigram"))
    texts = ["the 大 of", "the 小 of"]
    np.testing.assert_array_equal(*parent.encode(texts))
    first, second = model.encode(texts)
    assert first.shape != second.shape or np.abs(first - second).max() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_rare_strings_are_read_as_they_stand(kind, family):
    model = longchar.load(family(kind)[1])
    for text in "Objetc, Retrun.", "vlaue, retrun(objetc)", "a.io/objetc, 2objetc":
        assert "".join(chunk.subword for chunk in model.chunks(text)).strip() == text


@pytest.mark.slow
def test_a_run_resumes_to_the_same_weights(family, tmp_path):
    parent, run = family("unigram")
    copy = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(copy / "checkpoints/50")
    finetune(copy, "byteify", init_from=parent, **RUN)
    assert_trees_close(*(longchar.load(folder).runner.params for folder in (run, copy)))


def as_flags(settings):
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]


@pytest.mark.slow
def test_a_sharded_run_has_the_same_losses(family, tmp_path):
    parent, _ = family("unigram")
    flags = as_flags(
        settings := SMALL | {"init_from": parent, "train__steps": 3, "model__precision": "float32"}
    )
    sharded = "--config.mesh.fsdp=2", f"--workdir={tmp_path / 'two'}"
    run_python("train.py", "--config=byteify", *sharded, *flags, devices=2)
    finetune(tmp_path / "one", "byteify", **settings)
    one, two = (read_metrics(tmp_path / name)[-1]["train/loss"] for name in ("one", "two"))
    assert one == pytest.approx(two, rel=1e-3)


@pytest.mark.slow
def test_two_hosts_split_rows_and_a_sweep_fine_tune_it_alike(family, tmp_path):
    table = write_table(tmp_path / "a.csv", marked_rows())
    settings = {"init_from": family("unigram")[1], "data__path": table, "model__head": "mean"}
    settings |= {"train__steps": 2, "train__batch_size": 8, "eval__every": 2, "model__radius": 4}
    settings |= {"model__dropout": 0.0, "optimizer__learning_rate": 0.01}
    settings |= {"model__precision": "float32"}
    command = "train.py", "--config=finetune", *as_flags(settings)
    on_two_hosts(*command, f"--workdir={tmp_path / 'hosts'}")
    run_python(*command, f"--workdir={tmp_path / 'split'}", "--config.mesh.sequence=2", devices=2)
    (config := tmp_path / "sweep.py").write_text(SWEEP)
    main(["sweep", f"--config={config}", f"--workdir={tmp_path / 'sweep'}", *as_flags(settings)])
    runs = [path.parent for path in tmp_path.rglob("metrics.jsonl")]
    losses = [read_metrics(run)[-1]["train/loss"] for run in runs]
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-4)


@pytest.mark.slow
def test_the_commands_take_it_as_any_model(family, tmp_path, capsys):
    run, folder = family("unigram")[1], tmp_path / "export"
    main(["export", f"--model={run}", f"--output={folder}"])
    assert_trees_close(*(longchar.load(source).encode(TEXTS) for source in (run, folder)))
    text = "the  café 大"
    main(["segment", f"--model={folder}", f"--output={tmp_path / 'map.svg'}", text])
    assert "chunks:   the|" in capsys.readouterr().out
    weights = longchar.load(folder).segment(text)
    assert weights.shape == (len(text.encode()), 20)
    np.testing.assert_allclose(weights.sum(1), 1, atol=1e-4)
    main(["eval", f"--model={run}"])
    assert "noisy_agreement" in capsys.readouterr().out


@pytest.mark.slow
def test_merging_learns_and_leaves_fewer_latents(family, tmp_path):
    run, settings = family("unigram")[1], {"train__steps": 40, "train__log_every": 10}
    finetune(tmp_path / "merged", "byteify:merge", init_from=run, **SMALL, **settings)
    first, *_, last = read_metrics(tmp_path / "merged")
    assert last["train/loss"] < 0.95 * first["train/loss"]
    assert 0.6 < last["eval/latents_per_subword"] < 0.9


@pytest.mark.slow
def test_fine_tuning_reaches_the_front_end_but_not_its_borders(family, tmp_path):
    run, table = family("unigram")[1], write_table(tmp_path / "a.csv", marked_rows())
    settings = {"train__steps": 40, "train__batch_size": 8, "optimizer__learning_rate": 0.01}
    finetune(tmp_path / "run", init_from=run, data__path=table, model__head="mean", **settings)
    before, after = (longchar.load(folder) for folder in (run, tmp_path / "run"))
    first, *_, last = read_metrics(tmp_path / "run")
    assert last["train/loss"] < 0.8 * first["train/loss"]
    old, new = (model.runner.params["chunks"] for model in (before, after))
    is_same = {k: jax.tree.all(jax.tree.map(np.array_equal, old[k], new[k])) for k in old}
    assert is_same == {"blocks": True, "lexicon": True, "matcher": False, "own_vectors": False}


@pytest.mark.slow
def test_tags_map_through_it_in_windows_of_what_the_positions_hold(family, tmp_path):
    def tagged(before, after):
        text = f"{'the ' * before}Åsa{' of' * after}"
        return {"text": text, "label": [[4 * before, 4 * before + 3, "name"]]}

    rows = [tagged(before, after) for before in range(7) for after in range(7)]
    path = write_json_lines(tmp_path / "a.jsonl", rows)
    settings = {"train__steps": 80, "optimizer__learning_rate": 0.02, "data__target": "tags"}
    # With nothing to learn from afar, what short texts teach holds in a long one.
    settings |= {"model__radius": 1, "train__freeze": "chunks,encoder/positions"}
    finetune(tmp_path / "run", init_from=family("bpe")[1], data__path=path, **settings)
    # It has fewer bytes than the limit, and more chunks than there are positions.
    long = tagged(200, 3)["text"]
    model = longchar.load(tmp_path / "run", step=80)
    assert len(long) < model.config.data.input_length
    assert model.predict([long]) == [[{"start": 800, "end": 803, "label": "name"}]]
    with pytest.raises(UserError, match=r"positions is longer than .*max_positions=192"):
        model.encode([long])


@pytest.mark.slow
def test_more_chunks_than_positions_count_as_cut(family, tmp_path):
    rows = [(text + " of" * 200, label) for text, label in marked_rows(20)]
    table = write_table(tmp_path / "a.csv", rows)
    finetune(tmp_path / "run", init_from=family("bpe")[1], data__path=table, train__steps=1)
    row = read_metrics(tmp_path / "run")[-1]
    assert row["eval/own/truncated"] == row["eval/own/examples"]


@pytest.mark.slow
def test_with_windows_and_global_tokens_it_answers_questions(family, tmp_path):
    settings = {"model__radius": "(4,)", "model__global_slots": 8, "model__max_positions": 512}
    settings |= {"train__steps": 60, "optimizer__learning_rate": 0.02, "data__target": "answer"}
    path = write_squad(tmp_path / "squad.json")
    finetune(tmp_path / "run", init_from=family("bpe")[1], data__path=path, **settings)
    assert read_metrics(tmp_path / "run")[-1]["eval/own/exact_match"] > 80
    [latents] = longchar.load(tmp_path / "run").encode(
        ["the of " * 200], global_positions=[[1, 2, 9]]
    )
    assert len(latents) > 400


@pytest.mark.slow
def test_bad_parents_and_corpora_are_refused_in_a_line(
    family, pretrained, corpus, tmp_path, capsys
):
    parent, run = family("unigram")
    for config, settings, complaint in [
        ("byteify", {"init_from": pretrained}, "already reads bytes"),
        ("byteify", {"init_from": run}, "already reads bytes"),
        ("byteify", {}, "needs init_from"),
        ("byteify", {"init_from": parent, "data__path": corpus}, "needs at least 250,000"),
        ("byteify:merge", {"init_from": parent}, "byteified"),
    ]:
        with pytest.raises(SystemExit) as stop:
            finetune(tmp_path / "run", config, **SMALL | settings)
        assert complaint in f"{stop.value} {capsys.readouterr().err}"
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "head", "changes"),
    [
        ("MT5", "ForConditionalGeneration", {}),
        ("Longformer", "ForMaskedLM", {}),
        ("Bart", "ForConditionalGeneration", {"vocab_size": 50264}),
        ("Bert", "Model", {}),
    ],
)
def test_imported_families_are_byteified(kind, head, changes, tmp_path):
    from tests.peers import saved

    saved(folder := tmp_path / "parent", kind, head, **changes)
    finetune(tmp_path / "run", "byteify", init_from=folder, train__steps=2, **SMALL)
    parent, byteified = longchar.load(folder), longchar.load(tmp_path / "run")
    text = np.frombuffer("The café, sst2 and 😀 are wonderful".encode(), np.uint8)
    [row] = SubwordRows(byteified.tokenizer.subwords, 0.0).fill_row([text], 1, None)
    [expected] = parent.tokenizer.encode([text.tobytes().decode()])
    [(exact, latents)] = byteified.runner.map(exact_subwords_and_latents, [row])
    # BERT has one id for an unknown word, whose space and characters each get one here.
    ours, theirs = ([one for one, _ in itertools.groupby(x)] for x in (exact[: row.size], expected))
    assert ours == theirs
    assert row.inputs.tolist() == byteified.tokenizer.encode([text.tobytes().decode()])[0].tolist()
    assert np.isfinite(latents).all()


def exact_subwords_and_latents(model, batch, keys):
    chunked = cut(batch.inputs, batch.input_segments, batch.borders, batch.room.latents)
    reading = model.front_end.read(chunked, model.shared.embed)
    return reading.by_spelling.subwords[..., 0], model.encode(batch).latents
