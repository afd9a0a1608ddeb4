"""What each precision multiplies in, and how far int8 is from float32."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import longchar
from longchar.batch import Example, pack
from longchar.errors import UserError
from longchar.models import layers
from longchar.models.config import ModelConfig
from longchar.models.quantized import Quantized, quantize
from longchar.models.transformer import Transformer, param_declarations
from longchar.platforms import matmul
from tests.helpers import (
    SMALL_MODEL,
    assert_trees_close,
    random_params,
    sentences,
    small_run,
    train,
)


@pytest.mark.parametrize(
    ("given", "has_bfloat16", "training"),
    [("auto", True, "bfloat16"), ("auto", False, "float32"), ("float32", True, "float32")],
)
def test_only_training_takes_a_cpus_bfloat16(given, has_bfloat16, training, monkeypatch):
    monkeypatch.setattr(layers, "cpu_has_bfloat16", lambda: has_bfloat16)
    config = ModelConfig(precision=given)
    assert layers.precision_of(layers.for_training(config)) == ("float32", training)
    assert layers.precision_of(config) == ("float32", "float32")


@pytest.mark.parametrize("rows", [1, 5, 20, 100])
def test_an_int8_product_is_numpys_and_depends_on_its_own_row_alone(rows):
    rng = np.random.default_rng(rows)
    kernel = rng.standard_normal((64, 48), np.float32) * rng.lognormal(0, 2, 48).astype("f")
    x = rng.standard_normal((rows, 64), np.float32) * rng.lognormal(0, 2, (rows, 1)).astype("f")
    rounded, exact = Quantized.of(kernel.T), x @ kernel
    size = np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(kernel, axis=0)
    assert np.abs((rounded.applied(x) - exact) / size).max() < 0.006
    assert np.abs((rounded.applied(x)[:1] - rounded.applied(x[:1])) / size[:1]).max() < 1e-6
    np.testing.assert_array_equal(rounded.applied(0 * x), 0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_embeddings": True, "qk_norm": False, "cross_radius": 0, "scan": True},
        {"block": "bert", "gbst": False, "head": "masked", "tie_embeddings": True},
    ],
    ids=["own", "tied", "masked"],
)
def test_an_int8_model_stays_near_the_exact_one(changes):
    config = ModelConfig(**SMALL_MODEL | changes)
    params = random_params(config)
    example = Example(np.arange(3, 40), np.arange(5, 8), target_positions=np.arange(3))
    rounded = quantize(config, params, param_declarations(config))
    assert not [path for path in flatten_dict(rounded) if "layers" in path and "kernel" in path]
    run = jax.jit(
        lambda params: Transformer(config).apply({"params": params}, pack([[example]], 40, 3))
    )
    assert 0 < np.linalg.norm(run(rounded) - run(params)) < 0.08 * np.linalg.norm(run(params))


@pytest.mark.slow
def test_a_run_loads_in_int8_and_cannot_train_in_it(pretrained, corpus, tmp_path):
    exact, rounded = (longchar.load(pretrained, precision=name) for name in (None, "int8"))
    texts, choices = sentences(3), ["the", "long"]
    np.testing.assert_allclose(rounded.score(texts, choices), exact.score(texts, choices), atol=0.2)
    assert rounded.generate(texts, 4)[0] == rounded.generate(texts[:1], 4)[0]
    with pytest.raises(UserError, match="int8 is for inference"):
        train(small_run(corpus) | {"model.precision": "int8"}, tmp_path)


@pytest.mark.parametrize("transpose", [None, "right"])
@pytest.mark.parametrize("shape", [(1,), (5,), (100,), (3, 1), (10, 8, 1), (2, 5)])
def test_a_matmul_of_any_shape_is_numpys_in_both_passes(shape, transpose):
    rng = np.random.default_rng(0)
    left, right, d_result = (
        rng.standard_normal(size, np.float32)
        for size in ((*shape, 7), (*shape[:-1], 7, 90), (*shape, 90))
    )
    turn = (lambda x: x.mT) if transpose else (lambda x: x)
    result, pull_back = jax.vjp(lambda a, b: matmul(a, turn(b), np.float32, transpose), left, right)
    expected = left @ right, d_result @ right.mT, left.mT @ d_result
    assert_trees_close((result, *pull_back(d_result)), expected, atol=1e-4)


def test_decoding_through_transposed_kernels_changes_nothing():
    config = ModelConfig(**SMALL_MODEL | {"block": "bert", "gated": True})
    model = Transformer(config).bind({"params": random_params(config)})
    batch = pack([[Example(np.arange(3, 20))], [Example(np.arange(9, 14))]], 20, 1)

    def first_logits(length, transposed):
        memory, state = model.start_decoding(batch, length)
        assert ("prepared" in memory.layers[0].params["mlp"]["up"]) == transposed
        return model.decode_step(memory, state, np.zeros(2, int), jax.numpy.array(0))[0]

    short, long = (jax.jit(first_logits, static_argnums=(0, 1))(n, n > 4) for n in (4, 100))
    np.testing.assert_allclose(long, short, atol=1e-5)
