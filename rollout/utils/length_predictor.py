"""Predicts which prompts' samples will run longest. Those start first, or a batch would end by waiting for them."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Protocol, TypeVar

_REMEMBERED_PROMPTS = 100_000


class _Params(Protocol):
    """The part of `SamplingParams` that bounds a sample's length."""

    @property
    def max_tokens(self) -> int | None: ...

    @property
    def ignore_eos(self) -> bool: ...


class _HasParams(Protocol):
    """A request, as the scheduler or the replica router has it."""

    @property
    def params(self) -> _Params: ...


R = TypeVar("R", bound=_HasParams)


def prompt_hash_of(prompt_ids: list[int], policy: str | None = None) -> int:
    """Returns a number that is equal for equal prompts to the same policy."""
    return hash(tuple(prompt_ids) if policy is None else (policy, *prompt_ids))


class LengthPredictor:
    """Owns the output lengths that recent prompts had. The scheduler and the replica router each have their own."""

    def __init__(self) -> None:
        # By prompt hash, least recently seen first: about the longest of its latest samples.
        self._lengths: OrderedDict[int, float] = OrderedDict()
        self._typical_length = 0.0  # a moving average of those, for prompts that are new

    def note(self, prompt_hash: int, length: int) -> None:
        """Takes the output length of a sample that has come to its own end."""
        previous = self._lengths.pop(prompt_hash, 0)
        longest = max(length, 0.9 * previous + 0.1 * length)
        self._lengths[prompt_hash] = longest
        self._typical_length += (longest - self._typical_length) / min(len(self._lengths), 100)
        if len(self._lengths) > _REMEMBERED_PROMPTS:
            self._lengths.popitem(last=False)

    def longest_first(self, requests: Iterable[tuple[int, R]]) -> list[tuple[int, R]]:
        """Sorts (prompt hash, request) pairs, with equal prompts together. Equally long prompts keep their order."""
        by_prompt: dict[int, list[R]] = {}
        for prompt_hash, request in requests:
            by_prompt.setdefault(prompt_hash, []).append(request)

        def longest(prompt_hash: int) -> float:
            return max(self._expected_length(prompt_hash, request.params) for request in by_prompt[prompt_hash])

        order = sorted(by_prompt, key=longest, reverse=True)
        return [(prompt_hash, request) for prompt_hash in order for request in by_prompt[prompt_hash]]

    def _expected_length(self, prompt_hash: int, params: _Params) -> float:
        limit = params.max_tokens or float("inf")
        if params.ignore_eos:
            return limit
        return min(limit, self._lengths.get(prompt_hash, self._typical_length or limit))
