"""What the step costs on many devices, and at long reach, counted from its compiled program."""

import json
import re
import types

import jax
import numpy as np
import optax
import pytest

import longchar
from longchar.attention import classes, cudnn, splash
from longchar.attention.window import Band, Operands
from longchar.batch import Example
from longchar.errors import UserError
from longchar.inference import batching
from longchar.mesh import make_mesh, place_devices
from longchar.models.config import ModelConfig
from longchar.models.weights import Declaration
from longchar.training.collectives import collectives_in
from longchar.training.optimizer import UpdateRule, make_optimizer
from tests.helpers import assert_trees_close, run_python, small_run, train, train_flags
from tests.test_training import column


def planned(*flags):
    lines = run_python("-m", "longchar", "plan", *flags).stdout.splitlines()
    return {line[:18].strip(): line[19:] for line in lines}


def first_number(text):
    return float(text.split()[0])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_muon_equals_optaxs(dtype, tolerance):
    rng, shapes = np.random.default_rng(0), {"wide": (3, 8, 20), "tall": (20, 8), "scale": (5,)}
    params, *gradients = (
        {k: rng.normal(size=s).astype("f") for k, s in shapes.items()} for _ in range(4)
    )
    matrix = Declaration("matrix", ("inputs", "outputs"))
    declared = {("wide",): matrix.stacked(), ("tall",): matrix}
    ours = make_optimizer(UpdateRule("muon", 0.1, 0.0, 1.0), 0.01, declared, dtype)
    axes = optax.contrib.MuonDimensionNumbers
    theirs = optax.contrib.muon(
        0.01,
        weight_decay=0.1,
        adam_b2=0.98,
        consistent_rms=0.2,
        muon_weight_dimension_numbers={"wide": axes(1, 2), "tall": axes(0, 1), "scale": None},
    )
    our_state, their_state = ours.init(params), theirs.init(params)
    for gradient in gradients:
        update, our_state = ours.update(gradient, our_state, params)
        expected, their_state = theirs.update(gradient, their_state, params)
        for name, right in expected.items():
            assert np.linalg.norm(update[name] - right) < tolerance * np.linalg.norm(right)


@pytest.mark.slow
def test_tensor_parallel_updates_equal_one_devices_and_gather_no_matrix():
    report = json.loads(run_python("-m", "tests.split_weights", devices=8).stdout)
    assert [row["shard"] for row in report.values()] == [[2, 64, 40], [2, 16, 80], [2, 32, 80]]
    for name, row in report.items():
        assert row["error"] < 2e-3, name
        assert not row["whole matrices gathered"], name


@pytest.mark.slow
def test_a_tensor_parallel_run_scores_and_resumes_on_any_mesh(pretrained, corpus, tmp_path):
    settings = small_run(corpus) | {"mesh.tensor": 2, "mesh.fsdp": 2, "train.steps": 6}
    run_python("train.py", *train_flags(settings, tmp_path), devices=8)
    assert longchar.load(tmp_path).encode(["text"])[0].shape == (3, 32)
    train(small_run(corpus), tmp_path)
    assert column(tmp_path, "train/loss") == pytest.approx(column(pretrained, "train/loss"), 1e-4)


@pytest.mark.slow
def test_the_base_presets_traffic_on_64_devices():
    plan = planned("--config=pretrain:base", "--devices=64")
    assert 0 < first_number(plan["optimizer"]) <= 0.3
    # Each weight's gradient, the n-gram table's included, is reduced once, and nothing else is.
    reduced = float(re.search(r"all-reduce ([\d.]+)", plan["communication"])[1])
    assert reduced == pytest.approx(4 * 270e6 / 1e9, abs=0.02)
    assert plan["bottleneck"] == "arithmetic"


@pytest.mark.slow
def test_plan_names_a_bottleneck_that_rules_out_the_assumed_utilization():
    plan = planned("--config=pretrain:tiny", "--devices=4", "--config.mesh.fsdp=2", "--device=v4")
    assert plan["parameters"] == "9,718,528"
    assert plan["mesh"] == "data 2, fsdp 2, sequence 1, tensor 1"
    assert plan["attention"].startswith("splash")
    # Weights and Adam's two moments of the n-gram table, halved.
    assert first_number(plan["memory per device"]) == pytest.approx(9.7e6 * 12 / 2e9, abs=0.01)
    assert (plan["bottleneck"], first_number(plan["input"])) == ("input", 25)
    assert first_number(plan["time"]) > 5 * float(plan["FLOPs per step"]) / (4 * 275e12 * 0.4)


@pytest.mark.slow
def test_plan_counts_the_masks_that_cudnn_is_given():
    flags = (
        "--config=pretrain:tiny",
        "--config.data.input_length=65536",
        "--config.train.batch_size=1",
    )
    with_cudnn, *others = (
        planned(*flags, "--config.model.radius=(4096,)", *more)["memory per device"]
        for more in (
            ["--device=h100"],
            ["--device=h100", "--config.model.attention=hopper"],
            ["--device=v5e"],
        )
    )
    masks = 16384 * 10240 * 2 / 1e9
    for other in others:
        scratch = [first_number(memory.partition("+")[2]) for memory in (with_cudnn, other)]
        assert scratch[0] > scratch[1] + masks


def test_collectives_in_loops_count_each_time():
    program = """%body (x: f32[2]) -> f32[2] {
  %a = (f32[2,3]{1,0}, bf16[4]{0}) all-reduce(%x, %y), replica_groups={{0,1}}, to_apply=%add
  %b = f32[9]{0} all-reduce(%x), replica_groups={{0},{1}}, to_apply=%add
  %c = f32[9]{0} all-gather(%x), replica_groups=mesh['data'=1,'fsdp'=2] {'data'}, dimensions={0}
}
ENTRY %main (x: f32[2]) -> f32[2] {
  %w = f32[2] while(%x), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"5"}}
}"""
    assert [one.size for one in collectives_in(program)] == [5 * (24 + 8)]


def test_only_data_goes_across_tpu_slices():
    class Chip(types.SimpleNamespace):
        platform, device_kind, core_on_chip, __hash__ = "tpu", "TPU v5 lite", 0, object.__hash__

    chips = [
        Chip(id=at, slice_index=at // 16, process_index=at // 4, coords=(at % 4, at // 4 % 4, 0))
        for at in range(32)
    ]
    placed = place_devices(chips, 0, 1, 2)
    assert placed.shape == (2, 8, 1, 2)
    assert [{chip.slice_index for chip in part.flat} for part in placed] == [{0}, {1}]
    with pytest.raises(UserError, match=r"16 device\(s\) of a slice"):
        place_devices(chips, 32, 1, 1)


def shapes_given_to_the_kernel(backend, radius, length):
    seen = []

    def kernel(query, key, *others, **options):
        seen.append((key.shape, others))
        return query

    array, segments = (
        jax.ShapeDtypeStruct((1, length, 1, 8), "f"),
        jax.ShapeDtypeStruct((1, length), "i"),
    )
    operands = Operands(array, array, array, segments, segments, None, None)
    jax.eval_shape(lambda given: backend(Band(radius, radius, 1.0), given, kernel=kernel), operands)
    return seen[0]


@pytest.mark.parametrize("radius", [64, 1024, 8192])
def test_cudnns_tiles_copy_each_key_a_few_times_at_any_reach(radius):
    (tiles, keys, *_), _ = shapes_given_to_the_kernel(cudnn.window_attention, radius, 1 << 17)
    assert tiles * keys <= 5.1 * 2**17


def test_splashs_mask_stops_growing_and_spells_out_only_the_blocks_on_the_band():
    masks = [
        shapes_given_to_the_kernel(splash.window_attention, 256, n)[1][2] for n in (2**15, 2**20)
    ]
    assert masks[0] == masks[1]
    blocks = [slice(at, at + 512) for at in range(0, masks[0].shape[0], 512)]
    assert sum(masks[0][rows, keys].size > 1 for rows in blocks for keys in blocks) < 3 * len(
        blocks
    )


@pytest.mark.parametrize("causal", [False, True])
def test_stretches_of_a_long_row_equal_the_whole(monkeypatch, causal):
    from longchar.attention import backends

    monkeypatch.setattr(classes, "_LEAST_STRETCH", 1)
    monkeypatch.setitem(
        backends.BACKENDS, "splash", classes.with_stretches_as_rows(backends.BACKENDS["xla"])
    )
    monkeypatch.setattr(backends, "_obstacle", lambda *_: None)
    qkv = np.random.default_rng(0).standard_normal((3, 2, 301, 2, 4), np.float32)
    pattern = {"segment_ids": np.tile(np.arange(301) // 120 + 1, (2, 1)), "causal": causal}
    pattern |= {"global_positions": np.array([[0, 130], [299, -1]]), "radius": 3}

    def both_passes(backend):
        attend = jax.value_and_grad(
            lambda x: (longchar.local_global_attention(*x, **pattern, backend=backend) ** 2).mean()
        )
        return attend(qkv)

    assert_trees_close(both_passes("splash"), both_passes("xla"), atol=1e-6)


def test_an_accelerator_evaluates_many_languages_with_few_programs(monkeypatch):
    monkeypatch.setattr(batching, "on_cpu", lambda: False)
    config, rng, shapes = ModelConfig(), np.random.default_rng(0), set()
    base = batching.Batcher(config, make_mesh(), weights=10**8)
    for count in [1024, *rng.integers(20, 33, 101)]:
        lengths = np.minimum(rng.lognormal(7.5, 1, count), 4096).astype(int) + 2
        examples = [
            Example(np.zeros(n), np.zeros(n * 753 // 4098)) for n in np.minimum(lengths, 4096)
        ]
        shapes |= {(len(batch.indices), *batch[1:]) for batch in base.batches(examples)}
    assert len(shapes) <= 2
