"""One benchmark of gpu_check.py, on random weights of a real model's shapes. It prints a line for each figure."""

import argparse
import json
import math
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gpu_workloads
import torch
from shapes import SHAPES, few_layers, save_config

from rollout import Engine, SamplingParams
from rollout.bench import roofline
from rollout.bench.measure import random_weights, tokens_per_second
from rollout.models.registry import read_config

WORKLOADS = {
    "1k/1k": partial(gpu_workloads.groups, 16, 16, 1024, 1024),
    "2k/256": partial(gpu_workloads.groups, 16, 16, 2048, 256),
    "multi-turn": gpu_workloads.multi_turn,
    "tail": partial(gpu_workloads.groups, 2, 1, 16384, 512),  # the last samples of a batch, which must be split
    "long": partial(gpu_workloads.long_answers, 2, 4096, 5000, 8192),
}
TOY = {
    "vocab_size": gpu_workloads.NUM_TOKEN_IDS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
}
TOY_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TOY_SHRINK = 64


def play(engine, episode):
    """Sends an episode's turns one after the other, and returns how many tokens were generated."""
    history = []
    num_generated = 0
    for input_ids, output_length in episode:
        (sample,) = engine.generate([history + input_ids], SamplingParams(max_tokens=output_length, ignore_eos=True))
        assert not sample.error, sample.error
        history = history + input_ids + sample.token_ids
        num_generated += len(sample.token_ids)
    return num_generated


def rate_on(engine, episodes):
    """Returns the output rate, from a cold prefix cache. Episodes of several turns each have a thread."""
    if all(len(episode) == 1 for episode in episodes):
        return tokens_per_second(engine, [turn for (turn,) in episodes])
    engine.flush_cache()
    started = time.perf_counter()
    with ThreadPoolExecutor(len(episodes)) as pool:
        return sum(pool.map(partial(play, engine), episodes)) / (time.perf_counter() - started)


class Bench:
    """Runs the jobs on one model. Each job is a method, which yields rows of (what, figure, goal, whether met)."""

    def __init__(self, arguments, folder):
        changes = {}
        self.device = "cuda"
        shrink = 1
        if arguments.rehearse:
            changes = TOY | TOY_MOE if "num_experts" in SHAPES[arguments.shape] else TOY
            changes = changes | few_layers(arguments.shape)
            self.device = "cpu"
            shrink = TOY_SHRINK
        self.transformers_config = save_config(arguments.shape, folder, **changes)
        self.config = read_config(folder, trust_remote_code=False)
        self.folder = folder
        self.tp_size = arguments.tp_size
        self.workloads = {name: WORKLOADS[name](shrink=shrink) for name in arguments.workloads}
        self.warm_up = gpu_workloads.groups(16, 16, 1024, 4, shrink)
        self.rates_file = arguments.rates_file
        self.default_rates = json.loads(self.rates_file.read_text()) if self.rates_file.exists() else {}

    def engine(self, **options):
        return Engine(self.folder, device=self.device, initial_weights="random", tp_size=self.tp_size, **options)

    def rates(self, **options):
        """Yields each workload's name, its output rate and a description, on an engine with these options."""
        with self.engine(**options) as engine:
            rate_on(engine, self.warm_up)
            for name, episodes in self.workloads.items():
                before = engine.status()
                rate = rate_on(engine, episodes)
                after = engine.status()
                print(name, after, flush=True)
                figure = f"{rate:.0f} tokens/s"
                if preemptions := after.preemptions - before.preemptions:
                    figure += f", {preemptions} preemptions"
                if drafts := after.accepted_tokens - before.accepted_tokens:  # random weights can repeat themselves
                    figure += f", {drafts} from drafts"
                yield name, rate, figure

    def default(self):
        gpu = self.peaks()
        machine = roofline.Machine(gpu.flops * self.tp_size, gpu.bytes_per_second * self.tp_size)
        for name, rate, figure in self.rates():
            self.default_rates[name] = rate
            self.rates_file.write_text(json.dumps(self.default_rates))
            episodes = self.workloads[name]
            seconds = roofline.least_seconds_of_episodes(episodes, self.config, machine, 2, 2)
            fraction = rate * seconds / gpu_workloads.num_output_tokens(episodes)
            yield name, f"{figure}, {fraction:.0%} of the roofline", "70%", fraction >= 0.7

    def peaks(self):
        """Measures the device in a process that then ends, since an engine leaves room for any other on its GPU."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(roofline.measure_machine, self.device, torch.bfloat16, os.cpu_count()).result()

    def deterministic(self):
        for name, rate, figure in self.rates(deterministic=True):
            cost = self.default_rates.get(name, math.nan) / rate - 1
            yield name, f"{figure}, {cost:+.0%} time", "+15%", cost <= 0.15

    def flashinfer(self):
        for name, rate, figure in self.rates(kernels="flashinfer"):
            ratio = rate / self.default_rates.get(name, math.nan)
            yield name, f"{figure}, {ratio:.2f}x Triton", "Triton is faster", ratio <= 1

    def transformers(self):
        from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

        with torch.device(self.device):
            model = AutoModelForCausalLM.from_config(self.transformers_config).eval()
        memory = {"num_blocks": 512, "max_batch_tokens": 256} if self.device == "cpu" else {}
        for name, episodes in self.workloads.items():
            prompts = [turn.input_ids for (turn,) in episodes]
            (length,) = {turn.output_length for (turn,) in episodes}
            sampling = GenerationConfig(max_new_tokens=length, do_sample=True, top_k=0, eos_token_id=-1, pad_token_id=0)
            started = time.perf_counter()
            results = model.generate_batch(prompts, sampling, ContinuousBatchingConfig(**memory), progress_bar=False)
            rate = sum(len(result.generated_tokens) for result in results.values()) / (time.perf_counter() - started)
            ratio = self.default_rates.get(name, math.nan) / rate
            yield name, f"{rate:.0f} tokens/s, our default is {ratio:.1f}x", "2x", ratio >= 2

    def sync(self):
        def at_most(name, seconds, goal):
            return name, f"{seconds * 1e3:.0f} ms", f"{goal * 1e3:.0f} ms", seconds <= goal

        weights = random_weights(self.config, torch.bfloat16, self.device)  # a trainer is on the GPU before its engine
        started = time.perf_counter()
        with self.engine() as engine:
            engine.generate([[1]], SamplingParams(max_tokens=1))
            yield at_most("first token", time.perf_counter() - started, 15)
            yield at_most("ipc", min(engine.update_weights(weights).seconds for _ in range(4)), 0.06)
            load = engine.stream([[1] * 64], SamplingParams(n=16, ignore_eos=True))
            next(load)
            stalls = sorted(engine.update_weights(weights, in_flight="keep").stall_seconds for _ in range(5))
            yield at_most("stall with keep", stalls[2], 0.015)
            load.close()
            engine.sleep()
            started = time.perf_counter()
            engine.wake()
            yield at_most("wake", time.perf_counter() - started, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["default", "deterministic", "flashinfer", "transformers", "sync"])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("rates_file", type=Path, help="where the default job leaves its rates, for the others")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=[])
    parser.add_argument("--tp-size", type=int, default=1)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for row in getattr(Bench(arguments, Path(folder)), arguments.job)():
            print("ROW", json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
