"""A generation as OpenAI's and SGLang's dialects show it: samples that grow, and named versions."""

import contextlib
import itertools
from collections.abc import AsyncIterator
from typing import NamedTuple, TypedDict

from rollout.protocol.commands import Generate, Progress, Prompt, Started
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.outputs import ModelInfo, Sample, SampleDelta
from rollout.protocol.sampling_params import SamplingParams
from rollout.server.admission import Events
from rollout.server.state import ServerState, VersionNamer

Prompts = list[int | str | list[int]]  # one prompt's token ids, or a batch

# Agents shorten their history when an error has Anthropic's or OpenAI's words for a full context. This has both.
PROMPT_TOO_LONG = "The prompt is too long: this model's maximum context length is"


class Output(NamedTuple):
    """A sample, and its first sibling, which alone has the prompt's ids and logprobs."""

    sample: Sample
    first_sibling: Sample


class VersionSpan(TypedDict):
    """The output tokens from `start` to before `end`, and the name of the version that drew them."""

    version: str
    start: int
    end: int


class Generation:
    """Owns the samples of one call, and adds the engine's deltas to them. The call's handler drives it."""

    def __init__(
        self, started: Started, events: Events, names: VersionNamer, prompt_field: str, policy: str | None
    ) -> None:
        self.policy = policy  # the named one that draws all its samples
        self.outputs: list[Output] = []
        for _, group in itertools.groupby(started.samples, lambda sample: sample.prompt_index):
            siblings = list(group)
            for sample in siblings:
                sample.constraint = siblings[0].constraint
            self.outputs += [Output(sample, siblings[0]) for sample in siblings]
        self._events = events
        self._names = names
        self._prompt_field = prompt_field
        self._version_runs: dict[int, list[tuple[int, int]]] = {}  # by the sample's index

    def refuse_long_prompts(self, info: ModelInfo) -> None:
        """Fails the whole call if a prompt leaves no room, where the native route fails only that prompt's samples."""
        longest = max(len(output.first_sibling.prompt_ids) for output in self.outputs)
        if longest < info.max_model_len:
            return
        message = f"{self._prompt_field} has {longest} tokens, which fills the context. "
        message += f"{PROMPT_TOO_LONG} {info.max_model_len} tokens"
        if info.lowered_limit_error:
            message += f". {info.lowered_limit_error}"
        raise InvalidRequest(message)

    async def deltas(self) -> AsyncIterator[list[SampleDelta]]:
        """Yields the deltas that have come together, at most one a sample, once they have been added to those."""
        async for event in self._events:
            assert isinstance(event, Progress)
            for delta in event.deltas:
                self.outputs[delta.index].sample.add(delta)
            yield event.deltas

    async def finish(self) -> None:
        """Waits until every sample has ended."""
        async for _ in self.deltas():
            pass

    def usage(self) -> dict[str, int]:
        """Counts the tokens so far, under OpenAI's names. A prompt counts once for all its samples."""
        outputs = self.outputs
        prompt_tokens = sum(len(sample.prompt_ids) for sample, first_sibling in outputs if sample is first_sibling)
        completion_tokens = sum(len(output.sample.token_ids) for output in outputs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }

    def version_spans(self, index: int) -> list[VersionSpan]:
        """Returns the spans of a sample's tokens so far. Versions that have the same name share a span."""
        spans: list[VersionSpan] = []
        for version, end in self._version_ends(index):
            name = str(version) if self.policy else self._names.version_name(version)
            if spans and spans[-1]["version"] == name:
                spans[-1]["end"] = end
            else:
                spans.append({"version": name, "start": spans[-1]["end"] if spans else 0, "end": end})
        return spans

    def _version_ends(self, index: int) -> list[tuple[int, int]]:
        """Returns each run of a sample's tokens as its version and its end. It reads only the tokens that are new."""
        runs = self._version_runs.setdefault(index, [])
        end = runs[-1][1] if runs else 0
        for version, tokens in itertools.groupby(self.outputs[index].sample.weight_versions[end:]):
            end += len(list(tokens))
            if runs and runs[-1][0] == version:
                runs.pop()
            runs.append((version, end))
        return runs


@contextlib.asynccontextmanager
async def start_generation(state: ServerState, command: Generate, prompt_field: str) -> AsyncIterator[Generation]:
    """Runs a generation for as long as the block lasts. `prompt_field` is the dialect's name for its prompts."""
    await state.versions.wait_until_servable()
    try:
        with state.versions.track_generation(command.request_ids or []) as names:
            async with state.engine.generation(command) as events:
                started = await anext(events)
                assert isinstance(started, Started)
                yield Generation(started, events, names, prompt_field, min(command.policies, default=None))
    except InvalidRequest as error:
        raise InvalidRequest(str(error).replace("prompts[", f"{prompt_field}[")) from None


def is_batch(prompts: str | Prompts) -> bool:
    """Tells a list of prompts from one prompt, which may be a list of token ids."""
    return isinstance(prompts, list) and bool(prompts) and not any(isinstance(each, int) for each in prompts)


def generate_command(
    prompts: list[Prompt], params: SamplingParams | list[SamplingParams], request_ids: str | list[str], stream: bool
) -> Generate:
    """Builds the native command. One id for several prompts gets each prompt's index appended."""
    if isinstance(request_ids, list):
        ids = request_ids
    elif len(prompts) > 1:
        ids = [f"{request_ids}_{index}" for index in range(len(prompts))]
    else:
        ids = [request_ids]
    return Generate(prompts=prompts, params=params, request_ids=ids, stream="tokens" if stream else None)
