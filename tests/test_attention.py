import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longchar import global_positions_from_mask, local_global_attention
from longchar.attention.anchored import anchored_attention
from longchar.attention.dropout import Dropout, dense_keep_factors
from longchar.attention.global_rows import FoldedGlobalQKV
from longchar.attention.reference import reference_attention
from tests.helpers import assert_trees_close


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def qkv(batch, length, heads=2, dim=8):
    return tuple(normal(np.random.default_rng(0), 3, batch, length, heads, dim))


def random_pattern(seed, dim=8):
    rng = np.random.default_rng(seed)
    batch, heads, slots = 2, 3, 4
    length = int(rng.integers(*[(1, 70), (130, 300), (520, 700)][seed % 3]))
    arrays = dict(
        zip(("query", "key", "value"), normal(rng, 3, batch, length, heads, dim), strict=True)
    )
    options = {
        "radius": [None, 0, 3, 17, 70, 200][rng.integers(6)],
        "dilation": [1, 1, 2, (1, 1, 3), (5, 2, 5)][rng.integers(5)],
        "causal": bool(rng.integers(2)),
        "scale": [None, 0.2][rng.integers(2)],
    }
    if rng.random() < 0.7:
        segments = np.sort(rng.integers(1, 4, (batch, length)))
        options["segment_ids"] = segments * (
            np.arange(length) < rng.integers(length + 1, size=(2, 1))
        )
    if rng.random() < 0.7:
        positions = rng.integers(length, size=(batch, slots))
        positions[0, 1], positions[1, 2] = positions[0, 0], -1
        options["global_positions"] = positions
        if rng.random() < 0.6:
            keys_values = normal(rng, 2, batch, length, heads, dim)
            arrays["global_qkv"] = (normal(rng, batch, slots, heads, dim), *keys_values)
    if rng.random() < 0.5:
        arrays["relative_bias"] = normal(rng, heads, 2 * int(rng.integers(1, 40)) + 1)
    return arrays, options


def value_and_gradients(attention, arrays, options):
    @jax.jit
    def run(arrays):
        output, pull_back = jax.vjp(lambda arrays: attention(**arrays, **options), arrays)
        return output, pull_back(normal(np.random.default_rng(1), *output.shape))

    return run(arrays)


@pytest.mark.parametrize("seed", range(30))
def test_equals_the_dense_oracle(seed):
    arrays, options = random_pattern(seed)
    output, gradients = value_and_gradients(local_global_attention, arrays, options)
    expected, expected_gradients = value_and_gradients(reference_attention, arrays, options)
    np.testing.assert_allclose(output, expected, atol=1e-5, rtol=0)
    close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0)
    jax.tree.map(close, gradients, expected_gradients)


@pytest.mark.parametrize("length", [1, 3, 7, 8, 9, 17])
def test_lengths_around_the_window_equal_jax_attention(length):
    arrays = qkv(1, length)
    expected = jax.nn.dot_product_attention(*arrays, local_window_size=(4, 4))
    np.testing.assert_allclose(local_global_attention(*arrays, radius=4), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("dilation", "seen"), [(1, [98, 99, 100, 101, 102]), (3, [94, 97, 100, 103, 106])]
)
def test_radius_two_sees_five_keys(dilation, seen):
    query, key, value = qkv(1, 300)
    attend = functools.partial(local_global_attention, radius=2, dilation=dilation)
    gradient = jax.grad(lambda key: attend(query, key, value)[0, 100].sum())(key)
    assert np.flatnonzero(np.abs(gradient).sum((0, 2, 3))).tolist() == seen


def test_rows_with_different_numbers_of_globals_are_independent():
    arrays = qkv(3, 40)
    positions = np.array([[-1, -1, -1], [7, -1, -1], [0, 20, 39]])
    together = local_global_attention(*arrays, radius=2, global_positions=positions)
    for row, count in enumerate([0, 1, 3]):
        alone = local_global_attention(
            *(array[[row]] for array in arrays), radius=2, global_positions=positions[[row], :count]
        )
        np.testing.assert_allclose(together[row], alone[0], atol=1e-6)


def test_a_global_flag_on_padding_is_ignored():
    attend = functools.partial(
        local_global_attention, *qkv(1, 12), radius=2, segment_ids=np.array([[1] * 8 + [0] * 4])
    )
    flagged = attend(global_positions=np.array([[10]]))
    np.testing.assert_allclose(flagged, attend(), atol=1e-6)
    assert not flagged[0, 8:].any()


@pytest.mark.parametrize("length", [32, 200])
def test_short_and_empty_rows_stay_finite(length):
    segments = (np.arange(length) < np.array([[2], [length], [0]])).astype(int)
    arrays = dict(zip(("query", "key", "value"), qkv(3, length), strict=True))
    options = {"radius": 2, "segment_ids": segments, "global_positions": np.zeros((3, 1), int)}
    results = value_and_gradients(local_global_attention, arrays, options)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


@pytest.mark.parametrize("length", [40, 400])
def test_causal_outputs_ignore_the_future_bit_for_bit(length):
    t = length // 2
    options = {"radius": 5, "dilation": (1, 2), "global_positions": np.array([[3, t, t + 1]])}
    arrays = np.array(qkv(1, length))
    before = np.array(local_global_attention(*arrays, causal=True, **options))
    arrays[:, :, t + 1] += 1
    after = local_global_attention(*arrays, causal=True, **options)
    np.testing.assert_array_equal(before[:, : t + 1], after[:, : t + 1])
    assert (before[:, t + 1] != after[:, t + 1]).all()


def test_folded_global_projections_equal_applied_ones():
    rng = np.random.default_rng(0)
    inputs, query, bias = normal(rng, 2, 50, 12), normal(rng, 2, 2, 2, 8), normal(rng, 2, 8)
    kernels = normal(rng, 2, 12, 2, 8) / 3
    key, value = np.einsum("blw,nwhd->nblhd", inputs, kernels)
    options = {"radius": 3, "global_positions": np.array([[0, 30], [9, -1]])}
    folded = FoldedGlobalQKV(query, inputs, *kernels, bias)
    np.testing.assert_allclose(
        local_global_attention(*qkv(2, 50), global_qkv=folded, **options),
        reference_attention(*qkv(2, 50), global_qkv=(query, key + bias, value + bias), **options),
        atol=1e-5,
    )


def test_bfloat16_keeps_its_type_and_stays_close():
    arrays = [jnp.asarray(array, jnp.bfloat16) for array in qkv(1, 400, dim=16)]
    output = local_global_attention(*arrays, radius=100)
    expected = reference_attention(*(array.astype(jnp.float32) for array in arrays), radius=100)
    assert output.dtype == jnp.bfloat16
    np.testing.assert_allclose(output.astype(jnp.float32), expected, atol=0.01)


def test_moving_global_positions_compiles_nothing():
    attend = functools.partial(local_global_attention, *qkv(1, 33), radius=2)
    first = attend(global_positions=np.array([[0, -1]]))
    with jax.no_tracing():
        moved = attend(global_positions=np.array([[5, 30]]))
    assert not np.allclose(first, moved)


def compiled_gradient(attention, length, **options):
    array = jax.ShapeDtypeStruct((1, length, 4, 32), jnp.float32)
    gradient = jax.grad(lambda *arrays: attention(*arrays, **options).sum(), (0, 1, 2))
    return jax.jit(gradient).lower(array, array, array).compile()


def test_memory_is_linear_in_length():
    options = {"radius": 64, "dilation": (1, 1, 1, 2), "global_positions": np.array([[0, 5]])}
    short, long = (
        compiled_gradient(local_global_attention, length, **options).memory_analysis()
        for length in (2048, 20480)
    )
    assert long.temp_size_in_bytes <= 12 * short.temp_size_in_bytes


def test_an_input_shorter_than_the_window_costs_what_dense_attention_does():
    ours = compiled_gradient(local_global_attention, 50, radius=512).cost_analysis()
    dense = compiled_gradient(jax.nn.dot_product_attention, 50).cost_analysis()
    assert ours["flops"] <= 1.05 * dense["flops"]


def test_global_positions_from_mask():
    flags = np.array([[1, 0, 1, 1], [0, 0, 0, 0]], bool)
    assert global_positions_from_mask(flags, 4).tolist() == [[0, 2, 3, -1], [-1] * 4]
    with pytest.raises(ValueError, match="3 global positions but only 2 slots"):
        global_positions_from_mask(flags, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": -1}, "radius"),
        ({"dilation": (1, 2, 3)}, "2 heads"),
        ({"dilation": 0}, "dilation"),
        ({"backend": "fast"}, "unknown attention back end"),
        ({"global_positions": np.array([[9]])}, "outside an input of length 9"),
        ({"global_positions": np.ones((1, 9), bool)}, "integers"),
        ({"global_positions": np.array([[0, 1]]), "global_qkv": qkv(1, 1)}, "1 slots"),
        ({"segment_ids": np.ones((1, 8), int)}, "segment_ids"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        local_global_attention(*qkv(1, 9), **{"radius": 2, **options})


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("queries", [1, 150])
def test_anchored_attention_equals_a_dense_mask(seed, queries):
    rng = np.random.default_rng(seed)
    query, key, value = (rng.standard_normal((2, 2, n, 4), np.float32) for n in (queries, 700, 700))
    # Some rows crowd into one chunk, and some skip many.
    centres = np.sort((700 * rng.random((2, queries)) ** (1 + 3 * seed)).astype(int))
    anchors = np.where(rng.random((2, queries)) < 0.1, -1, centres)
    key_segments = np.tile(1 + np.arange(700) // 300, (2, 1))
    query_segments = 1 + centres // 300

    def dense(query, key, value):
        mask = abs(np.arange(700) - anchors[..., None]) <= 5
        mask &= (query_segments[..., None] == key_segments[:, None]) & (anchors[..., None] >= 0)
        return jax.nn.softmax(query @ key.mT, where=mask[:, None]) @ value

    def ours(*qkv):
        return anchored_attention(*qkv, anchors, query_segments, key_segments, 5)

    def both_passes(function):
        output, pull_back = jax.vjp(function, query, key, value)
        return output, pull_back(query)

    assert_trees_close(jax.jit(both_passes, static_argnums=0)(ours), both_passes(dense), atol=1e-4)


@pytest.mark.parametrize(
    ("length", "radius", "dilation"), [(24, 3, 1), (150, 5, 1), (301, 4, (1, 2))]
)
def test_dropout_drops_the_same_weights_in_both_passes(length, radius, dilation):
    """With one-hot values, the output shows the weights themselves."""
    rng = np.random.default_rng(0)
    query, key, d_output = rng.standard_normal((3, 2, length, 2, length), np.float32)
    value = np.broadcast_to(np.eye(length, dtype=np.float32)[:, None], query.shape)
    pattern = {"radius": radius, "dilation": dilation, "global_positions": np.array([[0], [9]])}
    dropout = {"dropout_rate": 0.25, "dropout_key": jax.random.key(0)}

    def dropped(*qkv):
        return local_global_attention(*qkv, **pattern, **dropout)

    weights, pull_back = jax.vjp(dropped, query, key, value)
    kept = np.asarray(weights) != 0

    def oracle(query, key, values):
        weights = reference_attention(query, key, value, **pattern) * kept / 0.75
        return jnp.einsum("bqhk,bkhd->bqhd", weights, values)

    expected, expected_pull_back = jax.vjp(oracle, query, key, value)
    np.testing.assert_allclose(weights, expected, atol=1e-5)
    for ours, theirs in zip(pull_back(d_output), expected_pull_back(d_output), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    attended = np.asarray(reference_attention(query, key, value, **pattern)) != 0
    assert kept.sum() / attended.sum() == pytest.approx(0.75, abs=0.04)
    neighbours = attended[..., 1:] & attended[..., :-1]
    both = (kept[..., 1:] & kept[..., :-1])[neighbours]
    assert both.mean() == pytest.approx(0.75**2, abs=0.06)


def test_dropouts_masks_have_their_rate_and_are_independent():
    keys = jax.random.split(jax.random.key(0))
    first, second = (np.array(dense_keep_factors(Dropout(0.25, k), (4, 300, 500))) for k in keys)
    np.testing.assert_allclose([(first == 0).mean(), first.mean()], [0.25, 1], atol=0.003)
    for other in second, *(np.roll(first, 1, axis) for axis in range(3)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.006
