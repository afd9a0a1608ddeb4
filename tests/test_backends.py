"""The accelerator kernels. On a CPU, those in Pallas are interpreted, and XLA stands in for cuDNN.

`make check-accelerator` runs the same tests on the real kernel.
"""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu

from longchar import local_global_attention
from longchar.attention import backends, cudnn, splash
from longchar.attention.backends import Chip, Job, choose_backend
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


def interpreting_mosaic():
    return mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams(detect_races=True))


@pytest.fixture(params=["splash", "hopper", "cudnn"])
def kernel(request, monkeypatch):
    name, context = request.param, contextlib.nullcontext()
    if PLATFORM == "cpu":
        monkeypatch.setattr(backends, "_obstacle", lambda *_: None)
        if name == "hopper":
            context = interpreting_mosaic()
        else:
            monkeypatch.setitem(backends.BACKENDS, name, STAND_INS[name])
    elif obstacle := backends._obstacle(name, Job(np.float16, 64, False), Chip.here()):
        pytest.skip(obstacle)
    kernel_check._difference.cache_clear()
    with context, jax.default_matmul_precision("float32" if is_exact(name) else "bfloat16"):
        yield name


def is_exact(kernel):
    return PLATFORM == "cpu" and kernel != "hopper"


def head_dim(kernel):
    return 64 if kernel == "hopper" else 8


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 42))
def test_a_kernel_equals_the_dense_oracle(kernel, seed):
    if (PLATFORM, kernel, seed % 3) == ("cpu", "hopper", 2):
        pytest.skip("too long for the interpreter")
    arrays, options = random_pattern(seed, head_dim(kernel))
    options["causal"] = seed % 2 == 1
    if kernel != "cudnn":
        arrays.pop("relative_bias", None)
    ours = value_and_gradients(local_global_attention, arrays, options | {"backend": kernel})
    with jax.default_matmul_precision("float32"):
        expected = value_and_gradients(reference_attention, arrays, options)
    if is_exact(kernel):
        assert_trees_close(ours[0], expected[0], atol=1e-5)
        assert_trees_close(ours[1], expected[1], atol=1e-4)
    for actual, right in zip(*map(jax.tree.leaves, (ours, expected)), strict=True):
        assert (
            np.linalg.norm(actual - right) <= 0.03 * np.linalg.norm(right) + 1e-4 * right.size**0.5
        )


def test_a_kernel_never_sees_the_future(kernel):
    options = {"radius": 9, "dilation": (1, 3), "causal": True, "backend": kernel}
    attend = functools.partial(local_global_attention, global_positions=np.array([[4, 151]]))
    arrays = qkv(1, 300, dim=head_dim(kernel))
    before = np.array(attend(*arrays, **options))
    for array in arrays:
        array[:, 151] += 5
    after = attend(*arrays, **options)
    np.testing.assert_array_equal(before[:, :151], after[:, :151])
    assert (before[:, 299] != after[:, 299]).any()


@pytest.mark.slow
def test_a_sound_kernel_passes_the_check_before_training(kernel):
    changes = {"precision": "bfloat16", "head_dim": head_dim(kernel), "attention": kernel}
    config = ModelConfig(**SMALL_MODEL | changes, decoder_radius=(8,))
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


@pytest.mark.parametrize(
    ("chip", "job", "name", "reason"),
    [
        (Chip("cpu"), Job(np.float32, 64, False), "xla", "no kernel"),
        (Chip("tpu"), Job(np.float32, 64, False), "splash", "TPU"),
        (Chip("tpu"), Job(np.float32, 64, True), "xla", "relative bias"),
        (Chip("gpu", 9), Job(np.float16, 64, True), "cudnn", "GPU"),
        (Chip("gpu", 7), Job(np.float16, 64, False), "xla", "Ampere"),
        (Chip("gpu", 9), Job(np.float32, 64, False), "xla", "float32"),
        (Chip("gpu", 9), Job(np.float16, 20, False), "xla", "head_dim"),
    ],
)
def test_the_chip_and_the_pattern_choose(chip, job, name, reason):
    chosen, why = choose_backend("auto", job, chip)
    assert (chosen, reason in why) == (name, True)
    for kernel in backends.BACKENDS.keys() - {"xla"} if name == "xla" else ():
        with pytest.raises(UserError, match="auto or xla"):
            choose_backend(kernel, job, chip)


@pytest.mark.parametrize(
    ("generation", "job", "kernels"),
    [
        (9, Job(np.float16, 64, False), ["cudnn", "hopper"]),
        (9, Job(np.float16, 64, True), ["cudnn"]),
        (9, Job(np.float16, 32, False), ["cudnn"]),
        (10, Job(np.float16, 64, False), ["cudnn"]),
    ],
)
def test_the_hopper_kernel_is_offered_only_where_it_runs(monkeypatch, generation, job, kernels):
    monkeypatch.setattr(Chip, "here", lambda: Chip("gpu", generation))
    assert backends.kernels_for(job) == kernels


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize(("dim", "causal"), [(64, False), (128, True)])
def test_the_hopper_kernels_lower_for_a_gpu(monkeypatch, dim, causal):
    monkeypatch.setattr(Chip, "here", lambda: Chip("gpu", 9))

    def total(*arrays):
        options = {"radius": 100, "dilation": 2, "causal": causal, "backend": "hopper"}
        return local_global_attention(*arrays, global_positions=np.array([[3]]), **options).sum()

    shapes = [jax.ShapeDtypeStruct((1, 3000, 2, dim), "bfloat16")] * 3
    traced = jax.jit(jax.grad(total, (0, 1, 2))).trace(*shapes)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("call @mosaic_gpu") == 4
