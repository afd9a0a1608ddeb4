"""Times longchar beside its peers, and writes a table and a plot."""

import argparse
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import transformers

from benchmarks import (
    attention,
    commands,
    encoding,
    features,
    gbst,
    generation,
    machine,
    pipeline,
    scale,
    step,
)
from benchmarks.timing import Row
from longchar.experiments.plots import plot_to
from longchar.experiments.tables import Table


def plot_lengths(rows: list[Row], path: Path) -> None:
    with plot_to(path, 8, 3.2) as figure:
        for index, (key, label) in enumerate([("ms", "time (ms)"), ("peak MB", "memory (MB)")], 1):
            axes = figure.add_subplot(1, 2, index, xlabel="positions", ylabel=label)
            for name in dict.fromkeys(row["contender"] for row in rows):
                points = [(row["length"], row[key]) for row in rows if row["contender"] == name]
                axes.plot(*zip(*points, strict=True), "o-", label=name)
            axes.set(xlim=0, ylim=0)
        axes.legend(frameon=False)
        figure.suptitle("Attention, forward and backward")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="the benchmarks to run; by default all")
    parser.add_argument(
        "--data_dir", default="", help="GLUE's folders; by default TFDS downloads it"
    )
    parser.add_argument("--byteified", type=Path, help="a byteified model for `features`")
    parser.add_argument("--book", type=Path, help="a text file for `start_up` to encode")
    parser.add_argument("--output", type=Path, default="runs/bench", help="a folder for results")
    flags = parser.parse_args()
    known: dict[str, Callable[[], Iterator[Row]]] = {
        run.__name__: run
        for run in (
            *(attention.attention, attention.dilation, attention.lengths, attention.long_attention),
            *(
                gbst.gbst,
                step.step,
                step.same_work,
                step.subwords,
                step.long_step,
                pipeline.pipeline,
            ),
            *(encoding.encode, generation.generate, scale.scale),
        )
    }
    known["start_up"] = functools.partial(commands.start_up, flags.book)
    known["evaluation"] = functools.partial(commands.evaluation, flags.data_dir)
    known["finetuning"] = functools.partial(commands.finetuning, flags.data_dir)
    known["features"] = functools.partial(features.features, flags.byteified)
    if unknown := set(flags.names) - set(known):
        parser.error(f"cannot run {', '.join(unknown)}; choose from {', '.join(known)}")

    transformers.logging.set_verbosity_error()
    logging.getLogger("longchar").setLevel(logging.ERROR)
    flags.output.mkdir(parents=True, exist_ok=True)
    sections = [f"{machine.description()}\n"]
    print(sections[0])
    for name in flags.names or known:
        rows = list(known[name]())
        sections.append(f"## {name}\n\n{Table(rows).markdown()}")
        print(sections[-1], flush=True)
        (flags.output / "results.md").write_text("\n".join(sections))
        if name == "lengths":
            plot_lengths(rows, flags.output / "lengths.png")


if __name__ == "__main__":
    main()
