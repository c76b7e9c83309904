"""Which prompts to start first: those whose samples will run longest, or the batch would end by waiting for them."""

from collections import OrderedDict
from collections.abc import Iterable

from rollout.protocol.params import SamplingParams

_REMEMBERED_PROMPTS = 100_000


def prompt_family(prompt_ids: list[int]) -> int:
    """Equal for equal prompts."""
    return hash(tuple(prompt_ids))


class Forecast:
    def __init__(self) -> None:
        self._lengths: OrderedDict[int, float] = OrderedDict()  # by family, about the longest of its latest samples
        self._usual = 0.0

    def note(self, family: int, length: int) -> None:
        """Takes the length of a sample that has come to its own end."""
        self._lengths[family] = longest = max(length, 0.9 * self._lengths.pop(family, 0) + 0.1 * length)
        self._usual += (longest - self._usual) / min(len(self._lengths), 100)
        if len(self._lengths) > _REMEMBERED_PROMPTS:
            self._lengths.popitem(last=False)

    def longest_first(self, requests: Iterable[tuple[int, SamplingParams]]) -> list[int]:
        """The families of these requests. Those that are expected to be equally long keep their order."""
        expected: dict[int, float] = {}
        for family, params in requests:
            limit = params.max_tokens or float("inf")
            length = limit if params.ignore_eos else min(limit, self._lengths.get(family, self._usual or limit))
            expected[family] = max(length, expected.get(family, 0))
        return sorted(expected, key=lambda family: -expected[family])
