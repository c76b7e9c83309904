"""How long a decode step takes on this device, learned from the steps that are run anyway."""

import math
from typing import NamedTuple

import numpy as np

_KNOTS = np.log([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 8192])
_NUM_SLOPES = len(_KNOTS) - 1
_NOISE_VARIANCE = 0.07**2  # of the log of the ratio of two equal steps' times
_PRIOR_SLOPE = 0.4
_PRIOR_ATTENTION_COST = 1 / 8  # of a row's attending to a token, over that of reading the token from memory
_PRIOR_VARIANCES = np.array([*[0.3**2] * _NUM_SLOPES, 0.5**2, 1.0])
_DRIFT_VARIANCE = 1e-5  # that each step adds to a parameter's
_SIMILAR_KV_RATIO = 0.9


class StepSize(NamedTuple):
    """What a decode step's time depends on. A token counts once for each cache group."""

    rows: int
    kv_tokens: int  # the distinct tokens of KV that it reads
    attended_tokens: int  # the tokens that a row sees, summed over the rows


class StepCost:
    """An extended Kalman filter over the parameters of a step's time. The drafter owns it.

    The time has a term for each field of `StepSize`. The two for tokens are linear. The log of the one for rows is
    piecewise linear in log rows, with slopes from 0 (bound by memory) to 1 (bound by arithmetic). Only the ratio of two
    successive steps is used, which cancels the machine's load. The unit of time is that of one row without context.
    """

    def __init__(self, max_rows: int, kv_token_cost: float) -> None:
        """`kv_token_cost` is the first guess at what reading a token costs: its bytes over those of the weights."""
        log_rows = np.log(np.arange(max_rows + 1).clip(1))
        # [rows, segments]: how much of each segment lies below a number of rows.
        self._spans = log_rows[:, None].clip(_KNOTS[:-1], _KNOTS[1:]) - _KNOTS[:-1]
        self._guessed_token_costs = kv_token_cost * np.array([1, _PRIOR_ATTENTION_COST])
        # The slopes, and then the log of the factor by which each guess at a token's cost is off.
        self._parameters = np.array([*[_PRIOR_SLOPE] * _NUM_SLOPES, 0.0, 0.0])
        self._covariance = np.diag(_PRIOR_VARIANCES)
        self._last_step: tuple[StepSize, float] | None = None  # its size and seconds
        self._steps_since_update = 0
        self._tabulate()

    def time(self, rows: np.ndarray | int, kv_tokens: int, attended_tokens: np.ndarray | int) -> np.ndarray:
        """Returns the time of each of these steps."""
        reading, attending = self._token_costs
        times: np.ndarray = self._row_times[rows] + reading * kv_tokens + attending * attended_tokens
        return times

    def note(self, size: StepSize, seconds: float) -> None:
        """Takes the time of a decode step."""
        self._steps_since_update += 1
        if self._last_step:
            last_size, last_seconds = self._last_step
            less_kv, more_kv = sorted([size.kv_tokens, last_size.kv_tokens])
            if size.rows != last_size.rows or less_kv < _SIMILAR_KV_RATIO * more_kv:
                predicted_ratio = self.time(*size) / self.time(*last_size)
                gradient = self._gradient(size) - self._gradient(last_size)
                self._update(gradient, math.log(seconds / last_seconds / predicted_ratio))
        self._last_step = (size, seconds)

    def _tabulate(self) -> None:
        self._row_times = np.exp(self._spans @ self._parameters[:_NUM_SLOPES])
        self._token_costs = self._guessed_token_costs * np.exp(self._parameters[_NUM_SLOPES:])

    def _gradient(self, size: StepSize) -> np.ndarray:
        """Returns the derivative of a step's log time by each parameter."""
        by_slope = self._row_times[size.rows] * self._spans[size.rows]
        by_token_cost = self._token_costs * (size.kv_tokens, size.attended_tokens)
        gradient: np.ndarray = np.concatenate([by_slope, by_token_cost]) / self.time(*size)
        return gradient

    def _update(self, gradient: np.ndarray, residual: float) -> None:
        """Corrects the parameters, given by how much the log of a ratio of two times was underestimated."""
        room = (_PRIOR_VARIANCES - self._covariance.diagonal()).clip(0)
        self._covariance += np.diag(np.minimum(room, _DRIFT_VARIANCE * self._steps_since_update))
        self._steps_since_update = 0
        cross_covariance = self._covariance @ gradient
        variance = gradient @ cross_covariance + _NOISE_VARIANCE
        bound = 2 * math.sqrt(variance)  # anything beyond was another process's doing
        gains = cross_covariance / variance
        self._parameters += gains * min(bound, max(-bound, residual))
        self._parameters[:_NUM_SLOPES] = self._parameters[:_NUM_SLOPES].clip(0, 1.5)
        self._parameters[_NUM_SLOPES:] = self._parameters[_NUM_SLOPES:].clip(-5, 3)
        self._covariance -= np.outer(gains, cross_covariance)
        self._tabulate()
