"""What the LoRA ops take. Each row of a step has the adapter of its own policy, or none.

Kernels find an adapter's factors by their addresses in a table. So adapters of any ranks share a step, and one can be
added or replaced under a recorded graph.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.batch import upload
from rollout.kernels.specs import Weight

LORA_ALIGNMENT = 8  # the 16-bit values in one of a GPU's loads


class UpFactor(NamedTuple):
    """One weight's lora_B, with the columns that it reads and those that it adds to."""

    inputs: slice  # of what the parameter's down factor gives
    weight: Weight  # [outputs, lora_rank], or for experts [outputs, num_experts * num_matrices * lora_rank]
    outputs: slice  # of what the parameter gives


class LoraFactors(NamedTuple):
    """One adapter's factors for one parameter, in the activations' dtype."""

    down: Weight  # the lora_A of each fused weight or of each expert, stacked by rows
    ups: list[UpFactor]

    @property
    def total_rank(self) -> int:
        """How many values the down factor makes of one row."""
        return int(self.ups[-1].inputs.stop)


class Entry(IntEnum):
    """Columns of the int64 table that describes each `UpFactor` of each policy. One that is absent is all zeros."""

    DOWN = 0  # an address; it is the same in all of a policy's entries, as the next is
    TOTAL_RANK = 1
    UP = 2  # an address
    FIRST_RANK = 3
    RANK = 4
    FIRST_OUTPUT = 5
    NUM_OUTPUTS = 6


def _entries_of(factors: LoraFactors) -> Iterator[tuple[int, ...]]:
    for inputs, weight, outputs in factors.ups:
        down = (factors.down.data.data_ptr(), factors.total_rank)
        up = (weight.data.data_ptr(), inputs.start, inputs.stop - inputs.start)
        yield *down, *up, outputs.start, outputs.stop - outputs.start


class LoraBounds(NamedTuple):
    """All that a recorded graph knows of one parameter's adapters."""

    num_policies: int  # more than any policy's number
    num_ups: int
    total_rank: int
    num_outputs: int  # of one up factor
    is_aligned: bool  # LORA_ALIGNMENT divides every rank and every range of outputs

    @classmethod
    def of(cls, factors: Mapping[int, LoraFactors], num_policies: int) -> "LoraBounds":
        ups = [up for each in factors.values() for up in each.ups]
        edges = {edge for up in ups for edge in (up.inputs.stop, up.outputs.start, up.outputs.stop)}
        return cls(
            num_policies,
            num_ups=max(len(each.ups) for each in factors.values()),
            total_rank=max(each.total_rank for each in factors.values()),
            num_outputs=max(up.outputs.stop - up.outputs.start for up in ups),
            is_aligned=all(edge % LORA_ALIGNMENT == 0 for edge in edges),
        )


@dataclass(eq=False)
class Lora:
    """Every policy's factors for one parameter. It owns their table, whose address never changes."""

    bounds: LoraBounds
    table: Tensor  # [num_policies, num_ups, len(Entry)]
    factors: Mapping[int, LoraFactors] = field(default_factory=dict)  # by policy

    @classmethod
    def empty(cls, bounds: LoraBounds, device: torch.device) -> "Lora":
        shape = (bounds.num_policies, bounds.num_ups, len(Entry))
        return cls(bounds, torch.zeros(shape, dtype=torch.int64, device=device))

    def load(self, factors: Mapping[int, LoraFactors]) -> None:
        """Replaces the factors with others that are within the bounds, in stream order."""
        table = np.zeros(self.table.shape, np.int64)
        for policy, own in factors.items():
            table[policy, : len(own.ups)] = list(_entries_of(own))
        upload(self.table, table)
        self.factors = factors


class LowRank(NamedTuple):
    """LoRA's update to one product. `values` holds it halfway, between the down factors and the up factors."""

    lora: Lora
    policies: Tensor  # [tokens], int32
    token_rows: Tensor | None  # [rows], int32: the token behind each row of the product, if that is not the row itself
    values: Tensor  # float32: [rows, Ops.lora_splits * total_rank], or for experts [pairs, total_rank]
