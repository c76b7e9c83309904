"""A generation that a server has not taken yet, so that only its client can abort it."""

from msgspec.structs import replace

from rollout.protocol.commands import Abort, Generate, Progress, Started
from rollout.protocol.outputs import SampleDelta
from rollout.protocol.requests import TokenizedRequest, from_started, scored_ids_of


class RetriedRequest:
    """Owns what is left to send of one call, and the aborts that came meanwhile. It runs on its channel's event loop.

    It is prepared once the server's queue has been found full. Its caller has then had its `Started`, and every
    further attempt sends the tokenised requests, so that their ids and seeds stay those which the caller has seen.
    """

    def __init__(self, command: Generate) -> None:
        self.command = command  # what is left to send
        self.aborts: list[Abort] = []
        self.is_prepared = False
        self._requests: list[TokenizedRequest] = []
        self._call_indices: list[int] = []  # of the samples in `_requests`, as the caller numbers them

    def set_prepared(self, started: Started) -> None:
        """Takes the server's reply to `Prepare`."""
        self.is_prepared = True
        self._requests = from_started(started, self.command)
        self._call_indices = list(range(len(started.samples)))

    def aborted_among(self, request_ids: set[str]) -> set[str]:
        """Returns those of these ids that have been aborted while the call was waiting or on its way."""
        aborted: set[str] = set()
        for abort in self.aborts:
            aborted.update(request_ids if abort.request_ids is None else abort.request_ids)
        return aborted & request_ids

    def drop_aborted(self) -> list[SampleDelta]:
        """Makes `command` send the requests that have not been aborted, and returns the last deltas of the others."""
        aborted = self.aborted_among({request.request_id for request in self._requests})
        self.aborts = []

        samples = [(request, sample) for request in self._requests for sample in request.samples]
        endings = []
        kept_indices = []
        for index, (request, sample) in zip(self._call_indices, samples, strict=True):
            if request.request_id in aborted:
                finish_reason = sample.output.finish_reason or "abort"
                endings.append(SampleDelta(index=index, finish_reason=finish_reason, error=sample.output.error))
            else:
                kept_indices.append(index)
        self._call_indices = kept_indices
        self._requests = [request for request in self._requests if request.request_id not in aborted]
        self.command = self._command_for_requests()
        return endings

    def renumbered(self, event: Progress) -> Progress:
        """Returns an event of the call as it was sent, with the indices that the caller knows."""
        if not self.is_prepared:
            return event
        return Progress([replace(delta, index=self._call_indices[delta.index]) for delta in event.deltas])

    def _command_for_requests(self) -> Generate:
        params = self.command.params
        if isinstance(params, list):
            params = [request.params for request in self._requests]
        prompts = [request.to_group() for request in self._requests]
        request_ids = [request.request_id for request in self._requests]
        scored_ids = scored_ids_of(self._requests)
        return replace(self.command, prompts=prompts, params=params, request_ids=request_ids, scored_ids=scored_ids)
