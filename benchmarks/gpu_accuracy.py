"""Compares bfloat16 logprobs with float32 transformers, on a few random layers of a real model's widths.

Tiny models do not reach the tiles that real widths compile to. The yardstick is transformers' own error in bfloat16.
"""

import argparse
import json
import sys
import tempfile

import torch
from shapes import SHAPES, few_layers, save_config
from transformers import AutoModelForCausalLM

from rollout import Engine, SamplingParams

ALLOWED_RATIO = 1.25
TOY_VOCABULARY = 512


def two_turns(engine, prompt_lengths, max_tokens):
    """Returns groups on prompts of these lengths, and a second turn after each group's first sample."""
    prompts = [torch.randint(TOY_VOCABULARY, (length,)).tolist() for length in prompt_lengths]
    params = SamplingParams(n=4, max_tokens=max_tokens, ignore_eos=True, seed=0)
    first = engine.generate(prompts, params)
    histories = [sample.prompt_ids + sample.token_ids + prompts[0] for sample in first[:: params.n]]
    return first + engine.generate(histories, params)


@torch.no_grad()
def logprobs_of(model, samples):
    logprobs = []
    for sample in samples:
        ids = torch.tensor([sample.prompt_ids + sample.token_ids], device=model.device)
        length = len(sample.token_ids)
        logits = model(ids[:, :-1], logits_to_keep=length, use_cache=False).logits[0].float()
        logprobs.append(logits.log_softmax(-1)[range(length), sample.token_ids].cpu())
    return torch.cat(logprobs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="run on CPU, with short samples and a small vocabulary")
    arguments = parser.parse_args()
    changes = few_layers(arguments.shape)
    device, prompt_lengths, max_tokens = "cuda", (7, 300, 2500), 96
    if arguments.rehearse:
        changes["vocab_size"] = TOY_VOCABULARY
        device, prompt_lengths, max_tokens = "cpu", (7,), 4

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        config = save_config(arguments.shape, folder, **changes)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
        options = {"kv_cache_tokens": 65536, "max_model_len": 8192, "deterministic": arguments.deterministic}
        with Engine(folder, device=device, initial_weights="random", **options) as engine:
            engine.update_weights(model)
            samples = two_turns(engine, prompt_lengths, max_tokens)

    narrow = logprobs_of(model, samples)
    exact = logprobs_of(model.float(), samples)
    ours = (torch.tensor([logprob for sample in samples for logprob in sample.logprobs]) - exact).abs().mean()
    theirs = (narrow - exact).abs().mean()
    is_close = bool(ours <= ALLOWED_RATIO * theirs)
    print("ROW", json.dumps(["mean logprob error", f"{ours:.4f}", f"{theirs:.4f}, of transformers", is_close]))
    sys.exit(not is_close)


if __name__ == "__main__":
    main()
