"""Training over several turns: the model writes a sum, a calculator answers it, and the model gives the result.

python examples/tool_loop.py [MODEL] [STEPS]
"""

import asyncio
import random
import re
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout import SamplingParams
from trainer_bridge import AsyncRolloutClient, grpo
from trainer_bridge.batches import padded, token_logprobs
from trainer_bridge.episodes import Episode, run_episodes

name = sys.argv[1] if sys.argv[1:] else grpo.MODEL
steps = int(sys.argv[2]) if sys.argv[2:] else 5
PROMPTS, GROUP = 2, 4
PARAMS = SamplingParams(max_tokens=16)

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model.to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0)


def calculator(episode):
    """The messages that answer the model's last turn. None would end the episode."""
    if found := re.search(r"(\d+) *\+ *(\d+)", episode.turns[-1].text):
        return [{"role": "tool", "content": str(int(found[1]) + int(found[2]))}]
    return [{"role": "user", "content": "Write the sum, and a calculator will work it out."}]


async def main():
    async with AsyncRolloutClient.launch(model) as client:
        for step in range(1, steps + 1):
            problems = [(random.randint(100, 999), random.randint(100, 999)) for _ in range(PROMPTS)]
            problems = [problem for problem in problems for _ in range(GROUP)]
            episodes = [Episode(tokenizer, grpo.question(a, b)) for a, b in problems]
            await run_episodes(client, episodes, calculator, PARAMS, max_turns=2)

            right = [str(a + b) in each.turns[-1].text for (a, b), each in zip(problems, episodes, strict=True)]
            rewards = torch.tensor(right, dtype=torch.float32, device=model.device).view(PROMPTS, GROUP)
            batch = padded(episodes, model.device)  # its loss mask leaves out all that the model did not write
            advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()[batch.sample_index]
            logprobs = token_logprobs(model, batch, PARAMS)
            (-(advantages * logprobs)[batch.loss_mask].mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            await client.update_weights(model)

            calls = sum(message["role"] == "tool" for episode in episodes for message in episode.messages)
            gap = (logprobs - batch.logprobs).abs().max()
            print(f"step {step}: reward {rewards.mean():.2f}, {calls} tool calls, logprob gap {gap:.0e}")


asyncio.run(main())
