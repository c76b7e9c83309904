"""Scored tokens a second: `score` with a cold cache, beside the trainer's own forward pass on the padded batch.

The trainer takes one group at a time, which pads less than the whole batch would, and runs its head only on the
columns that hold output tokens.
"""

import argparse
import itertools
import random
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from rollout import Engine, Sample, SamplingParams
from rollout.bench import workloads
from trainer_bridge.batches import padded, token_logprobs

SHAPES = {
    "group": workloads.SHAPES["group"]._replace(num_prompts=2),
    "long-prompt": workloads.SHAPES["long-prompt"]._replace(num_prompts=1, samples_per_prompt=8),
    "long-output": workloads.Shape(1, 8, 64, 192, 512),  # there is little prompt to share
}
PARAMS = SamplingParams(temperature=0.7)


def groups_of(shape, vocab_size, seed):
    """Returns samples of random tokens, with the lengths of a workload."""
    rng = random.Random(seed)
    samples = []
    for prompt, length in workloads.build(shape, workloads.corpus(None, vocab_size), seed):
        token_ids = rng.choices(range(vocab_size), k=length)
        output = {"token_ids": token_ids, "logprobs": [0.0] * length, "weight_versions": [0] * length}
        samples.append(Sample(request_id="", prompt_index=0, prompt_ids=prompt, seed=0, **output))
    return [list(group) for _, group in itertools.groupby(samples, lambda sample: sample.prompt_ids)]


def by_engine(engine, groups):
    scores = engine.score(list(itertools.chain(*groups)), PARAMS)
    return [logprob for score in scores for logprob in score.logprobs]


@torch.no_grad()
def by_trainer(model, groups):
    batches = [padded(group, model.device) for group in groups]
    return torch.cat([token_logprobs(model, batch, PARAMS)[batch.loss_mask] for batch in batches]).tolist()


def timed(function, *arguments):
    started = time.perf_counter()
    logprobs = function(*arguments)
    return torch.tensor(logprobs), len(logprobs) / (time.perf_counter() - started)


def one_round(engine, model, groups):
    """Returns our rate, the trainer's, their ratio, our rate with cached prompts, and the largest difference."""
    engine.flush_cache()
    ours, our_rate = timed(by_engine, engine, groups)
    _, warm_rate = timed(by_engine, engine, groups)
    theirs, their_rate = timed(by_trainer, model, groups)
    return our_rate, their_rate, our_rate / their_rate, warm_rate, (ours - theirs).abs().max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--trainer-dtype", help="by default what the engine computes in: float32 on CPU, else bfloat16")
    parser.add_argument("--workloads", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of prompts and all lengths")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()
    if flags.threads:
        torch.set_num_threads(flags.threads)
    dtype = flags.trainer_dtype or ("float32" if flags.device == "cpu" else "bfloat16")
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=dtype).to(flags.device)
    vocab_size = model.config.vocab_size
    with Engine(flags.model, device=flags.device, threads=flags.threads) as engine:
        one_round(engine, model, groups_of(workloads.Shape(1, 2, 64, 16, 32), vocab_size, seed=0))
        print(f"{'workload':<12}{'score':>10}{'trainer':>10}{'ratio':>8}{'cached':>10}{'difference':>12}")
        for name in flags.workloads:
            shape = SHAPES[name]
            scaled = ("num_prompts", "prompt_length", "median_output_length", "max_output_length")
            shape = shape._replace(**{field: getattr(shape, field) * flags.scale for field in scaled})
            rounds = [one_round(engine, model, groups_of(shape, vocab_size, seed)) for seed in range(flags.rounds)]
            medians = map(statistics.median, zip(*rounds, strict=True))
            print("{:<12}{:>10.0f}{:>10.0f}{:>8.2f}{:>10.0f}{:>12.1e}".format(name, *medians), flush=True)


if __name__ == "__main__":
    main()
