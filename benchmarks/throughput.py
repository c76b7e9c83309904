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
from rollout.frontend.hub import folder_of
from rollout.frontend.tokenizer import Tokenizer
from rollout.models.registry import read_config
from rollout.weights.layout import DTYPES
from trainer_bridge import AsyncRolloutClient

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
FORCED = {"ignore_eos": True}
ROUNDS = 3
TOPICS = ["rainbows", "a hash table", "bread", "the tides", "inflation", "a violin", "vaccines", "a glacier"]
QUESTIONS = ["Explain {} to a child.", "Give three facts about {}.", "Write a short poem about {}."]
ONE_TURN = [name for name, shape in workloads.SHAPES.items() if shape.num_turns == 1]
CASES = {  # by model: a name, a workload and sampling settings
    SMALL: [
        *((name, name, FORCED) for name in workloads.SHAPES),
        ("group, top-p 0.95", "group", FORCED | {"top_p": 0.95}),
        ("chat, to its own EOS", "chat", {"ignore_eos": False}),
    ],
    LARGER: [(f"{name}, 360M", name, FORCED) for name in ONE_TURN],
}


def work_of(model, workload, round):
    """Returns one round's prompts and output lengths."""
    if workload != "chat":
        token_ids = workloads.corpus(Tokenizer(folder_of(model), trust_remote_code=False), vocab_size=0)
        return workloads.build(workloads.SHAPES[workload], token_ids, seed=round)
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": QUESTIONS[round].format(topic)}] for topic in TOPICS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [(prompt, 256) for prompt in prompts for _ in range(8)]


def warm_up_work(model):
    return [(prompt[:100], 4) for prompt, _ in work_of(model, "group", ROUNDS)]


@contextlib.contextmanager
def vllm(python, model, dtype, **options):
    """Yields a function from work to the rate and the first sample. Its processes are stopped between calls."""

    def rate(work, num_turns=1, **settings):
        first_samples = []  # the tokens and logprobs of each turn's

        def generate(turn):
            print(json.dumps([turn, settings, not first_samples]), file=process.stdin, flush=True)
            line = process.stdout.readline()
            if not line:
                raise ChildProcessError("vLLM has ended")
            answers, logprobs = json.loads(line)
            first_samples.append((answers[0], logprobs))
            return answers

        for member in processes:
            member.resume()
        result = workloads.rate_of(generate, work, num_turns)
        processes[:] = [process, *process.children(recursive=True)]
        for member in processes:
            member.suspend()
        return result, *first_samples[0]

    command = [python, Path(__file__).with_name("vllm_peer.py"), model, json.dumps({"dtype": dtype} | options)]
    processes = []
    process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    try:
        yield rate
    finally:
        for member in [*process.children(recursive=True), process]:
            member.kill()


def one_round(model, work, num_turns, settings, engines, peers, machine):
    """Returns the rates, our ratios to vLLM's, and how far its logprobs are from float32 ones."""
    result = {}
    for dtype, peer in peers.items():
        result[f"vLLM {dtype}"], tokens, logprobs = peer(work, num_turns, **settings)
        truth = engines["float32"].score([(work[0][0], tokens)])[0].logprobs
        result[f"vLLM {dtype} error"] = max(abs(a - b) for a, b in zip(logprobs, truth, strict=True))
    result["ours"] = tokens_per_second(engines["bfloat16"], work, num_turns, **settings)
    result |= {f"over {dtype}": result["ours"] / result[f"vLLM {dtype}"] for dtype in peers}
    if settings["ignore_eos"]:
        config = read_config(folder_of(model), trust_remote_code=False)
        episodes = workloads.as_episodes(work, num_turns)
        best = roofline.best_rate(episodes, config, machine, weight_itemsize=2, kv_itemsize=4)
        result["of roofline"] = result["ours"] / best
    if (model, settings) == (SMALL, FORCED):
        result["float32 over float32"] = tokens_per_second(engines["float32"], work, num_turns) / result["vLLM float32"]
    return result


def against_vllm(python):
    """Yields each case's name, and the medians of `one_round`."""
    for model, cases in CASES.items():
        with contextlib.ExitStack() as stack:
            engines = {}
            peers = {}
            for dtype in ("bfloat16", "float32"):
                engines[dtype] = stack.enter_context(Engine(model, device="cpu", dtype=dtype))
                peers[dtype] = stack.enter_context(vllm(python, model, dtype))
                warm_up = warm_up_work(model)
                peers[dtype](warm_up, top_p=0.9)
                peers[dtype](warm_up)
                tokens_per_second(engines[dtype], warm_up)
            machine = roofline.measure_machine("cpu", DTYPES["bfloat16"], engines["bfloat16"].status().threads)
            for name, workload, settings in cases:
                works = (work_of(model, workload, round) for round in range(ROUNDS))
                num_turns = 1 if workload == "chat" else workloads.SHAPES[workload].num_turns
                rounds = [one_round(model, work, num_turns, settings, engines, peers, machine) for work in works]
                yield name, {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}


async def http_against_embedded():
    """Returns, by workload, the rate with an HTTP request for each sample, as a fraction of the embedded engine's."""

    async def over_http(work):
        params = (SamplingParams(max_tokens=length, **FORCED) for _, length in work)
        started = time.perf_counter()
        await asyncio.gather(*(client.generate([prompt], each) for (prompt, _), each in zip(work, params, strict=True)))
        return workloads.num_output_tokens(work) / (time.perf_counter() - started)

    fractions = {}
    with Engine(SMALL, device="cpu") as engine:
        async with AsyncRolloutClient.launch(SMALL, device="cpu") as client:
            for name in ONE_TURN:
                works = (work_of(SMALL, name, round) for round in range(ROUNDS))
                fractions[name] = statistics.median([await over_http(w) / tokens_per_second(engine, w) for w in works])
    return fractions
