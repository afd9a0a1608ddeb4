"""Times contenders in turn, so that a machine's slow moments hit all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

Contenders = Mapping[str, Callable[[], Any]]
Row = dict[str, Any]

MOST_ROUNDS = 7
ENOUGH_SECONDS = 3


def median_seconds(contenders: Contenders) -> dict[str, float]:
    """Each call is timed after one of its own, which compiles, and fills the caches."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(MOST_ROUNDS):
        for name, run in contenders.items():
            if sum(times[name]) < ENOUGH_SECONDS:
                seconds_of(run)
                times[name].append(seconds_of(run))
    return {name: statistics.median(samples) for name, samples in times.items()}


def seconds_of(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def compare(
    work: str, ours: Contenders, peers: Contenders, limit: Mapping[str, float] | None = None
) -> list[Row]:
    return ratios(work, {**median_seconds({**ours, **peers}), **(limit or {})}, list(peers))


def ratios(work: str, seconds: Mapping[str, float], peers: list[str]) -> list[Row]:
    """A row for each contender. Each of ours gets its ratio to the fastest peer."""
    best = min(seconds[name] for name in peers)
    return [
        {"work": work, "contender": name, "ms": 1000 * taken}
        | {"ratio": None if name in peers else best / taken}
        for name, taken in seconds.items()
    ]
