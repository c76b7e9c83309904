"""Which policies the engine has, and which of them share a base.

A named policy changes only by a sync of its own. Policies whose bases have equal checksums share one copy, so a
snapshot costs no memory until a sync changes the live base, and never under LoRA.
"""

from typing import NamedTuple

from rollout.protocol.errors import InvalidState
from rollout.protocol.policies import LIVE, LIVE_BASE, MAX_POLICIES, Bases, PolicyStatus, unknown_policy_error
from rollout.worker.weight_state import WeightState


class Policy(NamedTuple):
    """A policy as the engine core knows it. The live one has no name."""

    name: str | None
    number: int
    weights: WeightState


class PolicyRegistry:
    """Owns the `WeightState` of the live policy and of each named one. It is the engine core's."""

    def __init__(self, batches_adapters: bool) -> None:
        """`batches_adapters` says whether the model can give the rows of one step different adapters."""
        self.live = WeightState()
        self._batches_adapters = batches_adapters
        self._named: dict[str, Policy] = {}
        self._is_live_base_whole = False  # it stays so through a sleep that discards it, if a policy shares it

    @property
    def shares_live_base(self) -> bool:
        """Whether any named policy depends on the memory of the live weights."""
        return LIVE_BASE in self.bases().values()

    def check(self, name: str | None) -> None:
        if name is not None and name not in self._named:
            raise unknown_policy_error(name, self._named)

    def draft(self, name: str | None, is_snapshot: bool) -> Policy:
        """Returns what a sync of this policy starts from. A new name starts from the live base."""
        if name is None:
            return Policy(None, LIVE, self.live)
        current = self._named.get(name)
        number = current.number if current else self._free_number()
        if is_snapshot:
            return Policy(name, number, self.live.copy())
        return Policy(name, number, current.weights.copy() if current else self.live.copy_base())

    def commit(self, draft: Policy, version: int | None, epoch: int, checksums: dict[str, int]) -> None:
        """Notes the commit of a sync that started from `draft`."""
        draft.weights.commit(version, epoch, checksums)
        if draft.name is None:
            self._is_live_base_whole = True
        else:
            self._named[draft.name] = draft

    def note_half_written(self) -> None:
        """Notes that a failed sync has spoiled the live weights."""
        self.live.discard()
        self._is_live_base_whole = False

    def drop(self, name: str) -> None:
        self.check(name)
        del self._named[name]

    def bases(self) -> Bases:
        """Returns which base each named policy runs on."""
        own = self.own_bases()
        if not own or not self._is_live_base_whole:
            return own
        return {number: LIVE_BASE if base == self.live.base_fingerprint else base for number, base in own.items()}

    def own_bases(self) -> Bases:
        """Returns what `bases` would if the live weights were spoiled."""
        return {policy.number: policy.weights.base_fingerprint for policy in self._named.values()}

    def step_groups(self) -> dict[int, int]:
        """Maps each named policy's number to the lowest among those of the policies that can share its steps."""
        lowest = {LIVE_BASE: LIVE}
        return {
            number: lowest.setdefault(base, number) if self._batches_adapters else number
            for number, base in sorted(self.bases().items())
        }

    def statuses(self) -> dict[str, PolicyStatus]:
        bases = self.bases()
        return {
            name: PolicyStatus(
                version=weights.version,
                epoch=weights.epoch,
                fingerprint=weights.fingerprint,
                has_adapter=weights.fingerprint != weights.base_fingerprint,
                shares_base=bases[number] == LIVE_BASE,
            )
            for name, (_, number, weights) in self._named.items()
        }

    def _free_number(self) -> int:
        free = set(range(1, MAX_POLICIES + 1)) - {policy.number for policy in self._named.values()}
        if not free:
            raise InvalidState(f"The engine has {MAX_POLICIES} named policies, which is the limit. Drop one first")
        return min(free)
