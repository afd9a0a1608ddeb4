import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longchar.attention.cached import cached_attention
from longchar.batch import Example
from longchar.config import RunConfig
from longchar.data.tokenizer import ByteTokenizer
from longchar.inference import programs
from longchar.inference.model import Model
from longchar.inference.runner import Runner, _compiled
from longchar.mesh import make_mesh
from longchar.models import decoding
from longchar.models.config import ModelConfig
from longchar.models.transformer import kinds_of
from tests.helpers import SMALL_MODEL, random_params, sentences

CONFIG = ModelConfig(**SMALL_MODEL)


@pytest.fixture(scope="module")
def model():
    runner = Runner(CONFIG, random_params(CONFIG), make_mesh())
    return Model(RunConfig(model=CONFIG), ByteTokenizer(), runner)


def markov_step(table):
    return lambda state, previous, position: (jnp.asarray(table)[position, previous], state)


@pytest.mark.parametrize("seed", range(3))
def test_a_wide_beam_finds_the_best_sequence(seed):
    table = np.array(jax.nn.log_softmax(np.random.default_rng(seed).normal(size=(3, 4, 4)) * 2))

    def mean_log_probability(ids):
        ids = ids[: ids.index(1) + 1] if 1 in ids else ids
        return np.mean([table[i, a, b] for i, (a, b) in enumerate(itertools.pairwise((0, *ids)))])

    [found] = decoding.beam_search(markov_step(table), (), jnp.array([True]), 3, 1, beams=64)
    best = max(map(mean_log_probability, itertools.product(range(4), repeat=3)))
    assert mean_log_probability(tuple(found.tolist())) == pytest.approx(best)


def test_sampling_follows_the_tempered_top_k_distribution():
    table = np.log(np.tile([0.1, 0.2, 0.3, 0.4], (1, 4, 1)))
    choose = decoding.sampler(jax.random.split(jax.random.key(0), 4000), 0.5, top_k=3)
    ids = decoding.decode(markov_step(table), (), jnp.ones(4000, bool), 1, 1, choose)
    np.testing.assert_allclose(
        np.bincount(ids[:, 0]) / 4000, np.array([0, 4, 9, 16]) / 29, atol=0.02
    )


@pytest.mark.parametrize(("radius", "dilation"), [(None, (1, 1)), (100, (1, 3))])
def test_every_step_reads_its_whole_window_of_the_cache(radius, dilation):
    query, key, value = np.random.default_rng(0).standard_normal((3, 4, 2, 320, 8), np.float32)
    back, stride = np.arange(320)[:, None] - np.arange(320), np.array(dilation)[:, None, None]
    is_seen = (back >= 0) & (back % stride == 0) & (back <= (radius or 320) * stride)
    expected = jax.nn.softmax(np.where(is_seen, query @ key.mT, -np.inf)) @ value

    def at(step):
        cache = key.reshape(8, 320, 8), value.reshape(8, 320, 8)
        own = jnp.asarray(query)[:, :, step, None]
        return cached_attention(own, *cache, step, radius, dilation, None)[:, :, 0]

    actual = jax.lax.map(at, jnp.arange(320))
    np.testing.assert_allclose(np.moveaxis(actual, 0, 2), expected, atol=1e-5)


def test_decoding_pads_after_the_end_and_skips_empty_rows():
    table = np.tile(np.eye(4)[[2, 3, 1, 3]], (5, 1, 1))
    ids = decoding.decode(markov_step(table), (), jnp.array([True, False]), 5, 1, decoding.greedy)
    assert ids.tolist() == [[2, 1, 0, 0, 0], [0] * 5]


@pytest.mark.parametrize(
    "changes", [{}, {"qk_norm": False, "cross_radius": 0, "head_dim": 48}], ids=["keys", "folded"]
)
def test_the_last_rows_write_the_same_without_those_that_have_ended(changes, monkeypatch):
    config, rng = CONFIG.updated({"block": "bert", **changes}), np.random.default_rng(0)
    examples = [Example(rng.integers(2, 8, length)) for length in rng.integers(1, 30, 30)]
    params = random_params(config)
    params["logits"]["bias"] = jnp.where(jnp.arange(config.vocab_size) < 8, 0.0, -1e4)
    runner = Runner(config, params, make_mesh())  # With so few ids, a sample soon ends.

    def written(many_rows):
        monkeypatch.setattr(programs, "_MANY_ROWS", many_rows)
        _compiled.cache_clear()
        return runner.map(programs.generate, examples, programs.DecodeOptions(24, temperature=3.0))

    expected = np.array(written(many_rows=1000))
    ends = np.sort((np.cumsum(expected == 1, axis=1) == 0).sum(1))
    assert ends[-9] + 3 < ends[-1]
    np.testing.assert_array_equal(written(many_rows=1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"beams": 3}, {"temperature": 1.0, "seed": 5}])
def test_a_prompt_gives_the_same_text_beside_a_much_longer_one(model, options):
    [alone] = model.generate(["short"], 20, **options)
    assert len(alone) > 5
    assert model.generate(["short", "much longer " * 40], 20, **options)[0] == alone


def test_the_default_length_holds_a_hundred_bytes(model):
    assert len(model.generate(["short"])[0]) > 100


def test_choice_scores_equal_teacher_forcing(model):
    texts, choices = sentences(3), ["no", "a longer choice"]
    pairs = itertools.product(model.tokenizer.encode(texts), model.tokenizer.encode(choices))
    losses = model.runner.map(programs.losses, [Example(*pair) for pair in pairs])
    np.testing.assert_allclose(model.score(texts, choices).ravel(), -np.sum(losses, 1), atol=1e-4)


def first_id(bound, batch, keys):
    return batch.inputs[:, 0]


@pytest.mark.parametrize(("count", "batch_size"), [(13, 8), (3, 16), (1, 1)])
def test_each_example_is_run_once_and_in_one_shape(count, batch_size):
    runner = Runner(CONFIG, {}, make_mesh(), tokens_per_device=batch_size * (32 + 8))
    examples = [Example(np.full(1 + index * 7 % 30, index)) for index in range(count)]
    _compiled.cache_clear()
    assert runner.map(first_id, examples) == list(range(count))
    assert _compiled(first_id, CONFIG, (), runner.mesh, kinds_of(CONFIG))._cache_size() == 1


def test_buckets_of_any_size_run_each_example_once(monkeypatch):
    monkeypatch.setattr("longchar.inference.batching._COMPILATION_COST", 0)
    lengths = np.random.default_rng(0).integers(1, 130, 60)
    examples = [Example(np.full(length, index)) for index, length in enumerate(lengths)]
    runner = Runner(CONFIG, {}, make_mesh(), tokens_per_device=700)
    assert runner.map(first_id, examples) == list(range(60))
    batches = [indices for indices, *_ in runner._batcher().batches(examples)]
    assert sorted(np.concatenate(batches)[:60]) == list(range(60))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"dilation": (1, 3)}, {"global_slots": 0}, {"block": "bert", "positions": "learned"}],
    ids=str,
)
def test_a_book_is_encoded_as_any_text_is(changes, model, monkeypatch):
    config = CONFIG.updated({"encoder_layers": 2, "radius": (4,), **changes})
    runner = Runner(config, random_params(config), make_mesh())
    model = dataclasses.replace(model, config=RunConfig(model=config), runner=runner)
    texts = [" ".join(sentences(9)), " ".join(sentences(7, seed=1))]
    chosen = [[0, 97, 300], [5]] if config.has_globals else None
    expected = np.concatenate(model.encode(texts, global_positions=chosen))
    monkeypatch.setattr("longchar.models.stretches.BOOK_LENGTH", 50)
    monkeypatch.setattr("longchar.models.stretches.STRETCH", 40)
    _compiled.cache_clear()
    actual = np.concatenate(model.encode(texts, global_positions=chosen))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
