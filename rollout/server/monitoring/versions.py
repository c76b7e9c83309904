"""The figures of each weight version that show a run collapsing, and a recent group to read."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

import msgspec

from rollout.frontend.observer import EndedSample
from rollout.protocol.outputs import SyncReport
from rollout.protocol.worker import TokenTotals

_MAX_VERSIONS = 1000
_MAX_GROUPS = 65536  # that can still get samples, over all versions
_MAX_SHOWN_SAMPLES = 16
_GATHERING_SECONDS = 10  # for which the shown group waits for its next sample


class VersionFigures(msgspec.Struct):
    """What is known of one version. A figure is None until there is something to take it from."""

    version: int
    samples: int
    entropy: float | None  # this and the logprob are means over tokens
    logprob: float | None
    equal_groups: float | None  # this and the rest are shares
    cut_off: float | None
    changed_weights: float | None
    weight_change: float | None  # the norm of the change, over that of the weights


def _ratio(total: float, count: int) -> float | None:
    return total / count if count else None


@dataclass(slots=True)
class _Totals:
    """The sums over one version's samples."""

    sync: SyncReport | None = None
    samples: int = 0
    cut_off: int = 0
    tokens: int = 0
    entropy: float = 0
    logprob: float = 0
    groups: int = 0
    equal_groups: int = 0

    def figures(self, version: int) -> VersionFigures:
        change = self.sync.change if self.sync else None
        return VersionFigures(
            version,
            self.samples,
            entropy=_ratio(self.entropy, self.tokens),
            logprob=_ratio(self.logprob, self.tokens),
            equal_groups=_ratio(self.equal_groups, self.groups),
            cut_off=_ratio(self.cut_off, self.samples),
            changed_weights=change.share if change else None,
            weight_change=change.relative_norm if change else None,
        )


@dataclass(slots=True)
class _Group:
    """The samples of one prompt that have ended under one version."""

    totals: _Totals
    first_output: int  # a hash
    size: int = 1
    are_equal: bool = True

    def add(self, output: int) -> None:
        self.size += 1
        if self.size == 2:
            self.totals.groups += 1
            self.totals.equal_groups += 1
        if self.are_equal and output != self.first_output:
            self.are_equal = False
            self.totals.equal_groups -= 1


@dataclass(slots=True)
class _KeptGroup:
    """A group with its samples' tokens."""

    group: _Group | None = None
    samples: list[EndedSample] = field(default_factory=list)
    last_added: float = -_GATHERING_SECONDS


class VersionHistory:
    """Owns the totals of the latest versions. It runs on the server's event loop.

    A sample counts for the version that drew its last token. A group is told by its prompt and not by its request,
    since many trainers send each sample of a group by itself.
    """

    def __init__(self) -> None:
        self._totals: OrderedDict[int, _Totals] = OrderedDict()  # by version, oldest first
        self._groups: OrderedDict[int, _Group] = OrderedDict()  # by the hash of the version and the prompt
        self._gathering = _KeptGroup()
        self._gathered = _KeptGroup()

    def add_sync(self, report: SyncReport) -> None:
        """Notes a version's sync, whose report may come after its first tokens. A number used again starts afresh."""
        totals = self._totals_of(report.version)
        if totals.sync or report.version != next(reversed(self._totals)):
            del self._totals[report.version]
        self._totals_of(report.version).sync = report

    def add_tokens(self, drawn: TokenTotals) -> None:
        totals = self._totals_of(drawn.version)
        totals.tokens += drawn.tokens
        totals.entropy += drawn.entropy
        totals.logprob += drawn.logprob

    def add_sample(self, sample: EndedSample) -> None:
        """Counts a sample, unless it says nothing of how the live policy explores."""
        is_whole = sample.finish_reason in ("stop", "length")
        if not is_whole or sample.version is None or sample.params.temperature == 0 or sample.params.policy:
            return
        totals = self._totals_of(sample.version)
        totals.samples += 1
        totals.cut_off += sample.finish_reason == "length"
        self._keep(self._add_to_group(sample, totals), sample)

    def figures(self) -> list[VersionFigures]:
        """Lists the latest versions, oldest first."""
        return [totals.figures(version) for version, totals in self._totals.items()]

    def recent_group(self) -> list[EndedSample]:
        """Returns the first samples of a group that has ended lately."""
        if len(self._gathering.samples) > 1:
            return self._gathering.samples
        return self._gathered.samples or self._gathering.samples

    def _totals_of(self, version: int) -> _Totals:
        if version not in self._totals:
            self._totals[version] = _Totals()
            if len(self._totals) > _MAX_VERSIONS:
                self._totals.popitem(last=False)
        return self._totals[version]

    def _add_to_group(self, sample: EndedSample, totals: _Totals) -> _Group:
        key = hash((sample.version, *sample.prompt_ids))
        output = hash(tuple(sample.token_ids))
        group = self._groups.get(key)
        if group and group.totals is totals:
            group.add(output)
            return group
        self._groups[key] = _Group(totals, output)
        self._groups.move_to_end(key)
        if len(self._groups) > _MAX_GROUPS:
            self._groups.popitem(last=False)
        return self._groups[key]

    def _keep(self, group: _Group, sample: EndedSample) -> None:
        """Keeps a sample if it is of the group that is being gathered, or starts on its group if that one is over."""
        now = time.monotonic()
        gathering = self._gathering
        if group is not gathering.group:
            is_same_version = gathering.group is not None and gathering.group.totals is group.totals
            if group.size > 1 or (is_same_version and now - gathering.last_added < _GATHERING_SECONDS):
                return
            self._gathered = gathering
            self._gathering = _KeptGroup(group)
        if len(self._gathering.samples) < _MAX_SHOWN_SAMPLES:
            self._gathering.samples.append(sample)
            self._gathering.last_added = now
