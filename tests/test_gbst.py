import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longchar import GBST
from longchar.models.gbst import block_period


def random_ids(length, seed=0):
    return np.random.default_rng(seed).integers(3, 259, length)


def build(**options):
    module = GBST(16, **options)
    params = jax.jit(module.init)(jax.random.key(0), np.ones((1, 4), int))["params"]
    return module, params


def apply(module, params, ids, segments=None):
    run = jax.jit(functools.partial(module.apply, mutable="intermediates"))
    (latents, segments), sown = run({"params": params}, ids[None], segments)
    return latents[0], segments[0], sown["intermediates"]["block_weights"][0][0]


def literal(module, params, ids):
    """The paper's steps one by one, for a single text without padding."""

    def block_means(array, size):
        return jnp.stack([array[i : i + size].mean(0) for i in range(0, len(array), size)])

    embedded = params["embedding"][ids][None]
    convolved = jax.lax.conv_general_dilated(
        embedded, params["convolution"], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    )[0]
    sizes = range(1, module.max_block_size + 1)
    candidates = jnp.stack([block_means(convolved, b).repeat(b, 0)[: len(ids)] for b in sizes], 1)
    weights = jax.nn.softmax((candidates @ params["scorer"])[..., 0])
    if module.calibrate:
        weights = jax.nn.softmax(weights @ weights.T) @ weights
    return block_means((weights[..., None] * candidates).sum(1), module.downsample), weights


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (1, {}),
        (24, {}),
        (29, {"downsample": 3}),
        (31, {"downsample": 4, "calibrate": True}),
        (17, {"max_block_size": 3, "downsample": 1, "calibrate": True, "kernel_size": 3}),
        (23, {"max_block_size": 5}),
        (9, {"max_block_size": 1}),
    ],
)
def test_equals_the_literal_version(length, options):
    module, params = build(**options)
    ids = random_ids(length)
    latents, segments, weights = apply(module, params, ids)
    expected, expected_weights = jax.jit(functools.partial(literal, module))(params, ids)
    np.testing.assert_allclose(latents, expected, atol=1e-5)
    np.testing.assert_allclose(weights, expected_weights, atol=1e-5)
    assert segments.tolist() == [1] * len(expected)

    def gradient(function):
        return jax.jit(jax.grad(lambda params: jnp.sin(function(module, params, ids)[0]).sum()))

    close = functools.partial(np.testing.assert_allclose, atol=1e-4)
    jax.tree.map(close, gradient(apply)(params), gradient(literal)(params))


@pytest.mark.slow
def test_padding_changes_nothing():
    module, params = build(downsample=3)
    ids = random_ids(13)
    expected, _, _ = apply(module, params, ids)
    for padding in range(1, 25):
        latents, segments, _ = apply(module, params, np.pad(ids, (0, padding)))
        np.testing.assert_allclose(latents[:5], expected, atol=1e-6)
        assert segments[:5].all()
        assert not segments[5:].any()
        assert not latents[5:].any()


@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize("first_length", [7, 12])
def test_a_packed_text_gives_the_latents_it_gives_alone(first_length, calibrate):
    module, params = build(calibrate=calibrate)
    first, second = random_ids(first_length, 1), random_ids(15, 2)
    gap = np.zeros(block_period(4, 2) - first_length, int)
    ids = np.concatenate([first, gap, second])
    segments = np.concatenate([np.full_like(first, 900), gap, np.full_like(second, 5)])
    latents, latent_segments, _ = apply(module, params, ids, segments[None])
    for text, segment in (first, 900), (second, 5):
        alone, _, _ = apply(module, params, text)
        np.testing.assert_allclose(latents[latent_segments == segment], alone, atol=1e-5)


def test_nothing_crosses_a_border_that_is_off_the_period():
    module, params = build(calibrate=True)
    ids, segments = random_ids(20), np.array([[1] * 7 + [2] * 13])
    latents, latent_segments, _ = apply(module, params, ids, segments)
    for changed, other in (1, 2), (2, 1):
        other_ids = np.where(segments[0] == changed, random_ids(20, 1), ids)
        kept = latent_segments == other
        np.testing.assert_array_equal(
            apply(module, params, other_ids, segments)[0][kept], latents[kept]
        )


def test_a_row_of_padding_has_finite_gradients():
    module, params = build(calibrate=True)
    gradients = jax.grad(lambda p: apply(module, p, np.zeros(10, int))[0].sum())(params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
