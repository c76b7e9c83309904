"""Which weights one policy has."""

import copy
import hashlib

from rollout.weights.lora import FACTORS, checksums_after


def _digest(checksums: dict[str, int]) -> str:
    return hashlib.sha256(repr(sorted(checksums.items())).encode()).hexdigest()[:16]


def _without_adapter(checksums: dict[str, int]) -> dict[str, int]:
    return {name: checksum for name, checksum in checksums.items() if not name.endswith(FACTORS)}


class WeightState:
    """Owns a policy's version, epoch and checksums, and whether it has weights. It is the engine core's."""

    def __init__(self) -> None:
        self.version = 0
        self.epoch = 0
        self.has_weights = False  # a whole set, on every rank, whether on the device or offloaded
        self._checksums: dict[str, int] = {}  # replaced, and never changed, so copies share it
        self._fingerprint: str | None = None
        self._base_fingerprint: str | None = None

    @property
    def fingerprint(self) -> str:
        """Returns a digest of the checksums. It is worked out when asked for, to keep it out of a commit's stall."""
        if self._fingerprint is None:
            self._fingerprint = _digest(self._checksums)
        return self._fingerprint

    @property
    def base_fingerprint(self) -> str:
        """Returns what `fingerprint` would be without an adapter."""
        if self._base_fingerprint is None:
            self._base_fingerprint = _digest(_without_adapter(self._checksums))
        return self._base_fingerprint

    def base_checksums(self) -> dict[str, int]:
        """Returns the checksums of the tensors, without an adapter's."""
        return _without_adapter(self._checksums) if self.has_weights else {}

    def copy(self) -> "WeightState":
        return copy.copy(self)

    def copy_base(self) -> "WeightState":
        """Returns these weights without their adapter, as version 0."""
        base = WeightState()
        base.commit(0, 0, self.base_checksums())
        return base

    def commit(self, version: int | None, epoch: int, checksums: dict[str, int]) -> None:
        """Notes a commit of the tensors that `checksums` names. By default the version rises by one."""
        self.version = self.version + 1 if version is None else version
        self.epoch = epoch
        self.has_weights = True
        self._checksums = checksums_after(self._checksums, checksums)
        self._fingerprint = None
        self._base_fingerprint = None

    def discard(self) -> None:
        """Notes that the weights are gone or half written. The version, epoch and fingerprint stay as they were."""
        self.has_weights = False
