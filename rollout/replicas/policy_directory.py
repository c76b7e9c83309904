"""Which replicas have each named policy as it now is."""

from collections.abc import Sequence

from rollout.protocol.errors import InvalidState, RolloutError
from rollout.protocol.outputs import Status
from rollout.protocol.policies import PolicyStatus, unknown_policy_error

_REMEMBERED_DROPS = 4096


class PolicyDirectory:
    """Owns the newest state of each named policy that a pool has seen, even if the replicas that had it are gone."""

    def __init__(self) -> None:
        self.newest: dict[str, PolicyStatus] = {}
        self._dropped: dict[str, int] = {}  # the epoch that each had, for replicas that were away

    def review(self, statuses: Sequence[Status]) -> None:
        """Takes the statuses of the replicas that serve."""
        for status in statuses:
            for name, policy in status.policies.items():
                if policy.epoch >= self.epoch_of(name) and not self._was_dropped(name, policy):
                    self.newest[name] = policy

    def forget_absent(self, statuses: Sequence[Status]) -> None:
        """Takes the statuses of all replicas, and forgets the policies that none has."""
        present = {name for status in statuses for name in status.policies}
        self.newest = {name: policy for name, policy in self.newest.items() if name in present}
        self._dropped = {name: epoch for name, epoch in self._dropped.items() if name in present}

    def epoch_of(self, name: str) -> int:
        return self.newest[name].epoch if name in self.newest else 0

    def note_commit(self, name: str, version: int, epoch: int) -> None:
        """Makes older copies stale from now on, even if every replica that made the commit has died since."""
        if self.epoch_of(name) < epoch:
            unseen = PolicyStatus(version=version, epoch=epoch, fingerprint="", has_adapter=False, shares_base=False)
            self.newest[name] = unseen

    def note_drop(self, name: str, epoch: int) -> None:
        self.newest.pop(name, None)
        self._dropped[name] = epoch
        if len(self._dropped) > _REMEMBERED_DROPS:
            del self._dropped[next(iter(self._dropped))]

    def left_over(self, status: Status) -> list[str]:
        """Returns the policies that a replica has only because it was away when they were dropped."""
        return [name for name, policy in status.policies.items() if self._was_dropped(name, policy)]

    def is_current(self, name: str, status: Status) -> bool:
        """Returns whether a replica has a policy as it now is."""
        own = status.policies.get(name)
        newest = self.newest.get(name)
        return bool(own and newest and (own.version, own.fingerprint) == (newest.version, newest.fingerprint))

    def can_take_part(self, name: str, status: Status, brings_adapter: bool) -> bool:
        """Returns whether a serving replica has all that a partial sync of this policy leaves as it is."""
        if self.is_current(name, status):
            return True
        policies = (self.newest.get(name), status.policies.get(name))
        return all(policy is None or (brings_adapter and policy.shares_base) for policy in policies)

    def why_none_has(self, name: str) -> RolloutError:
        if name not in self.newest:
            return unknown_policy_error(name, self.newest)
        return InvalidState(
            f"policy {name!r} is on none of the replicas that serve. Send all of its weights again, or drop it"
        )

    def _was_dropped(self, name: str, policy: PolicyStatus) -> bool:
        return policy.epoch <= self._dropped.get(name, -1)
