"""Asynchronous RL: generation never waits for training, and weights are swapped under the running samples.

python examples/async_loop.py [MODEL] [STEPS]
"""

import asyncio
import random
import sys

import torch
from transformers import AutoModelForCausalLM

from rollout import SamplingParams
from trainer_bridge import AsyncRolloutClient, grpo
from trainer_bridge.batches import packed, token_logprobs

name = sys.argv[1] if sys.argv[1:] else grpo.MODEL
steps = int(sys.argv[2]) if sys.argv[2:] else 10
GROUPS, MAX_RATIO = 4, 2.0
PARAMS = SamplingParams(n=8, max_tokens=12)

model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model.to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0)


async def produce(client, queue):
    """The queue is short, which bounds how old a sample can be."""
    while True:
        a, b = random.randint(1, 9), random.randint(1, 9)
        group = await client.generate([grpo.question(a, b)], PARAMS)
        await queue.put((group, [grpo.reward(sample, a + b) for sample in group]))


def learn(step, groups):
    batch = packed([sample for group, _ in groups for sample in group], model.device)
    rewards = torch.tensor([rewards for _, rewards in groups], device=model.device)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()[batch.sample_index]
    logprobs = token_logprobs(model, batch, PARAMS)
    # Each token's logprob is from the version that drew it, so the ratio corrects for its age.
    log_ratio = (logprobs - batch.logprobs).detach()
    loss = -(log_ratio.exp().clamp(max=MAX_RATIO) * advantages * logprobs)[batch.loss_mask].mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

    versions, fresh = batch.weight_versions[batch.loss_mask].unique().tolist(), batch.weight_versions == step - 1
    gap = f", logprob gap {log_ratio[fresh].abs().max():.0e} on the newest" if fresh.any() else ""
    print(f"step {step}: reward {rewards.mean():.2f}, tokens of versions {versions}{gap}")


async def main():
    queue = asyncio.Queue(1)
    async with AsyncRolloutClient.launch(model) as client, asyncio.TaskGroup() as tasks:
        producers = [tasks.create_task(produce(client, queue)) for _ in range(GROUPS)]
        for step in range(1, steps + 1):
            await asyncio.to_thread(learn, step, [await queue.get() for _ in range(GROUPS)])
            await client.update_weights(model, version=step, in_flight="recompute")
        for producer in producers:
            producer.cancel()


asyncio.run(main())
