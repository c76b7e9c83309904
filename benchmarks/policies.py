"""What many LoRA adapters in one batch cost: the rate with eight of them and the base, beside that with one adapter."""

import argparse
import json
import random
import time

import psutil
import torch
from msgspec.structs import replace
from throughput import SMALL
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import Adapter, Engine, SamplingParams

NUM_ADAPTERS = 8
PROMPT_TOKENS = 4  # so that decoding decides the rate, which is where more adapters cost most


def factor_shapes(model, rank):
    """Returns the shapes of a LoRA on every linear layer but the head, by PEFT's names, and on any packed experts."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    shapes = {}
    for name, weight in skeleton.named_parameters():
        layer, _, leaf = name.rpartition(".")
        if weight.dim() == 2 and layer.endswith("_proj"):
            ranks = rank
        elif weight.dim() == 3 and layer.endswith(".experts"):
            ranks = rank * len(weight)
            layer += ".base_layer" if leaf == "gate_up_proj" else ""
        else:
            continue
        shapes[f"{layer}.lora_A.weight"] = (ranks, weight.shape[-1])
        shapes[f"{layer}.lora_B.weight"] = (weight.shape[-2], ranks)
    return shapes


def random_adapter(shapes, rank):
    config = {"r": rank, "lora_alpha": rank, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    return Adapter({name: torch.randn(shape) / 100 for name, shape in shapes.items()}, config)


def workers_cpu_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def rate(engine, policies, num_prompts, params, clock):
    """Returns the tokens a second of one call with new prompts, which go to these policies in turn."""
    prompts = [random.choices(range(100, 10_000), k=PROMPT_TOKENS) for _ in range(num_prompts)]
    each_params = [replace(params, policy=policies[index % len(policies)]) for index in range(num_prompts)]
    started = clock()
    samples = engine.generate(prompts, each_params)
    return sum(len(sample.token_ids) for sample in samples) / (clock() - started)


def best_rates(engine, cases, flags):
    """Returns each case's best rate for each batch. The cases take turns, so that a change in load hits them alike."""
    clock = workers_cpu_seconds if flags.cpu_time else time.perf_counter
    rates = {}
    for num_prompts, n in ((flags.samples // 8, 8), (flags.samples, 1), (NUM_ADAPTERS + 1, 1)):
        params = SamplingParams(n=n, max_tokens=flags.tokens, ignore_eos=True)
        rounds = [[rate(engine, case, num_prompts, params, clock) for case in cases] for _ in range(flags.rounds)]
        rates[f"{num_prompts} prompts × {n}"] = [max(column) for column in zip(*rounds, strict=True)]
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL, help="only its config is read")
    parser.add_argument("--options", type=json.loads, default={}, help="the engine's, as JSON")
    parser.add_argument("--cpu-time", action="store_true", help="count the workers' CPU time, for a busy machine")
    for flag, default in {"--rank": 16, "--samples": 72, "--tokens": 32, "--rounds": 2}.items():
        parser.add_argument(flag, type=int, default=default)
    flags = parser.parse_args()

    shapes = factor_shapes(flags.model, flags.rank)
    names = [f"adapter {index}" for index in range(NUM_ADAPTERS)]
    with Engine(flags.model, initial_weights="random", speculation=False, **flags.options) as engine:
        plain = best_rates(engine, [[None]], flags)
        engine.snapshot("base")
        for name in names:
            engine.update_weights(random_adapter(shapes, flags.rank), policy=name)
        adapted = best_rates(engine, [names[:1], [*names, "base"]], flags)

    print(f"| Batch | No adapter | One adapter | {NUM_ADAPTERS} and the base | Share of the rate with one |")
    print("|---|---|---|---|---|")
    for batch, (one, many) in adapted.items():
        print(f"| {batch} | {plain[batch][0]:,.0f} | {one:,.0f} | {many:,.0f} | {many / one:.0%} |")


if __name__ == "__main__":
    main()
