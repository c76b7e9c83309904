"""Weights with the updates that PEFT applies to them, and the maths of each kind of update.

An update sees its weight as a matrix of rows that are `width` values long. `apply` changes some of those rows in
place, given in float32, and is told the dtype that the trainer stores them in.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollout.sync.sources.fsdp import Sharded


@dataclass(frozen=True)
class Lora:
    """LoRA or DoRA on a layer. PEFT runs it beside the weight, so no part of it is lost to the weight's dtype."""

    down: Any  # lora_A: [rank, inputs]
    up: Any  # lora_B: [outputs, rank]
    scale: float
    magnitudes: Any = None  # DoRA's: [outputs]
    transposed: bool = False  # the weight is [inputs, outputs], as that of an embedding or a Conv1D is

    @property
    def width(self) -> int:
        return int(self.up.shape[0] if self.transposed else self.down.shape[1])

    @property
    def lora_rank(self) -> int:
        return int(self.down.shape[0])

    def apply(self, rows: Tensor, first_row: int, dtype: torch.dtype) -> None:
        own = slice(first_row, first_row + len(rows))
        left, right = (self.down.T, self.up.T) if self.transposed else (self.up, self.down)
        rows.addmm_(left[own].float(), right.float(), alpha=self.scale)
        if self.magnitudes is not None:
            rows *= (self.magnitudes[own].float() / rows.norm(dim=1))[:, None]


@dataclass(frozen=True)
class LoraBias:
    """The bias of lora_B, which is added to the layer's own."""

    bias: Any  # [outputs]
    scale: float
    width = 1

    def apply(self, rows: Tensor, first_row: int, dtype: torch.dtype) -> None:
        rows.add_(self.bias[first_row : first_row + len(rows), None].float(), alpha=self.scale)


@dataclass(frozen=True)
class ParameterLora:
    """LoRA from `target_parameters`. Where it has to be merged, that is done in the weight's dtype, as in PEFT."""

    down: Any  # lora_A: [experts * rank, inputs]
    up: Any  # lora_B: [outputs, rank * experts]
    scale: float
    experts: int  # 1 for a plain matrix
    transposed: bool | None = None  # PEFT takes each expert to be [inputs, outputs]; a saved adapter does not say

    @property
    def width(self) -> int:
        return int(self.up.shape[0] if self.transposed else self.down.shape[1])

    @property
    def lora_rank(self) -> int:
        return int(self.down.shape[0]) // self.experts

    def apply(self, rows: Tensor, first_row: int, dtype: torch.dtype) -> None:
        downs = self.down.unflatten(0, (self.experts, -1))  # [experts, rank, inputs]
        ups = self.up.unflatten(1, (-1, self.experts)).permute(2, 0, 1)  # [experts, outputs, rank]
        lefts, rights = (downs.mT, ups.mT) if self.transposed else (ups, downs)
        height = lefts.shape[1]
        done = 0
        while done < len(rows):
            expert, row = divmod(first_row + done, height)
            left = lefts[expert, row : row + len(rows) - done].to(dtype)
            right = rights[expert].to(dtype)
            rows[done : done + len(left)].addmm_(left.float(), right.float(), alpha=self.scale)
            done += len(left)
        rows.copy_(rows.to(dtype))


@dataclass(frozen=True)
class TrainedTokens:
    """Rows from `trainable_token_indices`. PEFT's forward pass casts them to the weight's dtype."""

    token_ids: Sequence[int]
    values: Any  # [tokens, hidden]

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    def apply(self, rows: Tensor, first_row: int, dtype: torch.dtype) -> None:
        places = torch.tensor(self.token_ids, device=rows.device) - first_row
        is_here = (places >= 0) & (places < len(rows))
        rows[places[is_here]] = self.values[is_here].to(dtype).float()


@dataclass(frozen=True)
class Block:
    """Puts a LoRA factor, once it is whole and `arrange` has made a matrix of it, in its place in a larger matrix."""

    values: Any
    arrange: Callable[[Tensor], Tensor]
    first_row: int
    first_column: int
    width: int  # of the larger matrix

    def apply(self, rows: Tensor, first_row: int, dtype: torch.dtype) -> None:
        skipped = first_row - self.first_row
        target = rows[max(0, -skipped) :, self.first_column :]
        block = self.arrange(self.values)[max(0, skipped) :][: len(target)]
        target[: len(block), : block.shape[1]] = block


Update = Lora | LoraBias | ParameterLora | TrainedTokens | Block


class Merged:
    """A weight, or a run of its values, with its updates. They are merged in float32, a few rows at a time."""

    def __init__(self, base: Any, updates: list[Update], start: int = 0) -> None:
        self.base = base
        self.updates = updates
        self.start = start  # how many values of the whole weight come before `base`
        self.shape = base.shape
        self.device = base.device

    @property
    def plain_lora(self) -> Lora | ParameterLora | None:
        """Its update, if that is a single LoRA, which the engine can apply without merging."""
        match self.updates:
            case [Lora(magnitudes=None) | ParameterLora() as lora]:
                return lora
        return None

    @property
    def needs_float32(self) -> bool:
        """Whether PEFT keeps an update apart from the weight. A small one survives merging only in float32."""
        return any(isinstance(update, Lora | LoraBias) for update in self.updates)

    @property
    def is_bare(self) -> bool:
        """Whether it stands for an update to a base that is not at hand."""
        return bool(self.device.type == "meta")

    def of_rows(self, base: Tensor, first_row: int) -> "Merged":
        """The same updates on `base`, which holds the rows of this one's base from `first_row` on."""
        return Merged(base, self.updates, self.start + first_row * self.shape[1:].numel())

    def __getitem__(self, rows: slice) -> Tensor:
        values = self.base[rows]
        width = self.updates[0].width
        first_row, before = divmod(self.start + (rows.start or 0) * self.shape[1:].numel(), width)
        after = -(before + values.numel()) % width
        # The engine keeps some matrices as vectors, whose runs start and end in mid-row. Padding also makes a copy.
        merged = functional.pad(values.flatten().float(), (before, after))
        with torch.autocast(self.device.type, enabled=False):
            for update in self.updates:
                update.apply(merged.view(-1, width), first_row, values.dtype)
        return merged[before : before + values.numel()].view(values.shape)


Source = Tensor | Sharded | Merged


def with_update(source: Source, update: Update) -> Merged:
    """Returns a weight with one more update."""
    if isinstance(source, Merged):
        return Merged(source.base, [*source.updates, update])
    return Merged(source, [update])


def convert_tensors(updates: list[Update], convert: Callable[[Any], Any]) -> list[Update]:
    """Returns the updates with `convert` applied to each of their tensors."""

    def converted(update: Update) -> Update:
        tensors = {name: value for name, value in vars(update).items() if isinstance(value, Tensor | Sharded)}
        return replace(update, **{name: convert(tensor) for name, tensor in tensors.items()})

    return [converted(update) for update in updates]
