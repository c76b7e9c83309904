"""Arranges LoRA on experts as the engine takes it: two tensors for each packed tensor, however many experts it has.

    lora_A  [num_experts * lora_rank, in_features]
    lora_B  [out_features, num_experts * num_matrices * lora_rank]

Each is a `Merged` of zeros and the trainer's factors, so sharded factors are gathered as those of any update are.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout.protocol.errors import SyncError
from rollout.protocol.sync_commands import ExpertStack, Schema
from rollout.sync.sources.peft_updates import Block, Lora, Merged, ParameterLora, Update
from rollout.weights.lora import DOWN, UP, ExpertPlace, expert_place


def is_unmerged_on_experts(name: str, source: Merged, schema: Schema) -> bool:
    """Returns whether this is a LoRA on experts, for whose factors the schema has room."""
    place = expert_place(schema, name)
    return place is not None and place.stack + DOWN in schema.shapes and source.plain_lora is not None


class ExpertFactors:
    """Owns the factors of one sync's experts, from when their weights come until the last has come."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._blocks: dict[str, list[Update]] = defaultdict(list)  # by the name of the stacked factor
        self._ranks_used: Counter[tuple[str, int | None]] = Counter()  # by packed tensor and expert

    def add(self, name: str, source: Merged) -> None:
        """Takes the LoRA of a packed tensor, or of one matrix of one expert."""
        lora = source.plain_lora
        place = expert_place(self._schema, name)
        assert lora and place
        stack = self._schema.adaptable_experts[place.stack]
        if place.expert is None:
            assert isinstance(lora, ParameterLora)  # no layer has a weight of this name
            self._add_packed(name, stack, lora)
        else:
            self._add_matrix(name, place, stack, lora)
        if self._ranks_used[place.stack, None] and len(self._blocks[place.stack + DOWN]) > 1:
            raise SyncError(f"The adapter has factors both for {place.stack} and for single experts in it")

    def stacked(self) -> Iterator[tuple[str, Merged]]:
        """Yields the factors of every packed tensor."""
        for name, blocks in self._blocks.items():
            assert isinstance(blocks[0], Block)
            zeros = torch.zeros((), device=blocks[0].values.device).expand(self._schema.shapes[name])
            yield name, Merged(zeros, blocks)

    def _add_packed(self, name: str, stack: ExpertStack, lora: ParameterLora) -> None:
        # Some versions of PEFT take the outputs of an expert for its inputs. Each factor then does the other's job.
        are_swapped = lora.transposed not in (None, stack.is_interleaved)
        sizes = (lora.down.shape[1], lora.up.shape[0])
        in_features, num_outputs = reversed(sizes) if are_swapped else sizes
        expected = (stack.num_experts, stack.num_matrices * stack.out_features, stack.in_features)
        _check_shape(name, (lora.experts, num_outputs, in_features), expected)
        down, up = (lora.up, lora.down) if are_swapped else (lora.down, lora.up)
        self._add_block(name + DOWN, down, 0, 0, partial(_stacked_down, stack, are_swapped))
        self._add_block(name + UP, up, 0, 0, partial(_stacked_up, stack, are_swapped, lora.scale))
        self._ranks_used[name, None] += lora.lora_rank

    def _add_matrix(self, name: str, place: ExpertPlace, stack: ExpertStack, lora: Lora | ParameterLora) -> None:
        """An expert's gate and up matrices have a lora_A each, so each takes ranks in which the other has zeros."""
        assert place.expert is not None
        _check_shape(name, (lora.up.shape[0], lora.down.shape[1]), (stack.out_features, stack.in_features))
        lora_rank = self._schema.shapes[place.stack + DOWN][0] // stack.num_experts
        first_rank = self._ranks_used[place.stack, place.expert]
        first_row = place.expert * lora_rank + first_rank
        first_column = (place.expert * stack.num_matrices + place.matrix) * lora_rank + first_rank
        self._add_block(place.stack + DOWN, lora.down, first_row, 0, Tensor.float)
        self._add_block(place.stack + UP, lora.up, 0, first_column, lambda up: up.float() * lora.scale)
        self._ranks_used[place.stack, place.expert] += lora.lora_rank

    def _add_block(
        self, name: str, values: Any, first_row: int, first_column: int, arrange: Callable[[Tensor], Tensor]
    ) -> None:
        self._blocks[name].append(Block(values, arrange, first_row, first_column, self._schema.shapes[name][1]))


def _check_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise SyncError(f"Misshapen tensors: the adapter for {name} (got {list(shape)}, expected {list(expected)})")


def _stacked_down(stack: ExpertStack, are_swapped: bool, factor: Tensor) -> Tensor:
    """Takes PEFT's lora_A, which is [num_experts * lora_rank, in_features], or if they are swapped its lora_B."""
    if are_swapped:
        return factor.unflatten(1, (-1, stack.num_experts)).permute(2, 1, 0).flatten(0, 1)
    return factor


def _stacked_up(stack: ExpertStack, are_swapped: bool, scale: float, factor: Tensor) -> Tensor:
    """Takes PEFT's lora_B, which is [outputs, lora_rank * num_experts], or if they are swapped its lora_A."""
    if are_swapped:
        by_output = factor.unflatten(0, (stack.num_experts, -1)).permute(2, 0, 1)
    else:
        by_output = factor.unflatten(1, (-1, stack.num_experts)).mT  # [outputs, num_experts, lora_rank]
    if stack.is_interleaved:
        by_matrix = by_output.unflatten(0, (-1, stack.num_matrices)).transpose(1, 2)
    else:
        by_matrix = by_output.unflatten(0, (stack.num_matrices, -1)).permute(1, 2, 0, 3)
    return by_matrix.flatten(1).float() * scale
