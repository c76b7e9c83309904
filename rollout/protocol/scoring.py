"""Scoring, which gives the logprobs of tokens that the caller brings.

It travels as a `Generate` with `scored_ids`, so it is queued, routed, retried and aborted as samples are.
"""

from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from rollout.protocol.commands import Generate
from rollout.protocol.errors import EngineUnavailable, InvalidRequest, InvalidState, RolloutError
from rollout.protocol.outputs import Sample
from rollout.protocol.sampling_params import SamplingParams

NO_VERSION = -1
_NO_CONSTRAINTS = {"json_schema": None, "regex": None, "grammar": None, "thinking_budget": None, "min_tokens": 0}


class ScoredSequence(msgspec.Struct):
    """Tokens to score, and those before them. Other fields are ignored, so a sample can be sent back as it came."""

    prompt_ids: list[int]
    token_ids: list[int]


class Score(msgspec.Struct, kw_only=True):
    """What sampling would have reported, had it drawn a sequence's `token_ids`. Each list has one entry a token."""

    token_ids: list[int]
    logprobs: list[float]  # -inf for a token that top-k, top-p or min-p cuts
    top_logprobs: list[dict[int, float]] | None
    entropy: list[float]
    weight_version: int  # it gave all of these, or is -1 if there are no tokens


class Scores(msgspec.Struct):
    """The reply to a `ScoreSequences`."""

    scores: list[Score]


class ScoreSequences(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """Gives each sequence's logprobs, top logprobs and entropy."""

    route: ClassVar[str] = "/score"
    sequences: list[ScoredSequence]
    params: SamplingParams | list[SamplingParams] = SamplingParams()
    request_ids: list[str] | None = None

    def to_generate(self, **fields: Any) -> Generate:
        """Returns the command that does this. `fields` are its other fields."""
        return Generate(
            prompts=[sequence.prompt_ids for sequence in self.sequences],  # type: ignore[misc]
            scored_ids=[sequence.token_ids for sequence in self.sequences],
            params=self.params,
            request_ids=self.request_ids,
            **fields,
        )


def scoring_params(params: SamplingParams) -> SamplingParams:
    """Returns what a score runs with: the distribution of `params`, without what ends a sample or adds to it."""
    for name, unset in _NO_CONSTRAINTS.items():
        if getattr(params, name) != unset and not params.unfiltered_logprobs:
            raise InvalidRequest(
                f"A score cannot follow {name}. Leave it out, or set unfiltered_logprobs, to score without it"
            )
    return replace(
        params,
        **_NO_CONSTRAINTS,
        n=1,
        max_tokens=None,
        stop=(),
        prompt_logprobs=False,
        prompt_top_logprobs=0,
        prompt_logprobs_start=0,
        return_entropy=True,
        return_sampling_mask=False,
        return_routed_experts=False,
    )


def scores_of(samples: list[Sample]) -> list[Score]:
    """Returns the scores that the samples of a scoring call hold. It raises unless all are complete."""
    for index, sample in enumerate(samples):
        if sample.finish_reason == "error":
            raise RolloutError(f"sequences[{index}] could not be scored. {sample.error}")
        if sample.finish_reason == "abort" and sample.error:  # by a server that is stopping
            raise EngineUnavailable(sample.error)
        if sample.finish_reason == "abort":
            raise InvalidState(f"sequences[{index}] was aborted before it had been scored")
    return [
        Score(
            token_ids=sample.token_ids,
            logprobs=sample.logprobs,
            top_logprobs=sample.top_logprobs,
            entropy=sample.entropy or [],
            weight_version=sample.weight_versions[0] if sample.token_ids else NO_VERSION,
        )
        for sample in samples
    ]
