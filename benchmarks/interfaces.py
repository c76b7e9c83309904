"""The output rate through each interface, as a fraction of an embedded engine's. They take turns on the same prompts.

The client and the server share the machine's cores. Each answer is parsed, and has its tokens' logprobs.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from msgspec.structs import replace
from throughput import ROUNDS, SMALL

from rollout import Engine, SamplingParams
from rollout.bench import workloads
from rollout.frontend.hub import folder_of
from rollout.frontend.tokenizer import Tokenizer
from trainer_bridge import AsyncRolloutClient, RolloutClient

CASES = {  # the prompts, the tokens of each, and the sampling parameters
    "one sample": (1, 64, SamplingParams(max_tokens=128)),
    "groups": (6, 192, SamplingParams(n=8, max_tokens=48)),
    "long prompts": (2, 2048, SamplingParams(n=8, max_tokens=16)),
    "many short samples": (32, 16, SamplingParams(n=16, max_tokens=4)),
    "groups, top-p with masks": (6, 192, SamplingParams(n=8, max_tokens=48, top_p=0.95, return_sampling_mask=True)),
    "groups, top 20 logprobs": (6, 192, SamplingParams(n=8, max_tokens=48, top_logprobs=20)),
}
FILE_CASE = (96, 32, SamplingParams(n=8, max_tokens=32))  # long beside the variation in a process's start


async def post_all(client, path, bodies):
    async def post(body):
        async with http.post(path, json=body, raise_for_status=True) as response:
            return await response.json()

    headers = {"Authorization": f"Bearer {client.api_key}"}
    async with aiohttp.ClientSession(client.url, headers=headers, connector=aiohttp.TCPConnector(limit=0)) as http:
        return await asyncio.gather(*map(post, bodies))


async def native(client, prompts, params):
    async with AsyncRolloutClient(client.url, api_key=client.api_key) as caller:
        groups = await asyncio.gather(*(caller.generate([prompt], params) for prompt in prompts))
    return sum(len(sample.token_ids) for group in groups for sample in group)


async def sglang(client, prompts, params):
    settings = {"max_new_tokens": params.max_tokens, "ignore_eos": True}
    fields = {"sampling_params": settings, "return_logprob": True, "top_logprobs_num": params.top_logprobs}
    bodies = [{"input_ids": prompt} | fields for prompt in prompts for _ in range(params.n)]
    answers = await post_all(client, "/generate", bodies)
    return sum(answer["meta_info"]["completion_tokens"] for answer in answers)


async def openai(client, prompts, params):
    fields = {"n": params.n, "max_tokens": params.max_tokens, "ignore_eos": True, "logprobs": params.top_logprobs}
    answers = await post_all(client, "/v1/completions", [{"prompt": prompt} | fields for prompt in prompts])
    return sum(answer["usage"]["completion_tokens"] for answer in answers)


def embedded_rate(engine, prompts, params):
    engine.flush_cache()
    started = time.perf_counter()
    samples = engine.generate(prompts, params)
    return sum(len(sample.token_ids) for sample in samples) / (time.perf_counter() - started)


def http_rate(dialect, client, prompts, params):
    client.flush_cache()
    started = time.perf_counter()
    num_tokens = asyncio.run(dialect(client, prompts, params))
    return num_tokens / (time.perf_counter() - started)


def command_seconds(prompts, params):
    """Returns how long `rollout generate` takes, from the start of its process to the end."""
    flags = ["-n", params.n, "--max-tokens", params.max_tokens, "--ignore-eos"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prompts.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
        command = [sys.executable, "-m", "rollout", "generate", SMALL, "prompts.json", "-o", "samples.jsonl"]
        started = time.perf_counter()
        subprocess.run([*command, "--device", "cpu", *map(str, flags)], cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - started


def command_rate(prompts, params):
    """Leaves out the time of a run that draws one token."""
    seconds = command_seconds(prompts, params) - command_seconds([[1]], SamplingParams(max_tokens=1))
    return len(prompts) * params.n * params.max_tokens / seconds


def one_round(engine, client, prompts, params):
    """Returns the embedded rate, and the fraction of it for each interface that has these parameters."""
    rates = {"Native": http_rate(native, client, prompts, params)}
    embedded = embedded_rate(engine, prompts, params)
    if not params.return_sampling_mask:
        rates["SGLang"] = http_rate(sglang, client, prompts, params)
        rates["OpenAI"] = http_rate(openai, client, prompts, params)
    return {"Embedded": embedded} | {name: rate / embedded for name, rate in rates.items()}


def inputs_of(case, seed):
    num_prompts, prompt_length, params = case
    token_ids = workloads.corpus(Tokenizer(folder_of(SMALL), trust_remote_code=False), vocab_size=0)
    work = workloads.build(workloads.Shape(num_prompts, 1, prompt_length, 1, 1), token_ids, seed)
    return [prompt for prompt, _ in work], replace(params, ignore_eos=True)


def medians():
    """Yields each case's name, and the medians of `one_round`. The last is one round of `rollout generate`."""
    with Engine(SMALL, device="cpu") as engine, RolloutClient.launch(SMALL, device="cpu") as client:
        for name, case in CASES.items():
            rounds = [one_round(engine, client, *inputs_of(case, seed)) for seed in range(ROUNDS)]
            yield name, {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
        inputs = inputs_of(FILE_CASE, seed=0)
        embedded = embedded_rate(engine, *inputs)
        yield "a file", {"Embedded": embedded, "Command": command_rate(*inputs) / embedded}
