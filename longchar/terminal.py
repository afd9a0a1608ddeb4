"""The terminal: users' text must not act on it, and a command must not leave it silent."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator

from longchar.periodic import every

log = logging.getLogger(__name__)

SILENCE_SECONDS = 10.0

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# From the outermost to the innermost, which is the one to report.
_activities: list[str] = []


def printable(text: str) -> str:
    """The text on one line, with control characters spelt out."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class _Clock(logging.Handler):
    """Notes when the user last saw something happen."""

    last = 0.0

    def emit(self, record: object = None) -> None:
        self.last = time.monotonic()


_clock = _Clock()


@contextlib.contextmanager
def activity(description: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that brings the description up to date."""
    depth = len(_activities)

    def report(description: str) -> None:
        _activities[depth] = description

    _activities.append(description)
    try:
        yield report
    finally:
        del _activities[depth:]


def bar_has_moved() -> None:
    _clock.emit()


@contextlib.contextmanager
def reporting_silences(description: str) -> Iterator[None]:
    """For a command. A library call starts no thread, and reports nothing."""
    package = logging.getLogger("longchar")

    def break_silence() -> None:
        if time.monotonic() > _clock.last + SILENCE_SECONDS:
            log.info("Still %s", _activities[-1])

    _clock.emit()
    package.addHandler(_clock)
    try:
        with activity(description), every(SILENCE_SECONDS / 10, break_silence):
            yield
    finally:
        package.removeHandler(_clock)
