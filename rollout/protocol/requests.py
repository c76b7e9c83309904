"""A request once it is tokenised, and its conversions to and from the forms that it has on the wire.

Whatever else a prompt carries to the model belongs on `TokenizedRequest`, and in each conversion here.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from msgspec.structs import asdict

from rollout.protocol.commands import Generate, Group, Started
from rollout.protocol.constraints import Constraint
from rollout.protocol.masks import SamplingMask
from rollout.protocol.outputs import Completion, Sample
from rollout.protocol.sampling_params import SamplingParams


@dataclass(slots=True)
class SampleState:
    """One sample of a request: its seed, and its output so far. With a `finish_reason`, it has nothing left to run."""

    seed: int
    output: Completion

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        """Returns a state that can grow without changing `sample`."""
        fields = {name: getattr(sample, name) for name in Completion.__struct_fields__}
        return cls(sample.seed, Completion(**fields).copy())


@dataclass(slots=True)
class TokenizedRequest:
    """One prompt, checked and tokenised, with its samples."""

    request_id: str
    prompt_index: int  # its place in the call that made it
    prompt_ids: list[int]
    params: SamplingParams
    samples: list[SampleState]
    scored_ids: list[int] | None = None  # if set, its one sample scores these tokens, and draws none
    constraint: Constraint | None = None

    @classmethod
    def from_seeds(
        cls, request_id: str, prompt_index: int, prompt_ids: list[int], params: SamplingParams, seeds: Iterable[int]
    ) -> Self:
        """Returns a request with a new sample for each seed."""
        samples = [SampleState(seed, Completion()) for seed in seeds]
        request = cls(request_id, prompt_index, prompt_ids, params, samples)
        request.add_requested_fields()
        return request

    def add_requested_fields(self) -> None:
        """Makes the optional outputs that `params` asks for empty, where they are None."""
        for sample in self.samples:
            output = sample.output
            if self.params.top_logprobs and output.top_logprobs is None:
                output.top_logprobs = []
            if self.params.return_entropy and output.entropy is None:
                output.entropy = []
            if self.params.may_force_tokens and output.loss_mask is None:
                output.loss_mask = []
            if self.params.returns_mask and output.sampling_mask is None:
                output.sampling_mask = SamplingMask()

    def to_samples(self) -> list[Sample]:
        """Returns the samples as the wire has them: only the first has the prompt and the constraint.

        They share this request's lists.
        """
        return [
            Sample(
                request_id=self.request_id,
                prompt_index=self.prompt_index,
                prompt_ids=self.prompt_ids if sibling == 0 else [],
                seed=sample.seed,
                constraint=self.constraint if sibling == 0 else None,
                **asdict(sample.output),
            )
            for sibling, sample in enumerate(self.samples)
        ]

    def to_group(self) -> Group:
        """Returns the prompt with which any engine runs these samples, from their seeds and their output so far."""
        return Group(self.to_samples())


def scored_ids_of(requests: list[TokenizedRequest]) -> list[list[int]] | None:
    """Returns `Generate.scored_ids` for some of the requests of one call."""
    return [request.scored_ids for request in requests if request.scored_ids is not None] or None


def to_started(requests: list[TokenizedRequest]) -> Started:
    """Returns the first event of the call that runs `requests`, which is also the reply to `Prepare`."""
    return Started([sample for request in requests for sample in request.to_samples()])


def from_started(started: Started, command: Generate) -> list[TokenizedRequest]:
    """Returns the requests that an engine has prepared from `command`. They can grow without changing `started`."""
    requests: dict[int, TokenizedRequest] = {}
    for sample in started.samples:
        index = sample.prompt_index
        if index not in requests:
            params = command.params_of(index)
            requests[index] = TokenizedRequest(sample.request_id, index, sample.prompt_ids, params, samples=[])
            requests[index].constraint = sample.constraint
            requests[index].scored_ids = None if command.scored_ids is None else command.scored_ids[index]
        requests[index].samples.append(SampleState.from_sample(sample))
    return list(requests.values())
