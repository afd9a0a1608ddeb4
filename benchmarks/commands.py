"""Whole commands, start-up included, each in a new process."""

import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import longchar
from benchmarks.bounds import forward_flops, matmuls_alone
from benchmarks.machine import PEER_DEVICE, PEER_TYPES, PRECISIONS
from benchmarks.peers.finetune import BATCH_SIZE
from benchmarks.scale import measured
from benchmarks.timing import Row, median_seconds, ratios
from longchar.checkpoints.metrics_file import read_metrics
from longchar.data.python_docs import python_docs
from longchar.tasks.catalog import find_tasks

T5, ROBERTA = "google-t5/t5-small", "FacebookAI/roberta-base"
DEV_SETS = "glue/cola,glue/sst2,glue/mrpc,glue/stsb,glue/rte,glue/wnli"
# The default run scores and saves eight times, and this is up to the first.
FINETUNING_STEPS = 86
_ENCODE_A_BOOK = "import longchar; longchar.load('.').encode([open('book', 'rb').read().decode()])"


def python(*arguments: str, environment: Mapping[str, str] | None = None) -> str:
    return subprocess.check_output([sys.executable, *arguments], text=True, env=environment)


def _timed(folder: str, *arguments: str) -> tuple[float, str]:
    """The seconds and the output, with `folder` as the cache."""
    start = time.perf_counter()
    output = python(*arguments, environment=os.environ | {"LONGCHAR_CACHE": folder})
    return time.perf_counter() - start, output


def _with_scores(
    work: str, results: Mapping[str, tuple[float, float]], limit: Mapping[str, float]
) -> Iterator[Row]:
    seconds = {name: taken for name, (taken, _) in results.items()}
    for row in ratios(work, {**seconds, **limit}, ["transformers"]):
        yield row | {"score": results.get(row["contender"], [None])[-1]}


def evaluation(data_dir: str) -> Iterator[Row]:
    """Once each. The score is the mean over the tasks of their first metric."""
    tasks = find_tasks([DEV_SETS])
    splits = [(task, task.read("validation", data_dir)) for task in tasks]
    prompts = [[task.format(record.texts) for record in records] for task, records in splits]
    # Most labels are one subword and EOS.
    flops = sum(forward_flops(longchar.load(T5), [*itertools.chain(*prompts)], itertools.repeat(2)))

    def ours(folder: str, precision: str) -> tuple[float, float]:
        flags = f"--model={T5}", f"--tasks={DEV_SETS}", f"--data_dir={data_dir}"
        output = Path(folder, "results.json")
        more = f"--precision={precision}", f"--output={output}"
        seconds, _ = _timed(folder, "eval.py", *flags, *more)
        results = json.loads(output.read_text())
        return seconds, statistics.fmean(results[t.name][t.metrics[0]] for t in tasks)

    def peer(folder: str, dtype: str) -> tuple[float, float]:
        (path := Path(folder, "prompts.json")).write_text(json.dumps(prompts))
        command = "-m", "benchmarks.peers.evaluate", T5, dtype, PEER_DEVICE, str(path)
        seconds, answers = _timed(folder, *command)
        return seconds, statistics.fmean(
            task.score([r.label for r in records], [*map(task.output.from_text, own)])[
                task.metrics[0]
            ]
            for (task, records), own in zip(splits, json.loads(answers), strict=True)
        )

    for precision, dtype in zip(PRECISIONS, PEER_TYPES, strict=False):
        with tempfile.TemporaryDirectory() as folder:
            results = {"longchar, empty cache": ours(folder, precision)}
            results["transformers"] = peer(folder, dtype)
            results["longchar, again"] = ours(folder, precision)
        yield from _with_scores(f"eval.py, t5-small, {dtype}", results, matmuls_alone(flops, dtype))
    with tempfile.TemporaryDirectory() as folder:
        seconds, score = ours(folder, "int8")
    row = {"work": "eval.py, t5-small, int8", "contender": "longchar, empty cache"}
    yield row | {"ms": 1000 * seconds, "score": score}


def finetuning(data_dir: str) -> Iterator[Row]:
    """Once each, with scoring and a checkpoint at the end. The score is the accuracy."""
    [task] = find_tasks(["glue/mrpc"])
    splits = (task.read(split, data_dir) for split in ("train", "validation"))
    pairs = [[(record.texts, record.label) for record in records] for records in splits]
    keys = f"init_from={ROBERTA}", f"data.tasks={task.name}", f"train.steps={FINETUNING_STEPS}"
    flags = [f"--config.{key}" for key in (*keys, f"eval.every={FINETUNING_STEPS}")]
    with tempfile.TemporaryDirectory() as folder:
        command = "train.py", "--config=finetune", f"--data_dir={data_dir}"
        seconds, _ = _timed(folder, *command, f"--workdir={folder}/run", *flags)
        last = read_metrics(Path(folder, "run"))[-1]
        results = {"longchar": (seconds, last[f"eval/{task.name}/accuracy"])}
        (path := Path(folder, "pairs.json")).write_text(json.dumps(pairs))
        arguments = ROBERTA, PEER_TYPES[-1], PEER_DEVICE, str(path), str(FINETUNING_STEPS)
        seconds, accuracy = _timed(folder, "-m", "benchmarks.peers.finetune", *arguments)
        results["transformers"] = seconds, float(accuracy)
    model = longchar.load(ROBERTA)
    train, dev = (
        forward_flops(model, [" ".join(texts) for texts, _ in split], itertools.repeat(0))
        for split in pairs
    )
    flops = 3 * FINETUNING_STEPS * BATCH_SIZE * statistics.fmean(train) + sum(dev)
    work = f"Fine-tuning roberta-base on MRPC, {PEER_TYPES[-1]}"
    yield from _with_scores(work, results, matmuls_alone(flops, PEER_TYPES[-1]))


def start_up(book: Path | None) -> Iterator[Row]:
    show_help = functools.partial(python, "-m", "longchar", "--help")
    [seconds] = median_seconds({"": show_help}).values()
    yield {"work": "longchar --help", "ms": 1000 * seconds}
    with tempfile.TemporaryDirectory() as workdir:
        flags = "train.py", "--config=quickstart", f"--workdir={workdir}"
        python(*flags, "--config.train.steps=2")
        command = [sys.executable, *flags, "--config.train.log_every=1"]
        start = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr or [] if line.startswith("Step 3"))
            yield {
                "work": "A relaunch to its first step",
                "ms": 1000 * (time.perf_counter() - start),
            }
            process.kill()
        text = book.read_bytes() if book else b" ".join(python_docs())
        text = (text * (1 + 2**20 // len(text)))[: 2**20].decode(errors="ignore").encode()
        Path(workdir, "book").write_bytes(text.ljust(2**20))
        row = {"work": "Load the quickstart's model and encode 1,048,576 bytes"}
        yield row | measured("-c", _ENCODE_A_BOOK, folder=workdir)
