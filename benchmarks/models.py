"""The `group` workload on an MoE model beside vLLM, and on GPT-2 beside transformers' `generate`."""

import statistics
import tempfile
import time

import torch
from throughput import ROUNDS, SMALL, vllm, warm_up_work, work_of
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rollout import Engine
from rollout.bench.measure import tokens_per_second

GPT2 = "openai-community/gpt2"
MOE_FIELDS = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 384,
    "vocab_size": 49152,
}


def in_turns(engine, peer, rounds):
    """Returns the medians of our rate, the peer's and their ratio."""
    rates = []
    for round in range(rounds):
        work = work_of(SMALL, "group", round)
        ours = tokens_per_second(engine, work)
        theirs = peer(work)
        rates.append((ours, theirs, ours / theirs))
    return list(map(statistics.median, zip(*rates, strict=True)))


def generate_rate(model, work):
    """Returns the rate of transformers' `generate` on one batch, which runs to its longest sample."""
    prompts = torch.tensor([prompt for prompt, _ in work])
    longest = max(length for _, length in work)
    started = time.perf_counter()
    model.generate(prompts, do_sample=True, top_k=0, min_new_tokens=longest, max_new_tokens=longest, pad_token_id=0)
    return sum(length for _, length in work) / (time.perf_counter() - started)


def comparisons(python):
    """Yields the names of a model and a peer, and the result of `in_turns`."""
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("qwen3_moe", head_dim=64, norm_topk_prob=True, **MOE_FIELDS)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
        with Engine(folder, device="cpu") as engine:
            for dtype in ("float32", "bfloat16"):
                with vllm(python, folder, dtype) as peer:
                    warm_up = warm_up_work(SMALL)
                    peer(warm_up)
                    tokens_per_second(engine, warm_up)
                    rates = in_turns(engine, lambda work, peer=peer: peer(work, ignore_eos=True)[0], ROUNDS)
                yield "Random Qwen3-MoE", f"vLLM {dtype}", *rates
    model = AutoModelForCausalLM.from_pretrained(GPT2)
    with Engine(GPT2, device="cpu") as engine:
        yield "GPT-2", "transformers", *in_turns(engine, lambda work: generate_rate(model, work), rounds=1)
