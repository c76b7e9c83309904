"""Start-up, memory, idle CPU and the scheduler's own time."""

import os
import random
import subprocess
import sys
import tempfile
import time

import psutil
from huggingface_hub.constants import HF_HOME
from throughput import SMALL, vllm, work_of

from rollout import Engine, SamplingParams
from rollout.bench.measure import random_weights, tokens_per_second
from rollout.frontend.hub import folder_of
from rollout.kernels.cpu.ngrams import NgramTable
from rollout.models.registry import read_config
from rollout.protocol.step import StepOutput
from rollout.protocol.worker import Request
from rollout.scheduler.scheduler import Scheduler, SchedulerConfig
from rollout.scheduler.speculation import Drafter
from rollout.weights.layout import DTYPES

FIRST_TOKEN = f"""
from rollout import Engine, SamplingParams
Engine({SMALL!r}, device="cpu").generate(["Hello"], SamplingParams(max_tokens=1))
print(flush=True)
"""


def first_token_seconds(**variables):
    """Returns the time from starting Python, with these environment variables, to the first token."""
    command = [sys.executable, "-c", FIRST_TOKEN]
    started = time.perf_counter()
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return time.perf_counter() - started


def vllm_first_token_seconds(python):
    started = time.perf_counter()
    with vllm(python, SMALL, "bfloat16") as peer:
        peer([([1], 1)])
        return time.perf_counter() - started


def scheduling_seconds(queued, steps=2000):
    """Returns the CPU time to schedule a step of 256 samples and take its output, while requests of 8 come and go."""
    rng = random.Random(0)
    limits = SchedulerConfig(32, 1 << 14, 4096, 256, 8192)
    scheduler = Scheduler(limits, Drafter(NgramTable(), 256))
    next_id = 0
    seconds = 0.0
    for _ in range(steps):
        requests = []
        while scheduler.num_waiting + 8 * len(requests) < queued:
            prompt = rng.choices(range(50_000), k=192)
            params = SamplingParams(max_tokens=rng.randint(100, 900))
            next_id += 8
            requests.append(Request(next_id, prompt, params, [0] * 8, [[]] * 8, set(), False))
        output = StepOutput(rng.choices(range(50_000), k=256), [-1.0] * 256)
        scheduler.add(requests)
        started = time.process_time()
        scheduler.plan()
        scheduler.accept(output, 0, 0.01)
        seconds += time.process_time() - started
    return seconds / steps


def overheads(vllm_python):
    """Yields a name and a figure with its unit."""
    with tempfile.TemporaryDirectory() as empty:
        cold_seconds = first_token_seconds(XDG_CACHE_HOME=empty, HF_HOME=HF_HOME)
    yield "First token, kernels not yet compiled", f"{cold_seconds:.1f} s"
    yield "First token, warm", f"{min(first_token_seconds() for _ in range(2)):.1f} s"
    yield "vLLM's first token, warm", f"{min(vllm_first_token_seconds(vllm_python) for _ in range(2)):.1f} s"
    config = read_config(folder_of(SMALL), trust_remote_code=False)
    with Engine(SMALL, device="cpu", kv_cache_tokens=4096) as engine:
        weight_bytes = engine.update_weights(random_weights(config, DTYPES["bfloat16"], "cpu")).bytes
        tokens_per_second(engine, work_of(SMALL, "group", 0))
        (worker,) = (child for child in psutil.Process().children() if "rollout.worker" in child.cmdline())
        kv_bytes = 4096 * sum(layer.attention.kv_width for layer in config.layers) * 4
        beyond = worker.memory_info().rss - 2 * weight_bytes - kv_bytes
        yield "A rank's memory beyond weights, their second copy and KV", f"{beyond / 1e6:.0f} MB"
        yield "An idle rank's use of one core", f"{worker.cpu_percent(5):.1f}%"
    for queued in (100, 10_000):
        yield f"Scheduling a step of 256 samples, {queued:,} queued", f"{1e3 * scheduling_seconds(queued):.2f} ms"
