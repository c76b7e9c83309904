"""The copies of the base weights that named policies keep, once the live base is another."""

from collections.abc import Collection

from rollout.kernels.ops import Ops
from rollout.protocol.policies import LIVE_BASE, Bases
from rollout.weights.layout import WeightSet


class NamedBases:
    """Owns each base that is not the live one, and the copy that the open sync has made. A `WeightStore` has one."""

    def __init__(self, ops: Ops) -> None:
        self.by_policy: Bases = {}
        self.copy: WeightSet | None = None
        self._ops = ops
        self._by_fingerprint: dict[str, WeightSet] = {}

    @property
    def kept(self) -> Collection[WeightSet]:
        return self._by_fingerprint.values()

    @property
    def shares_live_base(self) -> bool:
        return LIVE_BASE in self.by_policy.values()

    def get(self, policy: int) -> WeightSet | None:
        """Returns a policy's base, or None if that is the live one."""
        return self._by_fingerprint.get(self.by_policy.get(policy, LIVE_BASE))

    def make_copy(self, source: WeightSet) -> WeightSet:
        self.drop_copy()
        self.copy = WeightSet(source.layout, self._ops)
        self.copy.arena.bytes.copy_(source.arena.bytes)
        return self.copy

    def drop_copy(self) -> None:
        if self.copy:
            self.copy.arena.release()
            self.copy = None

    def assign(self, bases: Bases) -> None:
        """Gives each policy its base, and frees those that none has. A new fingerprint is that of the sync's copy."""
        needed = set(bases.values()) - {LIVE_BASE}
        for fingerprint in needed - self._by_fingerprint.keys():
            assert self.copy
            self._by_fingerprint[fingerprint] = self.copy
            self.copy = None
        for fingerprint in self._by_fingerprint.keys() - needed:
            self._by_fingerprint.pop(fingerprint).arena.release()
        self.drop_copy()
        self.by_policy = bases
