"""The policies as the scheduler sees them: whose KV must stay apart, and which of them can share a step."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rollout.protocol.policies import LIVE, MAX_POLICIES


@dataclass(eq=False)
class ScheduledPolicy:
    """What the sequences of one policy have in common."""

    number: int = LIVE
    version: int | None = None  # None for the live policy, whose version comes with each step's output
    cache_salt: int = 0  # a new one with each commit, which hides the KV of the earlier weights


class PolicyTable:
    """Owns the scheduler's policies and their step groups. A step has the rows of one group, and groups take turns."""

    def __init__(self) -> None:
        self.by_name: dict[str | None, ScheduledPolicy] = {None: ScheduledPolicy()}
        self.groups = np.zeros(MAX_POLICIES + 1, np.int32)  # by policy number
        self.has_several_groups = False
        self._cache_salts = itertools.count(1)
        self._last_turn = LIVE

    @property
    def has_named(self) -> bool:
        return len(self.by_name) > 1

    def note_commit(self, name: str | None, number: int, version: int) -> None:
        policy = self.by_name.setdefault(name, ScheduledPolicy(number))
        policy.cache_salt = next(self._cache_salts)
        if name is not None:
            policy.version = version

    def set_groups(self, groups: Mapping[int, int]) -> None:
        """Takes the step group of each named policy, by its number."""
        self.groups[:] = LIVE
        self.groups[list(groups)] = list(groups.values())
        self.has_several_groups = bool(self.groups.any())

    def in_turn(self, numbers: np.ndarray) -> list[int]:
        """Returns the groups of these policies, starting with the one whose turn it is."""
        groups: list[int] = np.unique(self.groups[numbers]).tolist()
        return sorted(groups, key=lambda group: group <= self._last_turn)

    def note_turn(self, group: int) -> None:
        self._last_turn = group
