"""Estimates how much a sync has changed the weights, from a fixed random sample of their values."""

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.batch import to_device
from rollout.kernels.memory import Arena
from rollout.protocol.outputs import WeightChange

_SAMPLED_VALUES = 16384  # a share of 1% is then known to about a tenth of itself


def _sampled_indices(arena: Arena) -> dict[torch.dtype, Tensor]:
    """Draws places among the values of an arena's tensors. Each is an index into its bytes, viewed in a dtype."""
    sizes = np.array([tensor.numel() for tensor in arena.tensors])
    starts = np.array([(tensor.data_ptr() - arena.bytes.data_ptr()) // tensor.itemsize for tensor in arena.tensors])
    ends = sizes.cumsum()
    places = np.sort(np.random.default_rng(0).choice(ends[-1], min(_SAMPLED_VALUES, ends[-1]), replace=False))
    owners = ends.searchsorted(places, side="right")
    indices = starts[owners] + places - (ends - sizes)[owners]
    by_dtype = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in arena.tensors):
        has_dtype = np.array([tensor.dtype == dtype for tensor in arena.tensors])
        by_dtype[dtype] = to_device(indices[has_dtype[owners]], arena.bytes.device)
    return by_dtype


def _norm(values: np.ndarray) -> float:
    """Returns the Euclidean norm. `np.linalg.norm` would wake BLAS's threads, which then spin beside the next step."""
    return float(np.sqrt(np.square(values).sum()))


class ChangeMeter:
    """Keeps a sample of one set of weights on the host, so it needs neither the old weights nor a whole pass."""

    def __init__(self) -> None:
        self._blocks: list[tuple[int, torch.dtype]] = []  # of the arena that the indices are for
        self._indices: dict[torch.dtype, Tensor] = {}
        self._values: np.ndarray | None = None

    def measure(self, arena: Arena) -> WeightChange | None:
        """Returns the change since the last call, or None if that saw no weights of these shapes."""
        blocks = [(tensor.numel(), tensor.dtype) for tensor in arena.tensors]
        if blocks != self._blocks:
            self._blocks = blocks
            self._indices = _sampled_indices(arena)
            self._values = None
        parts = [arena.bytes.view(dtype).index_select(0, indices).cpu() for dtype, indices in self._indices.items()]
        old = self._values
        new = torch.cat([part.double() for part in parts]).numpy()
        self._values = new
        if old is None:
            return None
        num_values = np.count_nonzero((old != 0) | (new != 0))  # padding is zero in both
        norm = max(_norm(old), _norm(new))
        if not num_values:
            return WeightChange(share=0.0, relative_norm=0.0)
        return WeightChange(float(np.count_nonzero(old != new) / num_values), _norm(new - old) / norm)
