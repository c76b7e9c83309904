"""Each running sample's settings and noise, and the results of a step."""

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.interface import Draw, Ops, RowCount
from rollout.protocol.params import SamplingParams
from rollout.protocol.plan import Drawn, Seat, Step

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_PLAIN = {Draw.TEMPERATURE: 0, Draw.PENALTY: 1, Draw.KEEP_LOGPROBS: 0}  # how prompt tokens are scored


def _mix(state: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


def uniforms(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A number in [0, 1) that depends on the seed and the position alone."""
    bits = _mix(_mix(seeds + _GOLDEN) + positions.astype(np.uint64) * _GOLDEN)
    return (bits >> np.uint64(11)) * 2.0**-53


def _wants_mask(params: SamplingParams) -> bool:
    return params.return_sampling_mask and params.filters


class Sampler:
    def __init__(self, ops: Ops, rows: RowCount, logits: Tensor, seen: Tensor) -> None:
        slots = len(logits)
        self._ops, self._rows, self._logits, self._seen = ops, rows, logits, seen
        self._params = [SamplingParams()] * slots
        self._settings = np.zeros((slots, len(Draw)))
        self._seeds = np.zeros(slots, np.uint64)
        self._draws = torch.zeros(slots, len(Draw), dtype=torch.float64, device=ops.device)
        self._tokens = torch.zeros(slots, dtype=torch.int32, device=ops.device)
        self._logprobs = torch.zeros(slots, device=ops.device)
        self._detailed: list[tuple[int, SamplingParams]] = []  # the outputs that need more than their token

    def seat(self, seat: Seat) -> None:
        slot, params = seat.slot, seat.params
        self._params[slot], self._seeds[slot] = params, seat.seed % 2**64
        filters = (params.temperature, params.top_k, params.top_p, params.min_p, params.repetition_penalty)
        self._settings[slot, : Draw.UNIFORM] = (*filters, bool(params.top_logprobs or _wants_mask(params)), slot)
        if seat.history:
            self._seen[slot] = 0
            self._seen[slot, seat.history] = 1

    def prepare(self, step: Step) -> None:
        slots = [step.slots[row] for row in step.output_sources]
        draws = self._settings[slots]
        draws[:, Draw.UNIFORM] = uniforms(
            self._seeds[slots], np.array([step.positions[r] for r in step.output_sources])
        )
        draws[:, Draw.FORCED] = step.forced
        if max(step.forced, default=-1) >= 0:
            for column, value in _PLAIN.items():
                draws[draws[:, Draw.FORCED] >= 0, column] = value
        self._detailed = [(int(i), self._params[slots[i]]) for i in draws[:, Draw.KEEP_LOGPROBS].nonzero()[0]]
        self._draws[: len(slots)] = torch.from_numpy(draws)

    def draw(self) -> None:
        """Part of the recorded step."""
        self._ops.sample(self._rows, self._logits, self._draws, self._seen, self._tokens, self._logprobs)

    def collect(self) -> Drawn:
        drawn = Drawn(self._tokens[: self._rows].tolist(), self._logprobs[: self._rows].tolist())
        for output, params in self._detailed:
            logprobs = self._logits[output]
            if params.top_logprobs:
                values, ids = logprobs.topk(min(params.top_logprobs, len(logprobs)))
                pairs = zip(ids.tolist(), values.tolist(), strict=True)
                drawn.top_logprobs[output] = {token: value for token, value in pairs if value > -np.inf}
            if _wants_mask(params):
                drawn.masks[output] = (logprobs > -np.inf).nonzero()[:, 0].tolist()
        return drawn
