"""What speculation gains: two engines in turns, with and without it, on the same seeds and so the same tokens."""

import time

from throughput import SMALL, work_of

from rollout import Engine, SamplingParams

FUNCTIONS = ["reverses a string", "tests whether a number is prime", "sorts a list by bubble sort", "finds a factorial"]
SUMS = ["47 + 38", "12 * 14", "250 - 87", "144 / 12"]
TASKS = {
    "code": [f"Write a Python function that {what}." for what in FUNCTIONS],
    "arithmetic": [f"What is {what}? Work it out step by step." for what in SUMS],
}


def compared(engines, calls):
    """The speed-up, and the share of drafted tokens that were right."""
    before, seconds = engines[0].status(), [0.0, 0.0]
    for prompts, params in calls:
        results = []
        for index, engine in enumerate(engines):
            started = time.perf_counter()
            results.append([(s.token_ids, s.logprobs) for s in engine.generate(prompts, params)])
            seconds[index] += time.perf_counter() - started
        assert results[0] == results[1]
    after = engines[0].status()
    accepted, drafted = after.accepted_tokens - before.accepted_tokens, after.drafted_tokens - before.drafted_tokens
    return seconds[1] / seconds[0], accepted / max(drafted, 1)


def gains():
    """Yields a name and the result of `compared`. A tail is a few new samples of a prompt that has had 8 before."""
    for temperature in (1.0, 0.6):
        with Engine(SMALL, device="cpu") as drafting, Engine(SMALL, device="cpu", speculation=False) as plain:
            for name in ("tail", "group") * (temperature == 1):
                calls = []
                for work in (work_of(SMALL, name, round) for round in range(3)):
                    params = [SamplingParams(max_tokens=n, ignore_eos=True, seed=i) for i, (_, n) in enumerate(work)]
                    calls.append(([prompt for prompt, _ in work], params))
                yield f"`{name}` workload, temperature 1.0", *compared([drafting, plain], calls)
            for task, questions in TASKS.items():
                chats = [[{"role": "user", "content": question}] for question in questions]
                drafting.generate(chats, SamplingParams(n=8, max_tokens=256, temperature=temperature, seed=0))
                plain.generate(chats, SamplingParams(max_tokens=1))  # so that both have the prompts cached
                for samples in (1, 2, 4):
                    params = SamplingParams(n=samples, max_tokens=256, temperature=temperature, seed=samples)
                    name = f"{task}, temperature {temperature}, tail of {samples}"
                    yield name, *compared([drafting, plain], [([chat], params) for chat in chats])
