"""How a decode step's time grows with its rows on this device, learned from the steps that are run anyway."""

import math

import numpy as np

_KNOTS = np.log([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 8192])
_NOISE = 0.07**2  # the variance of the log of the ratio of two equal steps' times
_FIRST_SLOPE, _FIRST_DOUBT = 0.4, 0.3**2
_DRIFT = 1e-5  # doubt that each step adds


class StepCost:
    """Log time is piecewise linear in log rows, with slopes from 0 (bound by memory) to 1 (bound by arithmetic).

    Only the ratio of two successive steps is used, which cancels the length of the contexts and the machine's load.
    """

    def __init__(self, most_rows: int) -> None:
        logs = np.log(np.arange(most_rows + 1).clip(1))
        self._spans = logs[:, None].clip(_KNOTS[:-1], _KNOTS[1:]) - _KNOTS[:-1]  # [rows, pieces]
        self._slopes = np.full(len(_KNOTS) - 1, _FIRST_SLOPE)
        self._doubts = np.full(len(_KNOTS) - 1, _FIRST_DOUBT)
        self._last: tuple[int, float] | None = None
        self._steps = 0

    def note(self, rows: int, seconds: float) -> None:
        self._steps += 1
        if self._last and rows != self._last[0]:
            self._doubts = np.minimum(self._doubts + _DRIFT * self._steps, _FIRST_DOUBT)
            spans, self._steps = self._spans[rows] - self._spans[self._last[0]], 0
            variance = self._doubts @ spans**2 + _NOISE
            bound = 2 * math.sqrt(variance)  # anything beyond was another process's doing
            surprise = min(bound, max(-bound, math.log(seconds / self._last[1]) - self._slopes @ spans))
            gains = self._doubts * spans / variance
            self._slopes = (self._slopes + gains * surprise).clip(0, 1.5)
            self._doubts *= 1 - gains * spans
        self._last = (rows, seconds)

    def growth(self, rows: int, most_added: int) -> np.ndarray:
        """The time with 1 to `most_added` more rows, as multiples of the time with `rows`."""
        logs = self._spans[rows : rows + most_added + 1] @ self._slopes
        return np.exp(logs[1:] - logs[0])
