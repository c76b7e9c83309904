"""What speculation gains on long answers: two engines in turns, with and without it, go on from the same real output.

The model writes the answers itself at temperature 1, with its EOS banned. That takes most of the time.
"""

import argparse
import time
from collections import Counter

import numpy as np
from msgspec.structs import replace
from throughput import SMALL

from rollout import Engine, SamplingParams
from rollout.kernels.batch import PAGE_TOKENS
from rollout.scheduler.self_drafts import skipped_pages

QUESTIONS = [
    "Prove that there are infinitely many primes, and then generalise the result step by step.",
    "Design a database for a library. Explain each table, and write the SQL.",
    "A train leaves at 60 km/h, and another two hours later at 90 km/h. Think carefully about when they meet.",
    "Write a long story about a lighthouse keeper.",
    "Explain in depth how the immune system works.",
    "Write a chess engine in Python, and explain every function.",
    "Compare the causes of the French and the American revolutions in a long essay.",
    "Derive the formula for the sum of the first n cubes in several ways.",
]
EOS = 2  # of SmolLM2
CONTEXTS = (1000, 2000, 4000, 6000)
TIMED_TOKENS = 128
NUM_TURNS = 3
COUNTERS = ("generated_tokens", "accepted_tokens", "self_drafts", "self_drafted_tokens", "self_accepted_tokens")


def lengthened(engine, samples, max_tokens):
    unfinished = [replace(sample, finish_reason="abort") for sample in samples]
    return engine.generate(unfinished, SamplingParams(max_tokens=max_tokens, logit_bias={EOS: -100}))


def timed(engine, samples, max_tokens):
    """Returns the seconds that an engine takes to lengthen the samples, and the longer samples."""
    started = time.perf_counter()
    longer = lengthened(engine, samples, max_tokens)
    return time.perf_counter() - started, longer


def acceptance_of(counts):
    """Returns the chance for each token that gives the drafts of the mean length their mean of accepted tokens."""
    chances = np.linspace(0, 0.999, 1000)
    depth = counts["self_drafted_tokens"] / counts["self_drafts"]
    accepted = chances * (1 - chances**depth) / (1 - chances)
    return np.interp(counts["self_accepted_tokens"] / counts["self_drafts"], accepted, chances)


def kv_saving(counts, sample):
    """Returns how many times fewer bytes of KV were read for each token than by plain steps."""
    prompt_length = len(sample.prompt_ids)
    position = prompt_length + len(sample.token_ids)
    ((_, num_skipped),) = skipped_pages(np.array([position]), np.array([prompt_length]), PAGE_TOKENS)
    full_reads = counts["generated_tokens"] - counts["accepted_tokens"]
    partial_reads = counts["self_drafted_tokens"] * (1 - num_skipped * PAGE_TOKENS / position)
    return counts["generated_tokens"] / (full_reads + partial_reads)


def measure(drafting, plain, samples):
    """Returns the cells of a row, and the samples as the measurement has left them."""
    samples = lengthened(plain, samples, len(samples[0].token_ids) + 1)  # so that both have the KV cached
    drafting_seconds = 0.0
    plain_seconds = 0.0
    before = drafting.status()
    for _ in range(NUM_TURNS):
        length = len(samples[0].token_ids) + TIMED_TOKENS
        seconds, drafted = timed(drafting, samples, length)
        drafting_seconds += seconds
        seconds, samples = timed(plain, samples, length)
        plain_seconds += seconds
        assert [sample.logprobs for sample in drafted] == [sample.logprobs for sample in samples]
    after = drafting.status()
    counts = Counter({name: getattr(after, name) - getattr(before, name) for name in COUNTERS})

    cells = [f"{counts['generated_tokens'] / plain_seconds:.0f}", f"{plain_seconds / drafting_seconds:.2f}×"]
    cells.append(f"{counts['self_accepted_tokens'] / counts['generated_tokens']:.0%}")
    if counts["self_drafts"]:
        cells += [f"{1 + counts['self_accepted_tokens'] / counts['self_drafts']:.1f}", f"{acceptance_of(counts):.0%}"]
    else:
        cells += ["", ""]
    return [*cells, f"{kv_saving(counts, samples[0]):.1f}×"], samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL, help="a SmolLM2 Instruct model")
    parser.add_argument("--samples", type=int, default=len(QUESTIONS), choices=range(1, len(QUESTIONS) + 1))
    parser.add_argument("--compute-dtype", default="float32")
    arguments = parser.parse_args()
    options = {"device": "cpu", "compute_dtype": arguments.compute_dtype, "kv_cache_tokens": 7000 * arguments.samples}
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS[: arguments.samples]]

    columns = [
        "Context",
        "Plain tokens/s",
        "Speed-up",
        "Self-drafted",
        "Tokens a verification",
        "Acceptance",
        "Less KV",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with Engine(arguments.model, **options) as drafting, Engine(arguments.model, speculation=False, **options) as plain:
        samples = drafting.generate(chats, SamplingParams(max_tokens=1, seed=0))
        for context in CONTEXTS:
            samples = lengthened(drafting, samples, context)
            cells, samples = measure(drafting, plain, samples)
            print(f"| {context:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
