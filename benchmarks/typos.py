"""Scores a byteified model under typos, beside its parent and a spelling corrector before it.

  python -m benchmarks.typos --model=runs/bytes --data_dir=glue_data

Scores that the output folder already holds are not measured again.
"""

import argparse
import functools
import importlib.resources
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import symspellpy

from longchar.experiments.robustness import plot_noise_curves
from longchar.experiments.tables import Table
from longchar.inference.model import Model, load
from longchar.inference.prediction import evaluate_tasks
from longchar.tasks.catalog import find_tasks
from longchar.tasks.records import Record

TASKS = "glue/sst2", "glue/mrpc", "glue/qnli"
MISSPELLINGS = "misspellings"
MISSPELT_SHARE = 0.5
_WORD = re.compile(r"[A-Za-z]+")


@functools.cache
def _symspell() -> symspellpy.SymSpell:
    corrector, files = symspellpy.SymSpell(2), importlib.resources.files("symspellpy")
    corrector.load_dictionary(str(files / "frequency_dictionary_en_82_765.txt"), 0, 1)
    corrector.load_bigram_dictionary(str(files / "frequency_bigramdictionary_en_243_342.txt"), 0, 2)
    return corrector


@functools.cache
def _corrected_word(word: str) -> str:
    """`lookup_compound` also finds lost spaces. Word by word, it keeps punctuation and capitals."""
    if word.isupper() or len(word) < 2:
        return word
    best = word.lower()
    if best not in _symspell().words:
        best = _symspell().lookup_compound(best, 2)[0].term
    return best.capitalize() if word[0].isupper() else best


def corrected(text: str) -> str:
    return _WORD.sub(lambda word: _corrected_word(word[0]), text)


@functools.cache
def _misspellings() -> dict[str, list[str]]:
    """The mistakes that codespell's contributors have met in real text, by the right word."""
    found: dict[str, list[str]] = {}
    dictionary = importlib.resources.files("codespell_lib") / "data" / "dictionary.txt"
    for line in dictionary.read_text("utf-8").splitlines():
        wrong, _, right = line.partition("->")
        found.setdefault(right, []).append(wrong)
    return found


def misspelt(text: str, rng: np.random.Generator) -> str:
    def replacement(match: re.Match[str]) -> str:
        word, options = match[0], _misspellings().get(match[0].lower())
        if not options or rng.random() >= MISSPELT_SHARE:
            return word
        wrong = options[rng.integers(len(options))]
        return wrong.capitalize() if word[0].isupper() else wrong

    return _WORD.sub(replacement, text)


def accuracies(
    model: Model, noise: str, correct: Callable[[str], str], data_dir: str
) -> dict[str, float]:
    splits = []
    for task in find_tasks(TASKS):
        records, rng = task.read_labelled("validation", data_dir), np.random.default_rng(0)
        if noise == MISSPELLINGS:
            records = [Record(tuple(misspelt(t, rng) for t in r.texts), r.label) for r in records]
        else:
            records = task.with_noise(records, model.config.noise, float(noise))
        splits.append((task, [Record(tuple(map(correct, r.texts)), r.label) for r in records]))
    scores, _ = evaluate_tasks(model, splits, "choices")
    return {name: scores[name]["accuracy"] for name in TASKS}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.typos", description=__doc__)
    parser.add_argument("--model", help="the byteified model; without it, only the parent")
    parser.add_argument("--parent", default="google-t5/t5-small")
    parser.add_argument("--data_dir", default="", help="GLUE's folders")
    parser.add_argument("--noise", nargs="+", default=["0", "0.1", "0.2", MISSPELLINGS])
    parser.add_argument("--output", type=Path, default="runs/typos", help="a folder for results")
    flags = parser.parse_args()
    name = Path(flags.parent).name
    contenders: list[tuple[str, str, Callable[[str], str]]] = [
        (name, flags.parent, str),
        (f"SymSpell, then {name}", flags.parent, corrected),
        *([(f"{name}, byteified", flags.model, str)] if flags.model else []),
    ]
    flags.output.mkdir(parents=True, exist_ok=True)
    rows, opened = [], functools.lru_cache(maxsize=1)(load)
    for contender, source, correct in contenders:
        for noise in flags.noise:
            stem = re.sub(r"\W+", "-", f"{source} {correct.__name__} {noise}")
            if not (path := flags.output / f"{stem}.json").exists():
                scores = accuracies(opened(source), noise, correct, flags.data_dir)
                path.write_text(json.dumps(scores))
            scores = json.loads(path.read_text())
            mean = statistics.fmean(scores.values())
            rows.append({"model": contender, "noise": noise, **scores, "score": mean})
    print(Table(rows).markdown())
    panel = {"task": "SST-2, MRPC and QNLI", "metric": "mean accuracy"}
    curves = [r | panel | {"noise": float(r["noise"])} for r in rows if r["noise"] != MISSPELLINGS]
    plot_noise_curves(curves, flags.output / "typos.png")


if __name__ == "__main__":
    main()
