"""Workloads shaped like RL, as token ids with forced output lengths, so that every engine does equal work."""

import math
import pydoc_data.topics
import random
import time
from collections.abc import Callable
from typing import NamedTuple

from rollout.frontend.tokenizer import Tokenizer


class Shape(NamedTuple):
    """The sizes of a workload. Lengths are in tokens."""

    num_prompts: int
    samples_per_prompt: int
    prompt_length: int
    median_output_length: int
    max_output_length: int
    num_turns: int = 1  # between two, a sample gets a tool's result


SHAPES = {
    "group": Shape(8, 8, 192, 48, 256),
    "long-prompt": Shape(2, 16, 1024, 32, 96),
    "tail": Shape(1, 4, 128, 192, 256),
    "long-answers": Shape(2, 8, 96, 600, 1500),
    "turns": Shape(2, 8, 1024, 32, 96, num_turns=5),
}
_TOOL_TOKENS = 40

Work = list[tuple[list[int], int]]  # a prompt and an output length for each sample


class Turn(NamedTuple):
    """Tokens that come from outside, such as a tool's result, and the length of the answer to them."""

    input_ids: list[int]
    output_length: int


Episode = list[Turn]  # each turn's prompt is all the inputs and answers so far


def as_episodes(work: Work, num_turns: int = 1) -> list[Episode]:
    """Gives each sample its later turns. A tool's result is made of tokens of the prompt, drawn at random."""
    rng = random.Random(0)
    return [
        [Turn(prompt, length), *(Turn(rng.choices(prompt, k=_TOOL_TOKENS), length) for _ in range(num_turns - 1))]
        for prompt, length in work
    ]


def rate_of(generate: Callable[[Work], list[list[int]]], work: Work, num_turns: int = 1) -> float:
    """Returns the output tokens a second of `generate`, which is called once for each turn of all samples."""
    histories: list[list[int]] = [[] for _ in work]
    num_tokens = 0
    started = time.perf_counter()
    for turns in zip(*as_episodes(work, num_turns), strict=True):
        prompts = [history + turn.input_ids for history, turn in zip(histories, turns, strict=True)]
        answers = generate([(prompt, turn.output_length) for prompt, turn in zip(prompts, turns, strict=True)])
        histories = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        num_tokens += sum(map(len, answers))
    return num_tokens / (time.perf_counter() - started)


def num_output_tokens(work: Work) -> int:
    return sum(length for _, length in work)


def corpus(tokenizer: Tokenizer | None, vocab_size: int) -> list[int]:
    """Returns the ids of Python's help texts, which every installation has, or random ids if there is no tokenizer."""
    if tokenizer is None:
        return random.Random(0).choices(range(vocab_size), k=50_000)
    text = "\n".join(body for _, body in sorted(pydoc_data.topics.topics.items()))
    return tokenizer.encode(0, text[:200_000])


def build(shape: Shape, token_ids: list[int], seed: int = 0) -> Work:
    """Cuts prompts out of `token_ids`. Output lengths are log-normal, which gives the long tail of real rollouts."""
    rng = random.Random(seed)
    work = []
    for _ in range(shape.num_prompts):
        start = rng.randrange(len(token_ids) - shape.prompt_length)
        for _ in range(shape.samples_per_prompt):
            length = round(rng.lognormvariate(math.log(shape.median_output_length), 0.8))
            length = max(4, min(shape.max_output_length, length))
            work.append((token_ids[start : start + shape.prompt_length], length))
    return work
