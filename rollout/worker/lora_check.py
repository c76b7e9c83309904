"""The self-check of the LoRA kernels. It runs with an engine's first adapter, so other engines never build them."""

import torch
from torch import Tensor

from rollout.kernels.batch import RowCount
from rollout.kernels.lora import Lora, LoraBounds, LoraFactors, LowRank, UpFactor
from rollout.kernels.ops import Ops
from rollout.kernels.reference import ReferenceOps
from rollout.kernels.specs import COPY_STATS_FIELDS, Weight
from rollout.protocol.errors import RolloutError

_POLICIES = [0, 0, 2, 1, 2, 0]  # by row. Policy 1 has no adapter
_RANKS = {0: 16, 2: 8}
_OFFSETS = [0, 4, 6]  # of two experts
_WIDTH = 64
_TOLERANCE = 3e-2  # of the largest value, which allows for bfloat16


class _Trial:
    """Runs one backend on seeded inputs, which are the same for every backend."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._generator = torch.Generator().manual_seed(0)
        self._num_rows = RowCount(ops.device, len(_POLICIES))

    def dense(self) -> Tensor:
        out = self._random(len(_POLICIES), _WIDTH)
        self._ops.add_lora(self._num_rows, self._random(len(_POLICIES), _WIDTH), self._update(num_experts=0), out)
        return out

    def experts(self) -> Tensor:
        ops = self._ops
        num_experts = len(_OFFSETS) - 1
        x = self._random(len(_POLICIES), _WIDTH)
        out = torch.zeros_like(x)
        offsets = self._ints(_OFFSETS)
        update = self._update(num_experts)
        weight = self._weight(num_experts * _WIDTH, _WIDTH, ops.weight_dtype)
        ops.grouped_lora_down(self._num_rows, x, offsets, None, update)
        ops.grouped_linear(self._num_rows, x, weight, offsets, out, update=update)
        return out

    def _update(self, num_experts: int) -> LowRank:
        ops = self._ops
        factors = {}
        for policy, rank in _RANKS.items():
            stacked_rank = rank * max(1, num_experts)
            up = UpFactor(slice(0, rank), self._weight(_WIDTH, stacked_rank, ops.activation_dtype), slice(0, _WIDTH))
            factors[policy] = LoraFactors(self._weight(stacked_rank, _WIDTH, ops.activation_dtype), [up])
        lora = Lora.empty(LoraBounds.of(factors, max(_POLICIES) + 1), ops.device)
        lora.load(factors)
        values = torch.zeros(len(_POLICIES), ops.lora_splits * lora.bounds.total_rank, device=ops.device)
        token_rows = self._ints(list(range(len(_POLICIES)))) if num_experts else None
        return LowRank(lora, self._ints(_POLICIES), token_rows, values)

    def _random(self, *shape: int) -> Tensor:
        """Returns values that are exact in every dtype."""
        values = torch.randint(-64, 64, shape, generator=self._generator) / 64
        return values.to(self._ops.device, self._ops.activation_dtype)

    def _ints(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._ops.device)

    def _weight(self, num_rows: int, width: int, dtype: torch.dtype) -> Weight:
        ops = self._ops
        shape = (num_rows, width)
        weight = Weight(torch.zeros(ops.weight_values(shape, dtype), dtype=dtype, device=ops.device), shape)
        copy_stats = torch.zeros(COPY_STATS_FIELDS, dtype=torch.int64, device=ops.device)
        ops.write_rows(weight, 0, self._random(*shape).to(dtype), 0, width, copy_stats)
        return weight


def check_lora_kernels(ops: Ops, has_experts: bool) -> None:
    """Raises if the kernels disagree with their reference. No step may be pending."""
    reference = ReferenceOps(torch.device("cpu"), ops.weight_dtype, torch.float32)
    for run in (_Trial.dense, _Trial.experts) if has_experts else (_Trial.dense,):
        expected = run(_Trial(reference))
        error = (run(_Trial(ops)).cpu().float() - expected).abs().max()
        if not error <= _TOLERANCE * expected.abs().max():  # so that NaN fails
            raise RolloutError(
                f"The LoRA kernels of {type(ops).__name__} disagree with their reference on {ops.device}. Check the "
                "driver and the versions of torch, Triton and Numba. kernels='reference' runs without them, slowly"
            )
