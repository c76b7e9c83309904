"""Keeps each sample's own cache as a numbered state, stacked with those of the samples that it runs with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout.models.hf_backend import caches
from rollout.models.hf_backend.caches import Rows


@dataclass(eq=False)
class StackedCache:
    """One cache that has a row for each of several samples."""

    cache: Any  # None until the model has made it
    size: int
    states: dict[int, int] = field(default_factory=dict)  # the row of each state that is still in it
    signature: str | None = None  # once it is known, and until the cache changes


class StateStore:
    """Owns the caches of all states, for the model runner's thread.

    Samples that run together step after step stay in one cache, so a step copies states only when that group changes.
    """

    def __init__(self) -> None:
        self._homes: dict[int, StackedCache] = {}  # by state
        self._with_gaps: set[StackedCache] = set()

    def signature(self, state: int) -> str:
        """Returns a value that is equal for states that can be stacked."""
        home = self._homes[state]
        if home.signature is None:
            home.signature = caches.signature(home.cache)
        return home.signature

    def num_bytes(self, state: int) -> int:
        home = self._homes[state]
        return caches.num_bytes(home.cache) // home.size

    def create(self, targets: Sequence[int]) -> StackedCache:
        """Returns the empty cache that these states are from now on."""
        return self._settle(StackedCache(None, len(targets)), targets)

    def advance(self, sources: Sequence[int], targets: Sequence[int]) -> StackedCache:
        """Returns the cache that the targets are from now on, for the model to change. Its rows equal the sources."""
        home = self._homes[sources[0]]
        if sources == targets and home.size == len(sources) and list(home.states) == list(sources):
            home.signature = None
            return home
        return self._settle(self._copy(sources), targets)

    def free(self, states: Iterable[int]) -> None:
        """Drops those of these states that are here. `compact` gives their memory back."""
        for state in states:
            home = self._homes.pop(state, None)
            if home is None:
                continue
            del home.states[state]
            if home.states:
                self._with_gaps.add(home)
            else:
                self._with_gaps.discard(home)

    def compact(self) -> None:
        """Copies the remaining states out of each cache that has lost some, or they would keep all of it alive."""
        while self._with_gaps:
            states = list(self._with_gaps.pop().states)
            self._settle(self._copy(states), states)

    def _copy(self, states: Sequence[int]) -> StackedCache:
        if len(states) == 1 and self._homes[states[0]].size == 1:  # whole, as some caches have samples on another axis
            return StackedCache(caches.stack([self._homes[states[0]].cache], [Rows(0, 0, None)]), 1)
        indices: dict[StackedCache, int] = {}
        spans: list[Rows] = []
        for state in states:
            home = self._homes[state]
            index = indices.setdefault(home, len(indices))
            row = home.states[state]
            if spans and spans[-1].cache == index and spans[-1].stop == row:
                spans[-1] = spans[-1]._replace(stop=row + 1)
            else:
                spans.append(Rows(index, row, row + 1))
        return StackedCache(caches.stack([home.cache for home in indices], spans), len(states))

    def _settle(self, home: StackedCache, states: Sequence[int]) -> StackedCache:
        self.free(states)
        for row, state in enumerate(states):
            home.states[state] = row
            self._homes[state] = home
        return home
