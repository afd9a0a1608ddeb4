"""Rehearses the first launch of `pretrain:base` on a CPU: its data path, with a small model.

  python -m benchmarks.rehearsal

A made-up C4 of 1,024 shards lies on a loopback server that adds 40 ms to each request. Two
processes start on it, with an empty cache and 256 file descriptors each. Then one host's pipeline
runs alone.
"""

import argparse
import contextlib
import gzip
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.slow_hub import Hub, serving
from longchar.checkpoints.metrics_file import read_metrics
from longchar.config_files import read_settings
from longchar.data.corpus import MAX_HELD_OUT_BYTES
from longchar.data.corruption import SpanCorruption
from longchar.data.pretraining import TrainingBatches
from longchar.data.python_docs import python_docs
from longchar.data.sources import open_corpora
from longchar.models.front_ends import alignment
from longchar.training.setup import resolve

SHARDS, OPEN_FILES = 1024, 256
SMALL_MODEL = [
    f"--config.model.{setting}"
    for setting in (
        *("width=16", "heads=1", "head_dim=8", "mlp_width=32", "ngram_rows=256", "radius=(4,)"),
        *("encoder_layers=1", "decoder_layers=1", "dilation=(1,)", "dilated_heads=0"),
        *("decoder_radius=(4,)", "cross_radius=4", "remat=False"),
    )
]
_STEPS = 600


def made_up_c4(shard_bytes: int, distinct: int = 4) -> dict[str, bytes]:
    """Documents of about 2 kB, as in C4. Shards recur, but those at the end have their own text."""
    words, rng = b" ".join(python_docs()).decode().split(), np.random.default_rng(0)

    def document() -> str:
        starts = rng.integers(len(words), size=rng.integers(1, 36))
        text = " ".join(word for start in starts for word in words[start : start + 20])
        return json.dumps({"text": text, "timestamp": "2019-04-25", "url": "example"}) + "\n"

    shards = [
        gzip.compress("".join(document() for _ in range(shard_bytes // 2200)).encode(), 1)
        for _ in range(distinct + 1)
    ]
    first_held_out = SHARDS - 1 - 2 * MAX_HELD_OUT_BYTES // shard_bytes
    return {
        f"en/c4-train.{at:05}-of-{SHARDS:05}.json.gz": shards[
            at % distinct if at < first_held_out else -1
        ]
        for at in range(SHARDS)
    }


def start(arguments: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[str]:
    limited = ["sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh", sys.executable]
    return subprocess.Popen(
        [*limited, *arguments],
        env={**os.environ, "JAX_PLATFORMS": "cpu", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@contextlib.contextmanager
def two_hosts(hub: Hub, workdir: Path, *flags: str) -> Iterator[list[subprocess.Popen[str]]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--hosts=2"
    command = ["-m", "longchar", "train", "--config=pretrain:base", f"--workdir={workdir}"]
    command += [*SMALL_MODEL, "--config.train.log_every=1", *flags, *cluster]
    hosts = [start([*command, f"--host={host}"], hub.environment) for host in range(2)]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def _first_step(hub: Hub, workdir: Path) -> float:
    began = time.monotonic()
    with two_hosts(hub, workdir) as hosts:
        while not read_metrics(workdir):
            if hosts[0].poll() is not None:
                sys.exit(hosts[0].communicate()[1])
            time.sleep(0.1)
        return time.monotonic() - began


def _pipeline() -> None:
    """The first host of two, in a process of its own."""
    config = resolve(read_settings("pretrain:base")).config
    data, size = config.data, config.train.batch_size
    maker = SpanCorruption(data.noise_density, data.mean_span, data.input_length)
    sampling = alignment(config.model), config.seed, size, range(size // 2)
    batches = TrainingBatches(open_corpora(data)[0], maker, *sampling, slots=16)
    for first in 0, _STEPS, 2 * _STEPS:
        began = time.monotonic()
        read = sum(int(batches[step].text_bytes.sum()) for step in range(first, first + _STEPS))
        speed = read / (time.monotonic() - began) / 1e6
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(
            f"Steps {first + 1} to {first + _STEPS}: {speed:.0f} MB/s, peak memory {memory:.2f} GB"
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rehearsal", description=__doc__)
    parser.add_argument("--shard_megabytes", type=int, default=32, help="of text; C4's have 800")
    parser.add_argument("--pipeline", action="store_true", help=argparse.SUPPRESS)
    if (flags := parser.parse_args()).pipeline:
        return _pipeline()
    files = made_up_c4(flags.shard_megabytes * 10**6)
    with serving(files) as hub, tempfile.TemporaryDirectory() as folder:
        os.environ["LONGCHAR_CACHE"] = f"{folder}/cache"
        print(f"The corpus has {sum(map(len, files.values())) / 1e9:.1f} GB, compressed")
        seconds = _first_step(hub, Path(folder, "run"))
        print(f"Step 1 ended after {seconds:.1f} s, with {hub.sent / 1e6:.0f} MB read")
        print(
            "".join(start(["-m", __spec__.name, "--pipeline"], hub.environment).communicate()),
            end="",
        )
        on_disk = sum(path.stat().st_size for path in Path(folder).rglob("*"))
        print(f"The run and the cache take {on_disk / 1e6:.1f} MB of disk")


if __name__ == "__main__":
    main()
