"""The table of cosines and sines that a step's rows are rotated by."""

import numpy as np
import torch

from rollout.kernels.batch import Batch, to_device, upload
from rollout.models.config import Rope
from rollout.protocol.step import NewSequence


class RopeTable:
    """Owns `cos_sin`, which is [positions, rotary_dim], and `batch.angle_offsets`. The model runner's thread runs it.

    A token's row of `cos_sin` is its position plus its slot's entry in `batch.angle_offsets`.
    """

    def __init__(self, rope: Rope, batch: Batch, max_model_len: int) -> None:
        self._rope = rope
        self._batch = batch
        self._max_model_len = max_model_len
        self._table_starts = np.zeros(len(batch.angle_offsets), np.int32)  # by slot: its offset outside a draft step
        self._has_stale_offsets = False
        device = batch.positions.device
        if rope.frequencies_at:  # each sequence has its own, so the table holds only the rows of the current step
            self._slot_frequencies = torch.zeros(len(batch.angle_offsets), len(rope.frequencies), device=device)
            self.cos_sin = torch.zeros(len(batch.positions), rope.rotary_dim, device=device)
        else:
            self.cos_sin = rope.table(max_model_len).to(device)

    def add_sequences(self, new_sequences: list[NewSequence]) -> None:
        """Notes which frequencies the slot of each new sequence has."""
        rope = self._rope
        if rope.frequencies_at:
            for sequence in new_sequences:
                is_long = rope.is_long(sequence.length)
                frequencies = rope.frequencies_at(sequence.max_length) if is_long else rope.frequencies
                self._slot_frequencies[sequence.slot].copy_(frequencies, non_blocking=True)
        elif rope.short_frequencies is not None:
            for sequence in new_sequences:
                self._table_starts[sequence.slot] = 0 if rope.is_long(sequence.length) else self._max_model_len
                self._has_stale_offsets = True

    def load(self, slots: np.ndarray, skipped_tokens: np.ndarray | None) -> None:
        """Sets the angles of the rows that the batch has been loaded with.

        In a draft step, each row's true position is its entry in `batch.positions` plus that in `skipped_tokens`.
        """
        if self._rope.frequencies_at:
            self._compute_angles(skipped_tokens)
        elif skipped_tokens is not None or self._has_stale_offsets:
            offsets = self._table_starts.copy()
            if skipped_tokens is not None:
                offsets[slots] += skipped_tokens
            upload(self._batch.angle_offsets, offsets)
            self._has_stale_offsets = skipped_tokens is not None

    def _compute_angles(self, skipped_tokens: np.ndarray | None) -> None:
        """Computes dynamic RoPE's table."""
        batch = self._batch
        positions = batch.positions[: batch.rows]
        slots = batch.slots[: batch.rows]
        true_positions = positions if skipped_tokens is None else positions + to_device(skipped_tokens, slots.device)
        angles = true_positions[:, None].float() * self._slot_frequencies[slots]  # [tokens, rotary_dim / 2]
        self.cos_sin[: batch.rows] = torch.cat([angles.cos(), angles.sin()], dim=1)
        # A sequence's rows are adjacent and in order, so all of them give the same offset.
        rows = torch.arange(len(slots), dtype=positions.dtype, device=positions.device)
        batch.angle_offsets[slots] = rows - positions
