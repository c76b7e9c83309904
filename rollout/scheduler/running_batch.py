"""The running sequences by slot, in arrays, so that planning their decode rows takes no work for each of them."""

import bisect
from typing import NamedTuple

import numpy as np

from rollout.scheduler.sequence import NO_SLOT, Sequence


class DecodeRows(NamedTuple):
    """The sequences that draw a token in the next step, in the order of their rows."""

    sequences: list[Sequence]
    slots: np.ndarray
    positions: np.ndarray


class RunningBatch:
    """Owns the slots, how far the sequence in each has been computed, and the order of rows. The scheduler calls it.

    Decoding sequences are kept sorted by their page tables, as a dictionary sorts words. All that share a prefix of any
    length are then adjacent, and attention reads those pages once for them. A sequence keeps the place at which it
    started to decode, since the pages that it gets later are new.
    """

    def __init__(self, max_running: int) -> None:
        self.by_id: dict[int, Sequence] = {}  # oldest first
        self.prefilling: list[Sequence] = []  # those with more than their last token to compute, oldest first
        self._free_slots = list(reversed(range(max_running)))

        # By slot:
        self.policies = np.zeros(max_running, np.int32)  # their numbers
        self._sequences = np.full(max_running, None, object)
        self._num_computed_tokens = np.zeros(max_running, np.int32)  # counting those of the planned steps
        self._max_computed_tokens = np.zeros(max_running, np.int32)

        # The decoding sequences, in the order of their rows:
        self._sorted_tables: list[tuple[int, ...]] = []
        self._sorted_slots = np.zeros(0, np.intp)

    def __len__(self) -> int:
        return len(self.by_id)

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def running_policies(self) -> list[int]:
        """Returns the policy's number of each sequence."""
        decoding: list[int] = self.policies[self._sorted_slots].tolist()
        return decoding + [sequence.policy.number for sequence in self.prefilling]

    def add(self, sequence: Sequence, num_cached_tokens: int) -> None:
        """Gives a slot to a sequence that has its pages. It starts as prefilling, behind its cached tokens."""
        slot = self._free_slots.pop()
        sequence.slot = slot
        self.by_id[sequence.id] = sequence
        self.prefilling.append(sequence)
        self._sequences[slot] = sequence
        self.policies[slot] = sequence.policy.number
        self._num_computed_tokens[slot] = num_cached_tokens
        self._max_computed_tokens[slot] = sequence.stop_length - 1  # its last token leads to no other

    def remove(self, sequence: Sequence) -> None:
        """Takes back a sequence's slot."""
        slot = sequence.slot
        if sequence in self.prefilling:
            self.prefilling.remove(sequence)
        else:
            is_other = self._sorted_slots != slot
            del self._sorted_tables[is_other.argmin()]
            self._sorted_slots = self._sorted_slots[is_other]
        del self.by_id[sequence.id]
        self._sequences[slot] = None
        self._free_slots.append(slot)
        sequence.slot = NO_SLOT

    def num_computed_tokens(self, sequence: Sequence) -> int:
        """Returns how many of a sequence's tokens have their KV stored, or will by the end of the planned step."""
        return self._num_computed_tokens.item(sequence.slot)

    def advance_prefill(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Notes how far a prefill has come. With at most its last token left, the sequence decodes from then on."""
        self._num_computed_tokens[sequence.slot] = num_computed_tokens
        if num_computed_tokens < len(sequence.tokens) - 1:
            return
        self.prefilling.remove(sequence)
        table = tuple(sequence.page_table.pages)
        row = bisect.bisect(self._sorted_tables, table)
        self._sorted_tables.insert(row, table)
        self._sorted_slots = np.concatenate([self._sorted_slots[:row], [sequence.slot], self._sorted_slots[row:]])

    def sort_rows(self) -> None:
        """Sorts all rows again, after pages have moved."""
        entries = sorted((tuple(self._sequences[slot].page_table.pages), slot) for slot in self._sorted_slots)
        self._sorted_tables = [table for table, _ in entries]
        self._sorted_slots = np.array([slot for _, slot in entries], np.intp)

    def decode_rows(self, is_wanted: np.ndarray | None, idle_slots: list[int]) -> DecodeRows:
        """Returns a row for each decoding sequence that is not idle and is not drawing its last token already.

        `is_wanted` says, by a policy's number, whether its sequences count. With None, all do.
        """
        slots = self._sorted_slots
        positions = self._num_computed_tokens[slots]
        goes_on = positions < self._max_computed_tokens[slots]
        if is_wanted is not None:
            goes_on &= is_wanted[self.policies[slots]]
        if idle_slots:
            goes_on &= ~np.isin(slots, idle_slots)
        slots = slots[goes_on]
        return DecodeRows(self._sequences[slots].tolist(), slots, positions[goes_on])

    def advance_decodes(self, rows: DecodeRows) -> None:
        """Counts these rows as computed."""
        self._num_computed_tokens[rows.slots] = rows.positions + 1

    def advance_by_draft_token(self, sequence: Sequence) -> None:
        """Counts the row of an accepted draft token as computed."""
        self._num_computed_tokens[sequence.slot] += 1
