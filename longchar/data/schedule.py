"""Which lane fills each row of each batch."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

_BITS = 12
_PERIOD = 1 << _BITS


class Schedule:
    """Gives each lane neighbouring rows, so that a host needs only a few of the lanes.

    The borders between lanes shift from step to step by less than a row, in an order that evens
    out quickly. So a lane has its share of the rows even if that is far below one in a batch.
    """

    def __init__(self, weights: Sequence[float], batch_size: int) -> None:
        borders = np.rint(np.cumsum([0, *weights]) / sum(weights) * batch_size * _PERIOD)
        shifts = np.array([int(f"{step:0{_BITS}b}"[::-1], 2) for step in range(_PERIOD)])
        self._starts = -((shifts[:, None] - borders.astype(np.int64)) // _PERIOD)
        self._so_far = np.pad(np.diff(self._starts).cumsum(0), ((1, 0), (0, 0)))

    def rows_before(self, step: int) -> Int[np.ndarray, "lanes"]:
        """How many rows each lane has given in the first `step` batches."""
        periods, within = divmod(step, _PERIOD)
        return periods * self._so_far[-1] + self._so_far[within]

    def sources(self, step: int, rows: Int[np.ndarray, "rows"]) -> list[tuple[int, int]]:
        """For each of these rows of a batch, its lane, and its number in that lane."""
        starts = self._starts[step % _PERIOD]
        lanes = np.searchsorted(starts, rows, "right") - 1
        numbers = self.rows_before(step)[lanes] + rows - starts[lanes]
        return list(zip(lanes.tolist(), numbers.tolist(), strict=True))

    def lanes_of(self, rows: Int[np.ndarray, "rows"]) -> list[int]:
        """The lanes that ever fill one of these rows."""
        earliest, latest = self._starts.min(0)[:-1, None], self._starts.max(0)[1:, None]
        return np.flatnonzero(((earliest <= rows) & (rows < latest)).any(1)).tolist()
