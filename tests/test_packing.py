"""Texts that share the encoder's rows give what they give alone, in both passes."""

import dataclasses

import jax
import numpy as np
import pytest

from longchar.batch import Example, pack
from longchar.config import RunConfig
from longchar.data import finetuning
from longchar.data.finetuning import labelled_batches
from longchar.inference import programs
from longchar.inference.batching import Batcher
from longchar.inference.runner import Runner
from longchar.mesh import make_mesh
from longchar.models.config import ModelConfig
from longchar.models.packing import Packer, groups_of
from longchar.models.transformer import Transformer
from tests.helpers import SMALL_MODEL, assert_trees_close, random_params

SMALL = ModelConfig(**SMALL_MODEL)
PLAIN = {"gbst": False, "ngram_rows": 0, "radius": (), "qk_norm": False, "cross_radius": 0}
KINDS = {
    "gbst": {"head": "mean", "head_outputs": 2, "calibrate": True, "dilation": (2,)},
    "tags": {"head": "tokens", "head_outputs": 3},
    "bert": PLAIN | {"block": "bert", "positions": "learned", "head": "first", "head_outputs": 2}
    | {"token_types": 2, "second_type": True},
    "t5": PLAIN | {"positions": "relative"},
}  # fmt: skip


def texts_of(lengths):
    rng = np.random.default_rng(0)
    return [
        Example(rng.integers(1, 20, length), rng.integers(3, 20, 3), label=[index])
        for index, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_are_those_of_one_text_a_row(kind):
    config, texts = SMALL.updated(KINDS[kind]), texts_of([1, 40, 7, 23, 12, 33, 2])
    plain = pack([*([text] for text in texts), []], 40, 3)
    # One row is too few, so that more are taken.
    packed = Packer(config).packed([*texts, None], (1, 64), groups_of(8, 1), range(8))
    assert 1 < len(packed.rows.inputs) < 4

    def loss(params, batch):
        outputs = Transformer(config).apply({"params": params}, batch)
        outputs *= (batch.input_segments != 0)[..., None] if kind == "tags" else 1
        return np.float32(0.01) * jax.numpy.sin(outputs[:7]).sum(), outputs[:7]

    run, params = jax.jit(jax.grad(loss, has_aux=True)), random_params(config)
    assert_trees_close(run(params, plain._replace(packed=packed)), run(params, plain), atol=1e-4)


def test_inference_packs_many_texts_into_one_shape_and_gives_the_same():
    config = SMALL.updated(KINDS["t5"])
    texts = texts_of(np.random.default_rng(0).integers(1, 100, 120))
    runner = Runner(config, random_params(config), make_mesh(), tokens_per_device=1024)
    batches = [*runner._batcher().batches(texts, packs=True)]
    [(*_, (rows, length))] = {batch[1:] for batch in batches}
    assert len(batches) * rows * length < 1.15 * sum(text.size for text in texts)
    for program, *options in [
        (programs.generate, programs.DecodeOptions(4, temperature=1.0)),
        (programs.choice_scores, ((5, 1), (6, 7, 1))),
    ]:
        packed, plain = (runner.map(program, texts, *options, packs=on) for on in (True, False))
        np.testing.assert_allclose(packed, plain, atol=1e-4)


def test_calls_with_a_few_texts_are_packed_into_few_shapes():
    batcher, rng = Batcher(SMALL.updated(KINDS["t5"]), make_mesh(), 10**8), np.random.default_rng(0)
    shapes = set()
    for _ in range(50):
        texts = texts_of(rng.gamma(4, 5, 64).astype(int) + 1)
        batches = [*batcher.batches(texts, packs=True)]
        shapes |= {(len(batch.indices), *batch[1:]) for batch in batches}
        assert np.prod(batches[0].shared) < 1.4 * sum(text.size for text in texts)
    assert len(shapes) <= 8
    assert not next(batcher.batches(texts[:2], packs=True)).shared


@pytest.mark.parametrize("seed", range(5))
def test_every_text_is_in_one_batch_and_fits_its_rows(seed):
    rng = np.random.default_rng(seed)
    texts = texts_of(rng.lognormal(rng.uniform(1, 5), 1.2, 400).astype(int) + 1)
    batches = [*Batcher(SMALL, make_mesh(), 10**6, 2048).batches(texts, packs=True)]
    indices = np.concatenate([batch.indices for batch in batches])
    assert sorted(indices[indices >= 0]) == list(range(400))
    for indices, ids, *_, shared in batches:
        own = [texts[index] if index >= 0 else None for index in indices]
        assert max(text.size for text in own if text) <= ids
        if shared:
            rows, _ = Packer(SMALL).packed(own, shared, groups_of(len(own), 1), range(len(own)))
            assert rows.inputs.shape == shared
            assert np.count_nonzero(rows.inputs) == sum(text.size for text in own if text)


@pytest.mark.parametrize(("copies", "longest"), [(1, 120), (1, 500), (4, 24), (77, 24)])
def test_neither_copies_nor_one_long_text_swell_a_packed_batch(copies, longest):
    texts = texts_of([*np.random.default_rng(0).integers(3, 20, 3000), longest])
    batcher = Batcher(SMALL.updated(KINDS["t5"]), make_mesh(), 10**8, copies=copies, decoded=8)
    for batch in batcher.batches(texts, packs=True):
        assert copies * len(batch.indices) * batch.ids <= 3 * batcher.tokens_per_device


def test_texts_are_not_packed_where_their_alignment_would_waste_more():
    batcher = Batcher(SMALL.updated({"max_block_size": 7}), make_mesh(), 10**6)
    assert not any(batch.shared for batch in batcher.batches(texts_of([20] * 3000), packs=True))


def config_with(**train):
    model = SMALL.updated(KINDS["bert"] | {"width": 768})
    return RunConfig(model=model).updated({"train": {"batch_size": 32, **train}})


@pytest.mark.parametrize(("mean", "shapes", "padding"), [(40, 2, 1.25), (300, 16, 1.15)])
def test_a_file_sorted_by_label_gives_mixed_batches_in_few_shapes(mean, shapes, padding):
    texts = texts_of(np.random.default_rng(0).gamma(5, mean / 5, 2048).astype(int) + 1)
    batches = labelled_batches(texts, config_with(), make_mesh())
    epoch = [batches[step] for step in range(64)]
    assert sorted(np.concatenate([batch.labels[:, 0] for batch in epoch])) == list(range(2048))
    assert all(4 < (batch.labels < 1024).sum() < 28 for batch in epoch)
    assert len({str(jax.tree.map(np.shape, batch)) for batch in epoch}) <= shapes
    read = sum((batch.packed.rows if batch.packed else batch).inputs.size for batch in epoch)
    assert read < padding * sum(text.size for text in texts)


def test_the_hosts_shares_make_up_the_batch(monkeypatch):
    texts = texts_of(np.random.default_rng(0).integers(1, 100, 512))
    monkeypatch.setattr(finetuning, "row_shards", lambda mesh: 2)

    def step_of(rows):
        monkeypatch.setattr(finetuning, "local_rows", lambda *_: np.array(rows))
        return labelled_batches(texts, config_with(accumulation=2), make_mesh())[1000]

    whole, first, second = map(step_of, (range(32), range(16), range(16, 32)))
    assert whole.packed
    assert_trees_close(jax.tree.map(lambda *parts: np.concatenate(parts), first, second), whole)
    # As the step splits it: every second row, of the texts and of the shared rows alike.
    for device, part in np.ndindex(2, 2):
        rows = np.split(whole.packed.rows.inputs[part::2], 2)[device].ravel()
        for at in groups_of(32, 2, 2)[device, part]:
            ids = np.trim_zeros(whole.inputs[at])
            np.testing.assert_array_equal(rows[whole.packed.starts[at] :][: len(ids)], ids)


def test_folded_cross_attention_equals_the_projected_kind(monkeypatch):
    config = dataclasses.replace(SMALL, **PLAIN, block="bert", head_dim=16)
    batch, params = pack([[text] for text in texts_of([9, 4])], 9, 3), random_params(config)
    assert config.folds_cross_attention(3)

    def gradients():
        def loss(params):
            return jax.numpy.sin(Transformer(config).apply({"params": params}, batch)).mean()

        return jax.jit(jax.value_and_grad(loss))(params)

    folded = gradients()
    monkeypatch.setattr(ModelConfig, "folds_cross_attention", lambda *_: False)
    assert_trees_close(folded, gradients(), atol=1e-5)
