"""A step's tokens in fixed buffers, and the copies that fill them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.specs import AttentionSpec

PAGE_TOKENS = 32


class Run(IntEnum):
    """Columns of a step's table of runs. A run is the adjacent rows of one sequence, and each row is in one run.

    Several runs may have one source, which then stays as it is. No run reads or writes a state that another writes.
    """

    FIRST_ROW = 0
    NUM_ROWS = 1
    SOURCE = 2  # the recurrent state that it starts from, or -1 for zeros
    TARGET = 3  # where it leaves the state that follows its last row


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Copies an array to the device without waiting for the GPU. On CPU the result shares the array's memory."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def to_host(tensor: Tensor) -> Tensor:
    """Returns a copy on the host, made in stream order and without waiting for the GPU."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def upload(buffer: Tensor, values: np.ndarray) -> None:
    """Overwrites the start of a fixed buffer, in stream order."""
    if buffer.is_cpu:
        buffer.numpy()[: len(values)] = values
    elif len(values):
        buffer[: len(values)].copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)


def common_stride(*buffers: Tensor | None) -> int:
    """Returns the row stride of buffers that a kernel takes only one stride for."""
    (stride,) = {buffer.stride(0) for buffer in buffers if buffer is not None}
    return stride


class RowCount:
    """How many leading rows of a buffer the current step uses. Recorded programs read `on_device` when they run."""

    def __init__(self, device: torch.device, value: int = 0) -> None:
        self.on_device = torch.tensor([value], device=device)
        self.padded: int | None = None  # what ops cover instead while a graph is captured
        self._value = value

    def __index__(self) -> int:
        return self.padded or self._value

    def set(self, value: int) -> None:
        """Changes the count, on the device in stream order."""
        if value != self._value:
            self._value = value
            self.on_device.fill_(value)


class HostBatch(NamedTuple):
    """The host's copy of the fields of `Batch` that a step is planned from."""

    positions: np.ndarray
    slots: np.ndarray
    page_table: np.ndarray
    window_tables: Sequence[np.ndarray] | np.ndarray = ()  # of cache groups 1, 2 and so on
    run_table: np.ndarray = np.zeros((0, len(Run)), np.int32)  # only the runs in use
    state_targets: np.ndarray = np.zeros(0, np.int32)
    output_sources: np.ndarray = np.zeros(0, np.int32)

    def page_table_of(self, spec: AttentionSpec) -> np.ndarray:
        """Returns the page table of a layer's cache group."""
        return self.window_tables[spec.cache_group - 1] if spec.cache_group else self.page_table


@dataclass(frozen=True)
class Batch:
    """A step's tokens, one a row, in int32. Rows that share KV pages are read together when they are adjacent."""

    rows: RowCount
    tokens: Tensor  # [max_tokens]; -1 - i stands for drawn[i], which the host has not seen yet
    positions: Tensor  # [max_tokens]
    slots: Tensor  # [max_tokens]: which row of a page table is the token's sequence's
    policies: Tensor  # [max_tokens]: the number of the token's policy, which decides its adapter
    # [cache groups, max_running, max_pages]. Groups from 1 up give their pages back, so an entry that the slot's rows
    # cannot see is stale: its page has memory, but may hold any bits.
    page_tables: Tensor
    runs: RowCount  # 0 if the model has no recurrent state
    run_table: Tensor  # [max_running, len(Run)]; entries beyond `runs` are stale, and their states must not be touched
    state_targets: Tensor  # [max_tokens]: where the state after the row is stored, or -1; a run's last is its TARGET
    output_rows: RowCount
    output_sources: Tensor  # [max_running]: the rows that need logits
    drawn: Tensor  # [max_running]: the last step's tokens, until this one draws its own
    angle_offsets: Tensor  # [max_running]: the row of the RoPE table that `rotate` takes as the slot's position 0
    pairs: RowCount  # of a token and one of its experts
    top_k: int  # the experts of a token, or 0 without MoE

    @classmethod
    def empty(
        cls,
        device: torch.device,
        max_tokens: int,
        max_running: int,
        max_pages: int,
        top_k: int = 0,
        num_groups: int = 1,
    ) -> "Batch":
        """Allocates the buffers for steps of up to `max_tokens` tokens."""

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        return cls(
            rows=RowCount(device),
            tokens=zeros(max_tokens),
            positions=zeros(max_tokens),
            slots=zeros(max_tokens),
            policies=zeros(max_tokens),
            page_tables=zeros(num_groups, max_running, max_pages),
            runs=RowCount(device),
            run_table=zeros(max_running, len(Run)),
            state_targets=zeros(max_tokens) - 1,
            output_rows=RowCount(device),
            output_sources=zeros(max_running),
            drawn=zeros(max_running),
            angle_offsets=zeros(max_running),
            pairs=RowCount(device),
            top_k=top_k,
        )

    @property
    def page_table(self) -> Tensor:
        """The page table of group 0, which keeps every position."""
        return self.page_tables[0]

    @property
    def max_runs(self) -> int:
        """How many runs a launch has to cover. A CUDA graph's step may have one for each of its rows."""
        return min(self.rows.padded or int(self.runs), len(self.run_table))

    def page_table_of(self, spec: AttentionSpec) -> Tensor:
        """Returns the page table of a layer's cache group."""
        return self.page_tables[spec.cache_group]

    def load(self, host: HostBatch) -> None:
        """Takes on the next step's row counts, positions, slots and runs, in stream order."""
        self.rows.set(len(host.slots))
        self.pairs.set(len(host.slots) * self.top_k)
        upload(self.positions, host.positions)
        upload(self.slots, host.slots)
        self.runs.set(len(host.run_table))
        upload(self.run_table, host.run_table)
        upload(self.state_targets, host.state_targets)

    def token_ids(self) -> Tensor:
        """Returns the token of each row in use, with those that stand for `drawn` filled in."""
        tokens = self.tokens[: self.rows]
        return torch.where(tokens < 0, self.drawn[(-1 - tokens).clamp(min=0)], tokens)
