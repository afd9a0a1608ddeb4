"""A whole training step, beside Hugging Face's models of the same width and depth."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
import transformers
from longchar.configs.models import preset

from benchmarks.bounds import matmuls_alone
from benchmarks.machine import OUR_TYPES, PEER_DEVICE, PEER_TYPES, eager_and_compiled
from benchmarks.timing import Row, compare, median_seconds
from longchar import vocabulary
from longchar.batch import Batch, pack
from longchar.cli.config_flags import read_config_flags
from longchar.config import RunConfig
from longchar.data.corruption import SpanCorruption
from longchar.data.python_docs import python_docs
from longchar.data.tokenizer import ByteTokenizer
from longchar.mesh import make_mesh
from longchar.models.config import ModelConfig
from longchar.models.flops import training_flops
from longchar.training.objectives import objective_for
from longchar.training.step import trainer_for

SHAPE: Any = {"width": 256, "heads": 4, "head_dim": 64, "mlp_width": 1024}
SHAPE |= {"encoder_layers": 6, "decoder_layers": 2, "remat": False, "scan": False}
MODEL = ModelConfig(**SHAPE)
PLAIN: Any = {"optimizer": {"name": "adamw", "transfer": False}, "train": {"next_byte_weight": 0}}
RADIUS_IN_BYTES = MODEL.radius[0] * MODEL.downsample


def corrupted(rows: int, length: int, mean_span: float = 20) -> Batch:
    spans, rng = SpanCorruption(0.15, mean_span, length), np.random.default_rng(0)
    text = np.frombuffer(b"\n".join(python_docs()), np.uint8)
    texts = np.resize(text, (rows * jax.device_count(), spans.raw_length))
    return pack(
        [spans.fill_row([row], 1, rng) for row in texts],
        length,
        spans.target_length,
        slots=MODEL.global_slots,
    )


def our_step(model: ModelConfig, batch: Batch, **changes: Any) -> Callable[[], Any]:
    """With the optimizer and the loss of `pretrain`, but for the `changes`."""
    config, mesh = RunConfig().updated(read_config_flags("pretrain:tiny", [])), make_mesh()
    config = dataclasses.replace(config, model=model).updated(changes)
    with jax.set_mesh(mesh):
        trainer = trainer_for(config, objective_for(config, ByteTokenizer()), mesh)
        state = trainer.init(0)

    def run() -> Any:
        nonlocal state
        with jax.set_mesh(mesh):
            state, _ = trainer.step(state, batch, 0, 1, 1e-3)
        return state

    return run


def peer_configs(length: int) -> dict[str, Any]:
    shared = {"vocab_size": vocabulary.VOCAB_SIZE, "d_model": MODEL.width, "use_cache": False}
    shared |= {"decoder_start_token_id": 0}
    t5: Any = shared | {"d_kv": MODEL.head_dim, "d_ff": MODEL.mlp_width, "num_heads": MODEL.heads}
    t5 |= {"num_layers": MODEL.encoder_layers, "num_decoder_layers": MODEL.decoder_layers}
    t5 |= {"dropout_rate": 0.0}
    led: Any = shared | {"attention_window": 2 * RADIUS_IN_BYTES, "dropout": 0.0}
    led |= {"activation_function": "relu", "max_encoder_position_embeddings": 2 * length}
    for stack in "encoder", "decoder":
        led[f"{stack}_layers"] = getattr(MODEL, f"{stack}_layers")
        led |= {f"{stack}_attention_heads": MODEL.heads, f"{stack}_ffn_dim": MODEL.mlp_width}
    configs = {
        "LongT5": transformers.LongT5Config(**t5, local_radius=RADIUS_IN_BYTES - 1),
        "LED": transformers.LEDConfig(**led),
    }
    # Full attention is hopeless well before it runs out of memory.
    return configs | ({"T5": transformers.T5Config(**t5)} if length <= 2048 else {})


def peer_steps(name: str, batch: Batch) -> dict[str, Callable[[], None]]:
    config = peer_configs(batch.inputs.shape[1])[name]
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).to(PEER_DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    inputs, targets = (
        torch.tensor(x).long().to(PEER_DEVICE) for x in (batch.inputs, batch.targets)
    )

    def run(module: Any) -> None:
        with torch.autocast(PEER_DEVICE, torch.bfloat16, enabled="bfloat16" in PEER_TYPES):
            loss = module(input_ids=inputs, labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return eager_and_compiled(name, model, run)


def _limit(model: ModelConfig, batch: Batch) -> dict[str, float]:
    """Those of the layers and the logits. GBST's and the optimizer's come on top."""
    rows, length = batch.inputs.shape
    flops = rows * training_flops(model, length, batch.targets.shape[1])
    return matmuls_alone(flops / jax.device_count(), OUR_TYPES[-1])


def step() -> Iterator[Row]:
    """Compiling takes minutes, so only LongT5 and the quickest eager peer are compiled."""
    for rows, length in (8, 1024), (3, 700):
        batch = corrupted(rows, length)
        steps = {name: peer_steps(name, batch) for name in peer_configs(length)}
        eager = median_seconds({name: both[name] for name, both in steps.items()})
        peers = steps["LongT5"] | steps[min(eager, key=eager.__getitem__)]
        ours = {"longchar": our_step(MODEL, batch)}
        yield from compare(
            f"Training step, {rows} x {length:,} bytes", ours, peers, _limit(MODEL, batch)
        )


def same_work() -> Iterator[Row]:
    """LongT5's own model in longchar, with its optimizer."""
    t5 = dataclasses.replace(preset("byte_t5_small"), **SHAPE, dropout=0.0, global_slots=0)
    model = t5.updated({"radius": (RADIUS_IN_BYTES - 1,), "activation": "relu", "gated": False})
    batch = corrupted(8, 1024)
    ours = {"longchar": our_step(model, batch, **PLAIN)}
    peers = peer_steps("LongT5", batch)
    yield from compare("LongT5's step, 8 x 1,024 bytes", ours, peers, _limit(model, batch))


def subwords() -> Iterator[Row]:
    """T5 gets as many tokens as its tokenizer makes of the same text, and its own mean span."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    sample = b"\n".join(python_docs())[:200_000]
    bytes_per_token = len(sample) / len(tokenizer.encode(sample.decode(errors="ignore")))
    t5 = dataclasses.replace(preset("byte_t5_small"), **SHAPE, vocab_size=32128)
    for rows, length in (8, 1024), (2, 4096):
        batch = corrupted(rows, length)
        tokens = round(batch.text_bytes[0] / bytes_per_token)
        inputs, _ = SpanCorruption(0.15, 3, length).lengths(tokens)
        yield from compare(
            f"Training step, {rows} x {length:,} bytes or {inputs} subwords",
            {"longchar": our_step(MODEL, batch, **PLAIN)},
            {"T5 in longchar": our_step(t5, corrupted(rows, inputs, 3), **PLAIN)},
        )


def long_step() -> Iterator[Row]:
    """The quickstart's model, on as many bytes in short rows as in one long row."""
    config = RunConfig().updated(read_config_flags("quickstart", []))
    steps = {
        f"{rows} x {length:,} bytes": our_step(
            config.model, corrupted(rows, length, config.data.mean_span)
        )
        for rows, length in ((1, 4096), (16, 4096), (1, 65536))
    }
    for name, seconds in median_seconds(steps).items():
        yield {"work": "The quickstart's step", "contender": name, "ms": 1000 * seconds}
