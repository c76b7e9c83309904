"""The `group` workload on an MoE model beside vLLM, and on GPT-2 beside transformers' `generate`."""

import statistics
import tempfile

import torch
from throughput import ROUNDS, SMALL, vllm, warm_up_work, work_of
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rollout import Engine
from rollout.bench.measure import tokens_per_second
from rollout.bench.workloads import rate_of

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


def generate_rate(model, work, num_turns=1):
    """Returns the rate of transformers' `generate`. Each turn is one batch, which runs to its longest sample."""

    def generate(turn):
        prompts = [torch.tensor(prompt) for prompt, _ in turn]
        ids = pad_sequence(prompts, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
        longest = max(length for _, length in turn)
        lengths = {"min_new_tokens": longest, "max_new_tokens": longest}
        rows = model.generate(ids, attention_mask=mask, do_sample=True, top_k=0, pad_token_id=0, **lengths)
        return [row[:length].tolist() for row, (_, length) in zip(rows[:, ids.shape[1] :], turn, strict=True)]

    return rate_of(generate, work, num_turns)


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
