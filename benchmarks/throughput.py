"""Output tokens a second, ours and vLLM's in turns on the same requests. Each round has new prompts."""

import asyncio
import contextlib
import json
import statistics
import subprocess
import time
from pathlib import Path

import psutil
from transformers import AutoTokenizer

from rollout import Engine, SamplingParams
from rollout.bench import roofline, workloads
from rollout.bench.measure import tokens_per_second
from rollout.engine.sources import folder_of
from rollout.engine.text import Text
from rollout.models.config import read_config
from rollout.weights.layout import DTYPES
from trainer_bridge import AsyncRolloutClient

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
FORCED, ROUNDS = {"ignore_eos": True}, 3
TOPICS = ["rainbows", "a hash table", "bread", "the tides", "inflation", "a violin", "vaccines", "a glacier"]
QUESTIONS = ["Explain {} to a child.", "Give three facts about {}.", "Write a short poem about {}."]
CASES = {  # by model and dtype: a name, a workload and sampling settings
    (SMALL, "bfloat16"): [
        *((name, name, FORCED) for name in workloads.SHAPES),
        ("group, top-p 0.95", "group", FORCED | {"top_p": 0.95}),
        ("chat, to its own EOS", "chat", {"ignore_eos": False}),
    ],
    (SMALL, "float32"): [(f"{name}, float32", name, FORCED) for name in workloads.SHAPES],
    (LARGER, "bfloat16"): [(f"{name}, 360M", name, FORCED) for name in workloads.SHAPES],
}


def work_of(model, workload, round):
    if workload != "chat":
        return workloads.build(workloads.SHAPES[workload], workloads.corpus(Text(folder_of(model), False), 0), round)
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": QUESTIONS[round].format(topic)}] for topic in TOPICS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [(prompt, 256) for prompt in prompts for _ in range(8)]


@contextlib.contextmanager
def vllm(python, model, dtype):
    """Yields a function like `tokens_per_second`. Between calls its processes are stopped, in case they poll."""

    def rate(work, **settings):
        for member in family:
            member.resume()
        print(json.dumps([work, settings]), file=process.stdin, flush=True)
        result = float(process.stdout.readline())
        family[:] = [process, *process.children(recursive=True)]
        for member in family:
            member.suspend()
        return result

    command, family = [python, Path(__file__).with_name("vllm_peer.py"), model, dtype], []
    process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    try:
        yield rate
    finally:
        for member in [*process.children(recursive=True), process]:
            member.kill()


def against_vllm(python):
    """Yields each case's name, and the median over rounds of: our rate, vLLM's, their ratio, our share of roofline."""
    for (model, dtype), cases in CASES.items():
        with Engine(model, device="cpu", dtype=dtype) as engine, vllm(python, model, dtype) as peer:
            warm_up = [(prompt[:100], 8) for prompt, _ in work_of(model, "group", ROUNDS)]
            tokens_per_second(engine, warm_up, top_p=0.9), peer(warm_up, top_p=0.9), peer(warm_up)
            machine = roofline.measure_machine("cpu", DTYPES[dtype], engine.status().threads)
            limits = (read_config(folder_of(model), False), machine, DTYPES[dtype].itemsize, 4)
            for name, workload, settings in cases:
                rounds = []
                for work in (work_of(model, workload, round) for round in range(ROUNDS)):
                    ours, theirs = tokens_per_second(engine, work, **settings), peer(work, **settings)
                    limit = sum(length for _, length in work) / roofline.least_seconds(work, *limits)
                    rounds.append((ours, theirs, ours / theirs, ours / limit * settings["ignore_eos"]))
                yield name, *map(statistics.median, zip(*rounds, strict=True))


async def http_against_embedded():
    """By workload, the rate with an HTTP request for each sample, as a share of the embedded engine's."""

    async def over_http(work):
        params = (SamplingParams(max_tokens=length, **FORCED) for _, length in work)
        started = time.perf_counter()
        await asyncio.gather(*(client.generate([prompt], each) for (prompt, _), each in zip(work, params, strict=True)))
        return sum(length for _, length in work) / (time.perf_counter() - started)

    shares = {}
    with Engine(SMALL, device="cpu") as engine:
        async with AsyncRolloutClient.launch(SMALL, device="cpu") as client:
            for name in workloads.SHAPES:
                works = (work_of(SMALL, name, round) for round in range(ROUNDS))
                shares[name] = statistics.median([await over_http(w) / tokens_per_second(engine, w) for w in works])
    return shares
