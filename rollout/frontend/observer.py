"""What a server learns of its engine, beyond the replies to its calls."""

from typing import NamedTuple

from rollout.protocol.outputs import FinishReason, SyncReport
from rollout.protocol.sampling_params import SamplingParams
from rollout.protocol.worker import TokenTotals


class EndedSample(NamedTuple):
    """A sample that has ended in this replica."""

    prompt_ids: list[int]
    params: SamplingParams
    token_ids: list[int]
    finish_reason: FinishReason
    version: int | None  # of its last token, if it has drawn any here


class Observer:
    """Is told what an engine's replies do not show. This one ignores it."""

    def sample_ended(self, sample: EndedSample) -> None:
        """Is called once for each sample that ends."""

    def tokens_drawn(self, totals: TokenTotals) -> None:
        """Is called with sums over the live policy's tokens, at the latest when their samples end."""

    def sync_committed(self, sync_id: str, report: SyncReport) -> None:
        """Is called by each replica that commits the sync, whether or not its trainer is still there."""

    def sync_aborted(self, sync_id: str, cause: str) -> None:
        """Is called by each replica that refuses or aborts the sync."""
