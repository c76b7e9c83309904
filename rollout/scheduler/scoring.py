"""The scheduler's state for a sequence whose tokens are given, and only need their logprobs."""

from array import array

from rollout.protocol.outputs import SampleDelta
from rollout.protocol.step import StepOutput
from rollout.protocol.worker import Request
from rollout.scheduler.kv_cache_manager import PageTable
from rollout.scheduler.sequence import Sequence


class ScoringSequence(Sequence):
    """A sequence that is only prefilled. Each row from `first_output_position` on scores the token after it.

    It sends nothing until it has all its scores, and starts again whenever it loses its slot. So one version of the
    weights gives them all. Its one delta is that of a sample that has drawn those tokens.
    """

    is_scoring = True

    def __init__(self, request: Request, prompt: "array[int]", prompt_hash: int, max_model_len: int) -> None:
        assert request.score_from
        super().__init__(request, 0, prompt, prompt_hash, max_model_len + 1)  # it needs no room for a further token
        self.max_length = len(self.tokens)
        self._score_from = request.score_from
        self._scores = array("d")

    @property
    def has_output(self) -> bool:
        return False

    @property
    def first_output_position(self) -> int:
        return self._score_from - 1

    @property
    def is_complete(self) -> bool:
        return self._score_from + len(self._scores) == len(self.tokens)

    def start(self, page_table: PageTable, restart_length: int) -> None:
        super().start(page_table, restart_length)
        self._drop_scores()

    def add_score(self, output: StepOutput, index: int) -> None:
        """Keeps the score of its next token, which was a step's output `index`."""
        self._scores.append(output.logprobs[index])
        if self.has_details:
            self.add_details(output, index)
        if self.is_complete:
            self.logprobs = self._scores
            self.num_learned_logprobs = len(self._scores)  # the drafter learns only from tokens that were drawn

    def take_delta(self, weight_version: int) -> SampleDelta:
        if not self.is_complete:
            self._drop_scores()
        return super().take_delta(weight_version)

    def _drop_scores(self) -> None:
        self._scores = array("d")
        self._unsent = self._empty_delta()
