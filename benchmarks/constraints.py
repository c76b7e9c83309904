"""What a grammar costs: constrained samples against plain ones of the same lengths, and a bystander of a slow one."""

import argparse
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
from throughput import SMALL

from rollout import Engine, InvalidRequest, SamplingParams

GROUP = 8
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "job": {"enum": ["baker", "pilot", "nurse", "judge"]},
        "motto": {"type": "string", "maxLength": 60},
    },
    "required": ["name", "age", "job", "motto"],
    "additionalProperties": False,
}
REGEX = r"Name: [A-Z][a-z]{1,12}\nBorn: (19|20)[0-9]{2}-[01][0-9]-[0-3][0-9]\nLikes: ([a-z]{2,10}, ){2,5}[a-z]{2,10}\."
SLOW_REGEX = r"(\w+\s*){1,500}"  # each mask takes milliseconds
TOO_COMPLEX = "a?" * 60_000


def answer_of(sample):
    return sample.text.rpartition("</think>")[2].lstrip("\n")


def obeys(sample, params):
    if params.regex:
        return bool(re.fullmatch(params.regex, answer_of(sample)))
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(answer_of(sample)))


def chats(count, round):
    """Returns prompts of which no earlier round has cached much."""
    text = "Invent person number {} of town {}, with a name, an age, a job and a motto."
    return [[{"role": "user", "content": text.format(number, round)}] for number in range(count)]


def timed(engine, prompts, params):
    """Returns a call's samples, and its output tokens a second."""
    engine.flush_cache()
    started = time.perf_counter()
    samples = engine.generate(prompts, params)
    return samples, sum(len(sample.token_ids) for sample in samples) / (time.perf_counter() - started)


def compare(engine, name, num_samples, settings_of):
    """Prints the rate of constrained samples, and that of plain ones with the same prompts and lengths."""
    prompts = chats(num_samples // GROUP, name)
    common = {"chat_template_kwargs": {"enable_thinking": False}}
    params = [SamplingParams(n=GROUP, max_tokens=200, seed=i, **common, **settings_of(i)) for i in range(len(prompts))]
    samples, rate = timed(engine, prompts, params)
    plain = [SamplingParams(max_tokens=len(s.token_ids), ignore_eos=True, seed=s.seed, **common) for s in samples]
    _, plain_rate = timed(engine, [sample.prompt_ids for sample in samples], plain)
    finished = [sample for sample in samples if sample.finish_reason == "stop"]
    num_obeying = sum(obeys(sample, params[sample.prompt_index]) for sample in finished)
    print(f"| {name} | {len(samples)} | {len(finished)} | {num_obeying} | {rate:.0f} | {rate / plain_rate:.0%} |")
    assert num_obeying == len(finished) and not any(sample.error for sample in samples)


def bystander_rate(engine, neighbour):
    """Returns the rate of 8 plain samples while 32 samples with these settings run beside them."""
    params = SamplingParams(n=32, min_tokens=1000, max_tokens=1000, **neighbour)
    with ThreadPoolExecutor(1) as pool:
        before = engine.status().generated_tokens
        running = pool.submit(engine.generate, chats(1, "neighbour"), params)
        while engine.status().generated_tokens < before + 4 * params.n and not running.done():
            time.sleep(0.01)
        _, rate = timed(engine, chats(1, "bystander"), SamplingParams(n=GROUP, max_tokens=48, ignore_eos=True))
        engine.abort()
        running.result()
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--cases", nargs="+", default=["one schema", "a schema for each prompt", "regex"])
    parser.add_argument("--speculation", action="store_true", help="which favours the constrained samples")
    flags = parser.parse_args()
    cases = {
        "one schema": lambda _: {"json_schema": SCHEMA},
        "a schema for each prompt": lambda index: {"json_schema": SCHEMA | {"title": f"Person {index}"}},
        "regex": lambda _: {"regex": REGEX},
    }
    with Engine(flags.model, device=flags.device, speculation=flags.speculation) as engine:
        engine.generate(chats(1, "warm"), SamplingParams(regex="[a-z]+", max_tokens=4))  # builds the token tries
        # The first use of each page of the KV cache costs a page fault, which would be charged to the first grammar.
        engine.generate(chats(flags.samples // GROUP, "warm"), SamplingParams(n=GROUP, max_tokens=64, ignore_eos=True))
        print("| Grammar | Samples | Finished | Obey | Tokens/s | Of the plain rate |\n|---|---|---|---|---|---|")
        for name in flags.cases:
            compare(engine, name, flags.samples, cases[name])
        share = bystander_rate(engine, {"regex": SLOW_REGEX}) / bystander_rate(engine, {})
        print(f"Beside a slow grammar, plain samples have {share:.0%} of their rate beside other plain samples.")
        started = time.perf_counter()
        try:
            engine.generate(chats(1, "refused"), SamplingParams(regex=TOO_COMPLEX))
        except InvalidRequest as error:
            print(f"Refused after {time.perf_counter() - started:.1f} s: {error}")


if __name__ == "__main__":
    main()
