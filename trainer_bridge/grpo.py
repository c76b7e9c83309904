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

from rollout import Sample, SamplingParams
from trainer_bridge.batches import padded, token_logprobs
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

        batch = padded(samples, model.device)
        token_advantages = advantages.flatten().to(model.device)[batch.sample_index][batch.loss_mask]
        log_ratio = (token_logprobs(model, batch, params) - batch.logprobs)[batch.loss_mask]
        loss = -(log_ratio.exp() * token_advantages).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        sync = client.update_weights(model)
        gap = log_ratio.abs().max().item()
        yield StepReport(step, rewards.mean().item(), len(log_ratio) / seconds, sync.seconds, gap, samples[0].text)
