"""Checks what only a TPU or a GPU can show, and writes one report. It needs no network.

  python -m benchmarks.accelerator --output=accelerator-report.md

Each check is a process of its own, so that a crash or a hang is one more line of the report.
"""

import argparse
import getpass
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_PACKAGES = re.compile(
    r"jax.*|libtpu.*|nvidia-(cudnn|nccl).*|flax|optax|orbax.*|torch|transformers"
)
_DEVICES = (
    "import jax; print(jax.default_backend(), jax.device_count(), jax.devices()[0].device_kind)"
)
_SECONDS = 1800
_SHOWN_LINES = 30


class Check(NamedTuple):
    """`obstacle` says why it cannot run here."""

    title: str
    arguments: Sequence[str]
    obstacle: str = ""


def checks(folder: Path, devices: int, more_flags: Sequence[str]) -> Iterator[Check]:
    def lacking(*modules: str) -> str:
        missing = [name for name in modules if not importlib.util.find_spec(name)]
        return f"{' and '.join(missing)} not installed" if missing else ""

    def train(name: str, config: str, *settings: str) -> list[str]:
        command = ["-m", "longchar", "train", f"--config={config}", f"--workdir={folder / name}"]
        usual = "data.path=builtin:python-docs", "data.eval_path=", "train.log_every=20"
        return [*command, *(f"--config.{one}" for one in (*usual, *settings)), *more_flags]

    base, alone = ("pretrain:base", f"train.batch_size={32 * devices}"), "needs two devices"
    kernels = "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/test_backends.py"
    yield Check("The kernels against dense attention", kernels, lacking("pytest"))
    yield Check(
        "The base preset's utilization and evaluation", train("base", *base, "train.steps=60")
    )
    yield Check("A relaunch from the cache", train("base", *base, "train.steps=80"))
    for axis in "tensor", "sequence":
        command = train(axis, *base, "train.steps=20", f"mesh.{axis}=2")
        yield Check(f"mesh.{axis}=2", command, alone if devices % 2 else "")
    reach = "model.radius=(8192,)", "model.dilation=(1,)", "data.input_length=131072"
    rows = f"train.batch_size={devices}", "train.steps=2", "eval.max_examples=2"
    yield Check(
        "A radius of 8,192 at 32,768 positions", train("far", "pretrain:small", *reach, *rows)
    )
    timing = "-m", "benchmarks", "long_attention", f"--output={folder}"
    yield Check("Attention beside its peers", timing, lacking("torch", "transformers"))


def run(arguments: Sequence[str], folder: Path) -> tuple[str, str]:
    """The verdict, and the end of the output."""
    settings = {
        "LONGCHAR_TEST_PLATFORM": os.environ.get("JAX_PLATFORMS", ""),
        "HF_HUB_OFFLINE": "1",
    }
    settings |= {"LONGCHAR_CACHE": str(folder / "cache"), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    began = time.monotonic()
    with (log := folder / "log").open("w") as file:
        try:
            command, environment = [sys.executable, *arguments], os.environ | settings
            status = subprocess.call(
                command, stdout=file, stderr=file, env=environment, timeout=_SECONDS
            )
            verdict = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "FAILED by running out of time"
    lines = [line for line in log.read_text(errors="replace").splitlines() if line[:6] != "Still "]
    return f"{verdict} after {time.monotonic() - began:.0f} s", "\n".join(lines[-_SHOWN_LINES:])


def write_report(output: Path, results: Sequence[tuple[str, str, str]]) -> None:
    versions = {package.name: package.version for package in importlib.metadata.distributions()}
    used = ", ".join(
        f"{n} {v}" for n, v in sorted(versions.items()) if _PACKAGES.fullmatch(n or "")
    )
    lines = ["# longchar on an accelerator", "", f"Python {platform.python_version()}, {used}", ""]
    lines += [f"- {title}: {verdict}" for title, verdict, _ in results]
    for title, _, text in results:
        lines += (
            ["", f"## {title}", "", *(f"    {line}" for line in text.splitlines())] if text else []
        )
    # It is meant to be sent in.
    report = "\n".join(lines).replace(str(Path.cwd()), ".").replace(str(Path.home()), "~")
    for private, shown in (platform.node(), "HOST"), (getpass.getuser(), "USER"):
        report = re.sub(rf"\b{re.escape(private)}\b", shown, report)
    output.write_text(report + "\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--output", type=Path, default="accelerator-report.md")
    parser.add_argument("--only", default="", help="words in the titles of the checks to run")
    parser.add_argument("--allow_cpu", action="store_true", help="to try the checks themselves")
    flags, more_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        verdict, text = run(["-c", _DEVICES], folder := Path(name))
        found = re.search(r"^(cpu|gpu|tpu) (\d+) ", text, re.MULTILINE)
        if not found or (found[1] == "cpu" and not flags.allow_cpu):
            verdict, found = "FAILED, since JAX sees no accelerator", None
        write_report(flags.output, results := [("Devices", verdict, text)])
        for title, arguments, obstacle in (
            checks(folder, int(found[2]), more_flags) if found else ()
        ):
            if flags.only in title:
                outcome = (f"skipped: {obstacle}", "") if obstacle else run(arguments, folder)
                print(f"{title}: {outcome[0]}", flush=True)
                results.append((title, *outcome))
                write_report(flags.output, results)
    print(f"The report is {flags.output}")
    sys.exit("; ".join(f"{title}: {v}" for title, v, _ in results if "FAILED" in v) or None)


if __name__ == "__main__":
    main()
