"""Turns what users pass in Python into checked commands."""

import itertools
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import msgspec

from rollout.protocol.chats import plain_data
from rollout.protocol.commands import Command, Generate, Group
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.outputs import Sample
from rollout.protocol.sampling_params import SamplingParams, checked_text
from rollout.protocol.scoring import ScoreSequences

Prompts = Iterable[str | Sequence[int] | Sequence[Mapping[str, Any]] | Sample | Sequence[Sample]]
Params = SamplingParams | Sequence[SamplingParams] | None
CommandT = TypeVar("CommandT", bound=Command[Any] | ScoreSequences)


class HasTokens(Protocol):
    """A `Sample` or an `Episode`."""

    prompt_ids: list[int]
    token_ids: list[int]


Sequences = Iterable[HasTokens | tuple[Sequence[int], Sequence[int]]]


def _plain(value: Any) -> Any:
    """Converts tensors, arrays and their scalars to lists and numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range) and len(value) and isinstance(value[0], numbers.Integral):
        return list(value) if set(map(type, value)) == {int} else list(map(_plain, value))
    return value


def _prompt(index: int, prompt: Any) -> Any:
    """Converts one of a user's prompts to its form in a `Generate`. Earlier samples become a `Group`."""
    samples = [prompt] if isinstance(prompt, Sample) else prompt
    if isinstance(samples, list | tuple) and samples and all(isinstance(sample, Sample) for sample in samples):
        return Group(list(samples))
    listed = _plain(prompt)
    if isinstance(listed, list | tuple) and listed and isinstance(listed[0], Mapping):
        return plain_data(f"prompts[{index}]", prompt)
    return listed


def folder_path(folder: Any) -> str:
    if not isinstance(folder, str | os.PathLike):
        raise InvalidRequest(f"folder must be a path, not {folder!r:.80}")
    return checked_text("folder", os.path.abspath(folder))


def command(kind: type[CommandT], **fields: Any) -> CommandT:
    """Builds a command, with the checks that a server makes of its body."""
    if isinstance(policy := fields.get("policy"), str):
        checked_text("policy", policy)
    try:
        return msgspec.convert({name: _plain(value) for name, value in fields.items()}, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error)) from None


def generate_command(prompts: Prompts, params: Params, request_ids: Sequence[str] | None, **fields: Any) -> Generate:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise InvalidRequest("prompts must be a list of strings, token id lists or chat message lists")
    params = SamplingParams() if params is None else params
    listed = [_prompt(index, prompt) for index, prompt in enumerate(prompts)]
    return command(Generate, prompts=listed, params=params, request_ids=request_ids, **fields)


def _scored_sequence(index: int, sequence: Any) -> dict[str, Any]:
    """Converts one of a user's sequences to the fields of a `ScoredSequence`."""
    if hasattr(sequence, "prompt_ids") and hasattr(sequence, "token_ids"):
        sequence = (sequence.prompt_ids, sequence.token_ids)
    if not isinstance(sequence, list | tuple) or len(sequence) != 2:
        raise InvalidRequest(f"sequences[{index}] must be a Sample, an Episode or a pair (prompt_ids, token_ids)")
    return {"prompt_ids": _plain(sequence[0]), "token_ids": _plain(sequence[1])}


def score_command(sequences: Sequences, params: Params, request_ids: Sequence[str] | None, **fields: Any) -> Generate:
    if isinstance(sequences, str | Mapping) or not isinstance(sequences, Iterable):
        raise InvalidRequest("sequences must be a list of Samples, Episodes or pairs (prompt_ids, token_ids)")
    params = SamplingParams() if params is None else params
    given = list(sequences)
    listed = [_scored_sequence(index, sequence) for index, sequence in enumerate(given)]
    scoring = command(ScoreSequences, sequences=listed, params=params, request_ids=request_ids)
    each_params = scoring.params if isinstance(scoring.params, list) else itertools.repeat(scoring.params)
    for index, (sequence, each) in enumerate(zip(given, each_params, strict=False)):
        if len(getattr(sequence, "turns", ())) > 1 and (each.presence_penalty or each.frequency_penalty):
            raise InvalidRequest(
                f"sequences[{index}] has several turns, and presence_penalty and frequency_penalty start again at "
                "each. Score each turn as a pair (prompt_ids, token_ids)"
            )
    return scoring.to_generate(stream="samples", **fields)
