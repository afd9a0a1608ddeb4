"""The accelerator kernels. On a CPU, splash is interpreted, and XLA stands in for cuDNN.

`make check-accelerator` runs the same tests on the real kernel.
"""

import functools

import jax
import numpy as np
import pytest

from longchar import local_global_attention
from longchar.attention import backends, cudnn, splash
from longchar.attention.backends import Job, choose_backend
from longchar.attention.reference import reference_attention
from longchar.errors import UserError
from longchar.models import kernel_check
from longchar.models.config import ModelConfig
from tests.helpers import SMALL_MODEL, assert_trees_close
from tests.test_attention import qkv, random_pattern, value_and_gradients

PLATFORM = jax.default_backend()
STAND_INS = {
    "splash": functools.partial(
        splash.window_attention, kernel=functools.partial(splash.splash_kernel, interpret=True)
    ),
    "cudnn": functools.partial(cudnn.window_attention, kernel=jax.nn.dot_product_attention),
}
on_cpu = pytest.mark.skipif(PLATFORM != "cpu", reason="needs the stand-ins")


@pytest.fixture(params=STAND_INS)
def kernel(request, monkeypatch):
    name = request.param
    if PLATFORM == "cpu":
        monkeypatch.setitem(backends.BACKENDS, name, STAND_INS[name])
        monkeypatch.setattr(backends, "_obstacle", lambda *_: None)
    elif backends._KERNELS[PLATFORM] != name:
        pytest.skip(f"{name} does not run here")
    kernel_check._difference.cache_clear()
    with jax.default_matmul_precision("float32" if PLATFORM == "cpu" else "bfloat16"):
        yield name


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 42))
def test_a_kernel_equals_the_dense_oracle(kernel, seed):
    arrays, options = random_pattern(seed)
    options["causal"] = seed % 2 == 1
    if kernel == "splash":
        arrays.pop("relative_bias", None)
    ours = value_and_gradients(local_global_attention, arrays, options | {"backend": kernel})
    with jax.default_matmul_precision("float32"):
        expected = value_and_gradients(reference_attention, arrays, options)
    if PLATFORM == "cpu":
        assert_trees_close(ours[0], expected[0], atol=1e-5)
        assert_trees_close(ours[1], expected[1], atol=1e-4)
    for actual, right in zip(*map(jax.tree.leaves, (ours, expected)), strict=True):
        assert (
            np.linalg.norm(actual - right) <= 0.03 * np.linalg.norm(right) + 1e-4 * right.size**0.5
        )


def test_a_kernel_never_sees_the_future(kernel):
    options = {"radius": 9, "dilation": (1, 3), "causal": True, "backend": kernel}
    attend = functools.partial(local_global_attention, global_positions=np.array([[4, 151]]))
    arrays = qkv(1, 300)
    before = np.array(attend(*arrays, **options))
    for array in arrays:
        array[:, 151] += 5
    after = attend(*arrays, **options)
    np.testing.assert_array_equal(before[:, :151], after[:, :151])
    assert (before[:, 299] != after[:, 299]).any()


def test_a_sound_kernel_passes_the_check_before_training(kernel):
    config = ModelConfig(
        **SMALL_MODEL | {"precision": "bfloat16"}, attention=kernel, decoder_radius=(8,)
    )
    kernel_check.check_kernel(config)
    assert kernel_check._difference.cache_info().currsize == 2


def one_key_short(band, operands):
    return STAND_INS["cudnn"](band._replace(before=band.before - 1), operands)


def no_key_gradient(band, operands):
    return STAND_INS["cudnn"](band, operands._replace(key=jax.lax.stop_gradient(operands.key)))


@on_cpu
@pytest.mark.parametrize("kernel", ["cudnn"], indirect=True)
@pytest.mark.parametrize("faulty", [one_key_short, no_key_gradient, cudnn.window_attention])
def test_a_faulty_kernel_stops_the_run_and_names_the_way_out(kernel, monkeypatch, faulty):
    monkeypatch.setitem(backends.BACKENDS, kernel, faulty)
    config = ModelConfig(attention=kernel, precision="bfloat16", head="mean", radius=(256,))
    with pytest.raises(UserError, match=r"cudnn kernel (differs|failed).*model\.attention=xla"):
        kernel_check.check_kernel(config)


@on_cpu
@pytest.mark.parametrize(
    ("platform", "job", "name", "reason"),
    [
        ("cpu", Job(np.float32, 64, False), "xla", "no kernel"),
        ("tpu", Job(np.float32, 64, False), "splash", "TPU"),
        ("tpu", Job(np.float32, 64, True), "xla", "relative bias"),
        ("gpu", Job(np.float16, 64, True), "cudnn", "GPU"),
        ("gpu", Job(np.float32, 64, False), "xla", "float32"),
        ("gpu", Job(np.float16, 20, False), "xla", "head_dim"),
    ],
)
def test_the_platform_and_the_pattern_choose(platform, job, name, reason):
    chosen, why = choose_backend("auto", job, platform)
    assert (chosen, reason in why) == (name, True)
    if name == "xla":
        with pytest.raises(UserError, match="auto or xla"):
            choose_backend(backends._KERNELS.get(platform, "splash"), job, platform)
