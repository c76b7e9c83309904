"""Translates `prompt_logprobs` into a score of the prompt."""

from rollout.protocol.outputs import Completion, SampleDelta
from rollout.protocol.requests import TokenizedRequest
from rollout.protocol.sampling_params import SamplingParams
from rollout.protocol.worker import Request


class PromptScore:
    """The score of one request's prompt, under the plain log-softmax. The request manager owns it."""

    def __init__(self, request: TokenizedRequest) -> None:
        self.result: Completion | None = None
        self._prompt_ids = request.prompt_ids
        self._params = SamplingParams(policy=request.params.policy, top_logprobs=request.params.prompt_top_logprobs)
        self._start = min(max(request.params.prompt_logprobs_start, 1), len(request.prompt_ids))

    @property
    def has_tokens(self) -> bool:
        return self._start < len(self._prompt_ids)

    def core_request(self, sample_id: int) -> Request:
        """Returns the request whose one delta is `result`."""
        return Request(sample_id, self._prompt_ids, self._params, [0], [[]], set(), False, score_from=self._start)

    def add_to(self, delta: SampleDelta) -> None:
        """Gives a delta the prompt's logprobs, unless their score was cut short."""
        result = self.result or Completion()
        if self.has_tokens and not result.logprobs:
            return
        unscored = [None] * self._start
        delta.prompt_logprobs = [*unscored, *result.logprobs]
        if self._params.top_logprobs:
            delta.prompt_top_logprobs = [*unscored, *(result.top_logprobs or ())]
