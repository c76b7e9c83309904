"""The numbers of the recurrent states, and the index that finds a saved one by its prefix."""

from typing import NamedTuple

from rollout.scheduler.page_pool import PagePool, PrefixId


class SavedState(NamedTuple):
    """Where a state was saved, and what for."""

    page_id: PrefixId  # of the full pages of its prefix
    tail_length: int  # the number of tokens behind those
    # The prefixes of all that its sequence has saved for the next turn, which can use only one of them. It is None for
    # a state at which prompts part.
    turn: list[PrefixId] | None
    is_before_template: bool = False  # it is for a next turn that lacks the end of this one's prompt


class StatePool(PagePool):
    """Counts references to states and evicts them as a `PagePool` does pages. Only the `StateManager` calls it."""

    def __init__(self, num_states: int) -> None:
        super().__init__(num_states)
        self.saved: dict[int, SavedState] = {}  # an entry stays until its state is given out again
        self._states_by_page_id: dict[PrefixId, set[int]] = {}

    def allocate(self) -> int:
        state = super().allocate()
        if saved := self.saved.pop(state, None):
            neighbours = self._states_by_page_id[saved.page_id]
            neighbours.remove(state)
            if not neighbours:
                del self._states_by_page_id[saved.page_id]
        return state

    def save(self, state: int, prefix_id: PrefixId, saved: SavedState) -> None:
        """Indexes a state in use, which must not be written again."""
        self.publish((prefix_id, 0), state)
        self._note(state, saved)
        if saved.turn is not None:
            saved.turn.append(prefix_id)

    def state_after(self, prefix_id: PrefixId) -> int | None:
        """Returns the state that is saved for a prefix, if there is one."""
        cached = self.get((prefix_id, 0))
        return cached[0] if cached else None

    def tail_lengths(self, page_id: PrefixId) -> list[int]:
        """Returns how many tokens behind these full pages a state may be saved, longest first."""
        states = self._states_by_page_id.get(page_id)
        return sorted({self.saved[state].tail_length for state in states}, reverse=True) if states else []

    def evict_first(self, prefix_ids: list[PrefixId]) -> None:
        """Makes the idle states of these prefixes the next to be evicted."""
        for prefix_id in prefix_ids:
            state = self.state_after(prefix_id)
            if state is not None and state in self._idle:
                self._idle.move_to_end(state, last=False)

    def use_pages(self, usable: range) -> dict[int, int]:
        moves = super().use_pages(usable)
        for source, target in moves.items():
            if source in self.saved:
                self._note(target, self.saved[source])
        return moves

    def _note(self, state: int, saved: SavedState) -> None:
        self.saved[state] = saved
        self._states_by_page_id.setdefault(saved.page_id, set()).add(state)
