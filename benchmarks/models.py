"""The `group` workload on GPT-2, which takes the general path, beside transformers' `generate`."""

import time

import torch
from throughput import SMALL, work_of
from transformers import AutoModelForCausalLM

from rollout import Engine
from rollout.bench.measure import tokens_per_second

GPT2 = "openai-community/gpt2"


def generate_rate(model, work):
    """Returns the rate of transformers' `generate` on one batch, which runs to its longest sample."""
    prompts = torch.tensor([prompt for prompt, _ in work])
    longest = max(length for _, length in work)
    started = time.perf_counter()
    model.generate(prompts, do_sample=True, top_k=0, min_new_tokens=longest, max_new_tokens=longest, pad_token_id=0)
    return sum(length for _, length in work) / (time.perf_counter() - started)


def gpt2_rates():
    """Returns our rate and transformers'."""
    work = work_of(SMALL, "group", 0)
    with Engine(GPT2, device="cpu") as engine:
        ours = tokens_per_second(engine, work)
    return ours, generate_rate(AutoModelForCausalLM.from_pretrained(GPT2), work)
