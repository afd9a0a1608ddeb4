import dataclasses
import functools

import jax
import numpy as np
import pytest

from longchar import vocabulary
from longchar.attention.reference import reference_attention
from longchar.batch import Example, pack
from longchar.data.corruption import SpanCorruption, with_anchors
from longchar.models.config import ModelConfig, Window
from longchar.models.flops import attended_pairs, training_flops
from longchar.models.front_ends import alignment
from longchar.models.losses import target_losses
from longchar.models.positions import rotate, rotation_at
from longchar.models.transformer import Transformer, param_shapes
from tests.helpers import SMALL_MODEL, assert_trees_close, random_params, sentences

LONGCHAR = ModelConfig(**SMALL_MODEL).updated(
    {"encoder_layers": 3, "dilation": (1, 2), "dilated_heads": 1, "decoder_radius": (5,)}
)
CHARFORMER = ModelConfig(**SMALL_MODEL).updated(
    {"positions": "relative", "qk_norm": False, "tie_embeddings": True, "gated": True}
    | {"radius": (), "global_slots": 0, "ngram_rows": 0, "anchor": False, "decoder_layers": 2}
    | {"decoder_radius": (), "cross_radius": 0}
)
BYTE_T5 = dataclasses.replace(CHARFORMER, gbst=False)
EVERY_KIND = pytest.mark.parametrize(
    "config", [LONGCHAR, CHARFORMER, BYTE_T5], ids=["longchar", "charformer", "byte_t5"]
)


def corrupted(text):
    raw = np.frombuffer(text.encode(), np.uint8)
    return SpanCorruption(0.3, 3, 128)(raw, np.random.default_rng(0))


@functools.partial(jax.jit, static_argnums=0)
def logits(config, params, batch):
    return Transformer(config).apply({"params": params}, with_anchors(batch))


@functools.partial(jax.jit, static_argnums=0)
def loss_and_gradients(config, params, batch, key=None):
    rngs = None if key is None else {"dropout": key}

    def loss(params):
        output = Transformer(config).apply({"params": params}, with_anchors(batch), rngs=rngs)
        return target_losses(output, batch).mean()

    return jax.value_and_grad(loss)(params)


def some_batch():
    return pack([[corrupted(text)] for text in sentences(2)] + [[]], 96, 48)


@pytest.mark.slow
@EVERY_KIND
def test_a_text_gives_the_same_output_alone_padded_and_packed(config):
    first, second = corrupted("ten bytes."), corrupted("another text, quite unrelated to it")
    params, length = random_params(config), len(second.targets)
    alone = logits(config, params, pack([[second]], len(second.inputs), length))[0]
    rows = [[second], [first, second], [corrupted("different."), second]]
    batch = pack(rows, 128, 40, alignment(config), slots=2)
    padded, packed, repacked = logits(config, params, batch)
    own = batch.target_segments[1] == 2
    np.testing.assert_allclose(padded[:length], alone, atol=1e-4)
    np.testing.assert_allclose(packed[own], alone, atol=1e-4)
    np.testing.assert_array_equal(packed[own], repacked[own])


@EVERY_KIND
def test_the_decoder_does_not_see_its_future(config):
    params, batch = random_params(config), some_batch()
    before = np.array(logits(config, params, batch))
    batch.targets[0, 6] = 77
    after = logits(config, params, batch)
    np.testing.assert_array_equal(before[0, :7], after[0, :7])
    assert (before[0, 7] != after[0, 7]).any()


@pytest.mark.slow
@EVERY_KIND
def test_cached_decoding_equals_teacher_forcing(config):
    variables, batch = {"params": random_params(config)}, some_batch()
    model, expected = Transformer(config), logits(config, variables["params"], batch)
    start = jax.jit(lambda batch: model.apply(variables, batch, 48, method="start_decoding"))
    step = jax.jit(functools.partial(model.apply, variables, method="decode_step"))
    (memory, state), previous = start(batch), np.zeros(3, np.int32)
    anchors = with_anchors(batch).anchors
    for position in range(48):
        output, state = step(memory, state, previous, position, anchors[:, position, None])
        real, previous = batch.target_segments[:, position] != 0, batch.targets[:, position]
        np.testing.assert_allclose(output[real], expected[real, position], atol=1e-4)


@pytest.mark.slow
def test_scanning_and_rematerializing_change_nothing_even_with_dropout():
    plain = dataclasses.replace(LONGCHAR, dropout=0.2)
    arguments = random_params(plain), some_batch(), jax.random.key(0)
    scanned = dataclasses.replace(plain, scan=True, remat=True)
    expected = loss_and_gradients(plain, *arguments)
    assert_trees_close(loss_and_gradients(scanned, *arguments), expected, atol=1e-5)
    assert loss_and_gradients(plain, *arguments[:2], jax.random.key(1))[0] != expected[0]
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(expected))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed", "bfloat16"])
def test_low_precision_keeps_float32_gradients_that_point_the_same_way(precision):
    config = ModelConfig(**SMALL_MODEL)
    arguments = random_params(config), some_batch()
    exact, low = (
        loss_and_gradients(dataclasses.replace(config, precision=name), *arguments)
        for name in ("float32", precision)
    )
    assert 0 < abs(low[0] - exact[0]) < 0.02 * exact[0]
    for rounded, gradient in zip(jax.tree.leaves(low[1]), jax.tree.leaves(exact[1]), strict=True):
        assert rounded.dtype == np.float32
        assert np.linalg.norm(rounded - gradient) < 0.2 * np.linalg.norm(gradient)


def test_the_anchor_is_the_latent_at_the_current_sentinel():
    config = ModelConfig(**SMALL_MODEL)
    params = random_params(config)
    params["decoder"]["layers"] = jax.tree.map(np.zeros_like, params["decoder"]["layers"])
    first, second = vocabulary.sentinels(2)
    inputs, targets = [9, 9, first, 9, 9, 9, 9, second, 1], [first, 8, 8, second, 8, 1]
    batch, model = with_anchors(pack([[Example(inputs, targets)]], 12, 6)), Transformer(config)
    encoded = jax.jit(functools.partial(model.apply, method="encode"))({"params": params}, batch)

    def output(latents):
        replaced = encoded._replace(latents=latents)
        return model.apply({"params": params}, batch, replaced, method="decode")[0].sum(-1)

    reads = np.abs(jax.jit(jax.jacrev(output))(encoded.latents)).sum((1, 3)) > 0
    assert [np.flatnonzero(row).tolist() for row in reads] == [[], [1], [1], [1], [3], [3]]


def test_settings_spread_over_the_layers():
    config = ModelConfig(
        heads=4, encoder_layers=4, radius=(8, 16), dilation=(1, 1, 1, 3), dilated_heads=1
    )
    assert [window.radius for window in config.encoder_windows] == [8, 8, 16, 16]
    assert [window.dilation for window in config.encoder_windows][2:] == [(1,) * 4, (1, 1, 1, 3)]


@pytest.mark.parametrize(
    ("window", "global_count"),
    [(Window(3, (1, 4), False), 2), (Window(5, (1, 1), True), 0), (Window(None, (1, 2), False), 1)],
)
def test_flops_count_the_pairs_that_the_oracle_attends(window, global_count):
    one_hot = np.tile(np.eye(30, dtype=np.float32)[None, :, None], (1, 1, 2, 1))
    positions = np.array([[*range(global_count), -1]])
    weights = reference_attention(*[one_hot] * 3, **window._asdict(), global_positions=positions)
    assert attended_pairs(window, 30, global_count) == np.count_nonzero(weights)


def test_flops_match_xla_for_a_dense_model_and_are_linear_for_a_windowed_one():
    dense = BYTE_T5.updated({"width": 256, "mlp_width": 1024, "head_dim": 64})
    lowered = loss_and_gradients.lower(dense, param_shapes(dense), pack([[]], 128, 32))
    assert training_flops(dense, 128, 32) == pytest.approx(lowered.cost_analysis()["flops"], 0.05)
    windowed = ModelConfig(head="mean")
    assert training_flops(windowed, 40960, 0) < 10.1 * training_flops(windowed, 4096, 0)


def test_rotation_is_still_relative_after_a_million_positions():
    vectors = np.random.default_rng(0).standard_normal((1, 2, 1, 64), np.float32)
    near, far = (
        rotate(vectors, rotation_at(np.array([start, start + 7]), 64))[0].prod(0).sum()
        for start in (0, 1_048_570)
    )
    assert abs(far - near) < 2e-3
