"""Gives each sequence its recurrent state, and saves states for other sequences to resume from.

KV can be used up to any cached page, but a state holds one exact prefix. So states are saved where a later sequence is
likely to go on:

- before a prompt's last token, for its other samples;
- where a sample ends, for the next turn;
- a little before a prompt's end, for the next turn under a chat template that rewrites the answer;
- where a prompt parts from another, such as at the end of a system prompt;
- at the last two page boundaries of a sample with stop strings, since the frontend finds those a few steps late.

A saved state is indexed by the id that the KV cache manager has for its prefix, and is never written again. A sequence
resumes by reading it while storing to a state of its own, so nothing is copied. Once a later turn has resumed from one
of a sample's states, the others are the first to be evicted. An episode then keeps about one beside its own.
"""

from array import array
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from rollout.protocol.step import NO_STATE, StepPlan
from rollout.scheduler.config import LEAST_STATES, SchedulerConfig
from rollout.scheduler.kv_cache_manager import KVCacheManager, PrefixMatch
from rollout.scheduler.page_pool import PrefixId
from rollout.scheduler.sequence import Sequence
from rollout.scheduler.state_pool import SavedState, StatePool
from rollout.scheduler.waiting_queue import WaitingQueue

_TEMPLATE_TOKENS = 8  # at most this many, such as an opened <think>, end a prompt and are missing from the next turn's
_CHECKPOINTS = 2  # a stop string may end just before the latest


def _common_length(first: "array[int]", second: "array[int]") -> int:
    length = min(len(first), len(second))
    differs = np.array(first[:length]) != np.array(second[:length])
    return int(differs.argmax()) if differs.any() else length


@dataclass
class _Saves:
    """What one running sequence saves."""

    points: list[int]  # the lengths at which its prefill still has to save, ascending
    branch_points: set[int]  # those of them at which other prompts part from it
    template_point: int | None  # the one from which the next turn goes on if it lacks the end of this prompt
    is_rewritten: bool  # whether it lacks the end of the earlier turn's prompt, so that the next will lack its own
    turn: list[PrefixId] = field(default_factory=list)  # see `SavedState.turn`
    checkpoints: list[PrefixId] = field(default_factory=list)  # oldest first


class StateManager:
    """Owns the numbers of the recurrent states, and their part of the step that is being planned.

    It runs in the engine core's thread. A running sequence holds a reference to its own state, and one to its source if
    that is another. Only an admission has to find free states, so a sequence that runs never waits for one.
    """

    def __init__(self, limits: SchedulerConfig, kv_cache: KVCacheManager) -> None:
        self._limits = limits
        self._kv_cache = kv_cache
        self._pool = StatePool(limits.states)
        # The states that waiting sequences will resume from, by sequence id and with a reference each. Without that,
        # the turns at the head of the queue would evict the states of those behind them.
        self._reserved: dict[int, int] = {}
        self._least_free = max(LEAST_STATES, limits.states_at(limits.first_pages) // 8)  # while any are reserved

        # By slot:
        self._own = np.full(limits.max_running, NO_STATE, np.int32)
        self._sources = np.full(limits.max_running, NO_STATE, np.int32)  # as the planned steps leave the sequence
        self._saves: dict[int, _Saves] = {}
        self._draft_states: dict[int, deque[int]] = {}  # those after each of its draft tokens that is not accepted yet
        self._scratch_states: dict[int, int] = {}  # the one that its draft steps advance

        # Of the step that is being planned:
        self._row_sources: list[np.ndarray] = []
        self._row_targets: list[np.ndarray] = []
        self._held: list[int] = []  # it reads or saves these, so none may be given out as another run's target
        self._unfinished_prefixes: set[PrefixId] = set()  # it computes the ends of these
        self._superseded: list[PrefixId] = []  # after it, no later turn is likely to need these

    @property
    def num_free_states(self) -> int:
        """The number of states that no sequence uses. Some may hold saved ones."""
        return self._pool.num_free_pages

    @property
    def num_states_for_drafts(self) -> int:
        """The number of states that draft tokens may take, which leaves half of the free ones alone."""
        return self.num_free_states // 2

    @property
    def num_running_states(self) -> int:
        """The number of states that the running sequences hold between steps."""
        return len({*self._own.tolist(), *self._sources.tolist()} - {NO_STATE})

    # Admission.

    def match_prefix(self, tokens: "array[int]", max_tokens: int, cache_salt: Hashable) -> PrefixMatch:
        """Returns the longest prefix of `tokens[:max_tokens]` that has a saved state and its KV. It changes nothing."""
        kv_cache = self._kv_cache
        prefix = kv_cache.find_prefix(tokens, max_tokens, cache_salt)
        num_shared_tokens = len(prefix.pages) * self._limits.page_tokens
        for index in reversed(range(len(prefix.ids))):
            for tail_length in self._pool.tail_lengths(prefix.ids[index]):
                length = index * self._limits.page_tokens + tail_length
                match = kv_cache.match_exactly(prefix, tokens, length) if length <= max_tokens else None
                if match and (state := self._pool.state_after(match.end_id)) is not None:
                    is_ready = match.end_id not in self._unfinished_prefixes
                    return match._replace(state=state, is_ready=is_ready, num_shared_tokens=num_shared_tokens)
        empty = kv_cache.match_exactly(prefix, tokens, 0)
        assert empty
        return empty._replace(num_shared_tokens=num_shared_tokens)

    def reserve(self, sequence: Sequence, match: PrefixMatch) -> None:
        """Keeps a waiting sequence's matched state from being evicted, unless few would be left for admissions."""
        if match.state != NO_STATE and self.num_free_states > self._least_free:
            self._pool.retain([match.state])
            self._reserved[sequence.id] = match.state

    def cancel_reservation(self, sequence: Sequence) -> None:
        if sequence.id in self._reserved:
            self._pool.release([self._reserved.pop(sequence.id)])

    def num_states_needed(self, sequence: Sequence, match: PrefixMatch) -> int:
        """Returns how many free states an admission takes: its own, an idle source, and one to save for siblings."""
        needed = 1 + self._pool.count_free([match.state])
        if match.num_tokens < sequence.prompt_length - 1:
            needed += 1
        return needed

    def start(self, sequence: Sequence, match: PrefixMatch, waiting: WaitingQueue) -> None:
        """Gives a state to a sequence that has just got its slot, and chooses where its prefill saves others."""
        if match.state != NO_STATE:
            self._pool.retain([match.state])
        self.cancel_reservation(sequence)
        self._sources[sequence.slot] = match.state
        self._own[sequence.slot] = self._pool.allocate()

        source = self._pool.saved.get(match.state)
        saves = self._choose_saves(sequence, match, source, waiting)
        self._saves[sequence.slot] = saves
        if source and source.turn:
            if not saves.points:  # it is a sibling, and the next turns of all may need the prompt's states
                source.turn.clear()
            elif not saves.is_rewritten or saves.template_point in saves.points:
                self._superseded += source.turn

    def _choose_saves(
        self, sequence: Sequence, match: PrefixMatch, source: SavedState | None, waiting: WaitingQueue
    ) -> _Saves:
        fork_length = sequence.prompt_length - 1
        page_tokens = self._limits.page_tokens
        is_later_turn = source is not None and source.turn is not None  # or a sibling, which saves nothing
        is_rewritten = source is not None and source.is_before_template

        shared_lengths = [] if is_later_turn else [match.num_shared_tokens]
        if match.num_tokens + page_tokens <= fork_length and (other := waiting.first_with_other_prompt(sequence)):
            shared_lengths.append(_common_length(sequence.tokens, other.tokens))
        branch_points = {length // page_tokens * page_tokens for length in shared_lengths}

        lengths = {fork_length, *branch_points}
        template_point = None
        # If the chunk had to be cut for this save, it would cost every prompt a step.
        if self._limits.saves_within_runs and (is_rewritten or not is_later_turn):
            template_point = (sequence.prompt_length - _TEMPLATE_TOKENS) // page_tokens * page_tokens
            lengths.add(template_point)
        points = sorted(length for length in lengths if match.num_tokens < length <= fork_length)
        return _Saves(points, branch_points, template_point, is_rewritten)

    # Planning a step.

    def add_decode_rows(self, slots: np.ndarray) -> None:
        """Adds the step's first rows, one for each of these slots."""
        sources = self._sources[slots]
        targets = self._own[slots]
        self._held += sources[sources != targets].tolist()
        self._sources[slots] = targets
        self._row_sources = [sources]
        self._row_targets = [targets]

    def add_scratch_rows(self, slots: np.ndarray) -> None:
        """Adds the rows of a draft step. They go on from their sequences' states, and leave those as they are."""
        sources = [self._scratch_states.get(slot, self._sources[slot]) for slot in slots.tolist()]
        self._scratch_states |= {
            slot: self._pool.allocate() for slot in slots.tolist() if slot not in self._scratch_states
        }
        self._row_sources = [np.array(sources, np.int32)]
        self._row_targets = [np.array([self._scratch_states[slot] for slot in slots.tolist()], np.int32)]

    def drop_scratch_states(self) -> None:
        self._pool.release(self._scratch_states.values())
        self._scratch_states.clear()

    def trim_drafts(self, drafts: list[list[int]]) -> None:
        """Shortens the longest drafts until each token can have a state."""
        for _ in range(sum(map(len, drafts)) - self.num_states_for_drafts):
            max(drafts, key=len).pop()

    def add_draft_rows(self, slots: np.ndarray, drafts: list[list[int]]) -> None:
        """Puts each decode's draft tokens behind its row. Each stores a state, since any may be the last accepted."""
        targets = []
        for slot, draft in zip(slots.tolist(), drafts, strict=True):
            self._draft_states[slot] = deque(self._pool.allocate() for _ in draft)
            targets += [self._own[slot], *self._draft_states[slot]]
        self._row_sources[0] = self._row_sources[0].repeat([1 + len(draft) for draft in drafts])
        self._row_targets[0] = np.array(targets, np.int32)

    def max_chunk_stop(self, sequence: Sequence) -> int:
        """Returns how far a sequence's next chunk of prefill may go."""
        points = self._saves[sequence.slot].points
        return points[0] if points and not self._limits.saves_within_runs else len(sequence.tokens)

    def add_prefill_rows(self, sequence: Sequence, start: int, stop: int) -> None:
        """Adds rows for `sequence.tokens[start:stop]`, whose KV is not published yet, and saves states among them."""
        if start == stop:
            return
        slot = sequence.slot
        source = int(self._sources[slot])
        own = int(self._own[slot])
        if source != own:
            self._held.append(source)
        targets = np.full(stop - start, NO_STATE, np.int32)
        targets[-1] = own

        saves = self._saves[slot]
        points = saves.points
        while points and points[0] <= stop:
            length = points.pop(0)
            prefix_id = self._kv_cache.publish_prefix(sequence.page_table, sequence.tokens, length)
            if prefix_id is None:
                continue
            self._unfinished_prefixes.add(prefix_id)
            if self.num_free_states > (1 if points else 0):  # the last point is for the siblings, and matters most
                state = self._pool.allocate()
                self._save(sequence, state, prefix_id, length)
                if saves.is_rewritten and not points:  # only siblings can use it
                    self._superseded.append(prefix_id)
                targets[length - 1 - start] = state
                if length < stop:  # or else the sequence keeps it as its source
                    self._held.append(state)

        self._sources[slot] = targets[-1]
        self._row_sources.append(np.full(stop - start, source, np.int32))
        self._row_targets.append(targets)

    def finish(self, plan: StepPlan) -> None:
        """Writes the states into a step that is fully planned."""
        plan.state_sources = np.concatenate(self._row_sources)
        plan.state_targets = np.concatenate(self._row_targets)
        self._pool.release([state for state in self._held if state != NO_STATE])
        self._held.clear()
        self._pool.evict_first(self._superseded)
        self._superseded.clear()
        self._unfinished_prefixes.clear()
        while self._reserved and self.num_free_states < self._least_free:
            _, state = self._reserved.popitem()  # the last to be needed
            self._pool.release([state])

    # Between steps, or before a step has any rows.

    def checkpoint(self, sequence: Sequence, length: int) -> None:
        """Saves the state of a sequence that has just published a full page, in place of its oldest checkpoint."""
        slot = sequence.slot
        prefix_id = sequence.page_table.prefix_id
        if prefix_id is None or self._sources[slot] != self._own[slot]:
            return
        # Each running sequence also needs its prompt's state, which the next turn falls back on.
        allowed = min(_CHECKPOINTS, self.num_free_states // len(self._saves) - 1)
        if allowed < 1:
            return
        checkpoints = self._saves[slot].checkpoints
        while len(checkpoints) >= allowed:
            self._pool.evict_first([checkpoints.pop(0)])
        checkpoints.append(prefix_id)
        self._save(sequence, int(self._own[slot]), prefix_id, length)
        self._own[slot] = self._pool.allocate()

    def accept_draft_token(self, slot: int) -> None:
        """Moves a sequence on to the state after its next draft token."""
        self._release(slot)
        self._own[slot] = self._draft_states[slot].popleft()
        self._sources[slot] = self._own[slot]

    def drop_draft_states(self) -> None:
        """Releases the states after the rejected draft tokens, once their step has been accepted."""
        for states in self._draft_states.values():
            self._pool.release(states)
        self._draft_states.clear()

    def free(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Releases a sequence's states, and saves the last for a later turn. It must still have its slot and pages."""
        slot = sequence.slot
        # The step that was planned ahead may have gone past the sequence's last token, if its logits were not finite.
        if self._sources[slot] == self._own[slot] and num_computed_tokens <= len(sequence.tokens):
            prefix_id = self._kv_cache.publish_prefix(sequence.page_table, sequence.tokens, num_computed_tokens)
            if prefix_id is not None:
                self._save(sequence, int(self._own[slot]), prefix_id, num_computed_tokens)
        self._release(slot)
        del self._saves[slot]
        if slot in self._scratch_states:
            self._pool.release([self._scratch_states.pop(slot)])

    def use_states(self, usable: range) -> dict[int, int]:
        """Keeps to these states from now on, which must be at least `num_running_states`. Returns the moves."""
        self._cancel_reservations()
        moves = self._pool.use_pages(usable)
        for source, target in moves.items():
            self._own[self._own == source] = target
            self._sources[self._sources == source] = target
        return moves

    def reset_prefix_cache(self) -> None:
        """Drops the saved states. Running sequences keep theirs."""
        self._cancel_reservations()
        self._pool.clear_index()

    def _cancel_reservations(self) -> None:
        self._pool.release(reversed(self._reserved.values()))
        self._reserved.clear()

    def _release(self, slot: int) -> None:
        self._pool.release({int(self._sources[slot]), int(self._own[slot])} - {NO_STATE})
        self._sources[slot] = NO_STATE
        self._own[slot] = NO_STATE

    def _save(self, sequence: Sequence, state: int, prefix_id: PrefixId, length: int) -> None:
        """Indexes the state after a sequence's first `length` tokens, whose KV has just been published."""
        page_id = sequence.page_table.prefix_id
        assert page_id is not None
        saves = self._saves[sequence.slot]
        saved = SavedState(page_id, length % self._limits.page_tokens, turn=None)
        if length not in saves.branch_points:
            saved = saved._replace(turn=saves.turn, is_before_template=length == saves.template_point)
        self._pool.save(state, prefix_id, saved)
