"""GRPO in plain torch: the loop behind `rollout demo`, meant to be read and copied.

The task is adding two digits, where a small chat model tends to ramble past its token limit or slip.
"""

import random
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollout import Sample, SamplingParams
from trainer_bridge.client import RolloutClient

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, MAX_TOKENS, LEARNING_RATE = 4, 8, 12, 1e-5


@dataclass
class StepReport:
    step: int
    reward: float
    tokens_per_second: float
    sync_seconds: float
    logprob_gap: float  # the largest difference between the engine's logprobs and the trainer's
    example: str


def question(a: int, b: int) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]


def reward(sample: Sample, answer: int) -> float:
    """1 if the sample ends by itself and its last number is the answer."""
    return float(sample.finish_reason == "stop" and re.findall(r"\d+", sample.text)[-1:] == [str(answer)])


def trainer_logprobs(model: Any, samples: list[Sample]) -> Tensor:
    """The logprob of every generated token under the model being trained, sample after sample."""
    sequences = [torch.tensor(sample.prompt_ids + sample.token_ids) for sample in samples]
    generated = [torch.arange(len(ids)) >= len(s.prompt_ids) for s, ids in zip(samples, sequences, strict=True)]
    # Padding on the right needs no attention mask: causal attention never looks at it.
    ids, mask = (pad_sequence(rows, batch_first=True).to(model.device) for rows in (sequences, generated))
    hidden = model.get_decoder()(ids[:, :-1], use_cache=False).last_hidden_state
    logits = model.get_output_embeddings()(hidden[mask[:, 1:]])
    return -torch.nn.functional.cross_entropy(logits.float(), ids[mask], reduction="none")


def train(model: Any, client: RolloutClient, steps: int, seed: int = 0) -> Iterator[StepReport]:
    """`client` must already serve the weights of `model`."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0, fused=True)
    rng = random.Random(seed)
    for step in range(1, steps + 1):
        problems = [(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(PROMPTS)]
        params = SamplingParams(n=GROUP, max_tokens=MAX_TOKENS, seed=rng.getrandbits(63))
        started = time.perf_counter()
        samples = client.generate([question(a, b) for a, b in problems], params)
        seconds = time.perf_counter() - started

        rewards = torch.tensor([reward(s, sum(problems[s.prompt_index])) for s in samples]).view(PROMPTS, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        lengths = torch.tensor([len(sample.token_ids) for sample in samples])
        token_advantages = advantages.flatten().repeat_interleave(lengths).to(model.device)

        logprobs = trainer_logprobs(model, samples)
        log_ratio = logprobs - torch.tensor([p for sample in samples for p in sample.logprobs], device=model.device)
        loss = -(log_ratio.exp() * token_advantages).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        sync = client.update_weights(model)
        gap = log_ratio.abs().max().item()
        yield StepReport(step, rewards.mean().item(), len(logprobs) / seconds, sync.seconds, gap, samples[0].text)
