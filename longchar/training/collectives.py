"""Counts what the devices send each other, from the text of a program compiled for CPUs.

That compiler widens bfloat16, and has an all-reduce where an accelerator's has a reduce-scatter.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|all-to-all|collective-permute)(?:-start)?\("
)
_ARRAY = re.compile(r"\b[a-z]+(\d*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|to_apply|\w+_computations?)=(\{.*?\}|%[\w.-]+)")


class Collective(NamedTuple):
    """`size` is in the bytes of its result on one device, times how often it runs in a step."""

    kind: str
    size: int
    source: str
    shapes: str


def collectives_in(program: str) -> list[Collective]:
    computations: dict[str, list[str]] = {}
    for line in program.splitlines():
        if header := re.match(r"(ENTRY )?(%[\w.-]+) .*\{$", line):
            lines = computations["entry" if header[1] else header[2]] = []
        elif line.startswith("  ") and computations:
            lines.append(line)

    def visit(name: str, times: int) -> Iterator[Collective]:
        for line in computations[name]:
            if found := _COLLECTIVE.search(line):
                shapes, kind = found.groups()
                if _is_alone(line):
                    continue
                source = re.search(r'op_name="(.*?)"', line)
                yield Collective(kind, times * _bytes(shapes), source[1] if source else "", shapes)
                continue
            trips = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
            for called in re.findall(r"%[\w.-]+", " ".join(_CALLED.findall(line))):
                yield from visit(called, times * (int(trips[1]) if trips else 1))

    return list(visit("entry", 1))


def _bytes(shapes: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sides.split(","))))
        for bits, sides in _ARRAY.findall(shapes)
    )


def _is_alone(line: str) -> bool:
    """Along a mesh axis of size 1, each group has a single device."""
    if on_mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"('\w+')=(\d+)", on_mesh[1]))
        return all(sizes.get(axis.strip()) == "1" for axis in on_mesh[2].split(","))
    return bool(re.search(r"replica_groups=(\{\{\d+\}|\[\d+,1\])", line))
