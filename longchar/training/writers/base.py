"""What a writer is: one place to which a run's numbers go."""

import abc
from collections.abc import Mapping
from pathlib import Path

from longchar.config import RunConfig


class Writer(abc.ABC):
    """Continues a run after step `start`. Only the first host has writers."""

    @abc.abstractmethod
    def __init__(self, workdir: Path, config: RunConfig, start: int) -> None: ...

    @abc.abstractmethod
    def add(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """Called before each checkpoint, and after most rows."""

    def close(self) -> None:
        self.flush()
